"""The shapes of the GEMM's tiles, and the choice among them. Nothing here touches a GPU."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...base.dtypes import BF16, E2M1, E4M3, E5M2, FP32, INT8, UINT4, DType
from ...base.limits import ceil_div
from ...packing.scales import Scaling
from ...runtime.architecture import Gpu

HALF_ROWS = 128
"""A tile has two halves of this many weight rows."""

UNIT_FEATURES = 16
"""A thin tile with no gate takes so many at a time."""

WHOLE_ROW = 2**30
"""The columns of a scale's group, where it spans K."""

_MAX_STAGES = 8
_MAX_DEPTH = 16
_LARGEST_CLUSTER = 8
_GANG_BYTES = 1024
"""In a shorter row of weights, a gang of warps would leave some idle."""


class Operands(NamedTuple):
    """The types of a GEMM's two sides: see kernels_cu/gemm/params.cuh."""

    weight: DType
    scaling: Scaling = Scaling.NONE
    scale: DType = FP32
    group: int = WHOLE_ROW
    zero: DType | None = None
    factors: bool = False
    token: DType = BF16
    token_groups: bool = False
    rounded: DType | None = None

    @property
    def weight_bits(self) -> int:
        return 4 if self.weight in (UINT4, E2M1) else 8 * self.weight.itemsize

    @property
    def weight_bytes(self) -> int:
        """Of one row in one step along K."""
        return 64 if self.weight_bits < 8 * self.token.itemsize else 128

    @property
    def step_columns(self) -> int:
        return self.weight_bytes * 8 // self.weight_bits

    @property
    def multiplied(self) -> DType:
        """The type of the tokens, once a thin tile has rounded them."""
        return self.token if self.rounded is None else self.rounded

    @property
    def plain_fp8(self) -> bool:
        """FP8 on both sides, with no scale for each row and step."""
        return {self.token, self.weight} <= {E4M3, E5M2} and self.scaling != Scaling.TABLE

    def promoted(self, gpu: Gpu) -> bool:
        """Whether products leave the tensor core after each step, to be scaled and added.

        Those of FP8 do, since its accumulator keeps only about 14 bits, unless the weights have
        4 bits, which take enough registers and instructions to decode. Those of INT8 do if their
        scales change along K.
        """
        if self.multiplied.itemsize == 2:
            return False
        whole = self.weight_bits == 4 or (self.multiplied == INT8 and self.scaling == Scaling.NONE)
        return not (whole and gpu.hopper) or self.token_groups


class Tile(NamedTuple):
    """
    Attributes:
        rows: The most token rows in a tile. Narrower loops run those with fewer.
        cluster: The blocks that share each load of weights.
        max_splits: The most blocks that may share one tile's K.
        team: The blocks that share every tile's K, in place of such splits.
        invariant: Each sum is added in one order, that of every such tile with the same team.
    """

    rows: int
    cluster: int = 1
    max_splits: int = 4
    team: int = 1
    invariant: bool = False

    @property
    def thin(self) -> bool:
        return self.rows <= THIN_ROWS

    @property
    def box_rows(self) -> int:
        """The token rows in one TMA load."""
        return 8 if self.rows <= 32 else math.gcd(self.rows, 32)

    def jobs(self, matrices: int, rows: int, features: int) -> int:
        """The tiles of a batch, or the units of a thin one."""
        width = UNIT_FEATURES if self.thin else 2 * HALF_ROWS
        return matrices * ceil_div(rows, self.rows) * ceil_div(features, width)

    def most_pieces(self, rows: int, experts: int) -> int:
        """The most tiles' worth of rows that any division of `rows` among the experts makes."""
        return ceil_div(rows, self.rows) + min(experts, rows)


THIN_ROWS = 16
"""Tiles of so many rows or fewer are for kernels_cu/gemv/gemv.cu, and all others for gemm.cu."""

FEW_ROWS = 4
"""The most in a thin tile, unless it has a team."""

NARROW = Tile(rows=32, max_splits=8)


class Pipeline(NamedTuple):
    """How a block spends its shared memory."""

    stages: int
    staging_rows: int
    shared_bytes: int


@cache
def pipeline(tile: Tile, operands: Operands, gpu: Gpu) -> Pipeline:
    """The deepest that fits. It sizes `Shared` in kernels_cu/gemm/pipeline.cuh, which checks."""
    columns = operands.step_columns
    table = 2 * HALF_ROWS * max(columns // operands.group, 1)
    stage = 2 * HALF_ROWS * operands.weight_bytes + tile.rows * columns * operands.token.itemsize
    tabled = operands.scaling == Scaling.TABLE
    stage += table * operands.scale.itemsize if tabled else 0
    stage += 16 if operands.zero is None else table * operands.zero.itemsize
    staging_rows = 64 if gpu.hopper and 64 <= tile.rows <= 128 and tile.team == 1 else 32
    share_rows = 8 * ceil_div(tile.rows, 8 * tile.team)
    inbox = max((tile.team - 1) * share_rows * 2 * HALF_ROWS * 4, 16)
    token_slot = 4 * (tile.rows + 4 if operands.token.itemsize == 1 else 1)
    slots = 16 * (token_slot + (0 if tabled else 16))
    queue_and_barriers = 1072
    factors_and_biases = 2 * 2 * HALF_ROWS * 4
    fixed = staging_rows * 256 + inbox + slots + factors_and_biases + queue_and_barriers
    # With so few steps that are slow to decode, a deeper queue only delays the first.
    most = 4 if tile.team > 1 and operands.weight_bytes == 64 else _MAX_STAGES
    stages = min((gpu.shared_bytes - fixed) // stage, most)
    return Pipeline(stages, staging_rows, fixed + stages * stage)


def fetched_bytes(tile: Tile, operands: Operands) -> int:
    """How much of the weights L2 fetches at a time. Under 128 wastes a fifth of the bandwidth.

    Past the end of a row's step, that fetches the next, which outputs may evict before its use. It
    pays only in a wide tile of 8-bit operands. A step of tiled 4-bit weights is longer than either.
    """
    is_wide = operands.weight_bits == 8 and operands.weight_bytes == 128 and tile.rows > 64
    return 256 if is_wide or operands.weight_bits == 4 else 128


class ThinPipeline(NamedTuple):
    """The same for kernels_cu/gemv/gemv.cu. Its tokens come after `fixed_bytes`."""

    rows: int
    warps: int
    rings: int
    gang: int
    depth: int
    units: int
    step_columns: int
    fixed_bytes: int

    def shared_bytes(self, tile: Tile, columns: int) -> int:
        """It sizes `StagedTokens` in kernels_cu/gemv/tokens.cuh."""
        steps = ceil_div(ceil_div(columns, self.step_columns), tile.team)
        spans = ceil_div(steps * self.step_columns, 256)
        return self.fixed_bytes + spans * 2 * self.rows * 4 + tile.rows * (spans * 512 + 16)


def thin_pipeline(tile: Tile, operands: Operands, k: int, gpu: Gpu) -> ThinPipeline:
    """The rings take about a third of the memory, so that the next kernel's fit beside them."""
    rows = max(1 << (tile.rows - 1).bit_length(), FEW_ROWS)
    warps, step = (16, 1024) if operands.weight_bits == 4 else (8, 2048)
    gang = 4 if operands.weight_bits > 4 and k * operands.weight_bits >= 8 * _GANG_BYTES else 1
    units, part = 32 // min(gang, 3), 3
    if tile.invariant:  # A unit has one warp. If that decodes little, it needs a deeper ring.
        gang, units = 1, 64
        warps = warps if operands.weight_bits == 4 else 4
    elif operands.weight_bits == 4 and gpu.hopper:  # Slow decoding drains a ring after each job.
        units, part = 64, 4
    rings = 1 if tile.invariant and tile.team > 1 else warps
    columns = step // 2 // operands.weight_bits
    table = 16 * max(columns // operands.group, 1)
    step += table * operands.scale.itemsize if operands.scaling == Scaling.TABLE else 16
    step += 16 if operands.zero is None else table * operands.zero.itemsize
    depth = min(max(gpu.shared_bytes // part // (rings * step), 2), _MAX_DEPTH)
    units = 1 if tile.team > 1 else units
    inbox = tile.team * rows * 64 + 16
    sums_and_amaxes = (units * gang + warps) * rows * 64 + rows * warps * 4
    fixed = rings * depth * step + sums_and_amaxes + inbox
    return ThinPipeline(rows, warps, rings, gang, depth, units, columns, fixed)


def _fits_thinly(tile: Tile, operands: Operands, columns: int, gpu: Gpu) -> bool:
    shared = thin_pipeline(tile, operands, columns, gpu).shared_bytes(tile, columns)
    return columns % 32 == 0 and shared <= gpu.shared_bytes


class Problem(NamedTuple):
    """What the host knows of the GEMMs that share a tile list.

    Attributes:
        rows: The most rows that all experts have together.
        most_rows: The most that one expert is expected to have.
        thin: The rows of a thin tile, or 0 for any other.
        invariant: Whether a row's bits must not depend on the other rows.
    """

    experts: int
    rows: int
    most_rows: int
    gemms: tuple[Operands, ...]
    thin: int = 0
    invariant: bool = False


def thin_rows(most_rows: int, invariant: bool, gpu: Gpu, *gemms: tuple[Operands, int]) -> int:
    """The rows of a thin tile for these weights and their K, if one fits and is the fastest."""
    tile = Tile(most_rows, invariant=invariant)
    fits = most_rows <= FEW_ROWS and all(_fits_thinly(tile, *gemm, gpu) for gemm in gemms)
    return most_rows if fits else 0


def choose_tile(problem: Problem, gpu: Gpu) -> Tile:
    """Any tile gives the right result for any routing; this one should give it soonest."""
    if problem.thin:
        tile = Tile(problem.thin)
    elif problem.most_rows <= NARROW.rows or problem.rows <= NARROW.rows // 2 * problem.experts:
        tile = NARROW
    else:
        tile = min((widest_tile(each, gpu) for each in problem.gemms), key=lambda t: t.rows)
    return tile._replace(invariant=problem.invariant)


def teamed_tile(
    operands: Operands, batch: tuple[int, int, int, int], gpu: Gpu, clusters: Callable[[int], int]
) -> Tile | None:
    """For a batch that fills a Hopper GPU only if clusters share its K, if that is what it is.

    Each tile serves one range of M, and of the matrices' number, as `warm_up` requires.

    Args:
        batch: The matrices, and the M, N and K of each.
        clusters: How many clusters of a size the GPU runs at once.
    """
    count, rows, features, columns = batch
    sizes = range(min(_LARGEST_CLUSTER, columns // operands.step_columns // 2), 1, -1)
    if rows <= THIN_ROWS and operands.token.itemsize == 2:
        units = Tile(rows).jobs(count, rows, features)
        for tile in (Tile(rows, team=size) for size in sizes if units <= clusters(size)):
            if _fits_thinly(tile, operands, columns, gpu):
                return tile

    width = NARROW.rows if rows <= NARROW.rows else 2 * NARROW.rows
    jobs = Tile(width).jobs(count, rows, features)
    for tile in (Tile(width, team=size) for size in sizes if jobs <= clusters(size)):
        # TMA reads rows faster than a thin tile, if half the SMs take part and need not decode.
        beats_thin = operands.weight_bits > 4 and jobs * tile.team >= clusters(2)
        if pipeline(tile, operands, gpu).stages >= 3 and (rows > FEW_ROWS or beats_thin):
            return tile
    return None


def invariant_team(operands: Operands, rows: int, shape: tuple[int, int], gpu: Gpu) -> Tile | None:
    """For one matrix as narrow as a router's, whose few tiles would leave a Hopper GPU idle.

    The team depends on its `shape`, N and K, alone. So it serves any rows with the same bits.
    """
    features, columns = shape
    if features > 8 * HALF_ROWS or operands.weight_bits < 16:
        return None
    for size in range(min(_LARGEST_CLUSTER, columns // operands.step_columns // 8), 1, -1):
        wide = Tile(2 * NARROW.rows, team=size, invariant=True)
        if pipeline(wide, operands, gpu).stages >= 3:
            thin = wide._replace(rows=rows)
            if thin.thin and _fits_thinly(thin, operands, columns, gpu):
                return thin
            return wide if rows > NARROW.rows else wide._replace(rows=NARROW.rows)
    return None


@cache
def widest_tile(operands: Operands, gpu: Gpu) -> Tile:
    """Registers bound the rows, and so does room for two stages."""
    if gpu.hopper and operands.weight_bytes == 128:
        roomy = operands.plain_fp8 or not operands.promoted(gpu)
        return Tile(rows=128 if roomy else 96, cluster=2)
    if gpu.hopper:  # Decoding costs the same for any rows, and leaves little to gain by multicast.
        return Tile(96 if operands.promoted(gpu) else 160 if operands.token.itemsize == 1 else 144)
    if operands.token_groups and operands.scaling == Scaling.TABLE:
        return NARROW
    if operands.weight_bits == 16:  # At 80 rows the GPUs with 99 KB of shared memory spill.
        return Tile(80 if gpu.shared_bytes > 99 * 1024 else 64)
    tile = Tile(48 if operands.promoted(gpu) else 64)
    return tile if pipeline(tile, operands, gpu).stages >= 2 else NARROW
