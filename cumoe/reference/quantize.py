"""`quantize` and `dequantize`. Each step is one float32 operation, which the kernels repeat."""

import numpy as np
from numpy.typing import DTypeLike

from ..base.dtypes import E4M3, FP32, INT32, UINT8, DType
from ..formats import (
    ELEMENTS,
    LARGEST,
    SCALES,
    ZEROS,
    Format,
    block_shape,
    has_outer_scale,
    scale_shape,
)
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..packing import pack_codes, take_columns, unpack_codes
from ..qarray import Operand, QArray
from .rows import live_rows, result

AMAX_FLOOR = 1e-10
FP8_NAN = 0x7F
LEAST_E4M3 = 2.0**-9


@np.errstate(all="ignore")
def quantize(
    x: Array,
    format: Format,
    *,
    scale: Array | float | None = None,
    outer_scale: Array | float | None = None,
    groups: Groups | None = None,
    out: QArray | None = None,
) -> QArray:
    """See `cumoe.quantize`."""
    largest = np.float32(LARGEST[format.element])
    live = live_rows(groups, x.shape[-2])
    x = np.where(live, x.astype(FP32), np.float32(0))
    if scale is None:
        scale = _amax(x, format.block) * (1 / largest)
    scale = np.broadcast_to(np.asarray(scale, FP32), scale_shape(format, x.shape))

    outer = np.ones((*x.shape[:-2], 1, 1), FP32)
    if outer_scale is not None:
        outer[...] = outer_scale
    elif has_outer_scale(format):
        outer = _amax(x, (None, None)) * (1 / (largest * np.float32(LARGEST["e4m3"])))
    stored = _encode_scale(scale * (1 / outer), format)
    inverse = 1 / (_decode_scale(stored, format) * outer)
    data = pack_codes(_encode(x * _spread(inverse, format, x.shape), format), format.bits)

    data = result(data, UINT8, None if out is None else out.data, live)
    own_rows = live if format.block[0] == 1 else True
    stored = result(stored, stored.dtype, None if out is None else out.scale, own_rows)
    if not has_outer_scale(format):
        return QArray(data, stored, format) if out is None else out
    outer = result(outer, FP32, None if out is None else out.outer_scale)
    return QArray(data, stored, format, outer_scale=outer) if out is None else out


@np.errstate(all="ignore")
def dequantize(q: QArray, dtype: DTypeLike = FP32, *, out: Array | None = None) -> Array:
    """See `cumoe.dequantize`."""
    q, format = q.unpacked(), q.format
    values = _table(ELEMENTS[format.element], format.bits)[unpack_codes(q.data, format.bits)]
    if q.zero is not None:
        values -= _spread(q.zero.astype(FP32), format, q.shape, q.group_index)
    elif format.element in ZEROS:
        values -= ZEROS[format.element]
    values *= _spread(_decode_scale(q.scale, format), format, q.shape, q.group_index)
    if q.outer_scale is not None:
        values *= q.outer_scale.astype(FP32)
    if q.order is not None:
        values = take_columns(values, np.argsort(q.order))
    return values.astype(dtype, copy=False) if out is None else result(values, dtype, out)


def as_float32(x: Operand) -> Array:
    return dequantize(x) if isinstance(x, QArray) else x.astype(FP32, copy=False)


def _encode(x: Array, format: Format) -> Array:
    """The nearest codes, one to a byte. NaN becomes zero in an element type that has no NaN."""
    largest, is_nan = LARGEST[format.element], np.isnan(x)
    x = np.where(is_nan, np.float32(0), x)
    if format.element in ZEROS:
        signed = np.rint(np.clip(x, -largest - 1, largest)).astype(INT32)
        return (signed + ZEROS[format.element]).astype(UINT8)
    codes = np.clip(x, -largest, largest).astype(ELEMENTS[format.element]).view(UINT8)
    return np.where(is_nan, np.uint8(FP8_NAN), codes) if format.bits == 8 else codes


def _encode_scale(scale: Array, format: Format) -> Array:
    """Scales as they are stored. Neither 8-bit type gives zero, a negative scale or NaN."""
    if format.scale == "e8m0":  # any bit of the mantissa carries into the exponent
        exponent = (np.abs(scale).view(np.uint32) + 0x7FFFFF) >> 23
        return np.clip(exponent, 1, 254).astype(UINT8)
    if format.scale == "e4m3":
        return np.fmin(np.fmax(scale, LEAST_E4M3), LARGEST["e4m3"]).astype(E4M3).view(UINT8)
    return scale


def _decode_scale(scale: Array, format: Format) -> Array:
    return scale.astype(FP32) if format.scale == "float32" else _table(SCALES[format.scale])[scale]


def _table(dtype: DType, bits: int = 8) -> Array:
    """The value of every code of a narrow type."""
    return np.arange(2**bits, dtype=UINT8).view(dtype).astype(FP32)


def _amax(x: Array, block: tuple[int | None, int | None]) -> Array:
    """The largest magnitude in each block, ignoring NaN."""
    amax = np.abs(x)
    for axis, side in zip((-2, -1), block, strict=True):
        if side is None:
            amax = np.fmax.reduce(amax, axis, keepdims=True, initial=0)
        elif side > 1:
            amax = np.fmax.reduceat(amax, np.arange(0, x.shape[axis], side), axis)
    return np.fmax(amax, np.float32(AMAX_FLOOR))


def _spread(
    blocks: Array, format: Format, shape: tuple[int, ...], group_index: Array | None = None
) -> Array:
    """What each block has, such as its scale, for each of its elements."""
    rows, columns = block_shape(format, shape)
    if group_index is None:
        blocks = blocks.take(np.arange(shape[-1]) // columns, -1)
    else:
        blocks = take_columns(blocks, group_index)
    return blocks if rows == 1 else blocks.take(np.arange(shape[-2]) // rows, -2)
