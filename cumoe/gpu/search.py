"""`quantize(search=True)`."""

import math

import numpy as np

from ..activations import IDENTITY
from ..base.dtypes import FP32
from ..base.limits import ceil_div
from ..formats import has_outer_scale
from ..interop.core.dlpack import Array
from ..qarray import QArray, Static
from ..reference.search import Block, has_signed_scales, targets
from ..runtime.builder import launch
from ..runtime.compile import cuda_kernel
from ..runtime.sources import struct
from .quantize import quantize
from .rowwise import strips
from .rowwise.copy import contiguous, readable, stacked
from .rowwise.passes import Passes, codec_constants


def search(x: Array, out: QArray, static: Static, importance: Array | None) -> QArray:
    """See `cumoe.quantize`. It finds zero points if `out` has them."""
    if not (tried := targets(out.format)):
        return quantize(x, out, static)
    (*leading, rows, columns), block = x.shape, Block.of(out)
    x = readable(x)
    params = struct("SearchParams")(math.prod(leading), rows, columns, *block, block.lanes)
    params.down, params.across = map(strips.divisor, out.scale.shape[-2:])
    params.row_vectors = strips.divisor(block.row_vectors)
    params.units[: len(tried)] = 1 / np.array(tried, FP32)
    params.weights = strips.matrices(x)
    params.codes = strips.matrices(stacked(out.data))
    params.scales = strips.matrices(stacked(out.scale))
    if out.zero is not None:
        params.zeros = strips.matrices(stacked(out.zero))
    if importance is not None:
        one_row = contiguous(importance, FP32).reshape((*importance.shape[:-1], 1, columns))
        params.importance = strips.matrices(stacked(one_row.broadcast_to((*leading, 1, columns))))
    if has_outer_scale(out.format):
        Passes(None, x, IDENTITY, None).find_outer_scale(out, static)
        params.outer = strips.matrices(stacked(out.outer_scale))
        params.outer_is_measured = static is None

    kernel = cuda_kernel(
        "rowwise/search_scales.cu",
        input=x.dtype,
        **codec_constants(out.format),
        candidates=len(tried),
        signed_scales=has_signed_scales(out),
        has_zeros=out.zero is not None,
        has_importance=importance is not None,
    )
    strips.countable(block.vectors + block.lanes, out.shape)
    blocks = strips.countable(out.scale.size, out.shape)
    launch(kernel, ceil_div(blocks * block.lanes, strips.THREADS), strips.THREADS, params)
    return out
