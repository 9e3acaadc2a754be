"""Arrays as the kernels that stream over rows take them: see kernels_cu/rowwise/strip.cuh."""

import math
from functools import lru_cache
from typing import Any

from ...base.limits import ALIGNMENT, MAX_ROWS, ceil_div
from ...formats import Format
from ...interop.core.dlpack import Array
from ...interop.core.spans import address
from ...runtime.sources import struct

STRIP_COLUMNS = 1024
THREADS = 256


def matrices(x: Array) -> Any:
    """The `Matrices` of a stacked array."""
    return struct("Matrices")(address(x), *(0, *x.strides)[-3:])


@lru_cache(4096)
def divisor(value: int) -> Any:
    """The `Divisor` of a size. One of 0, which nothing is divided by, counts as 1."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return struct("Divisor")(value, 2**32 * (2**shift - value) // value + 1, shift)


def extent(shape: tuple[int, ...]) -> Any:
    *leading, rows, columns = shape
    strips = ceil_div(columns, STRIP_COLUMNS)
    return struct("Extent")(math.prod(leading), columns, divisor(rows), divisor(strips))


def countable(count: int, shape: tuple[int, ...]) -> int:
    """`count`, a number of parts of an array, once it is known to fit the kernels' 32 bits."""
    if max(count, *shape) > MAX_ROWS:
        raise ValueError(
            f"{list(shape)} has over {MAX_ROWS} rows, columns or blocks; split the array"
        )
    return count


def cta_count(shape: tuple[int, ...], threads: int = THREADS) -> int:
    """The CTAs that give each strip a warp."""
    strips = math.prod(shape[:-1]) * ceil_div(shape[-1], STRIP_COLUMNS)
    return ceil_div(countable(strips, shape), threads // 32)


def is_aligned(columns: int, *arrays: Any) -> bool:
    """Whether every eight columns of these `Matrices` can move in one access."""
    bits = 0
    for x in arrays:
        width = min(8 * x.column_stride, ALIGNMENT) or 1
        bits |= ((x.data or 0) | x.matrix_stride | x.row_stride) % width
    return not bits and columns % 8 == 0


def blocks(entries: Array, block_rows: int | None) -> Any:
    """The `Blocks` of stacked scales or zero points."""
    return struct("Blocks")(matrices(entries), divisor(min(block_rows or MAX_ROWS, MAX_ROWS)))


def block_width(format: Format) -> int:
    """The columns of a block, as the kernels take them: 0 for a whole row."""
    return min(format.block[1] or 0, MAX_ROWS)


def alignment(*arrays: Array | None) -> int:
    """The widest access, in bytes, for which every row of these arrays starts aligned."""
    steps = (step for x in arrays if x is not None for step in (address(x), *x.strides[:-1]))
    return math.gcd(ALIGNMENT, *steps)


def row_stride(x: Array | None) -> int:
    """The elements from one row of a matrix to the next; 0 for None."""
    return 0 if x is None else int(x.strides[0] // x.itemsize)
