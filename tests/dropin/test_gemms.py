"""sgl-kernel's GEMMs, against float64 on the same operands and against other libraries' packers."""

import cases
import formulas
import numpy as np
import pytest
import test_layouts as packers
from exchange import blank, by_column, fetch, marlin, swizzle
from support import ROUNDOFF, assert_rows_close, assert_same_bits, vector

import cumoe
from cumoe.base.dtypes import BF16, E4M3, E5M2, FP16, FP32, INT8, INT32, UINT8
from cumoe.interop import sgl_kernel
from cumoe.interop.sgl_kernel import scalar_types

M = 13
values = formulas.values


def assert_product(got, want, dtype, device, roundings=2):
    """On a GPU, so many `roundings` of scales and weights to 16 bits may precede the result's."""
    got = fetch(got)
    assert got.dtype == dtype
    before = 2.0**-19 if device == "cpu" else roundings * ROUNDOFF[dtype] + 2.0**-19
    assert_rows_close(got, want, ROUNDOFF[dtype] + before)


@pytest.mark.parametrize(
    ("function", "format", "dtype"),
    [
        (sgl_kernel.int8_scaled_mm, cumoe.INT8_ROW, INT8),
        (sgl_kernel.fp8_scaled_mm, cumoe.FP8_ROW, E4M3),
    ],
    ids=["int8", "fp8"],
)
def test_scaled_mm(function, format, dtype, to, device, rng):
    a, w = (cases.matrix(rng, (rows, 256), format) for rows in (M, 136))
    bias, want = cases.matrix(rng, (136,), BF16, 9), values(a) @ values(w).T
    given = to(a.data.view(dtype)), to(w.data.view(dtype)).T, *to((a.scale, w.scale[:, 0]))
    assert_product(function(*given, BF16), want, BF16, device, 1)
    assert_product(function(*given, BF16, to(bias)), want + values(bias), BF16, device, 1)


def test_blockwise_mm(to, device, rng):
    a, w = (
        cases.matrix(rng, (M, 384), cumoe.FP8_GROUP),
        cases.matrix(rng, (256, 384), cumoe.FP8_BLOCK),
    )
    codes = to(a.data.view(E4M3)), to(w.data.view(E4M3)).T
    got = sgl_kernel.fp8_blockwise_scaled_mm(*codes, by_column(to, a.scale), to(w.scale).T, BF16)
    assert_product(got, values(a) @ values(w).T, BF16, device, 1)


@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)], ids=str)
def test_bmm(types, to, device, rng):
    a, b = (
        cases.matrix(rng, shape, t)
        for shape, t in zip([(3, M, 128), (3, 128, 72)], types, strict=True)
    )
    want = 0.75 * 3 * values(a) @ values(b)
    given = to(a), by_column(to, b), *to((np.array(0.75, FP32), np.array([3], FP32)))
    assert_product(sgl_kernel.bmm_fp8(*given, BF16), want, BF16, device, 1)
    out = to(blank((M, 3, 72), BF16)).swapaxes(0, 1)
    assert sgl_kernel.bmm_fp8(*given, BF16, out) is out
    assert_product(out, want, BF16, device, 1)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_nvfp4_mm(dtype, to, device, rng):
    a, w = (cases.matrix(rng, (rows, 96), cumoe.NVFP4) for rows in (M, 160))
    scales, alpha = (swizzle(q.scale).view(E4M3) for q in (a, w)), a.outer_scale * w.outer_scale
    got = sgl_kernel.cutlass_scaled_fp4_mm(*to((a.data, w.data, *scales, alpha)), dtype)
    assert_product(got, values(a) @ values(w).T, dtype, device, 0)


def test_deepseeks_two_gemms(to, device, rng):
    x, w = cases.matrix(rng, (M, 7168)), cases.matrix(rng, (256, 7168))
    want, out = values(x) @ values(w).T, to(blank((M, 256), BF16))
    x, w = to((x, w))
    assert sgl_kernel.dsv3_fused_a_gemm(x, w.T, out) is out
    for got in (out, sgl_kernel.dsv3_fused_a_gemm(x, w.T), sgl_kernel.dsv3_router_gemm(x, w)):
        assert_product(got, want, BF16, device, 0)
    got = fetch(sgl_kernel.dsv3_router_gemm(x, w, FP32))
    assert got.dtype == FP32
    assert_rows_close(got, want, 7168 / 16 * ROUNDOFF[FP32])  # a rounding for each 16 columns


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_awq_dequantize(dtype, to):
    v, _ = vector("awq_int4")
    own = v["scales"].astype(FP32).repeat(64, 0)
    steps = np.rint(np.divide(v["dequant"], own, out=np.zeros_like(own), where=own != 0))
    got = sgl_kernel.awq_dequantize(*to((v["qweight"], v["scales"].astype(dtype), v["qzeros"])))
    want = (steps * own.astype(dtype).astype(FP32)).astype(dtype)
    np.testing.assert_array_equal(fetch(got), want, strict=True)


def qserve_tokens(rng):
    x = rng.standard_normal((M, packers.K))
    scale = (np.abs(x).max(1) / 127).astype(FP16)
    return np.rint(x / scale[:, None]).clip(-127, 127).astype(INT8), scale, x.sum(1).astype(FP16)


def test_qserve_by_channel_uses_the_sums_that_it_is_given(to, device, rng):
    codes, (a, ascales, sums) = rng.integers(0, 16, (2, packers.N, packers.K)), qserve_tokens(rng)
    wscales = rng.uniform(0.01, 0.1, packers.N).astype(FP16)
    w_szs = (rng.integers(0, 16, packers.N) * wscales).astype(FP16)
    given = to((a, packers.qserve_bytes(codes)[0], wscales, ascales, w_szs, sums))
    want = a @ codes[0].T * np.outer(values(ascales), values(wscales))
    want -= np.outer(values(sums), values(w_szs))
    assert_product(sgl_kernel.qserve_w4a8_per_chn_gemm(*given), want, FP16, device, 0)
    out = to(blank(want.shape, FP16))
    assert sgl_kernel.qserve_w4a8_per_chn_gemm(*given, out) is out
    assert_product(out, want, FP16, device, 0)


def test_qserve_by_group(to, device, rng):
    (a, ascales, _), n = qserve_tokens(rng), np.arange(packers.N)
    codes = rng.integers(0, 16, (2, packers.N, packers.K))
    zero, s8 = rng.integers(0, 16, (packers.N, 3)), rng.integers(1, 9, (packers.N, 3))
    wscales, stored = rng.uniform(0.001, 0.01, packers.N).astype(FP16), np.zeros((2, 3, 64), INT8)
    stored[..., 32 * (n // 32) + 4 * (n % 8) + n // 8 % 4] = np.stack([-zero * s8, s8]).mT
    given = to((a, packers.qserve_bytes(codes)[0], *stored, wscales, ascales))
    w8 = (codes[0] - zero.repeat(64, 1)) * s8.repeat(64, 1)
    want = a @ w8.T * np.outer(values(ascales), values(wscales))
    assert_product(sgl_kernel.qserve_w4a8_per_group_gemm(*given), want, FP16, device, 0)


@pytest.mark.parametrize("name", ["gptq_int4", "gptq_int4_actorder_asym", "gptq_int8_channelwise"])
def test_gptq_before_and_after_its_shuffle(name, to, device, rng):
    v, about = vector(name)
    a, bits = cases.matrix(rng, (M, 256), FP16), int(about["bits"])
    want, given = values(a) @ v["dequant"], to((a, v["qweight"], v["qzeros"], v["scales"]))
    assert_product(sgl_kernel.gptq_gemm(*given, to(v["g_idx"]), False, bits), want, FP16, device)
    perm = np.argsort(v["g_idx"]) if about["desc_act"] == "true" else np.empty(0)
    perm = to(perm.astype(INT32))
    assert sgl_kernel.gptq_shuffle(given[1], perm, bits) is None
    assert_product(sgl_kernel.gptq_gemm(*given, perm, True, bits), want, FP16, device)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_shuffle_of_every_width(bits, to, device, rng):
    codes, zero, scale, g_idx, w = (x[0] for x in packers.weights(rng, bits, low=1))
    qweight, perm = to((packers.words_of(codes, bits).T, np.argsort(g_idx).astype(INT32)))
    sgl_kernel.gptq_shuffle(qweight, perm, bits)
    want = packers.words_of(codes[:, fetch(perm)], bits, packers.shuffled_places(bits)).T
    assert_same_bits(fetch(qweight), want)
    a = cases.matrix(rng, (M, packers.K), FP16)
    parts = to((packers.words_of(zero.T - 1, bits), scale.T))
    got = sgl_kernel.gptq_gemm(to(a), qweight, *parts, perm, True, bits)
    assert_product(got, values(a) @ w.T, FP16, device)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_gptq_adds_one_to_each_zero_point_with_no_carry(is_shuffled, to, device, rng):
    """As upstream's kernel does, so a field of 15 is 16 and leaves its neighbour alone."""
    codes, stored = rng.integers(0, 16, (64, 128)), rng.choice([0, 7, 15], (2, 64))
    a, scales = cases.matrix(rng, (M, 128), FP16), rng.uniform(0.5, 2, (2, 64)).astype(FP16)
    given = to((a, packers.words_of(codes, 4).T, packers.words_of(stored, 4), scales))
    if is_shuffled:
        sgl_kernel.gptq_shuffle(given[1], None, 4)
    w = (codes.T - (stored + 1).repeat(64, 0)) * values(scales).repeat(64, 0)
    assert_product(sgl_kernel.gptq_gemm(*given, None, is_shuffled, 4), values(a) @ w, FP16, device)


def test_gptq_on_a_k_shard_of_act_order_weights(to, rng):
    v, _ = vector("gptq_int4_actorder_asym")
    a = cases.matrix(rng, (M, 128), FP16)
    given = to((a, v["qweight"][:16], v["qzeros"], v["scales"], v["g_idx"][:128]))
    with cumoe.trace(dry_run=True):  # whose conversion a GPU keeps
        sgl_kernel.gptq_gemm(*given, False, 4)
    got = sgl_kernel.gptq_gemm(*given, False, 4)
    assert_rows_close(
        fetch(got), values(a) @ values(v["dequant"][:128].astype(FP16)), ROUNDOFF[FP16]
    )


def marlin_gemm(to, a, parts, kind, global_scale=None, c=None, **options):
    qweight, scales, zeros, g_idx, perm = to(tuple(parts))
    sizes = len(a), scales.shape[1], a.shape[1]
    return sgl_kernel.gptq_marlin_gemm(
        to(a),
        c,
        qweight,
        scales,
        to(global_scale),
        zeros,
        g_idx,
        perm,
        None,
        kind,
        *sizes,
        **options,
    )


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("marlin_int4", scalar_types.uint4b8),
        ("marlin_int8_channelwise", scalar_types.uint8b128),
        ("marlin_int4_actorder", "uint4b8"),
        ("marlin_awq_int4", scalar_types.uint4),
    ],
)
def test_marlin_matches_sglangs_packer(name, kind, to, rng):
    v, _ = vector(name)
    names = "marlin_qweight", "marlin_scales", "marlin_zeros", "g_idx_sorted", "sort_indices"
    parts = [v.get(part, np.empty(0, INT32)) for part in names]
    a, c = cases.matrix(rng, (M, 128), FP16), to(blank((M, 128), FP16))
    assert marlin_gemm(to, a, parts, kind, c=c, use_atomic_add=True) is c
    got = fetch(c)  # The vector's weights are rounded to FP16, as a GPU's are.
    assert_rows_close(got, values(a) @ values(v["dequant"]), 3 * ROUNDOFF[FP16])
    assert marlin_gemm(to, a[:0], parts, kind).shape == (0, 128)


def test_marlin_with_float_zero_points(to, device, rng):
    (qweight, scales, *_), w = marlin(rng, 64, 128)
    zero, a = rng.uniform(0, 15, (64, 2)).astype(FP16), cases.matrix(rng, (M, 128), FP16)
    scale = values(cumoe.layouts.from_marlin(qweight[0], scales[0], bits=4).scale)
    w = w[0] + ((8 - values(zero)) * scale).repeat(64, 1)
    parts = qweight[0], scales[0], packers.marlin_scales(zero), None, None
    got = marlin_gemm(to, a, parts, "uint4", is_zp_float=True)
    assert_product(got, values(a) @ w.T, FP16, device)


def test_marlin_on_a_k_shard_of_act_order_weights(to, rng):
    parts, w = marlin(rng, 64, 128, zeros=True, act_order=True, shards=3)
    a = cases.matrix(rng, (M, 128), FP16)
    got = marlin_gemm(to, a, [part[0] for part in parts], "uint4", is_k_full=False)
    assert_rows_close(fetch(got), values(a) @ values(w[0].astype(FP16)).T, ROUNDOFF[FP16])


def test_marlin_fp8(to, device, rng):
    w = cases.matrix(rng, (2, 64, 256), cumoe.FP8_GROUP)
    w, a = cumoe.QArray(w.data, w.scale.astype(BF16), w.format), cases.matrix(rng, (M, 256))
    scales = packers.marlin_scales((w.scale.astype(FP32) * 2.0**120).astype(BF16))
    parts = packers.marlin_words(w.data, 8)[0], scales[0], None, None, None
    got = marlin_gemm(to, a, parts, scalar_types.float8_e4m3fn)
    assert_product(got, values(a) @ values(w[0]).T, BF16, device)


def test_marlin_nvfp4(to, device, rng):
    codes, scale = rng.integers(0, 16, (2, 64, 128)), rng.integers(40, 70, (64, 8)).astype(UINT8)
    w = formulas.CODES["e2m1"][codes[0]] * formulas.CODES["e4m3"][scale].repeat(16, 1) * 0.375
    stored = ((scale.view(E4M3).astype(FP16) * 128).view(np.uint16) >> 7).astype(UINT8)
    scales = packers.marlin_scales(stored, True).view(E4M3)
    a, parts = cases.matrix(rng, (M, 128)), (packers.marlin_words(codes, 4)[0], scales, *[None] * 3)
    got = marlin_gemm(to, a, parts, "float4_e2m1f", np.array([0.375 * 2.0**119], BF16))
    assert_product(got, values(a) @ w.T, BF16, device)
