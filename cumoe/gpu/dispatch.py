"""`dispatch`, and the copy of rows that it is made of."""

import math
from collections.abc import Sequence

import cupy

from .. import packing
from ..base.limits import ceil_div
from ..groups import Plan
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from .strides import alignment, unit_stride

_WARPS = 8
_LANE_WORDS = 4


def dispatch(x: Operand, plan: Plan, *, out: Operand | None = None) -> Operand:
    """See `cumoe.dispatch`."""
    if not isinstance(x, QArray):
        out = _rows_for(x, plan, out)
        copy_rows([(x, out)], plan.rows)
        return out
    data, scale, outer = (getattr(out, name, None) for name in ("data", "scale", "outer_scale"))
    pairs = [(x.data, data := _rows_for(x.data, plan, data))]
    if x.format.block[0] is None:
        scale = _copy(x.scale, scale)
    else:
        pairs.append((x.scale, scale := _rows_for(x.scale, plan, scale)))
    copy_rows(pairs, plan.rows)
    outer = None if x.outer_scale is None else _copy(x.outer_scale, outer)
    return QArray(data, scale, x.format, outer_scale=outer) if out is None else out


def copy_rows(
    pairs: Sequence[tuple[Array, Array]], rows: Array, sources: Array | None = None
) -> None:
    """See `cumoe.reference.copy_rows`. Up to four pairs take one launch."""
    pairs = [(unit_stride(x), out) for x, out in pairs if x.size and out.size]
    rows = packing.contiguous(rows)
    params = struct("DispatchParams")(
        rows=address(rows), sources=address(sources), tokens=len(rows), k=rows.shape[1]
    )
    for index, (x, out) in enumerate(pairs):
        row_bytes = x.shape[1] * x.itemsize
        word_bytes = math.gcd(alignment(x, out), row_bytes)
        spans = ceil_div(row_bytes, 32 * _LANE_WORDS * word_bytes)
        params.pairs[index] = address(x), address(out), x.strides[0], row_bytes, word_bytes, spans
        params.spans, params.out_rows = params.spans + spans, len(out)
    launch(dispatch_kernel(), ceil_div(len(rows) * params.spans, _WARPS), 32 * _WARPS, params)


def dispatch_kernel() -> CudaKernel:
    return cuda_kernel("permute/dispatch.cu", "dispatch", lane_words=_LANE_WORDS)


def _rows_for(x: Array, plan: Plan, out: Array | None) -> Array:
    return cupy.empty((len(plan.slots), x.shape[1]), x.dtype) if out is None else out


def _copy(x: Array, out: Array | None) -> Array:
    out = cupy.empty(x.shape, x.dtype) if out is None else out
    out[...] = x
    return out
