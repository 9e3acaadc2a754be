"""`activate`, against SGLang's kernel and the formulas."""

import cases
import formulas
import numpy as np
import pytest
from cases import ACTIVATIONS
from support import ROUNDOFF, dirty, get, is_dirty, put, strided, vector, wide

import cumoe
from cumoe.formats import BF16, FP16, FP32, INT32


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


@pytest.mark.parametrize("format", cases.PRESETS, ids=str)
def test_quantized_on_the_way_out(format, device, rng):
    gate, up = cases.matrix(rng, (2, 37, 328), BF16, 2)
    got = cumoe.activate(put(gate, device), put(up, device), cumoe.SWIGLU, format=format)
    cases.assert_quantized(get(got), formulas.activate(wide(gate), wide(up), cumoe.SWIGLU))


@pytest.mark.parametrize("static", [False, True], ids=["by group", "static"])
def test_masked_and_quantized_matches_sglang(static, device):
    v, _ = vector("ep_silu_and_mul_masked_post_quant")
    both = put(v["input"].reshape(32, 512), device)
    groups = cumoe.Groups(np.arange(0, 32, 8, dtype=INT32), v["masked_m"])
    got = cumoe.activate(
        both[:, :256],
        both[:, 256:],
        cumoe.SWIGLU,
        groups=put(groups, device),
        format=cumoe.FP8_TENSOR if static else cumoe.FP8_GROUP,
        scale=put(v["static_scale"], device) if static else None,
    )
    got, live = get(got), np.arange(8) < v["masked_m"][:, None]
    want = v["output_static" if static else "output"]
    cases.assert_nearly_same_codes(got.data[live.ravel()], want[live], 0.01)
    if not static:
        np.testing.assert_allclose(got.scale[live.ravel()], v["output_scale"][live], rtol=1e-5)


@pytest.mark.parametrize("format", [None, cumoe.FP8_GROUP], ids=str)
def test_no_tokens(format, device):
    x = put(np.zeros((0, 256), BF16), device)
    assert cumoe.activate(x, x, cumoe.SWIGLU, format=format).shape == (0, 256)
