"""`quantize` and `dequantize`, against SGLang, DeepGEMM and the formulas."""

import cases
import formulas
import numpy as np
import pytest
from cases import PRESETS, assert_nearly_same_codes, assert_quantized
from support import assert_same_bits, dirty, get, is_dirty, put, strided, transposed, vector

import cumoe
from cumoe.formats import BF16, E4M3, FP16, FP32, UINT8, scale_shape

every_format = pytest.mark.parametrize("format", PRESETS, ids=str)


def uneven(rng, shape, dtype=BF16):
    """Values whose size varies from row to row and from column to column."""
    sizes = 2 ** rng.uniform(-4, 4, (*shape[:-1], 1)) * 2 ** rng.uniform(-3, 3, shape[-1])
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def dirty_qarray(shape, format, device):
    scale = dirty(scale_shape(format, shape), FP32, device)
    return cumoe.QArray(dirty(shape, UINT8, device), scale, format)


@pytest.mark.parametrize(
    ("name", "format"),
    [("fp8_per_token_group", cumoe.FP8_GROUP), ("fp8_per_token", cumoe.FP8_ROW)],
    ids=str,
)
def test_matches_sglang(name, format, device):
    v, _ = vector(name)
    q = get(cumoe.quantize(put(v["x"], device), format))
    np.testing.assert_allclose(q.scale, v["sglang_scale"], rtol=1e-6)
    assert_nearly_same_codes(q.data, v["sglang_q"], 0.005)


def test_blocks_match_deepgemm(device):
    v, _ = vector("fp8_per_block")
    q = get(cumoe.quantize(put(v["x"], device), cumoe.FP8_BLOCK))
    above_floor = v["scale"] > 1.01e-4 / 448  # DeepGEMM's floor on amax is higher than ours.
    np.testing.assert_allclose(q.scale[above_floor], v["scale"][above_floor], rtol=1e-6)
    compared = above_floor.repeat(128, 0).repeat(128, 1)[:136, :272]
    assert_nearly_same_codes(q.data[compared], v["q"][compared], 0.005)


@pytest.mark.parametrize("as_number", [False, True], ids=["array", "number"])
def test_static_scale_matches_sglang(as_number, device):
    v, _ = vector("fp8_per_tensor_static")
    scale = v["scale"].item() if as_number else put(v["scale"], device)
    q = get(cumoe.quantize(put(v["x"], device), cumoe.FP8_TENSOR, scale=scale))
    assert q.scale.tolist() == [v["scale"].tolist()]
    assert_nearly_same_codes(q.data, v["q"], 0.005)


def test_static_scales_broadcast_round_to_even_and_saturate(device):
    x = np.array([[17, 19, -17, 1e6, -np.inf, 0, 2.0**-10, 3 * 2.0**-10]] * 2, FP32)
    scale = np.array([[1], [4]], FP32)
    q = get(cumoe.quantize(put(x * scale, device), cumoe.FP8_ROW, scale=put(scale, device)))
    want = [16, 20, -16, 448, -448, 0, 0, 2.0**-8]
    assert q.data.view(E4M3).astype(FP32).tolist() == [want, want]
    assert_same_bits(q.scale, scale)


@every_format
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 128), BF16), ((130, 328), BF16), ((3, 129, 100), FP32), ((5, 7), FP16)],
    ids=str,
)
def test_matches_formulas(format, shape, dtype, device, rng):
    x = uneven(rng, shape, dtype)
    q = get(cumoe.quantize(put(x, device), format))
    assert (q.shape, q.format, q.data.dtype, q.scale.dtype) == (shape, format, UINT8, FP32)
    assert_quantized(q, x)


@every_format
def test_zeros_come_back_exactly(format, device):
    q = cumoe.quantize(put(np.zeros((3, 256), BF16), device), format)
    assert (get(q.scale) > 0).all()
    assert (get(cumoe.dequantize(q)) == 0).all()


@pytest.mark.parametrize("format", PRESETS[:3], ids=str)
def test_dead_rows_are_neither_used_nor_written(format, device, rng):
    groups, live = cases.groups([0, 5, 0, 130, 1], gap=3)
    x = uneven(rng, (len(live), 328))
    x[~live] = np.where(np.arange(328) % 2, np.nan, 1e30).astype(BF16)
    out = dirty_qarray(x.shape, format, device)
    assert cumoe.quantize(put(x, device), format, groups=put(groups, device), out=out) is out
    assert_quantized(get(out), x, live)
    assert is_dirty(get(out.data)[~live])


@pytest.mark.parametrize("layout", [strided, transposed])
def test_strided_input(layout, device, rng):
    x = uneven(rng, (9, 256))
    got, want = (cumoe.quantize(a, cumoe.FP8_GROUP) for a in (layout(x, device), put(x, device)))
    assert_same_bits(got.data, want.data)
    assert_same_bits(got.scale, want.scale)


@every_format
def test_no_tokens(format, device):
    q = cumoe.quantize(put(np.zeros((0, 256), BF16), device), format)
    y = cumoe.dequantize(q)
    assert (q.shape, y.shape, y.dtype) == ((0, 256), (0, 256), FP32)


@every_format
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_dequantize_rounds_the_exact_product(format, dtype, device, rng):
    q = cases.matrix(rng, (2, 130, 328), format)
    want = formulas.values(q).astype(FP32).astype(dtype)
    got = get(cumoe.dequantize(put(q, device), dtype))
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(FP32), want.astype(FP32))


def test_dequantize_every_code_with_a_16_bit_scale_into_out(device):
    codes = np.arange(256, dtype=UINT8).reshape(2, 128)
    q = cumoe.QArray(codes, np.array([[0.3], [5]]).astype(BF16), cumoe.FP8_GROUP)
    out = dirty((2, 128), FP32, device)
    assert cumoe.dequantize(put(q, device), out=out) is out
    np.testing.assert_array_equal(get(out), formulas.values(q))
