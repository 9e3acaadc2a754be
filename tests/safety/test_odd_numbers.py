"""Scales, limits, biases and sums that are easily applied twice, rounded or lost."""

import json
import shutil
from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import Row
from paths import (
    LOOPS,
    NATIVE,
    assert_layer,
    assert_product,
    check,
    encode,
    every_format,
    every_size,
    fused,
    problem,
    product,
    results,
)
from support import ROUNDOFF, VECTORS, get, put, wide

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, NVFP4
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT32
from cumoe.formats import PRESETS

FP8 = LOOPS["promoted"]


def one_channel(row, *values, tokens=20):
    """Tokens with a 1 in column 0, all for one expert, and matrices with one value, at [0, 0]."""
    x = np.zeros((tokens, 128), cases.activation_type(row.activations))
    matrices = np.zeros((len(values), 1, 128, 128), FP32)
    x[:, 0], matrices[:, 0, 0, 0] = 1, values
    return x, np.zeros((tokens, 1), INT32), np.ones((tokens, 1), FP32), matrices


def experts_from(row, *matrices, **options):
    parts = (encode(w, row.weights, row.scales) for w in matrices)
    return cumoe.Experts(*parts, act_format=row.act_format, **options)


@pytest.mark.parametrize("format", PRESETS.values(), ids=str)
def test_a_group_of_zeros_has_a_finite_scale_and_comes_back(format, device, rng):
    x = cases.matrix(rng, (256, 384))
    x[5, 128:256], x[128:, 256:] = 0, 0
    q = cumoe.quantize(put(x, device), format)
    for values in (formulas.values(get(q)), wide(cumoe.dequantize(q))):
        assert np.isfinite(values).all()
        assert not values[wide(x) == 0].any()
        assert values[5, :128].any()


@every_format
def test_groups_of_zeros_in_tokens_weights_and_hidden_values(row, device, rng):
    x, _, ids, weights = problem(rng, row)
    gate, up, down = rng.standard_normal((3, 4, 256, 256), FP32) / 16
    x[0], x[1, 128:], up[0, 128:], gate[1, :, :128], down[2, :, 128:] = 0, 0, 0, 0, 0
    want = check(device, x, experts_from(row, gate, up, down), ids, weights, paths=NATIVE)
    assert want.any(1).tolist() == [False] + [True] * 19


@pytest.mark.parametrize(
    ("value", "cause"), [(None, "has no tensor"), (0, "a scale of 0"), (np.nan, "a NaN")]
)
def test_a_broken_global_scale_fails_the_load_and_names_its_expert(value, cause, device, tmp_path):
    source = VECTORS / "checkpoints/qwen3_moe_nvfp4_modelopt"
    path = shutil.copytree(source, tmp_path / "model") / "model.safetensors"
    name, content = "model.layers.1.mlp.experts.2.up_proj.weight_scale_2", path.read_bytes()
    data = 8 + int.from_bytes(content[:8], "little")
    start, stop = (data + at for at in json.loads(content[8:data])[name]["data_offsets"])
    if value is None:
        path.write_bytes(content.replace(name.encode(), name.replace(".1.", ".7.").encode()))
    else:
        path.write_bytes(content[:start] + np.float32(value).tobytes() + content[stop:])
    with pytest.raises(ValueError, match=cause) as caught:
        cumoe.load(path.parent, 1, device=device)
    assert name in str(caught.value)


def test_slices_that_cut_through_blocks_keep_their_scales_and_sum_to_the_whole(device, rng):
    x, whole, ids, weights = problem(rng, replace(FP8, activations=BF16), inner=768)
    parts = []
    for own in (slice(start, start + 192) for start in range(0, 768, 192)):
        part = cumoe.Experts(whole.gate[:, own], whole.up[:, own], whole.down[:, :, own])
        np.testing.assert_array_equal(formulas.values(part.up), formulas.values(whole.up)[:, own])
        parts.append(results(device, x, part, ids, weights, paths=NATIVE))
    want = formulas.moe(x, whole, ids, weights)
    for shares in zip(*parts, strict=True):
        assert_layer(sum(map(wide, shares)), want, None, shares[0].dtype)


def test_two_scales_for_192_rows_cover_128_and_64(device, rng):
    ones, scale = np.ones((1, 192, 128), E4M3), np.array([[[1], [3]]], FP32)
    w, want = cumoe.QArray(ones, scale, FP8_BLOCK), [1] * 128 + [3] * 64
    assert wide(cumoe.dequantize(put(w, device)))[0, :, 0].tolist() == want
    a = cumoe.QArray(np.eye(20, 128).astype(E4M3), np.ones((20, 1), FP32), FP8_GROUP)
    assert wide(product(device, a, w)).tolist() == [want] * 20
    check(device, *problem(rng, FP8, inner=192))
    with pytest.raises(ValueError, match=r"scale is \[1, 2, 1\], but .* needs \[1, 3, 1\]"):
        cumoe.QArray(ones, scale, cumoe.Format("e4m3", (64, 128)))


def test_gate_and_up_each_use_their_own_global_scale(device, rng):
    x, _, ids, weights = problem(rng, LOOPS["shared"])
    matrices = rng.standard_normal((3, 4, 256, 256), FP32) / 16
    parts = (
        cumoe.quantize(w, NVFP4, outer_scale=scale)
        for w, scale in zip(matrices, (0.01, 0.08, 0.02), strict=True)
    )
    check(device, x, cumoe.Experts(*parts), ids, weights, paths=NATIVE)


@every_size
def test_a_scale_that_is_no_power_of_two_is_kept(tokens, device):
    x, ids, weights, (codes,) = one_channel(FP8, 2, tokens=tokens)
    w = cumoe.QArray(codes.astype(E4M3), np.full((1, 1, 1), 0.3, FP32), FP8_BLOCK)
    assert get(cumoe.dequantize(put(w, device)))[0, 0, 0] == np.float32(0.6)
    got = product(device, cumoe.quantize(x, FP8_GROUP), w)
    np.testing.assert_allclose(wide(got)[:, 0], 0.6, rtol=4 * ROUNDOFF[BF16])
    experts = cumoe.Experts(w, w, w, act_format=FP8_GROUP)
    for got in results(device, x, experts, ids, weights):  # A lone value is quantized exactly.
        want = np.eye(1, 128).repeat(tokens, 0) * 0.6**3 * formulas.sigmoid(0.6)
        assert_layer(got, want, None)


@every_format
@pytest.mark.parametrize(
    "halves", [np.s_[:128, 128:], np.s_[0::2, 1::2]], ids=["halves", "interleaved"]
)
def test_a_limit_holds_gate_and_up(halves, row, device):
    x, ids, weights, (gate, up, down) = one_channel(row, 30, -30, 1)
    both = np.empty((1, 256, 128), FP32)
    both[:, halves[0]], both[:, halves[1]] = gate, up
    both, down = put(tuple(encode(w, row.weights, row.scales) for w in (both, down)), device)
    experts = cumoe.Experts(
        *(both[:, half] for half in halves),
        down,
        activation=cumoe.Activation(limit=10),
        act_format=row.act_format,
    )
    want = check(device, x, experts, ids, weights, paths=NATIVE)
    np.testing.assert_allclose(want[:, 0], -100, rtol=2**-4)  # half a step of E4M3


@pytest.mark.parametrize(("loop", "tokens"), [("shared", 2), *((loop, 20) for loop in LOOPS)])
def test_the_down_bias_is_inside_the_weighting(loop, tokens, device, rng):
    row, bias = LOOPS[loop], np.ones((2, 128), FP32)
    experts = experts_from(row, *np.zeros((3, 2, 128, 128), FP32), down_bias=bias)
    ids, weights = (np.tile(pair, (tokens, 1)) for pair in (np.int32([0, 1]), np.float32([3, 1])))
    x = cases.tokens(rng, tokens, 128)
    for got in results(device, x, experts, ids, weights / 4, paths=NATIVE):
        assert (wide(got) == 1).all()


@pytest.mark.parametrize("row", [*LOOPS.values(), Row(FP16, FP16)], ids=[*LOOPS, "fp16"])
def test_a_hidden_value_past_the_range_of_fp16(row, device):
    x, ids, weights, matrices = one_channel(row, 300, 300, 2**-10)
    paths = [fused] if row.activations == FP16 else None  # `activate` would have to return FP16
    want = check(device, x, experts_from(row, *matrices), ids, weights, paths=paths)
    np.testing.assert_allclose(want[:, 0], 87.9, rtol=3 * ROUNDOFF[BF16])  # three BF16 scales


def test_fp16_tokens_have_the_range_of_bf16_if_they_are_quantized(device):
    x, ids, weights, matrices = one_channel(FP8, 300, 300, 2**-10)
    got = fused(device, x.astype(FP16), experts_from(FP8, *matrices), ids, weights)
    np.testing.assert_allclose(wide(got)[:, 0], 87.9, rtol=(3 + 6**0.5) * ROUNDOFF[BF16])


def test_a_long_sum_of_positive_fp8_products_does_not_stall(device, rng):
    up = rng.uniform(0.5, 1, (1, 128, 16384)).astype(FP32)
    experts = experts_from(FP8, up / 8192, up / 8192, up.mT)
    for tokens in (2,) if device == "cpu" else (2, 20, 130):
        x = rng.uniform(0.5, 1, (tokens, 16384)).astype(BF16)
        a = cumoe.quantize(x, FP8_GROUP)
        assert_product(product(device, a, experts.up), a, experts.up[0])
        check(device, x, experts, np.zeros((tokens, 1), INT32), np.ones((tokens, 1), FP32))
