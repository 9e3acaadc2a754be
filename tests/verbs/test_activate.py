"""`activate`, against SGLang's kernel and the formulas."""

import cases
import formulas
import numpy as np
import pytest
from cases import ACTIVATIONS
from quantized import PRESETS, assert_follows_formulas, assert_same_parts, dirty_qarray, ue8m0
from support import ROUNDOFF, assert_same_bits, dirty, get, is_dirty, put, strided, vector, wide

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32, INT32
from cumoe.base.values import arrays, map_arrays


def assert_rounded(got, want):
    """Right to the result's rounding, after float32 arithmetic with fast exponentials."""
    np.testing.assert_allclose(wide(got), want, rtol=ROUNDOFF[got.dtype] + 1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "ungated"])
def test_matches_formulas(gated, activation, device, rng):
    gate, up = cases.matrix(rng, (2, 37, 328), BF16, 2)
    got = cumoe.activate(put(gate, device) if gated else None, put(up, device), activation)
    assert got.dtype == BF16
    assert_rounded(got, formulas.activate(wide(gate) if gated else None, wide(up), activation))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    "halves",
    [(np.s_[:, :101], np.s_[:, 101:]), (np.s_[:, 0::2], np.s_[:, 1::2])],
    ids=["halves", "interleaved"],
)
def test_two_views_of_one_array(halves, dtype, device, rng):
    both = cases.matrix(rng, (9, 202), dtype, 2)
    there = strided(both, device)
    got = cumoe.activate(*(there[half] for half in halves), cumoe.SWIGLU)
    assert_rounded(got, formulas.activate(*(wide(both[half]) for half in halves), cumoe.SWIGLU))


def test_the_limit_clamps_both_sides_and_large_gates_stay_finite(device):
    gate, up = put((np.array([[30, -3e4]], FP32), np.array([[-30, 1]], FP32)), device)
    got = cumoe.activate(gate, up, cumoe.Activation(limit=10))
    assert_rounded(got, [[-100 / (1 + np.exp(-10)), 0]])


def test_parameters_for_each_expert_and_dead_rows(device, rng):
    groups, live = cases.groups([3, 0, 130, 1], gap=2)
    activation = cases.per_expert_activation(4)
    gate, up = cases.matrix(rng, (2, len(live), 100), BF16, 2)
    out = dirty(up.shape, BF16, device)
    arguments = put((gate, up, activation), device)
    assert cumoe.activate(*arguments, groups=put(groups, device), out=out) is out
    for expert, (start, count) in enumerate(zip(groups.starts, groups.counts, strict=True)):
        rows = slice(start, start + count)
        want = formulas.activate(wide(gate[rows]), wide(up[rows]), activation, expert)
        assert_rounded(get(out)[rows], want)
    assert is_dirty(get(out)[~live])


@pytest.mark.parametrize("experts", [31, 32, 33, 700])
def test_many_groups_with_long_stretches_of_empty_ones(experts, device, rng):
    """More live rows than a GPU has warps."""
    counts = rng.integers(0, 20_000 // experts, experts)
    counts[experts // 3 : experts // 2] = 0
    groups, live = cases.groups(counts, gap=3)
    activation = cases.per_expert_activation(experts)
    gate, up = cases.matrix(rng, (2, len(live), 16), BF16, 2)
    want = cumoe.activate(gate, up, activation, groups=groups)
    out = dirty(up.shape, BF16, device)
    cumoe.activate(*put((gate, up, activation), device), groups=put(groups, device), out=out)
    np.testing.assert_allclose(wide(get(out)[live]), wide(want[live]), rtol=2**-7, atol=1e-6)
    assert is_dirty(get(out)[~live])


@pytest.mark.parametrize("format", [None, cumoe.FP8_GROUP, cumoe.FP8_ROW], ids=str)
def test_groups_are_cut_to_the_rows_that_exist(format, device, rng):
    starts, counts = np.array([[-9, -2, 4, 7, 2**31 - 2], [3, 5, 2, 6, 9]], INT32)
    live = np.isin(np.arange(8), [0, 1, 2, 4, 5, 7])
    x = put(cases.matrix(rng, (8, 256), BF16), device)
    want = get(cumoe.activate(x, x, cumoe.SWIGLU, format=format))
    out = map_arrays(lambda part: dirty(part.shape, part.dtype, device), want)
    groups = put(cumoe.Groups(starts, counts), device)
    cumoe.activate(x, x, cumoe.SWIGLU, groups=groups, format=format, out=out)
    for got, part in zip(arrays(get(out)), arrays(want), strict=True):
        assert_same_bits(got[live], part[live])
        assert is_dirty(got[~live])


@pytest.mark.parametrize("format", PRESETS, ids=str)
@pytest.mark.parametrize("counts", [[3, 0, 9, 1], [3, 0, 130, 1]], ids=["few", "many"])
def test_quantized_on_the_way_out(format, counts, device, rng):
    groups, live = cases.groups(counts, gap=2)
    activation = cases.per_expert_activation(4)
    gate, up = cases.matrix(rng, (2, len(live), 1168), BF16, 2)
    want = np.zeros(up.shape)
    for expert, (start, count) in enumerate(zip(groups.starts, counts, strict=True)):
        rows = slice(start, start + count)
        want[rows] = formulas.activate(wide(gate[rows]), wide(up[rows]), activation, expert)
    gate[~live] = up[~live] = 1e30
    out = dirty_qarray(up.shape, format, device)
    arguments = put((gate, up, activation), device)
    assert cumoe.activate(*arguments, groups=put(groups, device), format=format, out=out) is out
    assert_follows_formulas(out, want, live)
    assert is_dirty(get(out.data)[~live])


@pytest.mark.parametrize(
    ("format", "columns", "static"),
    [
        (cumoe.INT8_ROW, 101, {}),
        (cumoe.FP8_ROW, 33000, {}),
        (cumoe.FP8_TENSOR, 272, {"scale": 0.01}),
        (cumoe.NVFP4, 102, {"outer_scale": 0.002}),
    ],
    ids=str,
)
def test_an_exact_activation_gives_the_bits_of_the_reference(format, columns, static, device, rng):
    """The product of three BF16 values is exact in float32."""
    gate, up = cases.matrix(rng, (2, 3, columns), BF16, 2)
    got = cumoe.activate(*put((gate, up), device), cumoe.RELU2, format=format, **static)
    exact = formulas.activate(wide(gate), wide(up), cumoe.RELU2).astype(FP32)
    assert_same_parts(got, cumoe.quantize(exact, format, **static))


@pytest.mark.parametrize(
    ("format", "suffix"),
    [(cumoe.FP8_GROUP, ""), (ue8m0(cumoe.FP8_GROUP), "_ue8m0"), (cumoe.FP8_TENSOR, "_static")],
    ids=["by group", "ue8m0", "static"],
)
def test_masked_and_quantized_matches_sglang(format, suffix, device):
    v, _ = vector("ep_silu_and_mul_masked_post_quant")
    both, static = put(v["input"].reshape(32, 512), device), suffix == "_static"
    groups = cumoe.Groups(np.arange(0, 32, 8, dtype=INT32), v["masked_m"])
    got = cumoe.activate(
        both[:, :256],
        both[:, 256:],
        cumoe.SWIGLU,
        groups=put(groups, device),
        format=format,
        scale=put(v["static_scale"], device) if static else None,
    )
    got, live = get(got), np.arange(8) < v["masked_m"][:, None]
    cases.assert_nearly_same_codes(got.data[live.ravel()], v["output" + suffix][live], 0.01)
    if not static:
        scale = got.scale[live.ravel()]
        scale = formulas.CODES["e8m0"][scale] if suffix else scale
        np.testing.assert_allclose(scale, v["output_scale" + suffix][live], rtol=1e-5)


@pytest.mark.parametrize("format", [None, cumoe.FP8_GROUP], ids=str)
def test_no_tokens(format, device):
    x = put(np.zeros((0, 256), BF16), device)
    assert cumoe.activate(x, x, cumoe.SWIGLU, format=format).shape == (0, 256)
