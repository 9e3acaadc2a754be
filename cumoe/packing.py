"""The memory layouts that kernels read. Each function returns its argument if that fits already."""

from .formats import FP32, DType, round_up
from .interop.dlpack import Array, import_cupy

ALIGNMENT = 16
"""TMA and `cp.async` need rows that start on a multiple of this many bytes."""


def empty_aligned(shape: tuple[int, ...], dtype: DType) -> Array:
    """An uninitialised GPU array whose rows are aligned."""
    width = round_up(shape[-1], ALIGNMENT // dtype.itemsize)
    return import_cupy().empty((*shape[:-1], width), dtype)[..., : shape[-1]]


def aligned(x: Array) -> Array:
    """`x` with contiguous, aligned rows."""
    *steps, last = x.strides
    rows_fit = all(step > 0 and step % ALIGNMENT == 0 for step in steps)
    if last == x.itemsize and rows_fit and x.data.ptr % ALIGNMENT == 0:
        return x
    copy = empty_aligned(x.shape, x.dtype)
    copy[...] = x
    return copy


def float32(x: Array) -> Array:
    """`x` in float32, with any strides."""
    return x.astype(FP32, copy=False)


def contiguous(x: Array, dtype: DType | None = None) -> Array:
    if x.flags.c_contiguous and dtype in (None, x.dtype):
        return x
    return x.astype(dtype or x.dtype, order="C")
