"""The seam between the verbs and the two machines."""

from . import activate, combine, dispatch, matmul, moe, norm, plan, quantize, route, rows, search


class Backend:
    """What the verbs call once they have checked their arguments.

    These are NumPy's. `cumoe.gpu.backend` overrides them all, so the type checker holds the two
    to the same signatures.
    """

    logits = staticmethod(matmul.logits)
    normalize = staticmethod(norm.normalize)
    shared_expert = staticmethod(moe.shared_expert)
    workspace_size = staticmethod(moe.workspace_size)
    destinations = staticmethod(plan.destinations)
    empty = staticmethod(rows.empty)
    copy = staticmethod(dispatch.copy)
    as_matrix = staticmethod(rows.as_matrix)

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
