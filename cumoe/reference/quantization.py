"""`quantize` and `dequantize`."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ..formats import ELEMENTS, FP32, UINT8, Format, block_shape, scale_shape
from ..groups import Groups
from ..interop.dlpack import Array
from ..qarray import Operand, QArray
from .rows import live_rows, result

AMAX_FLOOR = 1e-10


def quantize(
    x: Array,
    format: Format,
    *,
    scale: Array | float | None = None,
    groups: Groups | None = None,
    out: QArray | None = None,
) -> QArray:
    """See `cumoe.quantize`."""
    element = ELEMENTS[format.element]
    largest = np.float32(ml_dtypes.finfo(element).max)
    live = live_rows(groups, x.shape[-2])
    x = np.where(live, x.astype(FP32), np.float32(0))
    if scale is None:
        scale = _block_amax(x, format) * (1 / largest)
    scale = np.broadcast_to(np.asarray(scale, FP32), scale_shape(format, x.shape))
    with np.errstate(all="ignore"):
        codes = np.clip(x * _spread(1 / scale, format, x.shape), -largest, largest).astype(element)
    data = result(codes.view(UINT8), UINT8, None if out is None else out.data, live)
    own_rows = live if format.block[0] == 1 else True
    scale = result(scale, FP32, None if out is None else out.scale, own_rows)
    return QArray(data, scale, format) if out is None else out


def dequantize(q: QArray, dtype: DTypeLike = FP32, *, out: Array | None = None) -> Array:
    """See `cumoe.dequantize`."""
    values = np.arange(256, dtype=UINT8).view(ELEMENTS[q.format.element]).astype(FP32)[q.data]
    values *= _spread(q.scale.astype(FP32), q.format, q.shape)
    return values.astype(dtype, copy=False) if out is None else result(values, dtype, out)


def as_float32(x: Operand) -> Array:
    return dequantize(x) if isinstance(x, QArray) else x.astype(FP32, copy=False)


def _block_amax(x: Array, format: Format) -> Array:
    """The largest magnitude in each block, ignoring NaN."""
    amax = np.abs(x)
    for axis, side in zip((-2, -1), format.block, strict=True):
        if side is None:
            amax = np.fmax.reduce(amax, axis, keepdims=True, initial=0)
        else:
            amax = np.fmax.reduceat(amax, np.arange(0, x.shape[axis], side), axis)
    return np.fmax(amax, np.float32(AMAX_FLOOR))


def _spread(scale: Array, format: Format, shape: tuple[int, ...]) -> Array:
    """Each element's scale."""
    rows, columns = block_shape(format, shape)
    return scale.take(np.arange(shape[-1]) // columns, -1).take(np.arange(shape[-2]) // rows, -2)
