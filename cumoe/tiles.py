"""The shapes of the GEMM's tiles, and the choice among them. Nothing here touches a GPU."""

from dataclasses import dataclass

from .formats import ceil_div

STEP_BYTES = 128
"""The part of K in one stage of the pipeline."""

HALF_ROWS = 128
"""A tile has two halves of this many weight rows."""


@dataclass(frozen=True)
class Tile:
    """
    Attributes:
        rows: The most token rows in a tile. Narrower loops run those with fewer.
        stages: The depth of the pipeline.
        cluster: The blocks that share each load of weights.
        resident: The blocks that fit on an SM. With two, the next GEMM loads while this one ends.
        max_splits: The most blocks that may share one tile's K.
    """

    rows: int
    stages: int
    cluster: int
    resident: int
    max_splits: int

    @property
    def box_rows(self) -> int:
        """The token rows in one TMA load."""
        return min(self.rows, 32)

    def shared_bytes(self, scaled: bool) -> int:
        """Room for `struct Shared` in kernels_cu/gemm/pipeline.cuh, which checks it."""
        ring = self.stages * (2 * HALF_ROWS + self.rows) * STEP_BYTES
        staging = min(self.rows, 64) * 256
        scales = (16 if scaled else 1) * (self.rows + 4) * 4
        return ring + staging + scales + 640

    def most_pieces(self, rows: int, experts: int) -> int:
        """The most tiles' worth of rows that any division of `rows` among the experts makes."""
        return ceil_div(rows, self.rows) + min(experts, rows)


DECODE = Tile(rows=16, stages=3, cluster=1, resident=2, max_splits=8)
WIDE = Tile(rows=128, stages=4, cluster=2, resident=1, max_splits=4)
WIDE_ROW_SCALES = Tile(rows=96, stages=4, cluster=2, resident=1, max_splits=4)


@dataclass(frozen=True)
class Problem:
    """What the host knows of a GEMM.

    Attributes:
        rows: The most rows that all experts have together.
        most_rows: The most that one expert is expected to have.
        row_scales: The weights' scales differ within 128 rows, which takes more registers.
    """

    experts: int
    rows: int
    most_rows: int
    row_scales: bool = False


def choose_tile(problem: Problem) -> Tile:
    """Any tile gives the right result for any routing; this one should give it soonest."""
    if problem.most_rows <= DECODE.rows or problem.rows <= 4 * problem.experts:
        return DECODE
    return WIDE_ROW_SCALES if problem.row_scales else WIDE
