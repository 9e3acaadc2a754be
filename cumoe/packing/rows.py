"""The memory layouts that kernels read. An array that fits already is returned as it is."""

from collections.abc import Callable

import numpy as np

from ..base.dtypes import UINT8, DType
from ..base.limits import ALIGNMENT, round_up
from ..interop.core.dlpack import Array, namespace
from ..interop.core.spans import address

MAX_ROW_STRIDE = 2**31 - 1
"""The GEMM holds the bytes from one row to the next in 32 bits."""


def padded(shape: tuple[int, ...], dtype: DType, allocate: Callable[..., Array]) -> Array:
    """A new array whose rows are aligned, from `allocate(shape, dtype)`."""
    *leading, columns = shape
    whole = allocate((*leading, round_up(columns, ALIGNMENT // dtype.itemsize)), dtype)
    return whole[(*[slice(None)] * len(leading), slice(columns))]


def has_aligned_rows(x: Array) -> bool:
    """Whether the rows of `x` are contiguous and aligned."""
    *steps, last = x.strides
    rows_fit = all(step > 0 and step % ALIGNMENT == 0 for step in steps)
    rows_fit = rows_fit and all(step <= MAX_ROW_STRIDE for step in steps[-1:])
    return bool(last == x.itemsize and rows_fit and address(x) % ALIGNMENT == 0)


def aligned(x: Array) -> Array:
    """`x` with contiguous, aligned rows."""
    if has_aligned_rows(x):
        return x
    copy = padded(x.shape, x.dtype, namespace(x).empty)
    copy[...] = x
    return copy


def contiguous(x: Array, dtype: DType | None = None) -> Array:
    if x.flags.c_contiguous and dtype in (None, x.dtype):
        return x
    return x.astype(dtype or x.dtype, order="C")


def unpack_codes(data: Array, bits: int) -> Array:
    """Codes of 4 or 8 bits, one to a byte."""
    if bits == 8:
        return data
    codes = namespace(data).empty((*data.shape[:-1], 2 * data.shape[-1]), UINT8)
    codes[..., 0::2], codes[..., 1::2] = data & 15, data >> 4
    return codes


def pack_codes(codes: Array, bits: int) -> Array:
    """The inverse of `unpack_codes`: the even column takes the low nibble."""
    return codes if bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)


def take_columns(x: Array, columns: Array, bits: int = 8) -> Array:
    """The `columns`, `[..., K]`, of each matrix in `x`. With `bits=4`, of its packed codes."""
    taken = namespace(x).empty((*x.shape[:-1], columns.shape[-1] * bits // 8), x.dtype)
    for i in np.ndindex(x.shape[:-2]):  # a matrix at a time, to keep the temporaries small
        taken[i] = pack_codes(unpack_codes(x[i], bits).take(columns[i], axis=1), bits)
    return taken
