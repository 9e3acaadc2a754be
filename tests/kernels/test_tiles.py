"""Every tile is right for any routing, whether or not it would be chosen for it."""

from itertools import groupby

import cases
import formulas
import numpy as np
import pytest
from support import assert_rows_close, assert_same_bits, dirty, forget_programs, get, is_dirty, put

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, INT4, INT8_ROW, MXFP4
from cumoe.base.dtypes import BF16, INT32, UINT4, UINT8
from cumoe.gpu.gemm import choice
from cumoe.gpu.gemm import config as tiles
from cumoe.gpu.gemm.config import Tile

# Weights and activations: a pair for each main loop.
PAIRS = {
    "bf16": (BF16, BF16),
    "fp8": (FP8_BLOCK, FP8_GROUP),
    "fp8 by rows": (FP8_GROUP, FP8_GROUP),
    "int8": (INT8_ROW, INT8_ROW),
    "w4a16": (INT4, BF16),
    "w4a8": (MXFP4, FP8_GROUP),
    "w4a8 by rows": (INT4, FP8_ROW),
}

GEMV = Tile(tiles.FEW_ROWS)

# A tile, or None for the widest, and the GPU whose limits hold.
TILES = {
    "gemv": (GEMV, 90),
    "narrow": (tiles.NARROW, 90),
    "two for each SM": (tiles.NARROW._replace(ctas_per_sm=2), 90),
    "middling": (Tile(64), 90),
    "wide": (None, 90),
    "wide mma.sync": (None, 89),
}

# The rows of each expert, then N and K.
SHAPES = {
    "every width": ([*range(1, 170, 8), *range(8, 170, 8)], 264, 224),
    "pairs and odd row blocks": ([161, 255, 257, 321, 384, 385, 481, 0, 640], 768, 128),
    "broken pairs": ([385, 464, 465, 720], 520, 1184),
    "the last k-block starts a burst of scales": ([40, 130], 264, 1152),
    "several L2 groups": ([5200, 3], 520, 256),
    "split k": ([3, 100, 0, 128], 256, 6400),
    "split k in pairs": ([250, 19], 130, 6528),
    "a whole wave, then split k": ([9] * 35, 770, 3072),
}


@pytest.fixture(params=TILES.values(), ids=TILES)
def forced(request, monkeypatch):
    tile, architecture = request.param
    choose = choice.choose_tile

    def force(problem, *arguments):
        if tile and tile.ctas_per_sm > 1 and not problem.gemms[0].operands.decoded:
            pytest.skip("only decoded weights leave room for two")
        if tile == Tile(64) and problem.gemms[0].operands.decoded:
            pytest.skip("decoded weights never take it")
        return tile or choose(problem._replace(rows=10**9, most_rows=10**9), *arguments)

    monkeypatch.setattr(choice, "choose_tile", force)
    with cumoe.limited_to(architecture), forget_programs():
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(("counts", "n", "k"), SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(("storage", "activations"), PAIRS.values(), ids=PAIRS)
def test_grouped_matmul(counts, n, k, storage, activations, forced, rng):
    groups, live = cases.groups(counts, gap=3)
    a = cases.matrix(rng, (len(live), k), activations)
    w = cases.matrix(rng, (len(counts), n, k), storage)
    want = cumoe.matmul(a, w, groups, dtype=np.float32)
    arguments = put((a, w, groups), "cuda")
    got = get(cumoe.matmul(*arguments, out=dirty(want.shape, BF16, "cuda")))
    roundings = 3 if storage == INT4 else 1  # the result; a scale and a weight, if decoded
    assert_rows_close(got[live], want[live], roundings * 2.0**-8)
    assert is_dirty(got[~live])
    assert_same_bits(get(cumoe.matmul(*arguments))[live], got[live])


def clusters():
    """Each tile with the rows of a matrix: as many as it holds, and too few for some CTAs."""
    for name, pair in PAIRS.items():
        found = {Tile(32, cluster_k=8): (32, 3), Tile(64, cluster_k=3): (100, 17)}
        if pair[0] not in (INT4, MXFP4):
            found |= {Tile(64, 2, cluster_k=2): (65,), Tile(64, 2, cluster_k=3): (120,)}
            found[Tile(32, 2, cluster_k=2)] = 33, 64
        if pair[1] == BF16:
            found |= {
                Tile(3, cluster_k=8): (3,),
                Tile(7, cluster_k=5): (7,),
                Tile(16, cluster_k=2): (16, 37),
            }
        for tile, sizes in found.items():
            for m in sizes:
                yield pytest.param(*pair, tile, m, id=f"{name}-{tile.rows}x{tile.cluster_k}-{m}")


@pytest.mark.gpu
@pytest.mark.parametrize(("storage", "activations", "tile", "m"), list(clusters()))
@pytest.mark.parametrize(("count", "n", "k"), [(1, 40, 4128), (2, 264, 2048)])
def test_cluster_split_k(storage, activations, tile, m, count, n, k, monkeypatch, rng):
    monkeypatch.setattr(choice, "choose_tile", lambda *_: tile)
    a, w = cases.matrix(rng, (count, m, k), activations), cases.matrix(rng, (count, n, k), storage)
    want, arguments = cumoe.matmul(a, w, dtype=np.float32), put((a, w), "cuda")
    with cumoe.limited_to(90), cumoe.trace() as kernels:
        got = get(cumoe.matmul(*arguments, out=dirty(want.shape, BF16, "cuda")))
        assert_same_bits(cumoe.matmul(*arguments), got)
    assert f"cluster_k={tile.cluster_k}" in kernels[-1].split()
    assert_rows_close(got, want, (3 if storage == INT4 else 1) * 2.0**-8)


def tile_for(storage, count, rows, n, k, invariant=False):
    """For a batch, on a Hopper GPU that has 128 SMs."""
    gemms = (tiles.Gemm(tiles.Operands(storage), n, k),)
    problem = choice.Problem(count, count * rows, rows, gemms, invariant, True, count == 1)
    return choice.choose_tile(problem, tiles.Gpu.of(90), lambda size: 128 // size)


@pytest.mark.parametrize(("features", "rows"), [(128, 64), (192, 64), (256, 64), (512, 128)])
def test_a_tile_is_halved_only_where_it_would_idle_sms(features, rows):
    assert tile_for(BF16, 1, 8192, features, 2880) == Tile(rows, multicast=2)


@pytest.mark.parametrize("storage", [BF16, UINT4], ids=str)
def test_all_clusters_of_a_batch_run_at_once(storage, rng):
    found = 0
    for batch in (2 ** rng.uniform(0, (3, 8, 14, 15), (300, 4))).astype(int).tolist():
        if (tile := tile_for(storage, *batch)).cluster_k > 1:
            found += 1
            assert tile.jobs(*batch[:3]) * tile.cluster_k <= 128
            assert tile.cluster_k * tile.multicast <= 8
            assert 2 * tile.cluster_k * tiles.Operands(storage).block_k <= batch[3]
    assert found > 30


@pytest.mark.parametrize("storage", [BF16, UINT4], ids=str)
def test_each_tile_serves_one_range_of_batches(storage, rng):
    """`warm_up` finds every kernel only if that holds."""
    for n, k in (2 ** rng.uniform((5, 8), (13, 14), (100, 2))).astype(int).tolist():
        more_rows = [(1, m) for m in range(tiles.GEMV_ROWS + 1, 2000, 8)]
        for batches in more_rows, *([(count, m) for count in range(1, 70)] for m in (64, 128)):
            runs = [tile for tile, _ in groupby(tile_for(storage, *each, n, k) for each in batches)]
            assert len(runs) == len(set(runs)), (n, k)


@pytest.mark.parametrize(
    ("storage", "experts", "inner", "architecture", "most"),
    [
        pytest.param(BF16, 128, 768, 90, 2, id="large and plain"),
        pytest.param(BF16, 128, 128, 90, 4, id="small"),
        pytest.param(BF16, 16, 768, 90, 4, id="one rank's share"),
        pytest.param(BF16, 128, 768, 80, 4, id="without TMA"),
        pytest.param(UINT4, 128, 8192, 90, 4, id="decoded"),
    ],
)
def test_the_most_tokens_that_take_a_gemv(storage, experts, inner, architecture, most):
    operands, gpu = tiles.Operands(storage), tiles.Gpu.of(architecture)
    gemms = tiles.Gemm(operands, 2 * inner, 2048), tiles.Gemm(operands, 2048, inner)
    for tokens in range(1, 9):
        tile = choice.choose_tile(choice.Problem(experts, 8 * tokens, tokens, gemms), gpu, None)
        assert tile.is_gemv == (tokens <= most)


def test_an_invariant_cluster_is_the_same_for_any_rows(rng):
    found = 0
    for n, k in (2 ** rng.uniform((0, 8), (11, 17), (100, 2))).astype(int).tolist():
        sizes = 1, 4, 5, 16, 17, 33, 10**6
        chosen = [tile_for(BF16, 1, rows, n, k // 16 * 16, invariant=True) for rows in sizes]
        assert len({tile.cluster_k for tile in chosen}) == 1
        assert all(tile.invariant for tile in chosen)
        assert tiles.pipeline(chosen[-1], tiles.Operands(BF16), tiles.Gpu.of(90)).stages >= 3
        found += chosen[0].cluster_k > 1
    assert found > 30


@pytest.mark.gpu
@pytest.mark.parametrize(("inner", "hidden"), [(352, 416), (128, 3200)])
@pytest.mark.parametrize("storage", [BF16, FP8_BLOCK], ids=str)
def test_layer(inner, hidden, storage, forced, rng):
    counts = [1, 0, 15, 40, 113, 128, 150, 300, 700]
    ids = rng.permutation(np.repeat(np.arange(len(counts), dtype=INT32), counts))[:, None]
    experts = cases.experts(rng, storage, len(counts), inner, hidden)
    x, weights = cases.tokens(rng, len(ids), hidden, storage), np.ones(ids.shape, np.float32)
    arguments = put((x, experts, ids, weights), "cuda")
    workspace = dirty(cumoe.workspace_size(arguments[1], *ids.shape), UINT8, "cuda")
    got = cumoe.moe(*arguments, workspace=workspace)
    cases.assert_layer_close(got, formulas.moe(x, experts, ids, weights), experts, "cuda")


@pytest.mark.parametrize("tile", [GEMV, tiles.NARROW, Tile(128)], ids=str)
def test_the_list_has_room_for_any_routing(tile, rng):
    for _ in range(200):
        counts = rng.integers(0, 3, 8) * tile.rows + rng.integers(0, 2, 8)
        blocks = (-(-counts // tile.rows)).sum()
        assert blocks <= tile.most_row_blocks(counts.sum(), len(counts))
