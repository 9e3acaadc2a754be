"""The operands and tiles of a GEMM, and the shared memory that they take.

Nothing here touches a GPU. The glossary in docs/architecture.md has the terms.
"""

import math
from functools import cache
from typing import NamedTuple

from ...base.dtypes import BF16, E2M1, E4M3, FLOATS, FP16, FP32, INT8, UINT4, DType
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

GUEST_WARPS = 8
"""In a layer's second GEMV. They take issue slots from the first, but four would end too late."""

RESERVED_BYTES = 1024
"""The shared memory that CUDA keeps for itself in each CTA."""

_MAX_STAGES, _MAX_GEMV_STAGES = 8, 16

LONG_K_BLOCKS = 12
"""With fewer k-blocks, gemm.cu never splits a tile, and its scheduler has no time to count them."""

_SHORT_K = 512
"""Up to so many columns, a GEMV's job must have many panels to be worth its setting up."""

_JOB_BYTES = 2**20
"""The weights that a GEMV's job should have room for, since the rings drain after each job."""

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
    quantized_to: DType | None = None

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
        return self.token if self.quantized_to is None else self.quantized_to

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
        ctas_per_sm: How many share an SM, each with its part of the registers and shared memory.
    """

    rows: int
    multicast: int = 1
    max_splits: int = 4
    cluster_k: int = 1
    invariant: bool = False
    ctas_per_sm: int = 1

    @property
    def is_gemv(self) -> bool:
        return self.rows <= GEMV_ROWS

    @property
    def widens(self) -> bool:
        """Whether it widens 8-bit tokens to 16 bits, which suit any weights."""
        return self.rows <= FEW_ROWS and not self.invariant

    @property
    def draws_tickets(self) -> bool:
        """Whether CTAs find their work by a counter, which has to be cleared first."""
        return not self.is_gemv and self.cluster_k == 1

    @property
    def box_rows(self) -> int:
        """The token rows in one TMA load."""
        return 8 if self.rows <= 32 else math.gcd(self.rows, 32)

    def jobs(self, matrices: int, rows: int, features: int) -> int:
        """The tiles that a dense or batched product has, or for a GEMV the panels."""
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
    is_roomy = gpu.hopper and tile.cluster_k == tile.ctas_per_sm == 1
    staging_rows = 64 if is_roomy and 64 <= tile.rows <= 128 else 32
    finished_rows = 8 * ceil_div(tile.rows, 8 * tile.cluster_k)
    inbox = max((tile.cluster_k - 1) * finished_rows * 2 * SUBTILE_ROWS * 4, 16)
    token_scales = 4 * (tile.rows + 4 if operands.token.itemsize == 1 else 1)
    scale_rings = 16 * (token_scales + (0 if tabled else 16))
    queue_and_barriers = 1344
    factors_and_biases = 2 * 4 * ((SUBTILE_ROWS if operands.factors else 2) + SUBTILE_ROWS)
    fixed = staging_rows * 256 + inbox + scale_rings + factors_and_biases + queue_and_barriers
    # With so few k-blocks that are slow to decode, a deeper ring only delays the first.
    most = 4 if tile.cluster_k > 1 and operands.decoded else _MAX_STAGES
    room = (gpu.shared_bytes + RESERVED_BYTES) // tile.ctas_per_sm - RESERVED_BYTES
    stages = min((room - fixed) // stage, most)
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
    prefetched: int
    max_panels: int
    fixed_bytes: int


def _gemv_block_k(operands: Operands) -> int:
    return 64 if operands.weight_bits == 16 else 128


def gemv_pipeline(
    tile: Tile, operands: Operands, k: int, gpu: Gpu, biased: bool = True, guest_warps: int = 0
) -> GemvPipeline:
    """The rings take about a third of the memory, so that the next kernel's fit beside them.

    A guest of another product's launch is told how many warps it has.
    """
    rows, bits = max(1 << (tile.rows - 1).bit_length(), FEW_ROWS), operands.weight_bits
    warps = guest_warps or (16 if bits == 4 else 8)
    # Four warps along K would leave some idle in a row of weights that is under 1 KB.
    warps_k = 4 if bits > 4 and k * bits >= 8 * 1024 else 1
    panels, part = 32 // min(warps_k, 3), 3
    if tile.invariant:  # A panel has one warp. If that decodes little, it needs a deeper ring.
        warps_k, panels = 1, 64
        warps = warps if bits == 4 else 4
    elif guest_warps:  # It has few panels for each CTA, and leaves room for the other CTAs.
        panels, part = 32 // warps, 4 if k <= 4096 else 6
    elif k <= _SHORT_K and gpu.hopper and tile.widens and warps_k == 1:
        panels, part = 128, 5 if bits == 4 else 4  # or a job would end as soon as it began
    elif bits == 4 and gpu.hopper:  # Slow decoding drains a ring after each job.
        panels, part = 64, 4
    elif gpu.hopper and tile.widens:
        panels = max(min(_JOB_BYTES // (PANEL_ROWS * k * bits // 8), 32) // 8 * 8, panels)
    rings = 1 if tile.invariant and tile.cluster_k > 1 else warps
    table = PANEL_ROWS * max(_gemv_block_k(operands) // operands.group, 1)
    stage = PANEL_ROWS * _gemv_block_k(operands) * bits // 8
    stage += table * operands.scale.itemsize if operands.scaling == Scaling.TABLE else 16
    stage += 16 if operands.zero is None else table * operands.zero.itemsize
    stages = min(gpu.shared_bytes // part // (rings * stage), _MAX_GEMV_STAGES)
    if tile.cluster_k > 1:  # A CTA has one job, of one panel, which may not fill so many stages.
        k_blocks = ceil_div(k, _gemv_block_k(operands) * tile.cluster_k)
        panels, stages = 1, min(stages, ceil_div(k_blocks, rings))
    stages = max(stages, 2)
    inbox = tile.cluster_k * rows * 64 + 16
    sums_and_amaxes = (panels * warps_k + warps) * rows * 64 + rows * warps * 4
    factors_and_biases = sum(64 * panels if has else 16 for has in (operands.factors, biased))
    fixed = rings * stages * stage + sums_and_amaxes + factors_and_biases + inbox
    prefetched = _MAX_GEMV_STAGES if guest_warps else stages
    return GemvPipeline(rows, warps, rings, warps_k, stages, prefetched, panels, fixed)


def gemv_shared_bytes(tile: Tile, operands: Operands, k: int, pipeline: GemvPipeline) -> int:
    """That pipeline, and then `StagedTokens` of kernels_cu/gemv/load_tokens.cuh."""
    unit = 128 if operands.multiplied.itemsize == 1 else _gemv_block_k(operands)
    strips = ceil_div(ceil_div(ceil_div(k, unit), tile.cluster_k) * unit, 256)
    return pipeline.fixed_bytes + strips * 2 * pipeline.rows * 4 + tile.rows * (strips * 512 + 16)


class Gemm(NamedTuple):
    """The operands as gemm.cu would take them, and the N and K of an expert's weights."""

    operands: Operands
    features: int
    columns: int
