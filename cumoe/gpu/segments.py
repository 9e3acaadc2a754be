"""Arrays as the kernels that stream over rows take them: see kernels_cu/segment.cuh."""

import math
from typing import Any

from .. import packing
from ..formats import Format, block_shape, ceil_div
from ..groups import MAX_ROWS
from ..interop.dlpack import Array
from ..runtime.launch import address
from ..runtime.sources import struct
from .strides import unit_stride

SEGMENT_COLUMNS = 1024
THREADS = 256


def stacked(x: Array) -> Array:
    """`x` with at most one leading axis: a view, where its strides allow one."""
    return x if x.ndim <= 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def readable(x: Array) -> Array:
    """`x` stacked, and with contiguous columns."""
    return stacked(unit_stride(x))


def matrices(x: Array) -> Any:
    """The `Matrices` of a stacked array, which the caller keeps alive until the launch."""
    return struct("Matrices")(address(x), *(0, *x.strides)[-3:])


def extent(shape: tuple[int, ...]) -> Any:
    return struct("Extent")(math.prod(shape[:-2]), *shape[-2:])


def block_count(shape: tuple[int, ...], threads: int = THREADS) -> int:
    """The thread blocks that give each segment a warp."""
    segments = math.prod(shape[:-1]) * ceil_div(shape[-1], SEGMENT_COLUMNS)
    if max(segments, shape[-1]) > MAX_ROWS:
        raise ValueError(f"{list(shape)} has over {MAX_ROWS} rows or columns; split the array")
    return ceil_div(segments, threads // 32)


def is_aligned(columns: int, *arrays: Any) -> bool:
    """Whether every eight columns of these `Matrices` can move in one access."""
    bits = 0
    for x in arrays:
        width = min(8 * x.column_stride, packing.ALIGNMENT) or 1
        bits |= ((x.data or 0) | x.matrix_stride | x.row_stride) % width
    return not bits and columns % 8 == 0


def block_scales(scale: Array, format: Format, shape: tuple[int, ...]) -> Any:
    """The `BlockScales` of the stacked scales of an array of `shape`."""
    sides = map(min, block_shape(format, shape), shape[-2:])
    return struct("BlockScales")(matrices(scale), *sides)


def scale_run(format: Format) -> int:
    """How many neighbouring columns are sure to share a scale: 128, 8 or 1."""
    return next(run for run in (128, 8, 1) if (format.block[1] or run) % run == 0)
