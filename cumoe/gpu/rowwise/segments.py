"""Arrays as the kernels that stream over rows take them: see kernels_cu/rowwise/segment.cuh."""

import math
from functools import lru_cache
from typing import Any

from ... import packing
from ...base.limits import MAX_ROWS, ceil_div
from ...formats import Format
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...runtime.launch import address
from ...runtime.sources import struct
from ..strides import unit_stride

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


@lru_cache(4096)
def divisor(value: int) -> Any:
    """The `Divisor` of a size. One of 0, which nothing is divided by, counts as 1."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return struct("Divisor")(value, 2**32 * (2**shift - value) // value + 1, shift)


def extent(shape: tuple[int, ...]) -> Any:
    *leading, rows, columns = shape
    segments = ceil_div(columns, SEGMENT_COLUMNS)
    return struct("Extent")(math.prod(leading), columns, divisor(rows), divisor(segments))


def countable(count: int, shape: tuple[int, ...]) -> int:
    """`count`, a number of parts of an array, once it is known to fit the kernels' 32 bits."""
    if max(count, *shape) > MAX_ROWS:
        raise ValueError(
            f"{list(shape)} has over {MAX_ROWS} rows, columns or blocks; split the array"
        )
    return count


def block_count(shape: tuple[int, ...], threads: int = THREADS) -> int:
    """The thread blocks that give each segment a warp."""
    segments = math.prod(shape[:-1]) * ceil_div(shape[-1], SEGMENT_COLUMNS)
    return ceil_div(countable(segments, shape), threads // 32)


def is_aligned(columns: int, *arrays: Any) -> bool:
    """Whether every eight columns of these `Matrices` can move in one access."""
    bits = 0
    for x in arrays:
        width = min(8 * x.column_stride, packing.ALIGNMENT) or 1
        bits |= ((x.data or 0) | x.matrix_stride | x.row_stride) % width
    return not bits and columns % 8 == 0


def blocks(entries: Array, block_rows: int | None) -> Any:
    """The `Blocks` of stacked scales or zero points."""
    return struct("Blocks")(matrices(entries), divisor(min(block_rows or MAX_ROWS, MAX_ROWS)))


def block_width(format: Format) -> int:
    """The columns of a block, as the kernels take them: 0 for a whole row."""
    return min(format.block[1] or 0, MAX_ROWS)


def row_groups(groups: Groups | None, held: list[Array]) -> Any:
    """The `RowGroups`. Its arrays join `held`, which must outlive the launch."""
    if groups is None:
        return struct("RowGroups")()
    held += packing.contiguous(groups.starts), packing.contiguous(groups.counts)
    return struct("RowGroups")(*map(address, held[-2:]), len(groups))
