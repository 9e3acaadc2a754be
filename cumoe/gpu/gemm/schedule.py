"""How the CTAs of a GEMM find their work: the host's side of `Schedule` in gemm/params.cuh."""

from enum import IntEnum
from typing import Any, NamedTuple

from ...base.dtypes import FP32, INT32
from ...interop.core.dlpack import Array
from ...runtime import device
from ...runtime.builder import buffer, current_gpu
from ...runtime.sources import struct
from ..ids import Ids
from ..workspace import integers
from .config import LONG_K_BLOCKS, SUBTILE_ROWS, Tile


class Dependency(IntEnum):
    """What a GEMM needs of the kernel before it: see kernels_cu/gemm/params.cuh."""

    ON_ALL = 0
    ON_TOKENS = 1
    ON_ROWS = 2
    ON_NOTHING = 3


class Planless(NamedTuple):
    """For the two GEMMs of a layer that has no plan.

    Attributes:
        rows: Where the first leaves each slot's row.
        loading: A word for each CTA: see kernels_cu/gemv/prefetch_delay.cuh.
    """

    ids: Ids
    rows: Array
    loading: Array


class Schedule:
    """What one or more GEMMs over the same `rows`, launched in turn, have in common.

    Attributes:
        ctas: The size of their grid.
        tile_list: The `TileList` that a kernel must build before the first of them, if any.
        planless: What a GEMV reads in place of that list, if anything.
        first_bytes: The shared memory that the first of those GEMVs takes.
    """

    def __init__(self, tile: Tile, rows: int) -> None:
        self.gpu, self.tile, self.rows = current_gpu(), tile, rows
        places = tile.ctas_per_sm * device.multiprocessors(device.current())
        self.ctas = places // tile.multicast * tile.multicast
        self.tile_list: Any = None
        self.planless: Planless | None = None
        self.first_bytes = 0
        self._params = struct("Schedule")(max_splits=1 if tile.invariant else tile.max_splits)

    def as_batched(self, experts: int, features: int) -> "Schedule":
        """Let each expert have the same rows, by so many rows of weights. That needs no list."""
        self._params.experts, self._params.rows = experts, self.rows // experts
        if self.tile.cluster_k > 1:
            self.ctas = self.tile.cluster_k * self.tile.jobs(experts, self._params.rows, features)
        return self

    def with_list(self, experts: int, gemms: int = 1, first_tiles: int = 0) -> "Schedule":
        """Set aside the list, and what so many GEMMs need to draw tickets and to split tiles.

        Args:
            first_tiles: Those of a row block in the first GEMM, if it is to count them as they are
                finished: see kernels_cu/gemm/handoff.cuh.
        """
        tile, params = self.tile, self._params
        params.capacity = tile.most_row_blocks(self.rows, experts)
        params.l2_groups, params.row_blocks = integers(params.capacity, 4), integers(1)
        counters = tile.draws_tickets * gemms * (1 + self.ctas)
        cleared = integers(counters + (params.capacity if first_tiles else 0))
        if tile.draws_tickets:
            params.counters, params.first_tiles = cleared, first_tiles
        if first_tiles:
            params.finished = cleared[counters:]
        self.tile_list = struct("TileList")(
            params.l2_groups, params.row_blocks, cleared, cleared.size, tile.rows, params.capacity
        )
        return self

    def params(self, dependency: Dependency, k_blocks: int) -> Any:
        """The kernel's `Schedule` for the next GEMM, which gets counters of its own."""
        params = self._params
        may_split = params.counters and k_blocks >= LONG_K_BLOCKS
        if may_split and (not params.partials or dependency == Dependency.ON_ROWS):
            params.partials = buffer((self.ctas, self.tile.rows, 2 * SUBTILE_ROWS), FP32)
        own = type(params).from_buffer_copy(params)
        own.dependency = dependency
        if params.counters:
            params.counters += (1 + self.ctas) * INT32.itemsize
        return own
