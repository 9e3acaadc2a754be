"""The choice of a tile, from the problem and the GPU alone. Nothing here touches a GPU.

The times beside the thresholds are from an H100, unless they name another card.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ...base.dtypes import E2M1, E4M3, E5M2, FP16
from ...base.limits import round_up
from ...packing.scales import Scaling
from ...runtime.architecture import Gpu
from .config import (
    FEW_ROWS,
    GEMV_ROWS,
    LONG_K_BLOCKS,
    NARROW,
    SUBTILE_ROWS,
    Gemm,
    Operands,
    Tile,
    gemv_pipeline,
    gemv_shared_bytes,
    pipeline,
)

_LARGEST_CLUSTER = 8

_STREAMED_BYTES = 112 * 2**20
"""From so many bytes of plain weights, TMA's faster reading makes up for the launch of a plan."""


class Problem(NamedTuple):
    """What the host knows of the GEMMs that share a tile list.

    Attributes:
        rows: The most rows that all experts have together.
        most_rows: The most that one expert is expected to have.
        invariant: Whether a row's bits must not depend on the other rows.
        is_batched: Whether there is one GEMM, in which every expert has exactly `most_rows`.
        is_dense: Whether that GEMM's weights are one matrix, rather than a stack.
        favours_gemv: Whether a tile that `widens` would save a pass over the tokens.
    """

    experts: int
    rows: int
    most_rows: int
    gemms: tuple[Gemm, ...]
    invariant: bool = False
    is_batched: bool = False
    is_dense: bool = False
    favours_gemv: bool = False


def choose_tile(problem: Problem, gpu: Gpu, clusters: Callable[[int], int]) -> Tile:
    """Any tile gives the right result for any routing; this one should give it soonest.

    Each tile serves one range of rows, and of batched matrices, as `warm_up` requires.

    Args:
        clusters: How many clusters of a size the GPU runs at once.
    """
    invariant = problem.invariant
    gemv = Tile(problem.most_rows, invariant=invariant)
    is_few = gemv.rows <= FEW_ROWS and all(_fits(gemv, gemm, gpu) for gemm in problem.gemms)

    # Too few tiles to fill the GPU. With cluster split-K, a BF16 router of 256 by 7168 takes 7.1 to
    # 7.9 us at 1 to 16 rows, where cuBLAS takes 8.5 to 8.8.
    if gpu.hopper and problem.is_batched:
        tile = _invariant_cluster(problem, gpu) if invariant else _cluster(problem, gpu, clusters)
        if tile is not None:
            return tile

    # Bound by latency. One token of a DeepSeek-V3 rank takes 26 us, and the fastest peer 40.
    if is_few and not _is_streamed(problem, gpu):
        return gemv

    # Bound by memory, since no expert can fill a narrow tile or the average one fills half of it.
    # At 64 tokens, that rank and Qwen3-30B take 1.06 times what reading their weights does.
    average = problem.rows / problem.experts
    is_narrow = problem.most_rows <= NARROW.rows or average <= NARROW.rows // 2

    # Decoded weights are bound by latency there, and somewhat beyond. With two CTAs on each SM, a
    # DeepSeek-V4 rank takes 280 us at 128 tokens on an H200, and 319 with one. The gain ends as
    # experts outgrow the tile. The short pair gains 6% there at an average of 24 rows, and loses
    # 13% at 32. On GPT-OSS the long pair gains 6% at 32 and 2% at 40, and loses 15% at 48.
    short, long = (Tile(rows, 1, 8, invariant=invariant, ctas_per_sm=2) for rows in (32, 48))
    for pair, suits in (short, is_narrow), (long, average <= 32), (short, average <= 24):
        gains = suits and any(map(_leaves_gaps, problem.gemms))
        if gains and all(_shares_sm(pair, gemm, gpu) for gemm in problem.gemms):
            return pair
    if is_narrow:
        return NARROW._replace(invariant=invariant)

    # Still bound by memory, and short tiles are quicker without a cluster. On an H200, 512 experts
    # of I = 128 take 149 us at 1,024 tokens, and 169 in the widest tile.
    is_plain = gpu.hopper and not any(gemm.operands.decoded for gemm in problem.gemms)
    if is_plain and average <= NARROW.rows and any(map(_is_short, problem.gemms)):
        return Tile(2 * NARROW.rows, invariant=invariant)

    # Bound by the tensor cores. Mixtral in INT4 matches cuBLAS's BF16 rate at 8,192 tokens.
    widest = min((widest_tile(gemm.operands, gpu) for gemm in problem.gemms), key=lambda t: t.rows)
    if widest == Tile(SUBTILE_ROWS, multicast=2) and _gains_by_halving(widest, problem, clusters):
        widest = widest._replace(rows=widest.rows // 2)
    return widest._replace(invariant=invariant)


def handoff_tiles(tile: Tile, problem: Problem, gpu: Gpu) -> int:
    """The tiles of a row block in a layer's first GEMM, if it suits gemm/handoff.cuh; or else 0.

    Its scheduler then waits for each tile before it draws the next but one, so K must be long.
    """
    first = problem.gemms[0]
    suits = gpu.hopper and tile.draws_tickets and tile.multicast == 1 and len(problem.gemms) == 2
    return tile.jobs(1, 1, first.features) if suits and not _is_short(first) else 0


def guest_beside(gemm: Gemm, main: Tile, main_ctas: int, sms: int) -> tuple[Tile, int]:
    """The tile and the CTAs of a dense product that joins a GEMV's launch with CTAs of its own.

    Two CTAs fit each SM. The guest splits K until it fills the places that are left.
    """
    places, panels = max(2 * sms - main_ctas, sms // 2), main.jobs(1, main.rows, gemm.features)
    sizes = (n for n in _cluster_sizes(gemm, 4) if main.cluster_k % n == 0 and n * panels <= places)
    tile = Tile(main.rows, cluster_k=next(sizes, 1))
    return tile, min(tile.cluster_k * panels, places)


def _is_streamed(problem: Problem, gpu: Gpu) -> bool:
    """Whether three or four tokens are bound by memory, on experts that need no decoding.

    On an H200, Qwen3-Next in FP8 then takes 41 us at four tokens and not 44, and Qwen3-30B in BF16
    72 and not 80. With fewer bytes, or two tokens, a GEMV is 3 to 10% faster. Few experts may be
    one rank's share, which most slots miss.
    """
    gemms = problem.gemms
    if not gpu.hopper or problem.is_batched or any(gemm.operands.decoded for gemm in gemms):
        return False
    expert_bytes = sum(g.features * g.columns * g.operands.weight_bits // 8 for g in gemms)
    are_many = problem.experts >= 4 * problem.rows
    return problem.most_rows > 2 and are_many and problem.rows * expert_bytes >= _STREAMED_BYTES


def _gains_by_halving(tile: Tile, problem: Problem, clusters: Callable[[int], int]) -> bool:
    """Whether a matrix is as narrow as a router's, so that the tile would idle half of the SMs.

    At 8,192 rows on an H200, 256 by 7168 then takes 53 us and not 73.
    """
    jobs = tile.jobs(problem.experts, problem.most_rows, problem.gemms[0].features)
    return problem.is_batched and jobs <= clusters(2)


def _is_short(gemm: Gemm) -> bool:
    return gemm.columns < LONG_K_BLOCKS * gemm.operands.block_k


def _leaves_gaps(gemm: Gemm) -> bool:
    """Whether one CTA would often wait: between short tiles, or for E2M1, which is slow to decode.

    Otherwise two lose, as by 4% for Mixtral in INT8 or INT4 on an H200.
    """
    return _is_short(gemm) or gemm.operands.weight == E2M1


def _shares_sm(pair: Tile, gemm: Gemm, gpu: Gpu) -> bool:
    """Whether two CTAs can, and have the registers. Promotion needs more of those."""
    operands = gemm.operands
    may_promote = pair.rows == NARROW.rows and operands.token != FP16
    has_registers = may_promote or not operands.promoted(gpu)
    return gpu.hopper and operands.decoded and has_registers and _fits(pair, gemm, gpu)


def _fits(tile: Tile, gemm: Gemm, gpu: Gpu) -> bool:
    """Whether a GEMV has room for all its tokens, or any other tile for three stages."""
    operands, _, columns = gemm
    if not tile.is_gemv:
        return pipeline(tile, operands, gpu).stages >= 3
    needed = gemv_shared_bytes(tile, operands, columns, gemv_pipeline(tile, operands, columns, gpu))
    return columns % 32 == 0 and needed <= gpu.shared_bytes


def _cluster_sizes(gemm: Gemm, least_k_blocks: int) -> range:
    """Those that leave each CTA so many k-blocks, from the largest down."""
    k_blocks = gemm.columns // gemm.operands.block_k
    return range(min(_LARGEST_CLUSTER, k_blocks // least_k_blocks), 1, -1)


def _cluster(problem: Problem, gpu: Gpu, clusters: Callable[[int], int]) -> Tile | None:
    """The largest cluster split-K with which all tiles still run at once, if any."""
    (gemm,), rows = problem.gemms, problem.most_rows
    # Two row blocks share their loads by multicast, if half the SMs then take part. Without that,
    # FP8 weights of 7168 by 16384 take 10 to 20% longer at 64 and 128 rows on an H200.
    is_long = _LARGEST_CLUSTER in _cluster_sizes(gemm, 2)
    if is_long and NARROW.rows < rows <= 4 * NARROW.rows and not gemm.operands.decoded:
        for size in range(_LARGEST_CLUSTER // 2, 1, -1):
            tile = Tile(round_up(rows, 2 * NARROW.rows) // 2, multicast=2, cluster_k=size)
            jobs = tile.jobs(problem.experts, rows, gemm.features)
            if jobs <= 2 * clusters(2 * size) and jobs * size >= clusters(2):
                return tile
    # A GEMV reads the weights again for each 16 rows, and still wins. On an H200, a router of 256
    # by 7168 takes 6.1 us at 32 rows and 7.9 at 64, where gemm.cu takes 8.8 and 9.9.
    suits_gemv = rows <= 4 * GEMV_ROWS and gemm.operands.token.itemsize == 2
    widths = [min(rows, GEMV_ROWS)] if suits_gemv else []
    for width in *widths, NARROW.rows if rows <= NARROW.rows else 2 * NARROW.rows:
        for size in _cluster_sizes(gemm, 2):
            tile = Tile(width, cluster_k=size)
            jobs = tile.jobs(problem.experts, rows, gemm.features)
            if jobs > clusters(size) or not _fits(tile, gemm, gpu):
                continue
            # TMA reads rows faster than a GEMV does, if half the SMs take part and need not decode.
            beats_gemv = gemm.operands.weight_bits > 4 and jobs * size >= clusters(2)
            if tile.is_gemv or rows > FEW_ROWS or (beats_gemv and not problem.favours_gemv):
                return tile
    return None


def _invariant_cluster(problem: Problem, gpu: Gpu) -> Tile | None:
    """Cluster split-K for one matrix as narrow as a router's, which would fill only a few SMs.

    The cluster's size depends on K alone, so it serves any rows with the same bits. On an H200,
    256 by 7168 takes 4.7 us at one row and 19 at 1,024, against 14 and 70 with no cluster. That is
    worth the loss at 8,192 rows: 112 against 72.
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
        return Tile(144, multicast=1 if operands.weight == E2M1 else 2)
    if gpu.hopper:  # Decoding costs the same for any rows, and leaves little to gain by multicast.
        return Tile(96 if promoted else 144)
    is_intricate = operands.group < operands.block_k or operands.zero is not None
    if (operands.token_groups and tabled) or (promoted and operands.token == FP16 and is_intricate):
        return NARROW
    if operands.weight_bits == 16:  # At 80 rows, the GPUs with 99 KB of shared memory spill.
        return Tile(80 if gpu.shared_bytes > 99 * 1024 else 64)
    tile = Tile(48 if promoted else 64)
    return tile if pipeline(tile, operands, gpu).stages >= 2 else NARROW
