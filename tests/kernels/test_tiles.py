"""Every tile is right for any routing, whether or not it would be chosen for it."""

import cases
import formulas
import numpy as np
import pytest
from support import assert_rows_close, assert_same_bits, dirty, get, is_dirty, put

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, tiles
from cumoe.formats import BF16, INT32, UINT8

TILES = {
    "decode bf16": (tiles.DECODE, BF16),
    "decode fp8": (tiles.DECODE, FP8_BLOCK),
    "decode row scales": (tiles.DECODE, FP8_ROW),
    "wide bf16": (tiles.WIDE, BF16),
    "wide fp8": (tiles.WIDE, FP8_BLOCK),
    "wide row scales": (tiles.WIDE_ROW_SCALES, FP8_ROW),
}

# The rows of each expert, then N and K.
SHAPES = {
    "every width": ([*range(1, 170, 8), *range(8, 170, 8)], 264, 200),
    "pairs and odd pieces": ([161, 255, 257, 321, 384, 385, 481, 0, 640], 768, 128),
    "several bands": ([5200, 3], 520, 256),
    "split k": ([3, 100, 0, 128], 256, 6400),
    "split k in pairs": ([250, 19], 130, 6528),
    "a whole wave, then split k": ([9] * 35, 1024, 3072),
}


@pytest.fixture(params=TILES.values(), ids=TILES)
def storage(request, monkeypatch):
    """The weights' storage, with the tile forced."""
    tile, storage = request.param
    monkeypatch.setattr(tiles, "choose_tile", lambda _: tile)
    return storage


@pytest.mark.gpu
@pytest.mark.parametrize(("counts", "n", "k"), SHAPES.values(), ids=SHAPES)
def test_grouped_matmul(counts, n, k, storage, rng):
    groups, live = cases.groups(counts, gap=3)
    a = cases.matrix(rng, (len(live), k), BF16 if storage == BF16 else FP8_GROUP)
    w = cases.matrix(rng, (len(counts), n, k), storage)
    want = cumoe.matmul(a, w, groups, dtype=np.float32)
    arguments = put((a, w, groups), "cuda")
    got = get(cumoe.matmul(*arguments, out=dirty(want.shape, BF16, "cuda")))
    assert_rows_close(got[live], want[live], 2.0**-8)
    assert is_dirty(got[~live])
    assert_same_bits(get(cumoe.matmul(*arguments))[live], got[live])


@pytest.mark.gpu
@pytest.mark.parametrize(("inner", "hidden"), [(328, 392), (128, 3200)])
def test_layer(inner, hidden, storage, rng):
    counts = [1, 0, 15, 40, 113, 128, 150, 300, 700]
    ids = rng.permutation(np.repeat(np.arange(len(counts), dtype=INT32), counts))[:, None]
    experts = cases.experts(rng, storage, len(counts), inner, hidden)
    x, weights = cases.tokens(rng, len(ids), hidden, storage), np.ones(ids.shape, np.float32)
    arguments = put((x, experts, ids, weights), "cuda")
    workspace = dirty(cumoe.workspace_size(arguments[1], *ids.shape), UINT8, "cuda")
    got = cumoe.moe(*arguments, workspace=workspace)
    cases.assert_layer_close(got, formulas.moe(x, experts, ids, weights), experts, "cuda")


@pytest.mark.parametrize("tile", {tile for tile, _ in TILES.values()}, ids=str)
def test_the_list_has_room_for_any_routing(tile, rng):
    for _ in range(200):
        counts = rng.integers(0, 3, 8) * tile.rows + rng.integers(0, 2, 8)
        pieces = (-(-counts // tile.rows)).sum()
        assert pieces <= tile.most_pieces(counts.sum(), len(counts))


@pytest.mark.parametrize(("tile", "storage"), TILES.values(), ids=TILES)
def test_a_tile_fits_in_an_h100s_shared_memory(tile, storage):
    reserved_for_each_block = 1024
    assert tile.resident * (tile.shared_bytes(storage != BF16) + reserved_for_each_block) <= 233472
