"""Values far from 1 stay within the error bounds, and spoil no others."""

from contextlib import nullcontext
from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS, INT4_32, INT8_64, Row
from paths import assert_product
from support import assert_rows_close, assert_same_bits, get, put, wide

import cumoe
from cumoe import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4,
    INT8_GROUP,
    INT8_ROW,
    MXFP4,
    NVFP4,
    Format,
)
from cumoe.base.dtypes import BF16, FP16, FP32, UINT8
from cumoe.base.values import arrays
from cumoe.qarray import packed


@pytest.mark.parametrize("format", [FP8_TENSOR, NVFP4, FP8_BLOCK], ids=str)
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_token_that_no_expert_takes_counts_towards_no_scale(tokens, format, device, rng):
    x, experts, ids, weights = cases.problem(rng, BF16, tokens, act_format=format)
    ids[-1], ids[0], results = -1, 4, []
    for padding in (0, 1e30, np.inf, np.nan):
        x[[0, -1]] = padding
        results.append(get(cumoe.moe(*put((x, experts, ids, weights), device))))
        assert_same_bits(results[-1], results[0])
    assert results[0][1:-1].any(1).all()


@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_an_experts_output_may_pass_the_range_of_fp16(tokens, device, rng):
    x, experts, ids, weights = cases.problem(rng, FP16, tokens)
    ids[:], weights[:] = (0, 1), (0.95, 0.01)
    for w, factor in zip(arrays(experts), (20, 20, 400), strict=True):
        w[1] *= factor
    want = formulas.moe(x, experts, ids, weights)
    assert 65504 * 0.01 < np.abs(want).max() < 65504
    assert_rows_close(cumoe.moe(*put((x, experts, ids, weights), device)), want, 0.0027)


@pytest.mark.parametrize("tokens", [2, 20, 300])
@pytest.mark.parametrize("storage", [BF16, FP8_GROUP, Format("int8", (1, 32))], ids=str)
def test_tokens_may_pass_the_range_of_fp16_weights(storage, tokens, device, rng):
    sizes = 10.0 ** rng.choice([-9, 0, 6], (tokens, 1))
    sizes[:2] = [[1e6], [1e-9]]
    x = (cases.matrix(rng, (tokens, 256), FP32) * sizes).astype(BF16)
    x = x if storage == BF16 else cumoe.quantize(x, storage)
    experts = cases.experts(rng, FP16, gated=False, activation=cumoe.IDENTITY, weight_on_input=True)
    got = cumoe.matmul(*put((x, experts.up[0]), device), dtype=FP32)
    assert_rows_close(got, formulas.values(x) @ formulas.values(experts.up[0]).T, 2.0**-8)
    arguments = x, experts, *cases.routing(rng, tokens, 4, 2)
    assert_rows_close(
        cumoe.moe(*put(arguments, device), dtype=FP32), formulas.moe(*arguments), 2.0**-8
    )


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_shared_experts_output_may_pass_the_range_of_fp16(tokens, device, rng):
    x, experts, _, _ = cases.problem(rng, FP16, tokens)
    shared, router = cases.experts(rng, FP16, count=1), cases.matrix(rng, (4, 256), FP16, 0.1)
    for w, factor in zip(arrays(shared), (20, 20, 400), strict=True):
        w *= factor
    layer = cumoe.MoE(cumoe.Router(router, 2), experts, shared=shared)
    want = layer(x, out=np.empty(x.shape, FP32))
    assert np.abs(want).max() > 65504
    got = put(layer, device)(put(x, device), out=put(np.empty(x.shape, FP32), device))
    assert_rows_close(got, want, 0.0027)


ROWS = FORMAT_ROWS | {
    "int4g128_x_fp16": Row(INT4, FP16, negative=True),
    "int4g16_e4m3_x_fp16": Row(Format("int4", (1, 16), "e4m3"), FP16),
    "int4g32_fraction_x_fp16": Row(INT4_32, FP16, "fractional", scales=FP16),
    "int8g64_fraction_x_bf16": Row(INT8_64, BF16, "fractional"),
    "int4g128_x_fp8row": Row(INT4, FP8_ROW, scales=BF16),
    "e5m2g16_x_fp16": Row(Format("e5m2", (1, 16)), FP16),
    "e5m2g128_x_bf16": Row(Format("e5m2", (1, 128)), BF16),
}


def rows(*names, older=()):
    """Rows on NumPy and the GPU. The `older` ones also run within an architecture's limits."""
    found = [pytest.param(ROWS[name], "cpu", None, id=f"{name}-cpu") for name in names]
    for name, number in (*((name, None) for name in names), *older):
        id = f"{name}-cuda" + (f"-sm_{number}" if number else "")
        found.append(pytest.param(ROWS[name], "cuda", number, id=id, marks=pytest.mark.gpu))
    return pytest.mark.parametrize(("row", "device", "architecture"), found)


def products(device, architecture, a, w):
    """Those of both arithmetics of the GEMV, with the first three tokens, and that of the GEMM."""
    few, a, w = put((a[:3], a, w), device)
    with cumoe.limited_to(architecture) if architecture else nullcontext():
        usual = get(cumoe.matmul(few, w, dtype=FP32))
        return usual, *(get(cumoe.matmul(x, w, dtype=FP32, batch_invariant=True)) for x in (few, a))


def check_products(row, device, architecture, a, w):
    usual, alone, together = products(device, architecture, a, w)
    dtype = FP32 if device == "cpu" else cases.activation_type(row.activations)
    assert_product(usual, a[:3], w, dtype)
    assert_product(together, a, w, dtype)
    assert_same_bits(alone, together[:3])


def stored_as(x, storage):
    x = x.astype(cases.activation_type(storage))
    return cumoe.quantize(x, storage) if isinstance(storage, Format) else x


def far_apart(rng, w):
    """With scales that span the range of their type, or 50 powers of two, and any finite codes."""
    shape = w.scale.shape
    if w.format.scale == "e4m3":
        scale = rng.integers(1, 127, shape)
    elif w.format.scale == "e8m0":
        scale = w.scale + rng.integers(-30, 20, shape)
    else:
        powers = (-24, 8) if w.scale.dtype == FP16 else (-30, 20)
        scale = np.sign(w.scale) * 2 ** rng.uniform(*powers, shape)
    finite = np.flatnonzero(np.isfinite(formulas.CODES[w.format.element]))
    data = rng.choice(finite, w.data.shape).astype(UINT8) if w.format.bits == 8 else w.data
    return replace(w, data=data, scale=scale.astype(w.scale.dtype))


@rows(
    "int4g128_x_fp16",
    "int4g16_e4m3_x_fp16",
    "int4g32_zero_x_fp16",
    "int4g32_fraction_x_fp16",
    "int8g32_x_fp16",
    "fp8block_x_fp16",
    "e5m2g16_x_fp16",
    "mxfp4_x_fp16",
    "int8g64_fraction_x_bf16",
    "mxfp4_x_fp8row",
    "mxfp4_x_fp8group",
    older=[("e5m2g16_x_fp16", 80), ("mxfp4_x_fp8group", 89)],
)
def test_every_weight_counts_whatever_the_others_in_its_row(row, device, architecture, rng):
    """One token takes all columns. The others take one or 16, so no large weight hides an error."""
    w = far_apart(rng, cases.weights(rng, (136, 416), row))
    if row.zero == "fractional":  # which 16 bits do not hold
        w = replace(w, zero=w.zero + rng.uniform(0.01, 0.2, w.zero.shape).astype(FP32))
    widths = rng.choice([1, 16], (200, 1))
    taken = np.arange(416) // widths == rng.integers(0, 416, (200, 1)) // widths
    taken[0] = True
    a = stored_as(rng.standard_normal((200, 416)) * taken, row.activations)
    check_products(row, device, architecture, a, w)


@rows("int4g128_x_fp8row", "mxfp4_x_fp8row")
def test_a_long_sum_whose_terms_have_one_sign(row, device, architecture, rng):
    a, w = (np.abs(rng.standard_normal((count, 16384), FP32)) for count in (40, 24))
    w = cumoe.quantize(w, row.weights)
    check_products(row, device, architecture, stored_as(a, row.activations), w)


@rows(
    "fp8block_x_bf16",
    "fp8block_x_fp16",
    "fp8row_x_fp16",
    "e5m2g128_x_bf16",
    "e5m2g16_x_fp16",
    older=[("fp8block_x_bf16", 80)],
)
def test_a_weight_that_is_not_finite_spoils_its_feature_alone(row, device, architecture, rng):
    w = cases.weights(rng, (136, 416), row)
    codes = np.flatnonzero(~np.isfinite(formulas.CODES[w.format.element])).repeat(4)
    spoilt = np.arange(len(codes))
    w.data[spoilt, 11 * spoilt] = codes
    a = cases.matrix(rng, (200, 416), row.activations)
    for got in products(device, architecture, a, w):
        assert (np.isfinite(got) == (np.arange(136) >= len(codes))).all()
        assert np.isnan(got[:, np.isnan(formulas.values(w)).any(1)]).all()


@rows("mxfp4_x_fp16", "mxfp4_x_fp8row")
def test_a_nan_scale_spoils_its_feature_alone(row, device, architecture, rng):
    a, w = cases.matrix(rng, (200, 416), row.activations), cases.matrix(rng, (136, 416), MXFP4)
    w.scale[5, 7] = 255
    for got in products(device, architecture, a, w):
        assert (np.isnan(got) == (np.arange(136) == 5)).all()


@pytest.mark.parametrize("format", [INT4, INT8_ROW, MXFP4, NVFP4], ids=str)
def test_a_nan_that_has_no_code_spoils_its_feature_alone(format, device, rng):
    a, w = cases.matrix(rng, (200, 416)), cases.matrix(rng, (136, 416))
    w[5, 300] = np.nan
    for got in products(device, None, a, get(cumoe.quantize(put(w, device), format))):
        assert (np.isnan(got) == (np.arange(136) == 5)).all()


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("format", [INT8_ROW, INT8_GROUP, NVFP4], ids=str)
def test_a_nan_that_has_no_code_spoils_its_token_alone(tokens, format, device, rng):
    x, experts, ids, weights = cases.problem(rng, INT8_ROW, tokens, act_format=format)
    x[1, 200] = np.nan
    got = wide(cumoe.moe(*put((x, experts, ids, weights), device)))
    assert (np.isnan(got) == (np.arange(tokens) == 1)[:, None]).all()


@pytest.mark.parametrize(
    ("row", "taken", "refused", "said"),
    [
        (Row(INT4, BF16, scales=BF16), 2.0**41, -(2.0**42), r"2\^42 .* outer_scale"),
        (Row(Format("e5m2", (1, 32), "e8m0"), BF16), 127 + 41, 127 + 42, r"2\^42"),
        (Row(INT4, FP16, scales=FP16), 8188, 8192, "8190 .* float32"),
        (Row(INT4_32, FP16, "whole", scales=FP16), 4094, -4096, "4095 "),
        (Row(INT8_64, FP16, scales=FP16), 511.75, 512, "512 "),
    ],
    ids=["bf16", "e8m0", "fp16", "fp16_zeros", "fp16_int8"],
)
def test_packing_refuses_a_scale_that_no_decoder_holds(row, taken, refused, said, device, rng):
    a, w = cases.matrix(rng, (200, 416), row.activations), cases.weights(rng, (136, 416), row)
    w.scale[7, 1] = taken
    packed(put(w, device))
    check_products(row, device, None, a, w)
    w.scale[7, 1] = refused
    with pytest.raises(ValueError, match=said):
        packed(put(w, device))
    w.scale[7, 1] = 255 if w.scale.dtype == UINT8 else np.nan
    packed(put(w, device))


@pytest.mark.gpu
def test_weights_that_need_no_copy_are_checked_when_they_are_packed(rng):
    w = cumoe.quantize(cases.matrix(rng, (256, 256), FP32) * 2.0**60, FP8_BLOCK)
    with pytest.raises(ValueError, match=r"2\^42"):
        put(w, "cuda").packed()


def test_packing_refuses_an_order_that_lacks_a_column(device, rng):
    w = cases.matrix(rng, (8, 256), INT4)
    w = put(replace(w, order=rng.permutation(256).astype("i4")), device)
    packed(w)
    w.order[3] = w.order[4]
    with pytest.raises(ValueError, match="each of the 256 columns"):
        packed(w)


@rows("int4g128_x_bf16", "e5m2g128_x_bf16")
def test_a_huge_scale_gives_the_right_sum_or_none(row, device, architecture, rng):
    a, w = cases.matrix(rng, (200, 416)), cases.weights(rng, (136, 416), row)
    powers = np.arange(136) // 2 + 20
    w.scale[:, 1] = 2.0**powers
    for got in products(device, architecture, a, w):
        finite = np.isfinite(got)
        assert finite[:, powers < 42].all()
        want = formulas.values(a[: len(got)]) @ formulas.values(w).T
        assert_product(np.where(finite, got, want).astype(FP32), a[: len(got)], w, BF16)
