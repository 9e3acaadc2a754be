"""`QArray`: what it accepts, and slices that keep their values."""

import cases
import formulas
import numpy as np
import pytest
from support import get, put

import cumoe
from cumoe.formats import E4M3, FP32, UINT8

INDICES = [
    np.s_[1],
    np.s_[1:, 128:],
    np.s_[:, 192:384],
    np.s_[..., 100:],
    np.s_[:, 1::2],
    np.s_[0, 5:6, 64:192],
    np.s_[:, :0],
]


@pytest.mark.parametrize("format", cases.PRESETS, ids=str)
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_a_slice_has_the_same_values(index, format, device, rng):
    q = cases.matrix(rng, (2, 400, 328), format)
    got = cumoe.dequantize(get(put(q, device)[index]))
    np.testing.assert_array_equal(got, formulas.values(q).astype(FP32)[index], strict=True)


def test_a_slice_is_a_view_with_the_coarsest_block_that_fits(rng):
    q = cases.matrix(rng, (768, 256), cumoe.FP8_BLOCK)
    assert [q[rows].format.block for rows in (np.s_[128:], np.s_[192:384])] == [
        (128, 128),
        (64, 128),
    ]
    assert np.shares_memory(q[192:384].data, q.data)


def test_fp8_data_is_viewed_as_bytes():
    data = np.full((2, 128), 2).astype(E4M3)
    q = cumoe.QArray(data, np.full((1, 1), 0.3, FP32), cumoe.FP8_TENSOR)
    assert q.data.dtype == UINT8
    assert np.shares_memory(q.data, data)
    assert (cumoe.dequantize(q) == np.float32(0.6)).all()
