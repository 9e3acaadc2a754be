"""The GPU as the verbs see it."""

from ..reference.backend import Backend
from ..runtime import builder
from . import activate, combine, dispatch, matmul, moe, plan, quantize, route, search
from .rowwise import copy, norm


class GpuBackend(Backend):
    """Its functions take placeholders."""

    logits = staticmethod(matmul.logits)
    normalize = staticmethod(norm.normalize)
    shared_expert = staticmethod(moe.shared_expert)
    workspace_size = staticmethod(moe.workspace_size)
    destinations = staticmethod(plan.destinations)
    empty = staticmethod(builder.empty)
    as_matrix = staticmethod(copy.as_matrix)
    copy = staticmethod(copy.copy)

    dequantize = staticmethod(quantize.dequantize)
    quantize = staticmethod(quantize.quantize)
    search = staticmethod(search.search)
    route = staticmethod(route.route)
    plan = staticmethod(plan.plan)
    dispatch = staticmethod(dispatch.dispatch)
    matmul = staticmethod(matmul.matmul)
    activate = staticmethod(activate.activate)
    combine = staticmethod(combine.combine)
    moe = staticmethod(moe.moe)
