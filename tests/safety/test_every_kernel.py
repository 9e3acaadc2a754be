"""Few and small launches of every kernel, for compute-sanitizer: see docs/guarantees.md.

Each array is an allocation of its own, since memcheck sees no overrun within CuPy's pool. No size
is a multiple of a tile.
"""

from dataclasses import replace
from functools import partial

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS
from paths import LOOPS, assert_layer, assert_product, check, every_loop, fused, problem, weights_of
from support import ROOT, assert_same_bits, get, put, transposed

import cumoe
from cumoe import FP8_BLOCK, FP8_ROW, FP8_TENSOR, INT4, NVFP4
from cumoe.base.dtypes import FP16, FP32, INT32
from cumoe.parallel.messages import plan_ranks

ODD = {"count": 3, "inner": 96, "hidden": 288}

KERNELS = {
    "test_a_layer": {
        "route", "plan", "plan_few", "gemm", "gemv", "combine", "dispatch", "tile_list",
    },
    "test_quantizers": {"activate_quantize", "fill_scales", "dequantize"},
    "test_search": {"search_scales"},
    "test_fp16": {"narrow_rows"},
    "test_norms": {"rms_norm"},
    "test_ranks": {"destinations"},
    "test_act_order": {"reorder"},
    "test_sums_that_blocks_share": {"gemm"},
    "test_invariant_sums": {"gemm", "gemv"},
    "test_inputs_that_are_copied": {"copy", "mask_rows"},
}  # fmt: skip
"""What each test must launch."""

invariant = partial(fused, batch_invariant=True)


@pytest.fixture
def unpooled(device, request):
    if device == "cpu":
        yield
        return
    import cupy

    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(None)
    try:
        with cumoe.trace() as lines:
            yield
    finally:
        cupy.cuda.set_allocator(before)
    assert {line.split()[0] for line in lines} >= KERNELS[request.node.originalname]


def test_no_kernel_is_left_out():
    files = {path.stem for path in ROOT.glob("kernels_cu/*/*.cu")}
    assert set().union(*KERNELS.values()) == files | {"route"}


@every_loop
def test_a_layer(row, device, unpooled, rng):
    """GEMVs with no plan and with one, then narrow and wide tiles. Each is invariant too."""
    for tokens, k in (1, 2), (3, 11), (21, 2), (201, 2):
        x, experts, _, _ = problem(rng, row, tokens, **ODD)
        logits = rng.standard_normal((tokens, 13), FP32)
        logits[:, 0] = 5
        routing = cumoe.route(put(logits, device), k)
        check(device, x, experts, *routing)
        check(device, x, experts, *routing, paths=[invariant])


@pytest.mark.parametrize("format", [FP8_TENSOR, FP8_ROW, FP8_BLOCK, NVFP4], ids=str)
def test_quantizers(format, device, unpooled, rng):
    x = cases.matrix(rng, (133, 330))
    for static in ({}, {cumoe.formats.static_keyword(format): 0.01}):
        got = cumoe.dequantize(cumoe.quantize(put(x, device), format, **static))
        assert_same_bits(got, cumoe.dequantize(cumoe.quantize(x, format, **static)))
    q = cumoe.quantize(put(x, device), FP8_ROW, scale=0.5)
    np.testing.assert_array_equal(formulas.values(get(q)), formulas.round_trip(x, FP8_ROW, 0.5))


@pytest.mark.parametrize("format", [INT4, FP8_ROW, NVFP4], ids=str)
def test_search(format, device, unpooled, rng):
    x, importance = cases.matrix(rng, (133, 330)), rng.random(330, FP32)
    got = cumoe.quantize(put(x, device), format, importance=put(importance, device))
    assert_same_bits(got.data, cumoe.quantize(x, format, importance=importance).data)


@pytest.mark.parametrize("tokens", [1, 21])
def test_fp16(tokens, device, unpooled, rng):
    check(device, *problem(rng, cases.Row(FP16, FP16), tokens, **ODD), paths=[fused])


@pytest.mark.parametrize("tokens", [1, 21])
def test_norms(tokens, device, unpooled, rng):
    norm = cumoe.RMSNorm(cases.matrix(rng, (ODD["count"], ODD["hidden"])))
    check(device, *problem(rng, LOOPS["shared"], tokens, **ODD, output_norm=norm), paths=[fused])


def test_act_order(device, unpooled, rng):
    arguments = problem(rng, replace(LOOPS["registers"], act_order=True), 21, **ODD)
    got = cumoe.moe(*put(arguments, device), dtype=FP32 if device == "cpu" else None)
    assert_layer(got, formulas.moe(*arguments), None)


@every_loop
def test_sums_that_blocks_share(row, device, unpooled, rng):
    """A long K is split among the CTAs of a cluster, or in a grouped product among any."""
    w = weights_of(rng, row, (1, 72, 3104))
    dtype = FP32 if device == "cpu" else None
    for rows, grouped in (3, False), (21, False), (21, True), (131, True):
        a = cases.matrix(rng, (rows, 3104), row.activations)
        arguments = (a, w, cases.groups([rows])[0]) if grouped else (a, w[0])
        assert_product(get(cumoe.matmul(*put(arguments, device), dtype=dtype)), a, w[0])


@every_loop
def test_invariant_sums(row, device, unpooled, rng):
    """A router's product has cluster split-K. In others, two CTAs share the weights."""
    w = weights_of(rng, row, (1, 72, 3104))
    options = {"dtype": FP32 if device == "cpu" else None, "batch_invariant": True}
    for rows, grouped in (3, False), (7, True), (41, False):
        a = cases.matrix(rng, (rows, 3104), row.activations)
        arguments = (a, w, cases.groups([rows])[0]) if grouped else (a, w[0])
        assert_product(get(cumoe.matmul(*put(arguments, device), **options)), a, w[0])


def test_inputs_that_are_copied(device, unpooled, rng):
    x, experts, ids, weights = problem(rng, FORMAT_ROWS["fp8tensor_x_fp8tensor_dynamic"], 21, **ODD)
    ids[3] = -1
    there = transposed(x, device), *put((experts, ids, weights), device)
    got = cumoe.moe(*there, dtype=FP32 if device == "cpu" else None)
    assert_same_bits(got, fused(device, x, experts, ids, weights))


def test_ranks(device, unpooled, rng):
    ids, holds = rng.integers(0, 37, (21, 3), INT32), np.eye(37, dtype=bool)
    got, want = (plan_ranks(*put((ids, holds), place), 1, None) for place in (device, "cpu"))
    assert_same_bits(got.rows, want.rows)
