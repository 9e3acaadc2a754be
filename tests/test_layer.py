"""`Router` and `MoE`, against the formulas."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import assert_layer_close
from support import assert_same_bits, dirty, forget_programs, get, put, strided, wide

import cumoe
from cumoe import FP8_BLOCK
from cumoe.base.dtypes import BF16, FP16, FP32, INT32
from cumoe.base.values import arrays
from cumoe.gpu.gemm import choice

HIDDEN = 256
bf16_and_fp8 = pytest.mark.parametrize("storage", [BF16, FP8_BLOCK], ids=str)


def router(rng, outputs=4, k=2, dtype=BF16, **rule):
    return cumoe.Router(cases.matrix(rng, (outputs, HIDDEN), dtype, HIDDEN**-0.5), k, **rule)


def routed(router, x):
    rule = {name: getattr(router, name) for name in ("score", "bias", "normalize", "scale")}
    logits = wide(x) @ wide(router.weight).T
    logits += 0 if router.linear_bias is None else wide(router.linear_bias)
    ids, weights, _ = formulas.route(logits, router.k, **rule)
    return ids, weights


def output(layer, x):
    return formulas.layer(x, layer, *routed(layer.router, x))


def check(layer, x, device):
    got = layer.to(device)(put(x, device))
    assert got.dtype == x.dtype
    assert_layer_close(got, output(layer, x), layer.experts, device)


def shared_expert(rng, storage=BF16):
    return cases.experts(rng, storage, count=1, inner=384)


@pytest.mark.parametrize(
    ("weight_type", "x_type"), [(BF16, BF16), (FP16, FP16), (FP32, BF16), (FP32, FP16)], ids=str
)
def test_router_keeps_the_precision_of_its_weight(weight_type, x_type, device, rng):
    """Rounding a float32 weight, or the logits, to 16 bits would err by 2e-4 or more."""
    biases = {name: cases.matrix(rng, (60,), FP32, 0.01) for name in ("linear_bias", "bias")}
    chooser = router(rng, 60, 4, weight_type, score="sigmoid", scale=2.5, **biases)
    x = cases.tokens(rng, 19, HIDDEN, x_type)
    ids, weights = get(chooser.to(device)(put(x, device)))
    want_ids, want_weights = routed(chooser, x)
    np.testing.assert_array_equal(ids, want_ids)
    np.testing.assert_allclose(weights, want_weights, rtol=1e-5)


@pytest.mark.parametrize("storage", cases.STORAGES, ids=str)
def test_routed_experts_alone(storage, device, rng):
    layer = cumoe.MoE(
        router(rng, dtype=cases.activation_type(storage)), cases.experts(rng, storage)
    )
    check(layer, cases.tokens(rng, 37, HIDDEN, storage), device)


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [1, 300])
def test_shared_expert_is_not_scaled(tokens, storage, device, rng):
    layer = cumoe.MoE(
        router(rng, scale=2.5), cases.experts(rng, storage), shared=shared_expert(rng, storage)
    )
    check(layer, cases.tokens(rng, tokens, HIDDEN, storage), device)


@pytest.mark.gpu
@bf16_and_fp8
def test_a_shared_expert_in_gemvs_beside_routed_ones_in_tiles(storage, monkeypatch, rng):
    """As with four tokens of a large layer."""
    monkeypatch.setattr(choice, "_is_streamed", lambda problem, gpu: problem.experts > 1)
    layer = cumoe.MoE(router(rng), cases.experts(rng, storage), shared=shared_expert(rng, storage))
    with forget_programs():
        check(layer, cases.tokens(rng, 4, HIDDEN, storage), "cuda")


@pytest.mark.parametrize("gate_type", [BF16, FP32], ids=str)
def test_gated_shared_expert(gate_type, device, rng):
    layer = cumoe.MoE(
        router(rng, normalize=False),
        cases.experts(rng),
        shared=shared_expert(rng),
        shared_gate=cases.matrix(rng, (1, HIDDEN), gate_type, 0.1),
    )
    check(layer, cases.tokens(rng, 37, HIDDEN), device)


@bf16_and_fp8
@pytest.mark.parametrize(
    "placement",
    [{}, {"expert_offset": 2}, {"expert_map": np.array([3, -1, 0, 1, -1, 2], INT32)}],
    ids=["first rank", "offset", "map"],
)
def test_identity_experts(placement, storage, device, rng):
    chooser = router(rng, 6 + 5, 3, normalize=False, scale=6.0)
    layer = cumoe.MoE(chooser, cases.experts(rng, storage), identity_experts=5, **placement)
    x = cases.tokens(rng, 100, HIDDEN, storage)
    assert (routed(chooser, x)[0] >= 6).all(1).any()  # Some token uses no real expert.
    check(layer, x, device)


def test_weight_on_input_leaves_the_shared_and_identity_terms_alone(device, rng):
    layer = cumoe.MoE(
        router(rng, 6, 2, score="sigmoid", normalize=False),
        cases.experts(rng, weight_on_input=True),
        shared=shared_expert(rng),
        identity_experts=2,
    )
    check(layer, cases.tokens(rng, 37, HIDDEN), device)


@pytest.mark.parametrize("leading", [(), (2, 3), (0,), (2, 0)], ids=str)
def test_any_leading_axes(leading, device, rng):
    layer = cumoe.MoE(router(rng), cases.experts(rng), shared=shared_expert(rng)).to(device)
    x = cases.matrix(rng, (*leading, HIDDEN))
    y, flat = layer(strided(x, device)), layer(put(x.reshape(-1, HIDDEN), device))
    assert_same_bits(y, get(flat).reshape(x.shape))
    assert [part.shape for part in layer.route(put(x, device))] == [(*leading, 2)] * 2
    out = dirty(x.shape, BF16, device)
    assert layer(put(x, device), out=out) is out
    assert_same_bits(out, y)


def test_refresh_takes_up_weights_changed_in_place(device, rng):
    def make():  # A GPU reads a copy of the float32 scorers, and of the unaligned down weight.
        return cumoe.MoE(
            router(rng, dtype=FP32),
            cases.experts(rng, inner=100, biases=True),
            shared=shared_expert(rng),
            shared_gate=cases.matrix(rng, (1, HIDDEN), FP32, 0.1),
        )

    layer, other, x = make().to(device), make(), cases.tokens(rng, 9, HIDDEN)
    layer(put(x, device))
    for target, source in zip(arrays(layer), arrays(other.to(device)), strict=True):
        target[...] = source
    layer.refresh()
    assert_layer_close(layer(put(x, device)), output(other, x), other.experts, device)


def test_moving_there_and_back_changes_no_bit(device, rng):
    layer = cumoe.MoE(router(rng), cases.experts(rng, FP8_BLOCK, biases=True))
    layer = replace(layer, shared=shared_expert(rng))
    for got, want in zip(arrays(layer.to(device).to("cpu")), arrays(layer), strict=True):
        assert_same_bits(got, want)
