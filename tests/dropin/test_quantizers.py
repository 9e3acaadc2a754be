"""sgl-kernel's quantizers and `shuffle_rows`, against other libraries' vectors and the formulas."""

import cases
import formulas
import numpy as np
import pytest
from exchange import blank, by_column, codes_of, fetch, live, swizzle
from support import assert_same_bits, is_dirty, vector

import cumoe
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT8, INT32, UINT8
from cumoe.interop import sgl_kernel
from cumoe.interop.core import dlpack

equal = np.testing.assert_array_equal
FP8_LIMITS = 1e-10, -448.0, 448.0


def assert_e4m3(q, x, share=0.005):
    want = formulas.nearest(x, "e4m3").astype(E4M3).view(UINT8)
    cases.assert_nearly_same_codes(q, want, share)


def test_a_static_tensor_scale(to):
    v, _ = vector("fp8_per_tensor_static")
    q, scale = to((blank((13, 5, 128), E4M3), v["scale"]))
    sgl_kernel.sgl_per_tensor_quant_fp8(to(v["x"].reshape(13, 5, 128)), q, scale, True)
    cases.assert_nearly_same_codes(codes_of(q).reshape(13, 640), v["q"], 0)
    equal(fetch(scale), v["scale"])


@pytest.mark.parametrize("old", [0, 0.001, 0.5])
def test_a_dynamic_tensor_scale_only_rises(old, to, rng):
    x = cases.matrix(rng, (1000,), FP16)
    q, scale = to((blank(1000, E4M3), np.array([old], FP32)))
    sgl_kernel.sgl_per_tensor_quant_fp8(to(x), q, scale, is_static=False)
    want = max(old, float(np.abs(x).max()) / 448)
    np.testing.assert_allclose(fetch(scale), [want], rtol=1e-6)
    assert_e4m3(codes_of(q), formulas.values(x) / want)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_tensor_of_zeros_has_codes_and_a_scale_of_zero(is_static, to):
    q, scale = to((blank((3, 64), E4M3), np.zeros(1, FP32)))
    sgl_kernel.sgl_per_tensor_quant_fp8(to(np.zeros((3, 64), FP16)), q, scale, is_static)
    assert not codes_of(q).any() and not fetch(scale).any()


def test_by_token(to):
    v, _ = vector("fp8_per_token")
    x = np.concatenate([np.zeros((1, 640), BF16), v["x"][1:]])
    q, scale = to((blank((13, 640), E4M3), blank(13, FP32)))
    sgl_kernel.sgl_per_token_quant_fp8(to(x), q, scale)
    cases.assert_nearly_same_codes(codes_of(q), v["sglang_q"], 0.005)
    np.testing.assert_allclose(fetch(scale), [0, *v["sglang_scale"][1:, 0]], rtol=1e-6)


@pytest.mark.parametrize("is_by_column", [False, True], ids=["by row", "by column"])
def test_fp8_groups(is_by_column, to):
    v, _ = vector("fp8_per_token_group")
    q, scale = to(blank((13, 640), E4M3)), blank((13, 5), FP32)
    scale = by_column(to, scale) if is_by_column else to(scale)
    sgl_kernel.sgl_per_token_group_quant_fp8(to(v["x"]), q, scale, 128, *FP8_LIMITS)
    cases.assert_nearly_same_codes(codes_of(q), v["sglang_q"], 0.005)
    np.testing.assert_allclose(fetch(scale), v["sglang_scale"], rtol=1e-6)


def test_a_larger_eps_matches_deepgemm(to):
    v, _ = vector("fp8_per_token_group")
    q, scale = to((blank((13, 640), E4M3), blank((13, 5), FP32)))
    sgl_kernel.sgl_per_token_group_quant_8bit(to(v["x"]), q, scale, 128, 1e-4, -448, 448)
    cases.assert_nearly_same_codes(codes_of(q), v["deepgemm_q"], 0.005)
    np.testing.assert_allclose(fetch(scale), v["deepgemm_scale"], rtol=1e-6)


@pytest.mark.parametrize(
    ("enable_v2", "variable", "least"),
    [(None, "", 94), (None, "true", 85), (False, "true", 94), (True, "", 85)],
)
def test_packed_ue8m0_groups_in_both_versions(enable_v2, variable, least, to, monkeypatch):
    monkeypatch.setenv("SGLANG_PER_TOKEN_GROUP_QUANT_8BIT_V2", variable)
    v, _ = vector("fp8_per_token_group")
    q, stored = to(blank((13, 640), E4M3)), by_column(to, blank((16, 2), INT32))
    sgl_kernel.sgl_per_token_group_quant_8bit(
        to(v["x"]), q, stored[:13], 128, *FP8_LIMITS, scale_ue8m0=True, enable_v2=enable_v2
    )
    exponents = np.ascontiguousarray(fetch(stored)).view(UINT8)
    want = np.maximum(np.log2(v["sglang_scale_ue8m0"]) + 127, least)
    equal(exponents[:13], np.pad(want, ((0, 0), (0, 3))))
    assert exponents[0, 0] == least and is_dirty(exponents[13:])
    assert_e4m3(codes_of(q), formulas.values(v["x"]) / 2.0 ** (want - 127).repeat(128, 1), 0)


def test_int8_groups_round_to_nearest(to, rng):
    x = cases.matrix(rng, (2, 5, 128), FP32)
    q, scale = to((blank(x.shape, INT8), blank((2, 5, 2), FP32)))
    sgl_kernel.sgl_per_token_group_quant_int8(to(x), q, scale, 64, 1e-10, -128, 127)
    want = np.abs(x).reshape(2, 5, 2, 64).max(-1) / 127
    np.testing.assert_allclose(fetch(scale), want, rtol=1e-6)
    assert np.abs(fetch(q) - x / want.repeat(64, -1)).max() <= 0.5001


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("ue8m0", [False, True], ids=["float", "ue8m0"])
def test_the_mask_and_the_fusion_hold_with_any_scales(fused, ue8m0, to, rng):
    x, mask = cases.matrix(rng, (3, 6, 512 if fused else 256), BF16), np.array([6, 0, 2], INT32)
    rows, hidden = live(mask, 6), formulas.values(x)
    hidden = formulas.activate(*np.split(hidden, 2, -1), cumoe.SWIGLU) if fused else hidden
    x[~rows] = np.nan
    q = to(blank((3, 6, 256), E4M3))
    stored = by_column(to, blank((3, 6, 1), INT32) if ue8m0 else blank((3, 6, 2), FP32))
    sgl_kernel.sgl_per_token_group_quant_8bit(
        to(x), q, stored, 128, *FP8_LIMITS, ue8m0, fused, to(mask)
    )
    scale, want = fetch(stored)[rows], np.abs(hidden[rows]).reshape(-1, 2, 128).max(-1) / 448
    if ue8m0:
        scale, want = formulas.CODES["e8m0"][scale.view(UINT8)[:, :2]], 2 ** np.ceil(np.log2(want))
    np.testing.assert_allclose(scale, want, rtol=1e-5)
    assert_e4m3(codes_of(q)[rows], hidden[rows] / want.repeat(128, 1))
    assert is_dirty(fetch(q)[~rows]) and is_dirty(fetch(stored)[~rows])


def assert_nvfp4(codes, scales, x, divisor):
    """The rows follow upstream's formula, but for ties, which float32 may round either way."""
    x = formulas.values(x) * float(divisor)
    want = formulas.nearest(np.abs(x).reshape(len(x), -1, 16).max(-1) / 6, "e4m3")
    cases.assert_nearly_same_codes(scales, want.astype(E4M3).view(UINT8), 0.01)
    step = formulas.CODES["e4m3"][scales].repeat(16, 1)
    got = formulas.values(cumoe.QArray(codes, scales, cumoe.NVFP4))
    assert (got != formulas.nearest(x / step, "e2m1") * step).mean() < 0.005


def test_nvfp4_matches_modelopt_with_zeros_for_padding(to):
    v, _ = vector("nvfp4")
    codes, scales = sgl_kernel.scaled_fp4_quant(to(v["x"][None]), to(1 / v["scale_2"][None]))
    assert fetch(scales).dtype == E4M3
    is_zero = ~(v["q"].reshape(131, 5, 8) & 0x77).any(-1)  # ModelOpt's scale is then 1 or 2^-9
    equal(codes_of(scales), swizzle(np.where(is_zero, 0, v["scale"])))
    assert ((fetch(codes) & 0x77) != (v["q"] & 0x77)).mean() <= 0.005
    values = cumoe.QArray(fetch(codes), v["scale"], cumoe.NVFP4, outer_scale=v["scale_2"])
    assert (~np.isclose(cumoe.dequantize(values), v["dequant"], 1e-6, 0)).mean() <= 0.005


def test_nvfp4_matches_deepgemm_and_takes_one_row(to):
    v, _ = vector("nvfp4_unit_global_scale")
    codes, scales = sgl_kernel.scaled_fp4_quant(to(v["x"]), 1.0)
    equal(codes_of(scales), swizzle(v["scale"]))
    equal(cumoe.dequantize(cumoe.QArray(fetch(codes), v["scale"], cumoe.NVFP4)), v["dequant"])
    row, scales = sgl_kernel.scaled_fp4_quant(to(v["x"][9]), 1.0)
    equal(fetch(row), fetch(codes)[9:10])
    assert scales.shape == (128, 8)


def test_a_nan_reaches_the_scale_of_codes_that_have_none(to, rng):
    x = cases.matrix(rng, (4, 128), BF16)
    x[0, 3] = np.nan
    scales = codes_of(sgl_kernel.scaled_fp4_quant(to(x), 1.0)[1])
    assert np.flatnonzero(scales == 0x7F).tolist() == [0]
    codes, scales = to((np.zeros(x.shape, INT8), np.zeros((4, 1), INT32)))
    sgl_kernel.sgl_per_token_group_quant_int8(
        to(x), codes, scales, 128, 1e-3, -128, 127, scale_ue8m0=True
    )
    assert (fetch(scales)[:, 0] == 255).tolist() == [True, False, False, False]


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_grouped_nvfp4(fused, to, rng):
    x = cases.matrix(rng, (3, 130, 160 if fused else 80), BF16)
    divisors, mask = np.array([101.3, 7, 33.7], FP32), np.array([130, 0, 37], INT32)
    hidden, function = x.copy(), sgl_kernel.scaled_fp4_grouped_quant
    if fused:
        hidden = formulas.activate(*np.split(formulas.values(x), 2, -1), cumoe.SWIGLU).astype(BF16)
        function = sgl_kernel.silu_and_mul_scaled_fp4_grouped_quant
    x[~live(mask, 130)] = np.nan
    codes, scales = function(*to((x, divisors, mask)))
    assert (codes.shape, dlpack.view(codes).strides) == ((130, 40, 3), (40, 1, 5200))
    assert scales.shape == (32, 4, 2, 4, 2, 3) and fetch(scales).dtype == E4M3
    assert dlpack.view(scales).strides == (16, 4, 1024, 1, 512, 2048)
    assert not codes_of(scales)[..., 1].any()
    for e in (0, 2):
        r, c = np.ogrid[: mask[e], :5]
        own = codes_of(scales)[r % 32, r // 32 % 4, r // 128, c % 4, c // 4, e]
        assert_nvfp4(fetch(codes)[: mask[e], :, e], own, hidden[e, : mask[e]], divisors[e])


@pytest.mark.parametrize("mapped", [False, True], ids=["sorted", "mapped"])
def test_nvfp4_by_expert(mapped, to, rng):
    tokens, picks = cases.matrix(rng, (70, 80), BF16), rng.integers(0, 70, 140).astype(INT32)
    offsets, starts = np.array([[0, 129, 129, 137], [0, 256, 256, 384]], INT32)
    x, divisors = tokens[picks], np.array([101.3, 7, 33.7], FP32)
    given = (tokens if mapped else x), divisors, offsets, starts, 2, (picks if mapped else None)
    codes, scales = sgl_kernel.scaled_fp4_experts_quant(*to(given))
    assert codes.shape == (140, 40) and scales.shape == (640, 8)
    assert not codes_of(scales)[384:].any()
    for e in (0, 2):
        own, stored = slice(*offsets[e : e + 2]), codes_of(scales)[starts[e] : starts[e + 1]]
        linear = cumoe.layouts.from_swizzled(stored, len(x[own]), 5)
        equal(stored, swizzle(linear))
        assert_nvfp4(fetch(codes)[own], linear, x[own], divisors[e])


@pytest.mark.parametrize("dtype", [FP32, BF16, E4M3, UINT8], ids=str)
def test_shuffle_rows_copies_every_byte(dtype, to, rng):
    x = rng.integers(0, 256, (5, 21 * dtype.itemsize), UINT8).view(dtype)
    picks = np.array([4, 0, 0, 10**6, 3, -1], INT32)
    got = fetch(sgl_kernel.shuffle_rows(*to((x, picks)), (6, 21)))
    assert got.dtype == dtype
    assert_same_bits(got[[0, 1, 2, 4]], x[[4, 0, 0, 3]])
    assert not got[[3, 5]].view(UINT8).any()


def test_no_tokens(to):
    x, q = to((blank((0, 128), BF16), blank((0, 128), E4M3)))
    scale = to(np.zeros(1, FP32))
    sgl_kernel.sgl_per_tensor_quant_fp8(x, q, scale, False)
    sgl_kernel.sgl_per_token_quant_fp8(x, q, to(blank(0, FP32)))
    sgl_kernel.sgl_per_token_group_quant_8bit(
        x, q, to(blank((0, 1), INT32)), 128, *FP8_LIMITS, True
    )
    assert not fetch(scale).any()
    assert [part.shape for part in sgl_kernel.scaled_fp4_quant(x, 1.0)] == [(0, 64), (0, 8)]
