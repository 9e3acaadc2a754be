"""The reference quantizer, which the kernels copy, against other libraries and the formulas."""

import cases
import formulas
import numpy as np
import pytest
from support import vector

import cumoe
from cumoe import INT4, INT8_ROW, MXFP4, MXFP8, NVFP4, Format
from cumoe.formats import ELEMENTS, FP32, PRESETS, UINT8

FORMATS = [*PRESETS.values(), cases.E5M2_TENSOR, cases.UE8M0_GROUP, cases.UE8M0_BLOCK]
every_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def round_trip(x, format, **static):
    return cumoe.dequantize(cumoe.quantize(np.array(x, FP32, ndmin=2), format, **static))


def above_the_floor(x, columns):
    """The blocks on whose scales all libraries agree: those that are neither zero nor tiny."""
    return np.abs(x.astype(FP32)).reshape(len(x), -1, columns).max(-1) > 1e-10


@pytest.mark.parametrize(("name", "format"), [("mxfp4", MXFP4), ("mxfp8", MXFP8)], ids=str)
def test_mx_matches_torchao(name, format):
    v, _ = vector(name)
    q, blocks = cumoe.quantize(v["x"], format), above_the_floor(v["x"], 32)
    np.testing.assert_array_equal(q.scale[blocks], v["rceil_scale"][blocks])
    compared = blocks.repeat(4 * format.bits, 1)
    np.testing.assert_array_equal(q.data[compared], v["rceil_q"][compared])
    for rule in ("floor", "rceil"):
        theirs = cumoe.QArray(v[f"{rule}_q"], v[f"{rule}_scale"], format)
        np.testing.assert_array_equal(cumoe.dequantize(theirs), v[f"{rule}_dequant"])


def test_nvfp4_matches_modelopt():
    v, _ = vector("nvfp4")
    q, nonzero = cumoe.quantize(v["x"], NVFP4), (v["x"] != 0).reshape(-1, 5, 16).any(-1)
    np.testing.assert_allclose(q.outer_scale, v["scale_2"], rtol=1e-6)
    np.testing.assert_array_equal(q.scale[nonzero], v["scale"][nonzero])
    assert (q.data != v["q"]).mean() <= 0.005
    theirs = cumoe.QArray(v["q"], v["scale"], NVFP4, outer_scale=v["scale_2"])
    np.testing.assert_allclose(cumoe.dequantize(theirs), v["dequant"], rtol=2**-23)


def test_nvfp4_with_a_static_outer_scale_matches_deepgemm():
    v, _ = vector("nvfp4_unit_global_scale")
    assert (round_trip(v["x"], NVFP4, outer_scale=1) != v["dequant"]).mean() <= 0.005
    theirs = cumoe.QArray(v["q"], v["scale"], NVFP4)
    np.testing.assert_array_equal(cumoe.dequantize(theirs), v["dequant"])


def test_ue8m0_groups_match_sglang():
    v, _ = vector("fp8_per_token_group")
    q = cumoe.quantize(v["x"], cases.UE8M0_GROUP)
    np.testing.assert_array_equal(formulas.CODES["e8m0"][q.scale], v["sglang_scale_ue8m0"])
    cases.assert_nearly_same_codes(q.data, v["sglang_q_ue8m0"], 0)


@every_format
def test_dynamic_scales_match_the_formulas(format, rng):
    x = (rng.standard_normal((2, 130, 200)) * 2 ** rng.uniform(-4, 4, (2, 130, 1))).astype(FP32)
    close = np.isclose(round_trip(x, format), formulas.round_trip(x.astype(float), format), 1e-6, 0)
    assert close.mean() > 0.9999  # float32 may put a value on the other side of a tie


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("scale", [0.25, -2], ids=["positive", "negative"])
def test_every_code_and_every_tie(element, scale):
    finite = np.unique(formulas.CODES[element][np.isfinite(formulas.CODES[element])])
    middles = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, middles, middles * 0.999, middles * 1.001, [np.inf, -np.inf, 1e30]])
    got = round_trip(x * scale, Format(element, (1, None)), scale=np.array(scale, FP32))
    np.testing.assert_array_equal(got[0], formulas.nearest(x, element) * scale)


@pytest.mark.parametrize("element", ELEMENTS)
def test_dequantize_every_byte(element):
    data = np.arange(256, dtype=UINT8)[None]
    q = cumoe.QArray(data, np.full((1, 1), -0.5, FP32), Format(element, (1, None)))
    np.testing.assert_array_equal(cumoe.dequantize(q), formulas.values(q))


def test_a_power_of_two_scale_rounds_up_but_not_from_a_power_of_two():
    x = np.zeros((3, 32), FP32)
    x[:, 0] = np.nextafter(np.float32(6), [0, 6, 7], dtype=FP32)
    assert cumoe.quantize(x, MXFP4).scale.ravel().tolist() == [127, 127, 128]
    assert cumoe.quantize(x, MXFP4, scale=0.3).scale.ravel().tolist() == [126] * 3


@every_format
def test_a_zero_block_comes_back_exactly(format, rng):
    x = rng.standard_normal((2, 3, 256))
    x[0], x[1, 1, 128:] = 0, 0
    y = round_trip(x, format)
    assert np.isfinite(y).all()
    assert not y[x == 0].any()


@every_format
def test_nan_changes_no_other_value(format, rng):
    x = rng.standard_normal((3, 256))
    x[1, 5] = 0
    want = round_trip(x, format)
    x[1, 5] = np.nan
    want[1, 5] = np.nan if format.element in ("e4m3", "e5m2") else 0
    np.testing.assert_array_equal(round_trip(x, format), want)


def test_integer_codes_are_symmetric():
    x = np.array([[-7, 7, 0, 1]], FP32)
    assert cumoe.quantize(x, INT4).data.tolist() == [[0xF1, 0x98]]
    assert cumoe.quantize(x, INT8_ROW).data.view(np.int8).tolist() == [[-127, 127, 0, 18]]
