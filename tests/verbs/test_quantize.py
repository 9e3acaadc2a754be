"""`quantize` and `dequantize`, against other libraries, the formulas and the reference's bits."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS, assert_nearly_same_codes
from quantized import (
    PRESETS,
    assert_follows_formulas,
    assert_same_parts,
    dirty_qarray,
    nan_after_quantizing,
    steps,
    ue8m0,
    uneven,
)
from support import assert_same_bits, dirty, get, is_dirty, put, strided, transposed, vector

import cumoe
from cumoe import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    QArray,
)
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, INT32, UINT8
from cumoe.formats import ELEMENTS, scale_shape
from cumoe.qarray import sorted_by_group
from cumoe.verbs.boundary import prepared

every_format = pytest.mark.parametrize("format", PRESETS, ids=str)


def check(x, format, device, **static):
    """Quantize into dirty memory, and expect the reference's bits."""
    out = dirty_qarray(x.shape, format, device)
    there = {name: put(value, device) for name, value in static.items()}
    assert cumoe.quantize(put(x, device), format, **there, out=out) is out
    assert_same_parts(out, cumoe.quantize(x, format, **static))
    return get(out)


def assert_matches(q, codes, scales, compared=True):
    """`q` has another library's codes and scales, in the blocks that are `compared`.

    That library may divide where we multiply by a reciprocal, unless the scale is a power of two.
    """
    compared, exact = np.broadcast_to(compared, q.scale.shape), q.format.scale == "e8m0"
    assert compared.mean() >= 0.5
    ours = q.scale if q.format.scale == "float32" else formulas.CODES[q.format.scale][q.scale]
    theirs = formulas.CODES[q.format.scale][scales] if scales.dtype == UINT8 else scales
    np.testing.assert_allclose(ours[compared], theirs[compared], rtol=0 if exact else 1e-6)
    own = np.zeros(q.shape, bool)
    for scale, block in formulas.blocks(q.shape, q.format):
        own[block] = compared[scale]
    moved = np.abs(steps(q.data, q.format) - steps(codes, q.format))[own]
    assert moved.max() <= 1
    assert moved.mean() <= (0 if exact else 0.005)


def amax_reaches(x, format, floor):
    """The blocks in which another library's floor, or its rule for zeros, plays no part."""
    found = np.zeros(scale_shape(format, x.shape), bool)
    for scale, block in formulas.blocks(x.shape, format):
        found[scale] = np.abs(formulas.values(x[block])).max() >= floor
    return found


@pytest.mark.parametrize(
    ("name", "parts", "format", "floor"),
    [
        ("fp8_per_token_group", "sglang_{}", FP8_GROUP, 0),
        ("fp8_per_token_group", "sglang_{}_ue8m0", ue8m0(FP8_GROUP), 0),
        ("fp8_per_token_group", "deepgemm_{}", FP8_GROUP, 1e-4),
        ("fp8_per_token_group", "deepgemm_{}_ue8m0", ue8m0(FP8_GROUP), 1e-4),
        ("fp8_per_token", "sglang_{}", FP8_ROW, 0),
        ("fp8_per_token", "deepgemm_{}", FP8_ROW, 1e-4),
        ("fp8_per_token", "deepgemm_{}_ue8m0", ue8m0(FP8_ROW), 1e-4),
        ("fp8_per_block", "{}", FP8_BLOCK, 1e-4),
        ("fp8_per_block", "{}_ue8m0", ue8m0(FP8_BLOCK), 1e-4),
        ("mxfp8", "rceil_{}", MXFP8, 1e-10),
        ("mxfp4", "rceil_{}", MXFP4, 1e-10),
        ("mxfp4", "deepgemm_{}", MXFP4, 1e-4),
    ],
    ids=str,
)
def test_dynamic_scales_match_other_libraries(name, parts, format, floor, device):
    v, _ = vector(name)
    q = get(cumoe.quantize(put(v["x"], device), format))
    compared = amax_reaches(v["x"], format, floor)
    assert_matches(q, v[parts.format("q")], v[parts.format("scale")], compared)


@pytest.mark.parametrize(("name", "format"), [("mxfp4", MXFP4), ("mxfp8", MXFP8)], ids=str)
def test_the_ocp_rule_as_static_scales_matches_torchao(name, format, device):
    v, _ = vector(name)
    scale = formulas.CODES["e8m0"][v["floor_scale"]].astype(FP32)
    q = get(cumoe.quantize(put(v["x"], device), format, scale=put(scale, device)))
    assert_matches(q, v["floor_q"], v["floor_scale"], v["floor_scale"] > 0)


def test_nvfp4_matches_modelopt_and_torchao(device):
    v, _ = vector("nvfp4")
    q = get(cumoe.quantize(put(v["x"], device), NVFP4))
    np.testing.assert_allclose(q.outer_scale, v["scale_2"], rtol=1e-6)
    assert_matches(q, v["q"], v["scale"], amax_reaches(v["x"], NVFP4, 1e-10))
    above_floor = formulas.CODES["e4m3"][v["torchao_scale"]] > 2.0**-6
    assert_matches(q, v["torchao_q"], v["torchao_scale"], above_floor)


def test_nvfp4_with_a_static_outer_scale_matches_deepgemm(device):
    v, _ = vector("nvfp4_unit_global_scale")
    q = get(cumoe.quantize(put(v["x"], device), NVFP4, outer_scale=1))
    assert q.outer_scale.tolist() == [[1]]
    assert_matches(q, v["q"], v["scale"], v["scale"] > 0)


@pytest.mark.parametrize(
    ("name", "parts", "format"),
    [
        ("nvfp4", "{}", NVFP4),
        ("nvfp4_unit_global_scale", "{}", NVFP4),
        ("mxfp4", "floor_{}", MXFP4),
        ("mxfp4", "rceil_{}", MXFP4),
        ("mxfp8", "floor_{}", MXFP8),
        ("mxfp8", "rceil_{}", MXFP8),
    ],
    ids=str,
)
def test_dequantize_matches_other_libraries(name, parts, format, device):
    v, _ = vector(name)
    codes, scale, want = (v[parts.format(part)] for part in ("q", "scale", "dequant"))
    q = QArray(codes, scale, format, outer_scale=v.get("scale_2"))
    # ModelOpt multiplies the two scales first, which rounds once more.
    rtol = 0 if q.outer_scale is None else 2.0**-22
    np.testing.assert_allclose(get(cumoe.dequantize(put(q, device))), want, rtol=rtol)


@pytest.mark.parametrize("as_number", [False, True], ids=["array", "number"])
def test_static_scale_matches_sglang(as_number, device):
    v, _ = vector("fp8_per_tensor_static")
    scale = v["scale"].item() if as_number else put(v["scale"], device)
    q = get(cumoe.quantize(put(v["x"], device), FP8_TENSOR, scale=scale))
    assert q.scale.tolist() == [v["scale"].tolist()]
    assert_nearly_same_codes(q.data, v["q"], 0.005)


def test_static_scales_broadcast_round_to_even_and_saturate(device):
    x = np.array([[17, 19, -17, 1e6, -np.inf, 0, 2.0**-10, 3 * 2.0**-10]] * 2, FP32)
    scale = np.array([[1], [4]], FP32)
    q = get(cumoe.quantize(put(x * scale, device), FP8_ROW, scale=put(scale, device)))
    want = [16, 20, -16, 448, -448, 0, 0, 2.0**-8]
    assert q.data.view(E4M3).astype(FP32).tolist() == [want, want]
    assert_same_bits(q.scale, scale)


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_tie_and_its_neighbours(element, device):
    finite = np.unique(formulas.CODES[element][np.isfinite(formulas.CODES[element])])
    points = np.r_[finite, (finite[1:] + finite[:-1]) / 2, 2 * finite[[0, -1]]].astype(FP32)
    near = points.view(INT32)[points != 0] + np.arange(-3, 4, dtype=INT32)[:, None]
    x = np.r_[near.view(FP32).ravel(), 0, -0.0, 1e-40, -1e-40, 3e38, np.inf, -np.inf, np.nan]
    x = np.resize(x.astype(FP32), (4, 1024))
    got = formulas.values(check(x, Format(element, (None, None)), device, scale=1.0))
    want = formulas.nearest(formulas.values(x), element)
    want[np.isnan(x)] = np.nan if element in ("e4m3", "e5m2") else 0
    np.testing.assert_array_equal(got, want)


@every_format
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 128), BF16), ((2, 130, 1168), BF16), ((3, 129, 102), FP16)], ids=str
)
def test_presets(format, shape, dtype, device, rng):
    x = uneven(rng, shape, dtype)
    assert_follows_formulas(check(x, format, device), x)


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (Format("int4", (1, 8)), (3, 1040)),
        (Format("int4", (1, 64)), (3, 1040)),
        (Format("int8", (1, 256)), (3, 1040)),
        (Format("int4", (1, None)), (3, 1040)),
        (Format("e2m1", (16, 16), "e4m3"), (2, 20, 48)),
        (Format("e5m2", (None, None)), (2, 5, 7)),
        (FP8_ROW, (2, 28672)),
        (FP8_ROW, (2, 32768)),
        (FP8_ROW, (2, 70000)),
        (FP8_TENSOR, (64, 1024)),
        (FP8_TENSOR, (65, 1024)),
        (FP8_TENSOR, (2, 70000)),
        (ue8m0(FP8_TENSOR), (5, 70, 1024)),
        (Format("e4m3", (1, 384)), (3, 1040)),
        (Format("e4m3", (256, 256)), (300, 272)),
        (Format("e4m3", (None, 128)), (600, 144)),
        (Format("int8", (7, 5)), (20, 23)),
        (Format("int8", (None, 1)), (20, 23)),
        (Format("int4", (2, 3)), (5, 22)),
        (Format("e2m1", (1, 3), "e4m3"), (5, 22)),
    ],
    ids=str,
)
def test_other_blocks_and_both_sides_of_each_choice_of_pass(format, shape, device, rng):
    x = uneven(rng, shape)
    assert_follows_formulas(check(x, format, device), x)


@pytest.mark.parametrize("format", [FP8_ROW, NVFP4], ids=str)
def test_float32_input(format, device, rng):
    x = uneven(rng, (70, 1168), FP32)
    assert_follows_formulas(check(x, format, device), x)


@every_format
def test_nan_infinity_and_extreme_sizes(format, device, rng):
    x = uneven(rng, (2, 6, 256))
    x[:, 0, :128], x[:, 1, 3], x[:, 2] = np.nan, -np.nan, 1e-39
    x[1, 3, 5], x[1, 4, 200], x[1, 4, 201] = 3e38, -np.inf, 3e38
    got = formulas.values(check(x, format, device)[0])
    assert (np.isfinite(got) != nan_after_quantizing(x[0], format)).all()


@pytest.mark.parametrize(
    "format",
    [
        Format("int8", (None, None)),
        Format("int8", (128, 128), "e8m0"),
        Format("int4", (1, 48), "e4m3"),
        Format("e2m1", (None, 64), "e8m0"),
    ],
    ids=str,
)
def test_nan_reaches_the_scale_of_any_block(format, device, rng):
    x = uneven(rng, (2, 300, 1168), FP32)
    x[1, 299, 1100] = -np.nan
    got = formulas.values(check(x, format, device))
    assert (np.isnan(got) == nan_after_quantizing(x, format)).all()


@pytest.mark.parametrize(
    ("format", "keyword", "shape", "dtype"),
    [
        (FP8_TENSOR, "scale", (2, 1, 1), FP32),
        (FP8_TENSOR, "scale", (), BF16),
        (FP8_BLOCK, "scale", (2, 3), FP32),
        (INT4, "scale", (2, 130, 1), FP16),
        (MXFP4, "scale", (9,), FP32),
        (NVFP4, "outer_scale", (2, 1, 1), FP32),
        (NVFP4, "outer_scale", (1,), BF16),
    ],
    ids=str,
)
def test_static_scales(format, keyword, shape, dtype, device, rng):
    scale = np.array(2 ** rng.uniform(-3, 0, shape)).astype(dtype)
    q = check(uneven(rng, (2, 130, 272)), format, device, **{keyword: scale})
    kept, want = getattr(q, keyword), formulas.values(scale)
    if format.scale == "e8m0":
        want = 127 + np.ceil(np.log2(want))
    np.testing.assert_array_equal(kept, np.broadcast_to(want, kept.shape))


@every_format
def test_zeros_come_back_exactly(format, device):
    q = check(np.zeros((3, 256), BF16), format, device)
    assert (q.scale > 0).all()
    assert (get(cumoe.dequantize(put(q, device))) == 0).all()


@every_format
@pytest.mark.parametrize("counts", [[0, 5, 0, 130, 1], [2], [0]], ids=str)
def test_dead_rows_are_neither_used_nor_written(format, counts, device, rng):
    groups, live = cases.groups(counts, gap=3)
    x = uneven(rng, (len(live), 656))
    x[~live] = np.where(np.arange(656) % 2, np.nan, 1e30).astype(BF16)
    out, want = (dirty_qarray(x.shape, format, where) for where in (device, "cpu"))
    cumoe.quantize(put(x, device), format, groups=put(groups, device), out=out)
    assert_same_parts(out, cumoe.quantize(x, format, groups=groups, out=want))
    assert is_dirty(get(out.data)[~live])
    assert format.block[0] != 1 or is_dirty(get(out.scale)[~live])
    if live.any():
        assert_follows_formulas(out, x, live)


@pytest.mark.parametrize(("format", "keyword"), [(FP8_TENSOR, "scale"), (NVFP4, "outer_scale")])
@pytest.mark.parametrize("rows", [0, 4], ids=["no rows", "dead rows"])
def test_a_static_scale_is_kept_without_live_rows(format, keyword, rows, device):
    x, groups = put((np.ones((rows, 256), BF16), cases.groups([0])[0]), device)
    out = dirty_qarray(x.shape, format, device)
    cumoe.quantize(x, format, **{keyword: 0.25}, groups=groups, out=out)
    assert get(getattr(out, keyword)).tolist() == [[0.25]]


@pytest.mark.parametrize("layout", [strided, transposed])
def test_strided_input(layout, device, rng):
    x = uneven(rng, (9, 256), FP16)
    assert_same_parts(cumoe.quantize(layout(x, device), MXFP4), cumoe.quantize(x, MXFP4))


@every_format
@pytest.mark.parametrize("shape", [(0, 256), (0, 2, 256)], ids=str)
def test_no_tokens(format, shape, device):
    q = check(np.zeros(shape, BF16), format, device)
    y = cumoe.dequantize(put(q, device))
    assert (q.shape, y.shape, y.dtype) == (shape, shape, FP32)


def dequantized_as(name, dtype, columns=1216, packed=False):
    id = f"{name}-{dtype}-{columns}" + "-packed" * packed
    return pytest.param(FORMAT_ROWS[name], dtype, columns, packed, id=id)


@pytest.mark.parametrize(
    ("row", "dtype", "columns", "packed"),
    [
        dequantized_as("fp8tensor_x_e5m2", FP32),
        dequantized_as("e5m2_x_fp8tensor", BF16),
        dequantized_as("fp8row_x_fp8row", FP16, 101),
        dequantized_as("fp8block_x_fp8group", BF16),
        dequantized_as("ue8m0block_x_ue8m0group", FP32),
        dequantized_as("mxfp8_x_bf16", FP32),
        dequantized_as("int8row_x_int8row", FP32),
        dequantized_as("int8g64_zero_order_x_fp16", FP16),
        dequantized_as("int8g64_zero_order_x_fp16", FP32, 203, packed=True),
        dequantized_as("int4g128_x_bf16", BF16, 202),
        dequantized_as("int4g32_zero_x_fp16", FP16),
        dequantized_as("int4g64_zero_order_x_bf16", BF16, 202),
        dequantized_as("int4g64_zero_order_x_bf16", BF16, packed=True),
        dequantized_as("int4row_fraction_x_int8row", FP32),
        dequantized_as("int4g128_zero_outer_x_int8row", FP32),
        dequantized_as("mxfp4_x_bf16", FP32),
        dequantized_as("nvfp4_x_bf16", BF16),
    ],
)
def test_dequantize(row, dtype, columns, packed, device, rng):
    q = cases.weights(rng, (2, 130, columns), row)
    got = get(cumoe.dequantize(put(sorted_by_group(q) if packed else q, device), dtype))
    assert got.dtype == dtype
    assert_same_bits(got, cumoe.dequantize(q, dtype))
    want = formulas.values(q).astype(FP32).astype(dtype)  # only the last product is rounded
    np.testing.assert_array_equal(got.astype(FP32), want.astype(FP32))


def test_dequantize_a_slice_that_cuts_through_blocks(device, rng):
    q = cases.weights(rng, (70, 256), FORMAT_ROWS["int4g32_zero_x_fp16"])
    got = cumoe.dequantize(put(q, device)[3::2, 6:200])
    np.testing.assert_array_equal(get(got), formulas.values(q)[3::2, 6:200].astype(FP32))


@pytest.mark.parametrize("format", [MXFP8, MXFP4, NVFP4, replace(MXFP8, element="e5m2")], ids=str)
def test_dequantize_every_code_with_every_scale(format, device):
    every = np.arange(256, dtype=UINT8)
    scale = np.repeat(every[:, None], 256 * 8 // format.bits // format.block[1], 1)
    q = QArray(np.tile(every, (256, 1)), scale, format)
    out = dirty(q.shape, FP32, device)
    assert cumoe.dequantize(put(q, device), out=out) is out
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(get(out), formulas.values(q).astype(FP32))


@pytest.mark.gpu
@pytest.mark.parametrize("format", [FP8_TENSOR, FP8_GROUP, INT8_ROW, NVFP4], ids=str)
def test_padded_buffers_and_one_live_range_as_the_layer_has_them(format, rng):
    from cumoe.gpu import quantize as gpu

    x, groups = uneven(rng, (70, 1168)), cumoe.Groups(np.zeros(1, INT32), np.array([41], INT32))
    want = cumoe.quantize(x, format, groups=groups, out=dirty_qarray(x.shape, format, "cpu"))
    width, blocks = want.data.shape[1], want.scale.shape[1]
    codes = dirty((70, width // 16 * 16 + 32), UINT8, "cuda")
    scales = dirty((blocks + 1, len(want.scale)), want.scale.dtype, "cuda").T
    y = dirty((70, 1200), BF16, "cuda")
    out = replace(
        dirty_qarray(x.shape, format, "cuda"), data=codes[:, :width], scale=scales[:, :blocks]
    )
    prepared(gpu.quantize)(put(x, "cuda"), groups=put(groups, "cuda"), out=out)
    prepared(gpu.dequantize)(out, groups=put(groups, "cuda"), out=y[:, :1168])
    assert_same_parts(out, want)
    assert_same_bits(get(y)[:41, :1168], cumoe.dequantize(want[:41], BF16))
    assert all(map(is_dirty, (codes[:, width:], scales[:, blocks:], y[41:], y[:, 1168:])))


@pytest.mark.gpu
@every_format
def test_one_launch_unless_the_whole_matrix_is_measured(format, rng):
    x = put(uneven(rng, (130, 1168)), "cuda")
    keyword = {FP8_TENSOR: "scale", NVFP4: "outer_scale"}.get(format)
    with cumoe.trace() as lines:
        cumoe.quantize(x, format, **({keyword: 0.5} if keyword else {}))
    assert len(lines) == 1
