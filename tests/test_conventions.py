"""The reference quantizer, which the kernels copy, against the formulas."""

import cases
import formulas
import numpy as np
import pytest

import cumoe
from cumoe import INT4, INT8_ROW, MXFP4, Format
from cumoe.base.dtypes import FP32, UINT8
from cumoe.formats import ELEMENTS, PRESETS

FORMATS = [*PRESETS.values(), cases.E5M2_TENSOR, cases.UE8M0_GROUP, cases.UE8M0_BLOCK]
every_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def round_trip(x, format, **static):
    return cumoe.dequantize(cumoe.quantize(np.array(x, FP32, ndmin=2), format, **static))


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
def test_nan_changes_no_other_value_in_fp8_and_otherwise_no_other_block(format, rng):
    x = rng.standard_normal((3, 256))
    x[1, 5] = 0
    want = round_trip(x, format)
    x[1, 5] = np.nan
    want[1, 5 if format.element in ("e4m3", "e5m2") else slice(format.block[1])] = np.nan
    np.testing.assert_array_equal(round_trip(x, format), want)


def test_integer_codes_are_symmetric():
    x = np.array([[-7, 7, 0, 1]], FP32)
    assert cumoe.quantize(x, INT4).data.tolist() == [[0xF1, 0x98]]
    assert cumoe.quantize(x, INT8_ROW).data.view(np.int8).tolist() == [[-127, 127, 0, 18]]
