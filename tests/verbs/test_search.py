"""`quantize(search=True)`: its error by the formulas, and the reference's bits on a GPU."""

import tracemalloc
from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from quantized import (
    PRESETS,
    assert_nearest,
    assert_same_parts,
    nan_after_quantizing,
    ue8m0,
    uneven,
)
from support import assert_same_bits, dirty, get, put, relative_error, strided, transposed

import cumoe
from cumoe import FP8_BLOCK, FP8_ROW, FP8_TENSOR, INT4, INT8_ROW, MXFP4, MXFP8, NVFP4, Format
from cumoe.base.dtypes import BF16, FP16, FP32
from cumoe.base.values import map_arrays
from cumoe.reference import search as reference

ZEROS = {"zero_points": True}

SEARCHES = {
    **{str(format): (format, {}) for format in PRESETS},
    "int4_zeros": (INT4, ZEROS),
    "int8_zeros": (INT8_ROW, ZEROS),
    "int4_by_row": (Format("int4", (1, None)), {}),
    "int4_by_6_columns": (Format("int4", (1, 6)), {}),
    "int4_by_tensor": (Format("int4", (None, None)), {}),
    "int4_tall_zeros": (Format("int4", (5, 20)), ZEROS),
    "int4_ue8m0": (ue8m0(INT4), {}),
    "int8_by_3_columns": (Format("int8", (1, 3)), {}),
    "e5m2_by_row": (Format("e5m2", (1, None)), {}),
}
every_search = pytest.mark.parametrize(("format", "options"), SEARCHES.values(), ids=SEARCHES)


def searched(x, format, device, place=put, **options):
    """Search into dirty memory, and expect the reference's bits."""
    want = cumoe.quantize(x, format, search=True, **options)
    out = map_arrays(lambda part: dirty(part.shape, part.dtype, device), want)
    there = {name: put(value, device) for name, value in options.items()}
    assert cumoe.quantize(place(x, device), format, search=True, **there, out=out) is out
    assert_same_parts(out, want)
    if want.zero is not None:
        assert_same_bits(out.zero, want.zero)
    return get(out)


def block_errors(q, x, importance=1.0):
    squares = importance * (formulas.values(q) - formulas.values(x)) ** 2
    return np.array([squares[at].sum((-2, -1)) for _, at in formulas.blocks(x.shape, q.format)])


@every_search
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "importance"])
def test_no_block_errs_more_than_by_the_default_rule(format, options, weighted, device, rng):
    x, importance = uneven(rng, (2, 13, 330), FP32), rng.random((2, 330), FP32) ** 4
    q = searched(x, format, device, **options, importance=importance if weighted else None)
    counts = importance[:, None] if weighted else 1
    found, default = (block_errors(each, x, counts) for each in (q, cumoe.quantize(x, format)))
    if options:  # zero points have other candidates
        assert found.sum() < default.sum()
    else:
        assert (found <= default * (1 + 1e-4)).all()


@every_search
def test_codes_are_the_nearest_under_the_scales_as_stored(format, options, device, rng):
    x = uneven(rng, (2, 13, 330))
    q = searched(x, format, device, **options)
    one = np.flatnonzero(formulas.CODES[format.element] == 1)[0] * (17 if format.bits == 4 else 1)
    scale = formulas.values(replace(q, data=np.full_like(q.data, one), zero=None))
    codes = formulas.values(replace(q, zero=None)) / scale
    zero = np.rint(codes - formulas.values(q) / scale)
    assert_nearest(codes, formulas.values(x) / scale + zero, format.element)


@pytest.mark.parametrize(
    ("format", "options", "ratio"),
    [(INT4, {}, 0.87), (INT4, ZEROS, 0.84), (MXFP4, {}, 0.98), (NVFP4, {}, 0.87), (FP8_ROW, {}, 1)],
    ids=str,
)
def test_the_gain_on_normal_weights(format, options, ratio, device, rng):
    x = rng.standard_normal((64, 1024)).astype(BF16)
    found, default = searched(x, format, device, **options), cumoe.quantize(x, format)
    errors = [relative_error(formulas.values(q), x) for q in (found, default)]
    assert errors[0] < ratio * errors[1]


@pytest.mark.parametrize("format", [INT4, NVFP4], ids=str)
def test_importance_lowers_the_error_of_the_output(format, device, rng):
    w = rng.standard_normal((64, 256)).astype(BF16)
    x, unseen = rng.standard_normal((2, 512, 256)) * 2 ** rng.uniform(-5, 5, 256)
    importance = np.square(x).mean(0).astype(FP32)
    errors = [
        relative_error(unseen @ formulas.values(q).T, unseen @ formulas.values(w).T)
        for q in (searched(w, format, device, importance=importance), searched(w, format, device))
    ]
    assert errors[0] < 0.95 * errors[1]


def test_an_expert_with_no_importance_gets_the_plain_search(device, rng):
    x, importance = uneven(rng, (3, 8, 256)), rng.random((3, 256), FP32) ** 4
    importance[1] = 0
    q, plain = searched(x, INT4, device, importance=importance), searched(x, INT4, device)
    assert_same_parts(q[1], plain[1])
    assert (q.scale[0] != plain.scale[0]).any()
    for factor in 2.0**-60, 2.0**120:
        assert_same_parts(searched(x, INT4, device, importance=importance * factor), q)


def test_int4_uses_all_sixteen_codes_on_either_side(device):
    x = np.array([np.arange(-8, 8), np.arange(-7, 9)], BF16)
    q = searched(x, INT4, device)
    assert q.scale.tolist() == [[1], [-1]]
    np.testing.assert_array_equal(formulas.values(q), x)


@pytest.mark.parametrize("lowest", [-15, -11, -8, 0])
def test_zero_points_follow_the_range(lowest, device):
    x = np.arange(lowest, lowest + 16)[None].astype(BF16) / BF16.type(4)
    q = searched(x, INT4, device, **ZEROS)
    assert (q.scale.item(), q.zero.item()) == (0.25, -lowest)
    np.testing.assert_array_equal(formulas.values(q), x)


@pytest.mark.parametrize("format", [INT4, MXFP4, NVFP4], ids=str)
def test_weights_that_were_quantized_before_come_back(format, device, rng):
    x = cumoe.dequantize(cumoe.quantize(rng.standard_normal((16, 256)), format))
    np.testing.assert_allclose(formulas.values(searched(x, format, device)), x, rtol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_searched_scales_have_the_type_of_the_weights(dtype, device, rng):
    x = uneven(rng, (8, 256), dtype)
    assert searched(x, INT4, device).scale.dtype == dtype
    for format in FP8_BLOCK, FP8_TENSOR, MXFP8:  # which have nothing to search
        assert_same_parts(searched(x, format, device), cumoe.quantize(x, format))


@pytest.mark.parametrize("format", [INT8_ROW, Format("e5m2", (1, None))], ids=str)
def test_fp16_scales_do_not_underflow(format, device, rng):
    x = (rng.standard_normal((32, 64)) * np.geomspace(1e-6, 1e-2, 32)[:, None]).astype(FP16)
    errors = np.linalg.norm(formulas.values(searched(x, format, device)) - x, axis=1)
    assert (errors < 0.09 * np.linalg.norm(formulas.values(x), axis=1)).all()


def test_an_outer_scale_is_kept_if_given_and_else_has_a_reciprocal(device, rng):
    x = uneven(rng, (40, 2, 32))
    outer = searched(x, NVFP4, device).outer_scale
    assert_same_bits(1 / (1 / outer), outer)
    np.testing.assert_allclose(outer, cumoe.quantize(x, NVFP4).outer_scale, rtol=3e-7)
    given = (outer * rng.uniform(1, 2, outer.shape)).astype(FP32)
    assert_same_bits(searched(x, NVFP4, device, outer_scale=given).outer_scale, given)
    assert (searched(x, NVFP4, device, outer_scale=0.25).outer_scale == 0.25).all()


@every_search
def test_zeros_come_back_and_nan_spoils_at_most_its_block(format, options, device, rng):
    x = rng.standard_normal((2, 5, 256)).astype(BF16)
    x[0], x[1, 1, 128:], x[1, 3, 7] = 0, 0, np.nan
    y = formulas.values(searched(x, format, device, **options))
    assert not np.nan_to_num(y[x == 0]).any()
    assert (np.isnan(y) == nan_after_quantizing(x, format)).all()
    assert np.nanmax(np.abs(y - formulas.values(x))) < 1


@pytest.mark.parametrize("size", [1e-40, 1e-8, 1e37])
@pytest.mark.parametrize("name", ["INT4", "int4_zeros", "MXFP4", "NVFP4"])
def test_weights_of_any_size(name, size, device, rng):
    x, (format, options) = (rng.standard_normal((8, 256)) * size).astype(BF16), SEARCHES[name]
    error = formulas.values(searched(x, format, device, **options)) - formulas.values(x)
    assert np.linalg.norm(error) < max(0.125 * np.linalg.norm(formulas.values(x)), 1e-30)


@pytest.mark.parametrize("place", [strided, transposed])
@pytest.mark.parametrize("leading", [(), (3,), (2, 1), (2, 3)], ids=str)
def test_any_strides_and_leading_axes(place, leading, device, rng):
    x, importance = uneven(rng, (2, 3, 5, 138)), rng.random((*leading, 138)).astype(BF16)
    q = searched(x, INT4, device, place, importance=importance)
    own = np.broadcast_to(importance, (2, 3, 138))[1, 2]
    assert_same_parts(q[1, 2], cumoe.quantize(x[1, 2], INT4, importance=own))


@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32), (2, 4, 0), (1, 2)], ids=str)
@pytest.mark.parametrize("name", ["INT4", "int4_by_tensor", "int8_zeros", "MXFP4"])
def test_the_least_shapes(name, shape, device):
    format, options = SEARCHES[name]
    q = searched(
        np.ones(shape, BF16), format, device, **options, importance=np.ones(shape[-1], FP32)
    )
    np.testing.assert_allclose(cumoe.dequantize(q), np.ones(shape), rtol=0.01)


@pytest.mark.parametrize("name", ["INT4", "int4_tall_zeros", "NVFP4", "INT8_ROW"])
def test_chunks_change_no_bit(name, device, monkeypatch, rng):
    (format, options), x = SEARCHES[name], uneven(rng, (2, 67, 2100))
    options = options | {"importance": rng.random((2, 2100), FP32)}
    whole = searched(x, format, device, **options)
    monkeypatch.setattr(reference, "CHUNK", 1)
    assert_same_parts(cumoe.quantize(x, format, **options), whole)


@pytest.mark.parametrize("format", [INT4, NVFP4, FP8_BLOCK], ids=str)
def test_numpy_needs_the_memory_of_one_expert(format, rng):
    def beyond_the_result(x):
        tracemalloc.start()
        q = cumoe.quantize(x, format, search=True)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert q.shape == x.shape
        return peak - kept

    x = rng.standard_normal((8, 128, 256)).astype(BF16)
    assert beyond_the_result(x) < 1.2 * beyond_the_result(x[:1])


@pytest.mark.parametrize("name", ["INT4", "int4_zeros", "int8_zeros", "FP8_ROW", "FP8_GROUP"])
def test_the_gemm_takes_the_result(name, device, rng):
    (format, options), x = SEARCHES[name], cases.matrix(rng, (21, 256))
    w = cumoe.quantize(put(cases.matrix(rng, (72, 256)), device), format, search=True, **options)
    want = formulas.values(x) @ formulas.values(get(w)).T
    assert relative_error(cumoe.matmul(put(x, device), w), want) < 2.0**-7


def test_torch_tensors(to_torch, torch, rng):
    x, importance = uneven(rng, (2, 8, 256)), rng.random((2, 256), FP32)
    q = cumoe.quantize(to_torch(x), INT4, importance=to_torch(importance), zero_points=True)
    assert (q.scale.dtype, q.zero.dtype) == (torch.bfloat16, torch.uint8)
    assert_same_parts(q, cumoe.quantize(x, INT4, importance=importance, zero_points=True))


X = np.ones((2, 4, 32), FP32)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        (INT4, {"search": 1}, TypeError, "search is 1"),
        (INT4, {"zero_points": "yes"}, TypeError, "zero_points is 'yes'"),
        ("int4", {"search": True}, TypeError, "must be a cumoe.Format"),
        (MXFP4, ZEROS, ValueError, "for integer codes"),
        (INT4, {"search": True, "scale": 1.0}, ValueError, "scale= cannot be joined"),
        (INT4, {"search": True, "outer_scale": 1.0}, ValueError, "not as outer_scale="),
        (Format("int4", (1, 3)), {"search": True}, ValueError, "even number of columns"),
        (INT4, {"importance": [1.0] * 32}, TypeError, "importance is a list"),
        (INT4, {"importance": np.ones(32, int)}, TypeError, "importance is int64"),
        (INT4, {"importance": np.ones(4)}, ValueError, r"\[4\], but must be \[2, 32\]"),
        (INT4, {"importance": np.ones((2, 1))}, ValueError, r"must be \[2, 32\]"),
        (INT4, {"importance": np.ones((4, 32))}, ValueError, r"must broadcast to \[2, 32\]"),
        (INT4, {"importance": -np.ones(32)}, ValueError, "not negative"),
        (INT4, {"importance": np.full(32, np.nan)}, ValueError, "finite"),
        (INT4, {**ZEROS, "out": cumoe.quantize(X, INT4)}, ValueError, "out needs"),
    ],
)
def test_refusals(format, options, error, message):
    with pytest.raises(error, match=message):
        cumoe.quantize(X, format, **options)
