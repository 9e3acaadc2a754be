"""Bit fields and axis permutations: what every layout is made of. For NumPy and CuPy alike."""

import math

import numpy as np

from ..base.dtypes import INT32, UINT8
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array, namespace
from ..packing.rows import contiguous, unpack_codes

WORDS = (INT32, np.dtype(np.uint32))


def as_bytes(x: Array) -> Array:
    return contiguous(x).view(UINT8)


def fields(words: Array, bits: int, count: int | None = None) -> Array:
    """The first `count` fields of each row, read as one little-endian bit stream, in `uint8`."""
    stream = as_bytes(words)
    *leading, size = stream.shape
    count = size * 8 // bits if count is None else count
    if bits in (4, 8):
        return unpack_codes(stream, bits)[..., :count]
    xp, runs = namespace(stream), ceil_div(size, bits)  # `bits` bytes hold a run of 8 fields
    stream = pad(stream, stream.shape[-2], runs * bits)
    values = xp.empty((*leading, 8 * runs), UINT8)
    for i in range(8):
        byte, shift = divmod(bits * i, 8)
        value = stream[..., byte::bits] >> shift
        if shift + bits > 8:
            value |= stream[..., byte + 1 :: bits] << (8 - shift)
        values[..., i::8] = value & (2**bits - 1)
    return values[..., :count]


def interleaved_fields(words: Array, bits: int) -> Array:
    """`fields` of words that have their even items in the low half and the odd ones in the high."""
    return rearrange(
        fields(words, bits), "row, word half i", "row, word i half", half=2, i=16 // bits
    )


def rearrange(x: Array, source: str, target: str, **sizes: int) -> Array:
    """Move the digits of the last two indices of `x`.

    A pattern names the digits of the row index, a comma, then those of the column index, each from
    the most significant. `sizes` has the radices, but for each first digit in `source`.
    """
    *leading, rows, columns = x.shape
    before, after = ([index.split() for index in side.split(",")] for side in (source, target))
    for (first, *rest), size in zip(before, (rows, columns), strict=True):
        sizes[first] = size // math.prod(sizes[digit] for digit in rest)
    digits, start = before[0] + before[1], len(leading)
    x = x.reshape(*leading, *(sizes[digit] for digit in digits))
    x = x.transpose(*range(start), *(start + digits.index(digit) for digit in after[0] + after[1]))
    shape = (math.prod(sizes[digit] for digit in index) for index in after)
    return contiguous(x).reshape(*leading, *shape)


def pad(x: Array, rows: int, columns: int) -> Array:
    """A copy of `x` whose matrices are filled up with zeros to this size."""
    padded = namespace(x).zeros((*x.shape[:-2], rows, columns), x.dtype)
    padded[..., : x.shape[-2], : x.shape[-1]] = x
    return padded
