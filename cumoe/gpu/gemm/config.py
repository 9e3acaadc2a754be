"""The shapes of the GEMM's tiles, and the choice among them. Nothing here touches a GPU.

The thresholds were tuned on an H100, and the times beside them are from there. The glossary in
docs/architecture.md has the terms.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...base.dtypes import BF16, E2M1, E4M3, E5M2, FLOATS, FP16, FP32, INT8, UINT4, DType
from ...base.limits import ceil_div
from ...formats import ELEMENTS
from ...packing.scales import Scaling
from ...runtime.architecture import Gpu

SUBTILE_ROWS = 128
"""A tile of gemm.cu has two subtiles of so many weight rows."""

PANEL_ROWS = 16
"""A panel of gemv.cu has so many weight rows."""

WHOLE_ROW = 2**30
"""The columns of a scale's group, where it spans K."""

GEMV_ROWS = 16
"""Tiles of up to so many token rows are for kernels_cu/gemv/gemv.cu, and all others for gemm.cu."""

FEW_ROWS = 4
"""The most token rows for which a GEMV is chosen, unless it has cluster split-K."""

_MAX_STAGES, _MAX_GEMV_STAGES = 8, 16
_LARGEST_CLUSTER = 8

_CODE_BITS = {element.dtype: element.bits for element in ELEMENTS.values()}

_FIT_FP16 = {FP16: (UINT4, INT8), E4M3: (UINT4, E2M1)}
"""For a type of scale, the codes whose scaled values lose nothing among FP16's subnormals."""


class Operands(NamedTuple):
    """The types of a GEMM's two sides: see `MatmulConfig` in kernels_cu/gemm/params.cuh."""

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
        return _CODE_BITS.get(self.weight, 16)

    @property
    def decoded(self) -> bool:
        """Whether the weights are narrower than the tokens."""
        return bool(self.weight_bits < 8 * self.token.itemsize)

    @property
    def weight_bytes(self) -> int:
        """Of one row in one k-block of gemm.cu."""
        return 64 if self.decoded else 128

    @property
    def block_k(self) -> int:
        """The columns of that k-block."""
        return self.weight_bytes * 8 // self.weight_bits

    @property
    def multiplied(self) -> DType:
        """The type of the tokens, once a GEMV has quantized them."""
        return self.token if self.rounded is None else self.rounded

    def promoted(self, gpu: Gpu) -> bool:
        """Whether products leave the tensor core along K, to be scaled and added.

        Those of FP8 do, since its accumulator keeps only about 14 bits. Those of INT8 do if their
        scales change along K. So do those of FP16, whose range is too short for scaled weights,
        unless the scales' own type is short enough, as it is in GPTQ, AWQ and NVFP4.
        """
        if self.multiplied == FP16 and self.scaling != Scaling.NONE:
            is_whole = self.zero is None or self.zero not in FLOATS
            return not (is_whole and self.weight in _FIT_FP16.get(self.scale, ()))
        if self.multiplied.itemsize == 2:
            return False
        whole = self.multiplied == INT8 and self.scaling == Scaling.NONE
        return not (whole and gpu.hopper) or self.token_groups


class Tile(NamedTuple):
    """
    Attributes:
        rows: The most token rows in a tile. Narrower loops run those with fewer.
        multicast: The CTAs of a cluster that share each load of weights.
        max_splits: The most CTAs that may share the K of a tile in the last wave.
        cluster_k: The CTAs of a cluster that share every tile's K, in place of such splits.
        invariant: Each sum is added in one order, that of every such tile with this `cluster_k`.
    """

    rows: int
    multicast: int = 1
    max_splits: int = 4
    cluster_k: int = 1
    invariant: bool = False

    @property
    def is_gemv(self) -> bool:
        return self.rows <= GEMV_ROWS

    @property
    def widens(self) -> bool:
        """Whether it widens 8-bit tokens to 16 bits, which suit any weights."""
        return self.is_gemv and self.cluster_k == 1 and not self.invariant

    @property
    def draws_tickets(self) -> bool:
        """Whether CTAs find their work by a counter, which has to be cleared first."""
        return not self.is_gemv and self.cluster_k == 1

    @property
    def box_rows(self) -> int:
        """The token rows in one TMA load."""
        return 8 if self.rows <= 32 else math.gcd(self.rows, 32)

    def jobs(self, matrices: int, rows: int, features: int) -> int:
        """The tiles that a batch has, or for a GEMV the panels."""
        width = PANEL_ROWS if self.is_gemv else 2 * SUBTILE_ROWS
        return matrices * ceil_div(rows, self.rows) * ceil_div(features, width)

    def most_row_blocks(self, rows: int, experts: int) -> int:
        """The most row blocks that any division of `rows` among the experts makes."""
        return ceil_div(rows, self.rows) + min(experts, rows)


NARROW = Tile(rows=32, max_splits=8)


class Pipeline(NamedTuple):
    """How a CTA of gemm.cu spends its shared memory: see `GemmConfig`."""

    stages: int
    staging_rows: int
    shared_bytes: int


@cache
def pipeline(tile: Tile, operands: Operands, gpu: Gpu) -> Pipeline:
    """The deepest that fits. It sizes `Shared` in kernels_cu/gemm/pipeline.cuh, which checks."""
    columns = operands.block_k
    table = 2 * SUBTILE_ROWS * max(columns // operands.group, 1)
    stage = 2 * SUBTILE_ROWS * operands.weight_bytes + tile.rows * columns * operands.token.itemsize
    tabled = operands.scaling == Scaling.TABLE
    stage += table * operands.scale.itemsize if tabled else 0
    stage += 16 if operands.zero is None else table * operands.zero.itemsize
    staging_rows = 64 if gpu.hopper and 64 <= tile.rows <= 128 and tile.cluster_k == 1 else 32
    finished_rows = 8 * ceil_div(tile.rows, 8 * tile.cluster_k)
    inbox = max((tile.cluster_k - 1) * finished_rows * 2 * SUBTILE_ROWS * 4, 16)
    token_scales = 4 * (tile.rows + 4 if operands.token.itemsize == 1 else 1)
    scale_rings = 16 * (token_scales + (0 if tabled else 16))
    queue_and_barriers = 1072
    factors_and_biases = 2 * 2 * SUBTILE_ROWS * 4
    fixed = staging_rows * 256 + inbox + scale_rings + factors_and_biases + queue_and_barriers
    # With so few k-blocks that are slow to decode, a deeper ring only delays the first.
    most = 4 if tile.cluster_k > 1 and operands.decoded else _MAX_STAGES
    stages = min((gpu.shared_bytes - fixed) // stage, most)
    return Pipeline(stages, staging_rows, fixed + stages * stage)


def fetched_bytes(tile: Tile, operands: Operands) -> int:
    """How much of the weights L2 fetches at a time. Under 128 wastes a fifth of the bandwidth.

    Past the end of a row's k-block, that fetches the next, which outputs may evict before its use.
    It pays only in a wide tile of 8-bit operands. A k-block of 4-bit weights, whose rows are
    interleaved, is longer than either.
    """
    is_wide = operands.weight_bits == 8 and not operands.decoded and tile.rows > 64
    return 256 if is_wide or operands.weight_bits == 4 else 128


class GemvPipeline(NamedTuple):
    """The same for gemv.cu: see `GemvConfig`. Its tokens come after `fixed_bytes`."""

    rows: int
    warps: int
    rings: int
    warps_k: int
    stages: int
    max_panels: int
    fixed_bytes: int


def _gemv_block_k(operands: Operands) -> int:
    return 64 if operands.weight_bits == 16 else 128


def gemv_pipeline(tile: Tile, operands: Operands, k: int, gpu: Gpu) -> GemvPipeline:
    """The rings take about a third of the memory, so that the next kernel's fit beside them."""
    rows, bits = max(1 << (tile.rows - 1).bit_length(), FEW_ROWS), operands.weight_bits
    warps = 16 if bits == 4 else 8
    # Four warps along K would leave some idle in a row of weights that is under 1 KB.
    warps_k = 4 if bits > 4 and k * bits >= 8 * 1024 else 1
    panels, part = 32 // min(warps_k, 3), 3
    if tile.invariant:  # A panel has one warp. If that decodes little, it needs a deeper ring.
        warps_k, panels = 1, 64
        warps = warps if bits == 4 else 4
    elif bits == 4 and gpu.hopper:  # Slow decoding drains a ring after each job.
        panels, part = 64, 4
    rings = 1 if tile.invariant and tile.cluster_k > 1 else warps
    table = PANEL_ROWS * max(_gemv_block_k(operands) // operands.group, 1)
    stage = PANEL_ROWS * _gemv_block_k(operands) * bits // 8
    stage += table * operands.scale.itemsize if operands.scaling == Scaling.TABLE else 16
    stage += 16 if operands.zero is None else table * operands.zero.itemsize
    stages = min(max(gpu.shared_bytes // part // (rings * stage), 2), _MAX_GEMV_STAGES)
    panels = 1 if tile.cluster_k > 1 else panels
    inbox = tile.cluster_k * rows * 64 + 16
    sums_and_amaxes = (panels * warps_k + warps) * rows * 64 + rows * warps * 4
    fixed = rings * stages * stage + sums_and_amaxes + inbox
    return GemvPipeline(rows, warps, rings, warps_k, stages, panels, fixed)


def gemv_shared_bytes(tile: Tile, operands: Operands, k: int, gpu: Gpu) -> int:
    """That pipeline, and then `StagedTokens` of kernels_cu/gemv/load_tokens.cuh."""
    fixed, block_k = gemv_pipeline(tile, operands, k, gpu), _gemv_block_k(operands)
    spans = ceil_div(ceil_div(ceil_div(k, block_k), tile.cluster_k) * block_k, 256)
    return fixed.fixed_bytes + spans * 2 * fixed.rows * 4 + tile.rows * (spans * 512 + 16)


class Gemm(NamedTuple):
    """The operands as gemm.cu would take them, and the N and K of each matrix of weights."""

    operands: Operands
    features: int
    columns: int


class Problem(NamedTuple):
    """What the host knows of the GEMMs that share a tile list.

    Attributes:
        rows: The most rows that all experts have together.
        most_rows: The most that one expert is expected to have.
        invariant: Whether a row's bits must not depend on the other rows.
        is_batch: Whether there is one GEMM, in which every expert has exactly `most_rows`.
        is_dense: Whether that GEMM's weights are one matrix, rather than a stack.
        needs_widening: Whether its tokens must be dequantized first, unless the tile `widens`.
    """

    experts: int
    rows: int
    most_rows: int
    gemms: tuple[Gemm, ...]
    invariant: bool = False
    is_batch: bool = False
    is_dense: bool = False
    needs_widening: bool = False


def choose_tile(problem: Problem, gpu: Gpu, clusters: Callable[[int], int]) -> Tile:
    """Any tile gives the right result for any routing; this one should give it soonest.

    Each tile serves one range of rows, and of a batch's matrices, as `warm_up` requires.

    Args:
        clusters: How many clusters of a size the GPU runs at once.
    """
    invariant = problem.invariant
    gemv = Tile(problem.most_rows, invariant=invariant)
    is_few = gemv.rows <= FEW_ROWS and all(_fits(gemv, gemm, gpu) for gemm in problem.gemms)

    # Too few tiles to fill the GPU. With cluster split-K, a BF16 router of 256 by 7168 takes 7.1 to
    # 7.9 us at 1 to 16 rows, where cuBLAS takes 8.5 to 8.8.
    if gpu.hopper and problem.is_batch and not (is_few and gemv.widens and problem.needs_widening):
        tile = _invariant_cluster(problem, gpu) if invariant else _cluster(problem, gpu, clusters)
        if tile is not None:
            return tile

    # Bound by latency. One token of a DeepSeek-V3 rank takes 26 us, and the fastest peer 40.
    if is_few:
        return gemv

    # Bound by memory, since no expert can fill a narrow tile or the average one fills half of it.
    # At 64 tokens, that rank and Qwen3-30B take 1.06 times what reading their weights does.
    if problem.most_rows <= NARROW.rows or problem.rows <= NARROW.rows // 2 * problem.experts:
        return NARROW._replace(invariant=invariant)

    # Bound by the tensor cores. Mixtral in INT4 matches cuBLAS's BF16 rate at 8,192 tokens.
    widest = (widest_tile(gemm.operands, gpu) for gemm in problem.gemms)
    return min(widest, key=lambda tile: tile.rows)._replace(invariant=invariant)


def _fits(tile: Tile, gemm: Gemm, gpu: Gpu) -> bool:
    """Whether a GEMV has room for all its tokens, or any other tile for three stages."""
    operands, _, columns = gemm
    if not tile.is_gemv:
        return pipeline(tile, operands, gpu).stages >= 3
    return columns % 32 == 0 and gemv_shared_bytes(tile, operands, columns, gpu) <= gpu.shared_bytes


def _cluster_sizes(gemm: Gemm, least_k_blocks: int) -> range:
    """Those that leave each CTA so many k-blocks, from the largest down."""
    k_blocks = gemm.columns // gemm.operands.block_k
    return range(min(_LARGEST_CLUSTER, k_blocks // least_k_blocks), 1, -1)


def _cluster(problem: Problem, gpu: Gpu, clusters: Callable[[int], int]) -> Tile | None:
    """The largest cluster split-K with which all tiles of a batch still run at once, if any."""
    (gemm,), rows = problem.gemms, problem.most_rows
    # Two row blocks share their loads by multicast, if half the SMs then take part. Without that,
    # FP8 weights of 7168 by 16384 take 10 to 20% longer at 128 rows on an H200.
    is_long = _LARGEST_CLUSTER in _cluster_sizes(gemm, 2)
    if is_long and 2 * NARROW.rows < rows <= 4 * NARROW.rows and not gemm.operands.decoded:
        for size in range(_LARGEST_CLUSTER // 2, 1, -1):
            tile = Tile(2 * NARROW.rows, multicast=2, cluster_k=size)
            jobs = tile.jobs(problem.experts, rows, gemm.features)
            if jobs <= 2 * clusters(2 * size) and jobs * size >= clusters(2):
                return tile
    widths = [rows] if rows <= GEMV_ROWS and gemm.operands.token.itemsize == 2 else []
    for width in *widths, NARROW.rows if rows <= NARROW.rows else 2 * NARROW.rows:
        for size in _cluster_sizes(gemm, 2):
            tile = Tile(width, cluster_k=size)
            jobs = tile.jobs(problem.experts, rows, gemm.features)
            if jobs > clusters(size) or not _fits(tile, gemm, gpu):
                continue
            # TMA reads rows faster than a GEMV does, if half the SMs take part and need not decode.
            beats_gemv = gemm.operands.weight_bits > 4 and jobs * size >= clusters(2)
            if tile.is_gemv or rows > FEW_ROWS or beats_gemv:
                return tile
    return None


def _invariant_cluster(problem: Problem, gpu: Gpu) -> Tile | None:
    """Cluster split-K for one matrix as narrow as a router's, which would fill only a few SMs.

    The cluster's size depends on K alone, so it serves any rows with the same bits.
    """
    (gemm,), rows = problem.gemms, problem.rows
    if not problem.is_dense or gemm.features > 8 * SUBTILE_ROWS or gemm.operands.weight_bits < 16:
        return None
    for size in _cluster_sizes(gemm, 8):
        if _fits(wide := Tile(2 * NARROW.rows, cluster_k=size, invariant=True), gemm, gpu):
            if rows <= GEMV_ROWS and _fits(gemv := wide._replace(rows=rows), gemm, gpu):
                return gemv
            return wide if rows > NARROW.rows else wide._replace(rows=NARROW.rows)
    return None


@cache
def widest_tile(operands: Operands, gpu: Gpu) -> Tile:
    """Registers bound the rows, and so does room for two stages.

    Promotion needs registers for the products beside the accumulators. The unswapped loop for FP8
    with block scales needs fewer of them for scales, and so has room for a full tile.
    """
    promoted, tabled = operands.promoted(gpu), operands.scaling == Scaling.TABLE
    if gpu.hopper and not operands.decoded:
        is_plain_fp8 = operands.token in (E4M3, E5M2) and not tabled
        return Tile(96 if promoted and not is_plain_fp8 else 128, multicast=2)
    if gpu.hopper and operands.token.itemsize == 1 and not operands.token_groups:
        # Promoted in parts. At 8,192 tokens Mixtral takes 5.85 ms on an H200, and 6.54 at 96 rows.
        # MXFP4's loop has its small groups too, and at 144 rows some compilers make it spill.
        return Tile(128) if operands.weight == E2M1 else Tile(144, multicast=2)
    if gpu.hopper:  # Decoding costs the same for any rows, and leaves little to gain by multicast.
        return Tile(96 if promoted else 144)
    is_intricate = operands.group < operands.block_k or operands.zero is not None
    if (operands.token_groups and tabled) or (promoted and operands.token == FP16 and is_intricate):
        return NARROW
    if operands.weight_bits == 16:  # At 80 rows, the GPUs with 99 KB of shared memory spill.
        return Tile(80 if gpu.shared_bytes > 99 * 1024 else 64)
    tile = Tile(48 if promoted else 64)
    return tile if pipeline(tile, operands, gpu).stages >= 2 else NARROW
