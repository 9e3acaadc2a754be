"""Importances and each expert's error, against plain loops in float64."""

from dataclasses import replace
from functools import partial

import formulas
import numpy as np
import pytest
from support import assert_same_bits, get, put, relative_error

import cumoe
from cumoe import INT4, NVFP4, calibration
from cumoe.base.dtypes import BF16, FP16, FP32
from cumoe.base.values import arrays
from cumoe.calibration import importance, output_errors, quantize_experts

E, H, INNER, TOKENS = 4, 64, 32, 50


def random(rng, *shape):
    return rng.normal(0, shape[-1] ** -0.5, shape).astype(BF16)


def experts_of(rng, count=E, width=H, **options):
    gate, up = random(rng, 2, count, INNER, width)
    return cumoe.Experts(gate, up, random(rng, count, width, INNER), **options)


def layer_of(rng, experts=None, outputs=E, **options):
    """No token chooses expert 0."""
    bias = np.where(np.arange(outputs), 0, -9).astype(FP32)
    router = cumoe.Router(random(rng, outputs, H), 2, bias=bias)
    return cumoe.MoE(router, experts or experts_of(rng), **options)


def tokens_of(rng, count=TOKENS):
    return (rng.standard_normal((count, H)) * 2 ** rng.uniform(-3, 2, H)).astype(BF16)


def squares_by_formula(experts, x, ids, weights):
    inputs, hidden = np.zeros(experts.up.shape[::2]), np.zeros(experts.up.shape[:2])
    for token, choice in np.argwhere((ids >= 0) & (ids < len(experts))):
        e, weight, row = ids[token, choice], weights[token, choice], formulas.values(x[token])
        if experts.weight_on_input:
            row, weight = row * weight, 1
        gate, up = (
            None if w is None else formulas.values(w[e]) @ row + (0 if b is None else b[e])
            for w, b in ((experts.gate, experts.gate_bias), (experts.up, experts.up_bias))
        )
        inputs[e] += (weight * row) ** 2
        hidden[e] += (weight * formulas.activate(gate, up, experts.activation, e)) ** 2
    return inputs / len(x), hidden / len(x)


def assert_importance(got, experts, x, ids, weights, limit=5e-3):
    for found, want in zip(got[:2], squares_by_formula(experts, x, ids, weights), strict=True):
        assert (type(found), found.dtype) == (np.ndarray, FP32)
        assert relative_error(found, want) < limit
        np.testing.assert_array_equal(found.any(1), want.any(1))


LAYERS = {
    "plain": layer_of,
    "biased": lambda rng: layer_of(rng, experts_of(rng, up_bias=rng.random((E, INNER), FP32))),
    "ungated": lambda rng: layer_of(rng, replace(experts_of(rng), gate=None)),
    "weight_on_input": lambda rng: layer_of(rng, experts_of(rng, weight_on_input=True)),
    "identities": lambda rng: layer_of(rng, outputs=E + 2, identity_experts=2),
    "one_rank": lambda rng: layer_of(rng, outputs=2 * E, expert_offset=E),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_importance_is_the_weighted_mean_square_input(make, device, rng, monkeypatch):
    monkeypatch.setattr(calibration, "BATCH_SLOTS", 64)
    layer, x = make(rng), tokens_of(rng)
    ids, weights = get(put(layer, device).route(put(x, device)))
    found = importance(put(layer, device), x.reshape(2, -1, H))
    assert_importance(found, layer.experts, x, ids - layer.expert_offset, weights)
    assert found.shared is None


@pytest.mark.parametrize("kind", ["plain", "gated", "routed"])
def test_importance_of_shared_experts(kind, device, rng):
    x, gate = tokens_of(rng), random(rng, 1, H)
    ids, weights = np.zeros((TOKENS, 1), int), np.ones((TOKENS, 1))
    layer = layer_of(rng, shared=experts_of(rng, 1), shared_gate=gate if kind == "gated" else None)
    if kind == "gated":
        weights = formulas.sigmoid(formulas.values(x) @ formulas.values(gate).T)
    elif kind == "routed":
        layer = layer_of(rng, outputs=E + 2, shared=experts_of(rng, 2), routed_shared=True)
        ids, weights = get(put(layer, device).route(put(x, device)))
        ids = ids - E
    assert_importance(importance(put(layer, device), x).shared, layer.shared, x, ids, weights)


def test_importance_after_a_projection_and_by_a_table(device, rng):
    table, token_ids = np.array([[0, 1], [3, 1]], np.int32), rng.integers(0, 2, TOKENS)
    into, back = cumoe.Projection(random(rng, 32, H)), cumoe.Projection(random(rng, H, 32))
    router, x = cumoe.Router(random(rng, E, H), 2, table=table), tokens_of(rng)
    layer = cumoe.MoE(router, experts_of(rng, width=32), input_proj=into, output_proj=back)
    latent = formulas.values(x) @ formulas.values(into.weight).T
    found = importance(put(layer, device), x, token_ids)
    assert_importance(found, layer.experts, latent, *layer.route(x, token_ids), limit=1e-2)


def test_importance_of_a_layer_in_torch(to_torch, rng):
    layer, x = layer_of(rng), tokens_of(rng)
    assert (
        relative_error(importance(to_torch(layer), to_torch(x))[1], importance(layer, x)[1]) < 0.01
    )


def test_quantized_experts_are_searched_with_their_own_importances(device, rng):
    layer = layer_of(rng)
    found, experts = importance(layer, tokens_of(rng)), layer.experts
    got = quantize_experts(put(experts, device), INT4, importance=found, zero_points=True)
    for name, columns in ("gate", found.input), ("up", found.input), ("down", found.hidden):
        want = cumoe.quantize(getattr(experts, name), INT4, importance=columns, zero_points=True)
        for pair in zip(arrays(getattr(got, name)), arrays(want), strict=True):
            assert_same_bits(*pair)


def test_gate_and_up_share_an_outer_scale(to_torch, rng):
    experts = experts_of(rng)
    got = get(quantize_experts(to_torch(experts), NVFP4))
    assert_same_bits(got.gate.outer_scale, got.up.outer_scale)
    for name in "gate", "up":
        assert relative_error(formulas.values(getattr(got, name)), getattr(experts, name)) < 0.09


def test_gate_and_up_of_two_types_are_joined_exactly(rng):
    gate, up = random(rng, INNER, H), rng.standard_normal((INNER, H)).astype(FP16)
    search = partial(cumoe.quantize, format=NVFP4, search=True)
    got = calibration.quantize_gate_up((gate, up), NVFP4, search)
    want = search(np.concatenate([gate.astype(FP32), up.astype(FP32)]))
    assert_same_bits(np.concatenate([cumoe.dequantize(q) for q in got]), cumoe.dequantize(want))


def test_calibration_lowers_the_error_on_other_tokens(device, rng):
    layer, (seen, unseen) = put(layer_of(rng), device), np.split(tokens_of(rng, 1000), 2)
    plain, calibrated = (
        output_errors(layer, quantize_experts(layer.experts, INT4, importance=found), unseen).sum()
        for found in (None, importance(layer, seen))
    )
    assert calibrated < 0.9 * plain


@pytest.mark.parametrize("name", ["plain", "weight_on_input", "one_rank"])
def test_each_experts_error_is_that_of_quantizing_it_alone(name, device, rng, monkeypatch):
    monkeypatch.setattr(calibration, "BATCH_SLOTS", 64)
    layer, x = LAYERS[name](rng), tokens_of(rng)
    small, (ids, weights) = quantize_experts(layer.experts, INT4), layer.route(x)
    want = []
    for e in range(E):
        own = np.where(ids - layer.expert_offset == e, e, -1)
        exact, rough = (formulas.moe(x, each, own, weights) for each in (layer.experts, small))
        want.append(np.square(rough - exact).sum(1).mean())
    got = output_errors(put(layer, device), put(small, device), x)
    np.testing.assert_allclose(got, want, rtol=0.05 if device == "cuda" else 0.02)


def test_refusals(rng):
    layer, x = layer_of(rng), tokens_of(rng)
    small = quantize_experts(layer.experts, INT4)
    for call, cause in [
        (lambda: importance(layer.experts, x), "must be a cumoe.MoE"),
        (lambda: importance(layer, [1.0] * H), "x is a list"),
        (lambda: importance(layer, x[:, :3]), "must be .*H=64"),
        (lambda: importance(layer, x[:0]), "at least one token"),
        (lambda: importance(layer, np.full_like(x, np.nan)), "NaN or an infinity"),
        (lambda: output_errors(layer, INT4, x), "must be a cumoe.Experts"),
        (lambda: output_errors(layer, experts_of(rng, 1), x), "quantized.up is"),
        (lambda: output_errors(layer, small, np.full_like(x, np.inf)), "NaN or an infinity"),
        (lambda: quantize_experts(small, INT4), "quantized already"),
        (lambda: quantize_experts(layer.experts, "int4"), "must be a cumoe.Format"),
        (lambda: quantize_experts(layer.experts, INT4, importance=x), "importance must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
