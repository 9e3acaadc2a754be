"""Copies that give a kernel what it can read: another layout or type.

An array that has the layout and the type already is returned as it is.
"""

import math
from typing import Any

from ...base.dtypes import DType
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...packing.rows import has_aligned_rows, padded
from ...runtime.builder import empty, launch
from ...runtime.compile import cuda_kernel
from ...runtime.sources import struct
from . import strips


def copy(x: Array, out: Array) -> Array:
    """Fill `out` with `x`, converted to its type. Both may have any strides."""
    if x.ndim < 3:
        shape = (1, 1, 1, *x.shape)[-3:]
        copy(x.broadcast_to(shape), out.broadcast_to(shape))
    elif (source := x.merged(2)) is None or (target := out.merged(2)) is None:
        for index in range(len(x)):
            copy(x[index], out[index])
    else:
        parts = strips.extent(source.shape), strips.matrices(source), strips.matrices(target)
        ctas = strips.cta_count(source.shape)
        kernel = cuda_kernel("rowwise/copy.cu", source=x.dtype, target=out.dtype)
        launch(kernel, ctas, strips.THREADS, struct("CopyParams")(*parts))
    return out


def contiguous(x: Any, dtype: DType | None = None) -> Array:
    """`x` in C order, and in `dtype` if one is given. None stays None."""
    if x is None or (x.flags.c_contiguous and dtype in (None, x.dtype)):
        return x
    return copy(x, empty(x.shape, dtype or x.dtype))


def unit_stride(x: Any) -> Array:
    """`x` with the elements of each row next to each other. None stays None."""
    return x if x is None or x.strides[-1] == x.itemsize else contiguous(x)


def aligned(x: Array, dtype: DType | None = None) -> Array:
    """`x` with rows as the GEMM loads them, and in `dtype` if one is given."""
    if has_aligned_rows(x) and dtype in (None, x.dtype):
        return x
    return copy(x, padded(x.shape, dtype or x.dtype, empty))


def as_matrix(x: Array) -> Array:
    """`[..., K]` as `[R, K]`."""
    if x.ndim == 2:
        return x
    merged = None if x.flags.c_contiguous else x.merged(1)
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    return contiguous(x).reshape(shape) if merged is None else merged


def stacked(x: Array) -> Array:
    """`x` with at most one axis before its last two."""
    if x.ndim <= 3:
        return x
    return contiguous(x).merged(2) if (merged := x.merged(2)) is None else merged


def readable(x: Array) -> Array:
    """`x` as the kernels that stream over rows take it: stacked, with contiguous columns."""
    return stacked(unit_stride(x))


def row_groups(groups: Groups | None) -> Any:
    """The `RowGroups` of kernels_cu/common/row_groups.cuh."""
    if groups is None:
        return struct("RowGroups")()
    return struct("RowGroups")(contiguous(groups.starts), contiguous(groups.counts), len(groups))
