"""`dispatch`."""

import math

import cupy

from .. import packing
from ..formats import ceil_div
from ..groups import Plan
from ..interop.dlpack import Array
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
        return _gather(x, plan, out)
    data, scale, outer = (getattr(out, name, None) for name in ("data", "scale", "outer_scale"))
    data = _gather(x.data, plan, data)
    scale = _copy(x.scale, scale) if x.format.block[0] is None else _gather(x.scale, plan, scale)
    outer = None if x.outer_scale is None else _copy(x.outer_scale, outer)
    return QArray(data, scale, x.format, outer_scale=outer) if out is None else out


def dispatch_kernel(word_bytes: int) -> CudaKernel:
    """The kernel that moves rows in words of this size."""
    return cuda_kernel("dispatch.cu", "dispatch", WORD_BYTES=word_bytes, LANE_WORDS=_LANE_WORDS)


def _copy(x: Array, out: Array | None) -> Array:
    out = cupy.empty(x.shape, x.dtype) if out is None else out
    out[...] = x
    return out


def _gather(x: Array, plan: Plan, out: Array | None) -> Array:
    rows, columns = len(plan.slots), x.shape[1]
    out = cupy.empty((rows, columns), x.dtype) if out is None else out
    if not out.size or not x.size:
        return out
    x, slots = unit_stride(x), packing.contiguous(plan.slots)
    word_bytes = math.gcd(alignment(x, out), columns * x.itemsize)
    words = columns * x.itemsize // word_bytes
    spans = ceil_div(words, 32 * _LANE_WORDS)
    params = struct("DispatchParams")(
        x=address(x),
        slots=address(slots),
        out=address(out),
        x_stride=x.strides[0] // word_bytes,
        words=words,
        rows=rows,
        k=plan.rows.shape[1],
        spans=spans,
    )
    launch(dispatch_kernel(word_bytes), ceil_div(rows * spans, _WARPS), 32 * _WARPS, params)
    return out
