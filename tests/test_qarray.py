"""`QArray`: what it accepts, and slices that keep their values."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS
from support import get, put

import cumoe
from cumoe.base.dtypes import E4M3, E5M2, E8M0, FP32, INT8, UINT8
from cumoe.qarray import sorted_by_group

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


@pytest.mark.parametrize(
    "name",
    [
        "int4g64_zero_order_x_bf16",
        "int8g64_zero_order_x_fp16",
        "int4g128_zero_outer_x_int8row",
        "mxfp4_x_bf16",
        "nvfp4_x_bf16",
    ],
)
def test_a_slice_keeps_zero_points_outer_scales_and_act_order(name, device, rng):
    q = cases.weights(rng, (2, 400, 328), FORMAT_ROWS[name])
    there, want = put(q, device), formulas.values(q).astype(FP32)
    for index in [*INDICES, np.s_[..., 8:8], np.s_[-1, ::-1]]:
        np.testing.assert_array_equal(cumoe.dequantize(get(there[index])), want[index], strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (6, 1), (2, 1, 1), (1, 6, 1)], ids=str)
def test_a_slice_of_an_outer_scale_that_broadcasts(shape, rng):
    q = replace(cases.matrix(rng, (2, 6, 32), cumoe.NVFP4), outer_scale=rng.random(shape, FP32))
    for index in (np.s_[1], np.s_[1:, 1::2], np.s_[0, 5:, 16:]):
        np.testing.assert_array_equal(cumoe.dequantize(q[index]), cumoe.dequantize(q)[index])


def test_interleaved_halves_are_views_of_every_part(rng):
    q = cases.weights(rng, (2, 8, 256), FORMAT_ROWS["int4g128_zero_outer_x_int8row"])
    for half in (q[:, 0::2], q[:, 1::2]):
        assert (half.shape, half.format) == ((2, 4, 256), cumoe.INT4)
        for name in ("data", "scale", "zero", "outer_scale"):
            assert np.shares_memory(getattr(half, name), getattr(q, name))


@pytest.mark.parametrize("name", ["int4g64_zero_order_x_bf16", "int8g64_zero_order_x_fp16"])
def test_sorting_columns_by_group_keeps_the_values(name, device, rng):
    q = cases.weights(rng, (2, 6, 328), FORMAT_ROWS[name])
    ordered = get(sorted_by_group(put(q, device)))
    assert ordered.group_index is None
    for each in (np.s_[:], np.s_[1, 2:]):
        want = formulas.values(q)[each]
        np.testing.assert_array_equal(formulas.values(ordered[each]), want)
        np.testing.assert_array_equal(cumoe.dequantize(ordered[each]), want.astype(FP32))
    with pytest.raises(ValueError, match="slice K before packing"):
        ordered[..., 64:]
    with pytest.raises(ValueError, match="must give 64 of them to each group"):
        sorted_by_group(put(replace(q, group_index=q.group_index // 2), device))


def test_torch_tensors_stay_torch_through_slices(torch, to_torch, rng):
    q = cases.weights(rng, (2, 6, 128), FORMAT_ROWS["int4g64_zero_order_x_bf16"])
    part = replace(to_torch(q), outer_scale=0.5)[1, 1::2, 32:].packed()
    assert all(isinstance(x, torch.Tensor) for x in (part.data, part.zero, part.outer_scale))
    np.testing.assert_array_equal(formulas.values(get(part)), formulas.values(q)[1, 1::2, 32:] / 2)


def test_torch_fp4_is_viewed_as_bytes(torch, to_torch, rng):
    q = to_torch(cases.matrix(rng, (4, 64), cumoe.MXFP4))
    data, scale = q.data.view(torch.float4_e2m1fn_x2), q.scale.view(torch.float8_e8m0fnu)
    viewed = cumoe.QArray(data, scale, cumoe.MXFP4)
    assert (viewed.data.data_ptr(), viewed.scale.dtype) == (data.data_ptr(), torch.uint8)
    np.testing.assert_array_equal(formulas.values(get(viewed)), formulas.values(get(q)))


@pytest.mark.parametrize(("element", "dtype"), [("e5m2", E5M2), ("int8", INT8)])
def test_narrow_codes_and_scales_are_viewed_as_bytes(element, dtype):
    data, scale = np.full((2, 32), -3).astype(dtype), np.full((2, 1), 0.25).astype(E8M0)
    q = cumoe.QArray(data, scale, cumoe.Format(element, (1, 32), "e8m0"), outer_scale=2)
    assert q.data.dtype == q.scale.dtype == UINT8
    assert (cumoe.dequantize(q) == -1.5).all()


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
