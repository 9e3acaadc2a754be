"""How the row-wise kernels divide arrays: into a strip for each warp, or a tile for each CTA.

See strip.cuh and cta_tile.cuh in kernels_cu/rowwise.
"""

import math
from typing import Any, NamedTuple

from ...base.limits import ALIGNMENT, MAX_ROWS, ceil_div, round_up
from ...formats import Format
from ...interop.core.dlpack import Array
from ...interop.core.spans import address
from ...runtime.sources import struct

STRIP_COLUMNS = 1024
THREADS = 256
MAX_THREADS = 1024
LANE_COLUMNS = STRIP_COLUMNS // 32

_NARROW_STRIP = 128
"""Tall blocks of up to four such strips put four lanes on a row, and eight rows in a warp."""

_MOST_ROUNDS = 2
"""One SM reads and rereads so many rounds in about the time that two more launches take."""

_SHARED_THREADS = 512
"""Tiles that share a scale are this large, so that their atomics are few."""


def matrices(x: Array) -> Any:
    """The `Matrices` of a stacked array."""
    return struct("Matrices")(x, *(0, *x.strides)[-3:])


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


class CtaTiles(NamedTuple):
    """A launch by tiles. If they are `split`, several share the scale of one block."""

    params: Any
    ctas: int
    threads: int
    strip_columns: int
    split: bool
    may_take_rounds: bool  # with some number of rows, so that this does not change the kernel


def cta_tiles(shape: tuple[int, ...], block: tuple[int | None, int | None]) -> CtaTiles:
    """A tile for each block, unless the blocks span all rows and are large."""
    *leading, height, width = shape
    rows, columns = block[0] or max(height, 1), max(min(block[1] or width, width), 1)
    is_narrow = block[0] != 1 and columns <= 4 * _NARROW_STRIP
    strip = _NARROW_STRIP if is_narrow else STRIP_COLUMNS

    def threads_for(rows: int) -> int:
        return rows * ceil_div(columns, strip) * strip // LANE_COLUMNS

    may_take_rounds = block[0] is None or threads_for(rows) > MAX_THREADS
    if split := block[0] is None and threads_for(rows) > _MOST_ROUNDS * MAX_THREADS:
        if block[1] is None:
            columns = min(columns, MAX_THREADS * LANE_COLUMNS)
        rows = max(_SHARED_THREADS // threads_for(1), 1)
    rows = min(rows, max(height, 1))

    # A whole axis has its one scale even where it is empty.
    down = max(ceil_div(height, rows), block[0] is None)
    across = max(ceil_div(width, columns), block[1] is None)
    rounds = ceil_div(threads_for(rows), MAX_THREADS)
    params = struct("CtaTiling")(
        matrix_rows=height,
        rows=rows,
        columns=columns,
        down=divisor(down),
        across=divisor(across),
        strips=divisor(ceil_div(columns, strip)),
        rounds=rounds,
        split=split,
        rows_own_scales=block[0] == 1,
    )
    count = countable(math.prod(leading) * down * across, shape)
    threads = round_up(ceil_div(threads_for(rows), rounds), 32)
    return CtaTiles(params, count, threads, strip, split, may_take_rounds)
