"""Cutting matrices into one tile for each CTA: see kernels_cu/rowwise/cta_tile.cuh."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from ...base.limits import ceil_div, round_up
from ...runtime.sources import struct
from .strips import STRIP_COLUMNS, countable, divisor

Block = tuple[int | None, int | None]

MAX_THREADS = 1024
LANE_COLUMNS = STRIP_COLUMNS // 32

_NARROW_STRIP = 128
"""Tall blocks of up to four such strips put four lanes on a row, and eight rows in a warp."""

_MOST_ROUNDS = 2
"""One SM reads and rereads so many rounds in about the time that two more launches take."""

_SHARED_THREADS = 512
"""Tiles that share a scale are this large, so that their atomics are few."""


class CtaTiles(NamedTuple):
    """A launch by tiles. If they are `split`, several share the scale of one block."""

    params: Any
    ctas: int
    threads: int
    strip_columns: int
    split: bool
    may_take_rounds: bool  # with some number of rows, so that this does not change the kernel


@lru_cache(4096)
def cta_tiles(shape: tuple[int, ...], block: Block) -> CtaTiles:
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
