"""`cumoe.layouts`, against other libraries' packers and against each layout's index formula."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_same_bits, get, put, vector

import cumoe
from cumoe import layouts
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT8, INT32, UINT8

N, K = 64, 192


def convert(function, device, *arrays, **options):
    return get(function(*put(arrays, device), **options))


def assert_values(q, want):
    np.testing.assert_array_equal(cumoe.dequantize(q).astype(want.dtype), want, strict=True)


def words_of(codes, bits, places=None):
    """Rows of codes as int32 words. Bit `t` of code `i` goes to bit `places[i, t]` of its row."""
    count = codes.shape[-1]
    if places is None:
        places = np.arange(count * bits).reshape(count, bits)
    stream = np.zeros((*codes.shape[:-1], -(-count * bits // 32) * 32), UINT8)
    stream[..., places] = codes[..., None] >> np.arange(bits) & 1
    return np.packbits(stream, -1, bitorder="little").view(INT32)


def shuffled_places(bits):
    """Where `gptq_shuffle` puts the bits of each code in a column."""
    i, t = np.ogrid[:K, :bits]
    if bits == 8:
        return 8 * i + t
    if bits != 3:
        per_word = 32 // bits
        return 32 * (i // per_word) + 16 * (i % 2) + bits * (i % per_word // 2) + t
    j = i % 32
    regular = 32 * (j // 10) + 16 * (j % 2) + 3 * (j % 10 // 2) + t
    return 96 * (i // 32) + np.where(j < 30, regular, 32 * t + 16 * (j - 30) + 15)


def weights(rng, bits, columns=K, low=0):
    """Two experts' codes, zero points from `low` on, scales, act-order groups of 32, and values."""
    groups = -(-columns // 32)
    codes = rng.integers(0, 2**bits, (2, N, columns))
    zero = rng.integers(low, low + 2**bits, (2, N, groups))
    scale = rng.uniform(-2, 2, zero.shape).astype(FP16)
    g_idx = np.stack([rng.permutation(columns) // 32 for _ in range(2)]).astype(INT32)
    own_zero, own_scale = (np.take_along_axis(x, g_idx[:, None], -1) for x in (zero, scale))
    return codes, zero, scale, g_idx, ((codes - own_zero) * own_scale.astype(float)).astype(FP32)


@pytest.mark.parametrize(
    "name", ["gptq_int4", "gptq_int4_actorder_asym", "gptq_int8_channelwise", "gptq_v2_int4_asym"]
)
def test_gptq_matches_gptqmodel(name, device):
    v, about = vector(name)
    q = convert(
        layouts.from_gptq,
        device,
        *(v[part] for part in ("qweight", "qzeros", "scales", "g_idx")),
        bits=int(about["bits"]),
        group_size=int(about["group_size"]),
        version=2 if about["checkpoint_format"] == "gptq_v2" else 1,
    )
    assert_values(q, v["dequant"].T)
    assert (q.zero is None) == (about["sym"] == "true")
    assert (q.group_index is None) == (about["desc_act"] == "false")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq_of_every_width_plain_and_shuffled(bits, version, device, rng):
    codes, zero, scale, g_idx, want = weights(rng, bits, low=2 - version)
    shared = words_of(zero.mT - (2 - version), bits), scale.mT
    options = {"bits": bits, "group_size": 32, "version": version}
    q = convert(layouts.from_gptq, device, words_of(codes, bits).mT, *shared, g_idx, **options)
    assert q.format == cumoe.Format("int8" if bits == 8 else "int4", (1, 32))
    assert_values(q, want)

    perm = np.argsort(g_idx)
    qweight = words_of(np.take_along_axis(codes, perm[:, None], -1), bits, shuffled_places(bits)).mT
    assert_values(
        convert(layouts.from_shuffled_gptq, device, qweight, *shared, perm, **options), want
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_symmetric_codes_need_no_zero_points(bits, rng):
    codes, middle = rng.integers(0, 2**bits, (N, K)), 2 ** (bits - 1)
    for qzeros in (words_of(np.full((1, N), middle - 1), bits), None):
        ones = np.ones((1, N), FP16)
        q = layouts.from_gptq(words_of(codes, bits).T, qzeros, ones, bits=bits, group_size=-1)
        assert (q.zero, q.format.block) == (None, (1, None))
        assert_values(q, (codes - middle).astype(FP32))


def test_a_shuffled_word():
    qweight, ones = np.array([[0x75316420]], INT32), np.ones((1, 1), FP16)
    q = layouts.from_shuffled_gptq(qweight, None, ones, np.empty(0, INT32), bits=4, group_size=-1)
    assert q.data.view(INT32).item() == 0x76543210


@pytest.mark.parametrize("name", ["awq_int4", "marlin_awq_int4"])
def test_awq_matches_autoawq(name, device):
    v, _ = vector(name)
    q = convert(layouts.from_awq, device, v["qweight"], v["qzeros"], v["scales"])
    assert (q.format, q.zero.dtype) == (cumoe.Format("int4", (1, 64)), UINT8)
    assert_values(q, v["dequant"].T)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_compressed_tensors_with_a_partial_last_word(bits, device, rng):
    codes, zero, scale, g_idx, want = weights(rng, bits, columns=102)
    codes, zero, scale, want = (x[:, :37] for x in (codes, zero, scale, want))
    parts = words_of(codes, bits), scale, words_of(zero.mT, bits).mT, g_idx
    options = {"bits": bits, "columns": 102, "group_size": 32}
    assert_values(convert(layouts.from_compressed_tensors, device, *parts, **options), want)


def test_w4afp8_nibbles_are_signed(device, rng):
    codes, scale = rng.integers(-8, 8, (2, N, 256)), rng.uniform(1, 2, (2, N, 2)).astype(BF16)
    q = convert(layouts.from_w4afp8, device, words_of(codes, 4).view(INT8), scale)
    assert_values(q, (codes * scale.astype(FP32).repeat(128, -1)).astype(FP32))


@pytest.mark.parametrize(
    "name", ["marlin_int4", "marlin_int8_channelwise", "marlin_int4_actorder", "marlin_awq_int4"]
)
def test_marlin_matches_sglang(name, device):
    v, about = vector(name)
    names = "marlin_qweight", "marlin_scales", "marlin_zeros", "sort_indices"
    parts = [np.stack([v[part]] * 2) if part in v else None for part in names]
    q = convert(layouts.from_marlin, device, *parts, bits=int(about["bits"]))
    assert_values(q[1], v["dequant"].T)


def test_marlin_8_bit_zero_points_in_one_group(rng):
    v, _ = vector("marlin_int8_channelwise")
    zero, n = rng.integers(0, 256, 128), np.arange(128)[:, None]
    p = 64 * (n // 64) + 8 * (n % 8) + n // 8 % 8
    places = 32 * (p // 4) + 8 * (p % 4 // 2 + 2 * (p % 2)) + np.arange(8)
    zeros = words_of(zero[None], 8, places)
    q = layouts.from_marlin(v["marlin_qweight"], v["marlin_scales"], zeros, bits=8)
    np.testing.assert_array_equal(q.zero[:, 0], zero - 128)


def marlin_words(codes, bits):
    n, k = np.ogrid[: codes.shape[-2], : codes.shape[-1]]
    lane, j, u, v, p = 4 * (n % 8) + k % 8 // 2, n // 16 % 4, n // 8 % 2, k // 8 % 2, k % 2
    if bits == 4:
        place = 32 * (128 * (n // 64) + 4 * lane + j) + 4 * (4 * p + 2 * u + v)
    else:
        place = 32 * (256 * (n // 64) + 8 * lane + 2 * j + u) + 8 * (2 * p + v)
    places = (k // 16 * 16 * n.size * bits + place).reshape(-1, 1) + np.arange(bits)
    return words_of(codes.reshape(2, -1), bits, places).reshape(2, k.size // 16, -1)


def marlin_scales(scale, swapped=False):
    n = np.arange(scale.shape[-2])
    p = 64 * (n // 64) + 8 * (n % 8) + n // 8 % 8
    if swapped:
        p = 4 * (p // 4) + p % 4 // 2 + 2 * (p % 2)
    elif scale.shape[-1] == 1:
        p = 32 * (n // 32) + 8 * (n % 8 // 2) + 2 * (n // 8 % 4) + n % 2
    return scale.mT[..., np.argsort(p)]


@pytest.mark.parametrize(("dtype", "lift"), [(FP16, 2.0**8), (BF16, 2.0**120)], ids=str)
@pytest.mark.parametrize("group", [64, None])
def test_marlin_fp8(group, dtype, lift, device, rng):
    q = cumoe.quantize(rng.standard_normal((2, 2 * N, K)), cumoe.Format("e4m3", (1, group)))
    q = replace(q, scale=q.scale.astype(dtype))
    scales = marlin_scales((q.scale.astype(FP32) * lift).astype(dtype))
    got = convert(layouts.from_marlin_fp8, device, marlin_words(q.data, 8), scales)
    assert got.format == q.format
    assert_values(got, cumoe.dequantize(q))


@pytest.mark.parametrize(("dtype", "lift"), [(FP16, 2.0**7), (BF16, 2.0**119)], ids=str)
def test_marlin_nvfp4(dtype, lift, device, rng):
    codes, scale = rng.integers(0, 16, (2, 2 * N, K)), rng.integers(0, 127, (2, 2 * N, K // 16))
    scale, outer = scale.astype(UINT8), np.array([0.75, 2.0**-9], FP32)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).astype(UINT8)
    want = cumoe.QArray(data, scale, cumoe.NVFP4, outer_scale=outer.reshape(2, 1, 1))
    stored = ((scale.view(E4M3).astype(FP16) * 128).view(np.uint16) >> 7).astype(UINT8)
    parts = marlin_words(codes, 4), marlin_scales(stored, True), (outer * lift).astype(dtype)
    assert_values(convert(layouts.from_marlin_nvfp4, device, *parts), cumoe.dequantize(want))


def qserve_bytes(codes):
    n, k = np.ogrid[:N, :K]
    byte = 512 * (n // 32 * (K // 32) + k // 32) + 64 * (n % 8) + 16 * (k // 4 % 4)
    byte = byte + 8 * (k // 16 % 2) + 4 * (n // 8 % 2) + k % 4
    places = (8 * byte + 4 * (n // 16 % 2)).reshape(-1, 1) + np.arange(4)
    return words_of(codes.reshape(2, -1), 4, places).view(INT8).reshape(2, N, K // 2)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "fractional"])
def test_qserve_by_channel(whole, device, rng):
    codes = rng.integers(0, 16, (2, N, K))
    zero = rng.integers(0, 16, (2, N)) + (0 if whole else 0.5)
    scale = rng.uniform(0.001, 0.1, (2, N)).astype(FP16)
    scale[0, 0] = 0
    szs = (zero * scale).astype(FP16)
    q = convert(layouts.from_qserve_channels, device, qserve_bytes(codes), scale, szs)
    assert q.zero.dtype == (UINT8 if whole else FP32)
    offset = zero * scale.astype(float) if whole else szs.astype(float)
    want = codes * scale.astype(float)[..., None] - offset[..., None]
    np.testing.assert_allclose(cumoe.dequantize(q), want, rtol=0, atol=2e-7)


def test_qserve_by_group_with_offsets_that_wrap(device, rng):
    zero, s8 = rng.integers(0, 16, (2, N, 3)), rng.integers(1, 17, (2, N, 3))
    own_zero, own_s8 = zero.repeat(64, -1), s8.repeat(64, -1)
    steps = np.clip(rng.integers(0, 16, (2, N, K)) - own_zero, -(127 // own_s8), 127 // own_s8)
    assert (zero * s8 > 128).any()
    scale, n = rng.uniform(0.001, 0.1, (2, N)).astype(FP16), np.arange(N)
    stored = np.zeros((2, 2, 3, N), INT8)
    stored[..., 32 * (n // 32) + 4 * (n % 8) + n // 8 % 4] = np.stack([s8, -zero * s8]).mT
    q = convert(layouts.from_qserve_groups, device, qserve_bytes(steps + own_zero), scale, *stored)
    np.testing.assert_array_equal(q.zero, zero.astype(UINT8), strict=True)
    assert_values(q, (steps * own_s8 * scale.astype(float)[..., None]).astype(FP32))


@pytest.mark.parametrize(("dtype", "padded"), [(FP32, 20), (BF16, 24)], ids=str)
def test_tma_aligned_scales(dtype, padded, device, rng):
    scale = rng.random((2, 17, 5)).astype(dtype)
    aligned = layouts.to_tma_aligned(put(scale, device))
    assert aligned.strides == tuple(n * scale.itemsize for n in (5 * padded, 1, padded))
    back = layouts.from_tma_aligned(aligned)
    assert back.flags.c_contiguous
    assert_same_bits(back, scale)


def test_packed_ue8m0_matches_deepgemm(device):
    v, _ = vector("fp8_per_token_group")
    floats, want = v["deepgemm_scale_ue8m0"], v["deepgemm_scale_ue8m0_packed"].copy()
    exponents = (np.log2(floats) + 127).astype(UINT8)
    assert_same_bits(layouts.from_packed_ue8m0(put(want, device), 5), exponents)
    want.view(UINT8)[:, 5:] = 0  # DeepGEMM's test helper pads with a scale of 1.
    for scale in (floats, exponents):
        packed = layouts.to_packed_ue8m0(put(scale, device))
        assert packed.strides == (4, 64)
        assert_same_bits(packed, want)
        assert_same_bits(layouts.from_packed_ue8m0(packed, 5), exponents)


@pytest.mark.parametrize(
    ("name", "part"), [("nvfp4", "scale"), ("mxfp4", "rceil_scale"), ("mxfp8", "rceil_scale")]
)
def test_swizzle_matches_torchao(name, part, device):
    v, _ = vector(name)
    linear, swizzled = (np.stack([v[key]] * 2) for key in (part, f"{part}_swizzled"))
    assert_same_bits(layouts.to_swizzled(put(linear, device)), swizzled)
    assert_same_bits(layouts.from_swizzled(put(swizzled, device), *linear.shape[1:]), linear)


def test_scales_of_no_tokens():
    scale = np.zeros((0, 5), UINT8)
    assert layouts.from_swizzled(layouts.to_swizzled(scale), 0, 5).shape == (0, 5)
    assert layouts.from_packed_ue8m0(layouts.to_packed_ue8m0(scale), 5).shape == (0, 5)


def test_torch_tensors_come_back_as_torch(torch, to_torch):
    v, _ = vector("awq_int4")
    q = layouts.from_awq(*to_torch((v["qweight"], v["qzeros"], v["scales"])))
    assert all(isinstance(part, torch.Tensor) for part in (q.data, q.scale, q.zero))
    assert_values(get(q), v["dequant"].T)
    v, _ = vector("nvfp4")
    assert_same_bits(layouts.to_swizzled(to_torch(v["scale"].view(E4M3))), v["scale_swizzled"])
    assert layouts.to_tma_aligned(to_torch(np.ones((5, 3), FP32))).stride() == (1, 8)


def words(*shape):
    return np.zeros(shape, INT32)


def ones(*shape):
    return np.ones(shape, FP16)


def gptq(g_idx=None, **changes):
    options = {"bits": 4, "group_size": 32} | changes
    return layouts.from_gptq(words(8, 16), words(2, 2), ones(2, 16), g_idx, **options)


WRONG = {
    "bits is 5, but must be 2, 3, 4 or 8": lambda: gptq(bits=5),
    "3-bit codes fill words in threes": lambda: gptq(bits=3),
    "scales is .2, 16., but the other arguments need .1, 16.": lambda: gptq(group_size=64),
    "group_size is 0": lambda: gptq(group_size=0),
    "version is 3": lambda: gptq(version=3),
    "g_idx is .63.": lambda: gptq(words(63)),
    "group_index must be from 0 to 1": lambda: gptq(words(64) + 2),
    "3 groups, which do not divide K = 64": (
        lambda: layouts.from_awq(words(64, 1), None, ones(3, 8))
    ),
    "qweight is .64., but must be one or more matrices": (
        lambda: layouts.from_awq(words(64), None, ones(1, 8))
    ),
    "packed is .4, 2., but the other arguments need .4, 3.": (
        lambda: layouts.from_compressed_tensors(
            words(4, 2), ones(4, 1), bits=4, columns=18, group_size=None
        )
    ),
    "N a multiple of 64": lambda: layouts.from_marlin(words(1, 64), ones(1, 32), bits=4),
    "N and K multiples of 32": (
        lambda: layouts.from_qserve_channels(np.zeros((16, 16), INT8), ones(16), ones(16))
    ),
    "a scale is 0 but its offset is not": (
        lambda: layouts.from_qserve_channels(np.zeros((32, 16), INT8), 0 * ones(32), ones(32))
    ),
    "not powers of two": lambda: layouts.to_packed_ue8m0(0.3 * ones(2, 2)),
    "9 columns take 3 words": lambda: layouts.from_packed_ue8m0(words(2, 2), 9),
    "padded to .256, 4.": lambda: layouts.from_swizzled(np.zeros((128, 4), UINT8), 129, 4),
}


@pytest.mark.parametrize("phrase", WRONG)
def test_wrong_arguments(phrase):
    with pytest.raises(ValueError, match=phrase):
        WRONG[phrase]()
