"""The same input gives the same bits, and with `batch_invariant` so does the same token."""

from dataclasses import replace
from itertools import pairwise

import cases
import formulas
import numpy as np
import pytest
from paths import (
    LOOPS,
    assert_layer,
    assert_product,
    every_format,
    every_loop,
    every_size,
    experts_of,
    formats_on_gpu,
    problem,
    result_type,
    shares_scales,
    stepwise,
    tokens_for,
    weights_of,
)
from support import assert_same_bits, get, put, transposed, wide

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32
from cumoe.base.values import map_arrays

HIDDEN = 2048
"""Long enough that without invariance a GPU splits K, in ways that depend on the batch."""


def batches(device):
    """Batches that have token 3, for each kind of tile."""
    return [slice(3, 4), slice(1, 4), slice(0, 9), *[slice(0, 301)] * (device == "cuda")]


def assert_invariant(call, x, device):
    """Token 3 gets the same bits in every batch, though token 2 is 1000 times as large."""
    first, *others = (get(call(put(x[own], device)))[3 - own.start] for own in batches(device))
    assert np.isfinite(wide(first)).all()
    assert wide(first).any()
    for other in others:
        assert_same_bits(other, first)


def assert_same_in_gemv_batches(call, *inputs):
    """Every row, since a difference in a sum's last bit seldom survives rounding to 16 bits."""
    whole = get(call(*inputs))
    assert np.isfinite(wide(whole)).all()
    assert wide(whole).any()
    ends = np.cumsum([0, *[1, 2, 3, 4] * (len(whole) // 10)]).tolist()
    with cumoe.trace() as kernels:
        parts = [get(call(*(x[start:end] for x in inputs))) for start, end in pairwise(ends)]
    assert_same_bits(np.concatenate(parts), whole)
    assert {line.split()[0] for line in kernels} & {"gemm", "gemv"} == {"gemv"}


def uneven(x):
    x[2] = wide(x[2]) * 1000
    return x


@every_loop
@every_size
def test_a_repeated_call_gives_the_same_bits(tokens, row, device, rng):
    runs, hidden = (3, 256) if device == "cpu" else (100, 4096)
    arguments = put(problem(rng, row, tokens, 8, count=8, hidden=hidden), device)
    first, by_steps = get(cumoe.moe(*arguments)), stepwise(device, *arguments)
    assert np.isfinite(wide(first)).all()
    for _ in range(runs):
        assert_same_bits(cumoe.moe(*arguments), first)
    for _ in range(3):
        assert_same_bits(stepwise(device, *arguments), by_steps)


@every_format
def test_a_layer_gives_a_token_the_same_bits_in_any_batch(row, device, rng):
    hidden, dtype = 256 if device == "cpu" else HIDDEN, cases.activation_type(row.activations)
    layer = cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (4, hidden), dtype, hidden**-0.5), 2),
        experts_of(rng, row, hidden=hidden, inner=hidden // 4),
        shared=experts_of(rng, row, count=1, hidden=hidden),
        shared_gate=cases.matrix(rng, (1, hidden), dtype, hidden**-0.5),
    )
    if shares_scales(row):
        with pytest.raises(ValueError, match="MoE: tokens share dynamic scales"):
            replace(layer, batch_invariant=True)
        return
    x = uneven(tokens_for(rng, row, layer.experts, 301))
    x, there = x.astype(result_type(device, x)), replace(layer, batch_invariant=True).to(device)
    assert_invariant(there, x, device)
    if device == "cuda":
        finite = x[11:] if FP16 in (row.activations, row.weights) else x[:300]  # token 2 is huge
        assert_same_in_gemv_batches(there, put(finite, device))

    x = x[3:9]
    want = formulas.moe(x, layer.experts, *get(there.route(put(x, device))))
    gates = formulas.sigmoid(wide(x) @ wide(layer.shared_gate).T)
    want += formulas.moe(x, layer.shared, np.zeros((len(x), 1)), gates)
    assert_layer(there(put(x, device)), want, row.act_format)


def test_a_shared_expert_with_a_dynamic_scale_is_refused_too(rng):
    experts = experts_of(rng, LOOPS["shared"], count=1)
    shared = replace(experts, act_format=cumoe.FP8_TENSOR)
    with pytest.raises(ValueError, match="batch_invariant cannot hold"):
        cumoe.MoE(cumoe.Router(experts.up[0, :1], 1), experts, shared=shared, batch_invariant=True)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_router_gives_a_token_the_same_bits_in_any_batch(dtype, device, rng):
    router = cumoe.Router(cases.matrix(rng, (60, HIDDEN), dtype, HIDDEN**-0.5), 6).to(device)
    x = uneven(cases.tokens(rng, 301, HIDDEN))
    assert_invariant(lambda x: router(x, batch_invariant=True)[1], x, device)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(8, 4096), (32, 2880), (64, 3584), (384, 7168), (1024, 1064)])
def test_a_routers_product_has_the_same_bits_in_every_tile_of_its_team(n, k, rng):
    a, w = put((cases.matrix(rng, (5000, k)), cases.matrix(rng, (n, k))), "cuda")
    whole = get(cumoe.matmul(a, w, dtype=FP32, batch_invariant=True))
    np.testing.assert_allclose(whole, wide(get(a)) @ wide(get(w)).T, atol=2.0**-19 * k / 2)
    for rows in 1, 4, 7, 16, 17, 33:
        assert_same_bits(
            cumoe.matmul(a[-rows:], w, dtype=FP32, batch_invariant=True), whole[-rows:]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [90, pytest.param(89, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("row", formats_on_gpu())
def test_gemvs_give_the_float32_sums_of_gemm_tiles(row, architecture, rng):
    """Some blocks have more units than warps, and the last unit is cut."""
    n, k = 20010, 448 if row.ragged else 384
    a, w = cases.matrix(rng, (30, k), row.activations), weights_of(rng, row, (1, n, k))[0]
    a, w, bias = put((a, w, cases.matrix(rng, (n,), FP32)), "cuda")
    with cumoe.limited_to(architecture):
        assert_same_in_gemv_batches(
            lambda a: cumoe.matmul(a, w, bias=bias, dtype=FP32, batch_invariant=True), a
        )


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("activation", cases.ACTIVATIONS.values(), ids=cases.ACTIVATIONS)
def test_gemvs_finish_their_sums_as_gemm_tiles_do(activation, gated, rng):
    options = {"activation": activation, "gated": gated, "biases": True, "weight_on_input": True}
    x, experts, *routing = put(cases.problem(rng, BF16, 30, 4, inner=8192, **options), "cuda")
    assert_same_in_gemv_batches(
        lambda x, *routing: cumoe.moe(x, experts, *routing, batch_invariant=True), x, *routing
    )


@every_loop
def test_the_strides_of_the_weights_change_no_bit(row, device, rng):
    a, w = cases.matrix(rng, (1, 256), row.activations), weights_of(rng, row, (1, 96, 256))[0]
    options = {"dtype": FP32, "batch_invariant": True}
    got = cumoe.matmul(put(a, device), map_arrays(lambda x: transposed(x, device), w), **options)
    assert_same_bits(got, cumoe.matmul(*put((a, w), device), **options))


@every_loop
def test_the_strides_of_the_experts_change_no_bit(row, device, rng):
    x, experts, *routing = problem(rng, row, 1, 2, hidden=256)
    strided = map_arrays(lambda w: transposed(w, device), experts)
    x, experts, *routing = put((x, experts, *routing), device)
    options = {"dtype": FP32, "batch_invariant": True}
    got, want = (cumoe.moe(x, each, *routing, **options) for each in (strided, experts))
    assert_same_bits(got, want)


def test_a_matrix_of_a_batch_gets_the_same_bits_beside_any_others(device, rng):
    a, w = (put(cases.matrix(rng, (2, rows, HIDDEN)), device) for rows in (3, 256))
    alone = cumoe.matmul(a[:1], w[:1], dtype=FP32, batch_invariant=True)
    assert_same_bits(alone, cumoe.matmul(a, w, dtype=FP32, batch_invariant=True)[:1])


@every_loop
@pytest.mark.parametrize("kind", ["dense", "batched", "grouped"])
def test_matmul_gives_a_row_the_same_bits_in_any_batch(kind, row, device, rng):
    w = weights_of(rng, row, (1, 328, HIDDEN))
    there = put(w, device)

    def operand(x):
        return x if row.act_format is None else cumoe.quantize(x, row.act_format)

    def call(x):
        arguments = {
            "dense": (operand(x), there[0]),
            "batched": (operand(x[None]), there),
            "grouped": (operand(x), there, put(cases.groups([len(x)])[0], device)),
        }[kind]
        y = cumoe.matmul(*arguments, dtype=result_type(device, x), batch_invariant=True)
        return y.reshape(len(x), -1)

    x = uneven(cases.tokens(rng, 301, HIDDEN, row.activations))
    assert_invariant(call, x, device)
    x = put(x[:9], device)
    assert_product(get(call(x)), get(operand(x)), w[0])
