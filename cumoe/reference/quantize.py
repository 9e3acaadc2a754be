"""`quantize` and `dequantize`. Each step is one float32 operation, which the kernels repeat."""

from functools import cache

import numpy as np

from ..base.dtypes import BF16, FP32, INT32, UINT8, DType
from ..formats import ELEMENTS, SCALES, Format, block_shape, has_outer_scale
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..packing.rows import pack_codes, take_columns, unpack_codes
from ..qarray import Operand, QArray, Static
from .rows import live_rows, store

AMAX_FLOOR = 1e-10
FP8_NAN = 0x7F
LEAST_E4M3, LARGEST_E4M3 = 2.0**-9, ELEMENTS["e4m3"].largest


@np.errstate(all="ignore")
def quantize(x: Array, out: QArray, static: Static = None, groups: Groups | None = None) -> QArray:
    """See `cumoe.quantize`."""
    format, live = out.format, live_rows(groups, x.shape[-2])
    largest = np.float32(format.code.largest)
    x = np.where(live, x.astype(FP32), np.float32(0))
    scale, outer = static, np.ones((*x.shape[:-2], 1, 1), FP32)
    if has_outer_scale(format):
        scale, outer[...] = None, outer_scale(x, format, static)
        store(outer, out.outer_scale)
    if scale is None:
        amax = _amax(x, format.block, passes_nan=not format.code.has_nan)
        stored = encode_scale(amax * (1 / largest) * (1 / outer), format)
        stored = with_nan(stored, np.isnan(amax), format)
    else:
        scale = np.broadcast_to(np.asarray(scale, FP32), out.scale.shape)
        stored = encode_scale(scale, format)
        if format.scale == "e8m0":  # A float holds a NaN as it is given.
            stored = with_nan(stored, np.isnan(scale), format)

    inverse = 1 / (decode_scale(stored, format) * outer)
    codes = encode(x * _spread(inverse, format, x.shape), format)
    store(pack_codes(codes, format.bits), out.data, live)
    store(stored, out.scale, live if format.block[0] == 1 else True)
    return out


def dequantize(q: QArray, out: Array) -> Array:
    """See `cumoe.dequantize`."""
    with np.errstate(over="ignore"):
        return store(as_float32(q), out)


@np.errstate(all="ignore")
def as_float32(x: Operand) -> Array:
    """The values of an array or a `QArray`."""
    if not isinstance(x, QArray):
        return x.astype(FP32, copy=False)
    q, format = x.unpacked(), x.format
    values = _table(format.code.dtype, format.bits).take(unpack_codes(q.data, format.bits))
    if q.zero is not None:
        values -= _spread(q.zero.astype(FP32), format, q.shape, q.group_index)
    elif format.code.zero:
        values -= format.code.zero
    values *= _spread(decode_scale(q.scale, format), format, q.shape, q.group_index)
    if q.outer_scale is not None:
        values *= q.outer_scale.astype(FP32)
    return values if q.order is None else take_columns(values, np.argsort(q.order))


def outer_scale(x: Array, format: Format, static: Static) -> Array:
    """The static one, or else that which gives each matrix's largest block the largest scale."""
    top = np.float32(format.code.largest) * np.float32(LARGEST_E4M3)
    return _amax(x, (None, None)) * (1 / top) if static is None else static


def encode(x: Array, format: Format, zero: Array | None = None) -> Array:
    """The nearest codes, one to a byte. NaN becomes zero in an element type that has no NaN.

    `zero` is how far the zero points of integer codes lie from the default one.
    """
    if format.code.zero is None:
        return _float_codes(x, format.element)
    whole, largest = np.rint(x), format.code.largest
    whole[np.isnan(whole)] = 0
    signed = np.clip(whole if zero is None else whole + zero, -largest - 1, largest)
    return (signed.astype(INT32) + format.code.zero).astype(UINT8)


def _float_codes(x: Array, element: str) -> Array:
    """A table is several times faster than a cast.

    It is indexed by the upper half of each float32. Of the lower half it matters only whether any
    bit is set, which breaks a tie, so that goes into the last bit of the index.
    """
    bits = x.view(np.uint32)
    return _nearest_to_bf16(element).take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)


@cache
@np.errstate(all="ignore")
def _nearest_to_bf16(element: str) -> Array:
    """The code for every BF16 value."""
    code, x = ELEMENTS[element], np.arange(2**16, dtype=np.uint16).view(BF16).astype(FP32)
    codes = np.clip(x, -code.largest, code.largest).astype(code.dtype).view(UINT8)
    return np.where(np.isnan(x), np.uint8(FP8_NAN if code.bits == 8 else 0), codes)


def encode_scale(scale: Array, format: Format) -> Array:
    """Scales as they are stored. Neither 8-bit type gives zero or a negative scale."""
    if format.scale == "e8m0":  # any bit of the mantissa carries into the exponent
        exponent = (np.abs(scale).view(np.uint32) + 0x7FFFFF) >> 23
        return np.clip(exponent, 1, 254).astype(UINT8)
    if format.scale == "e4m3":
        return _float_codes(np.maximum(scale, LEAST_E4M3), "e4m3")
    return scale


def with_nan(stored: Array, where: Array, format: Format) -> Array:
    """Stored scales, with the NaN that a GPU gives in those places: all ones, but for any sign."""
    bits = stored.view(f"u{stored.itemsize}")
    nan = np.iinfo(bits.dtype).max >> (format.scale != "e8m0")
    return np.where(where, bits.dtype.type(nan), bits).view(stored.dtype)


def decode_scale(scale: Array, format: Format) -> Array:
    """Stored scales in float32."""
    is_float = format.scale == "float32"
    return scale.astype(FP32) if is_float else _table(SCALES[format.scale]).take(scale)


def _table(dtype: DType, bits: int = 8) -> Array:
    """The value of every code of a narrow type."""
    return np.arange(2**bits, dtype=UINT8).view(dtype).astype(FP32)


def _amax(x: Array, block: tuple[int | None, int | None], passes_nan: bool = False) -> Array:
    """The largest magnitude in each block."""
    amax, larger = np.abs(x), np.maximum if passes_nan else np.fmax
    for axis, side in zip((-2, -1), block, strict=True):
        if side is None:
            amax = larger.reduce(amax, axis, keepdims=True, initial=0)
        elif side > 1:
            amax = larger.reduceat(amax, np.arange(0, x.shape[axis], side), axis)
    return larger(amax, np.float32(AMAX_FLOOR))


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
