"""`matmul` and `moe` for every pair of formats, against float64 on the same quantized operands.

A test's id is its row, its size and its machine: `-k "mxfp4_x_bf16 and many and sm_80"`. Each
combination compiles kernels of its own, so those marked `exhaustive` run only when asked for.
"""

import pickle
from contextlib import nullcontext
from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS
from support import (
    ROUNDOFF,
    assert_rows_close,
    assert_same_bits,
    dirty,
    get,
    is_dirty,
    put,
    relative_error,
    transposed,
    wide,
)

import cumoe
from cumoe.base.dtypes import BF16, FP32, INT32, UINT8
from cumoe.base.values import arrays

EXPERTS = 3
COUNTS = {"gemv": [1, 0, 3], "few": [5, 0, 7], "some": [33, 47, 40], "many": [129, 270, 150]}
"""Each expert's rows, on both sides of each choice of a tile."""

OLDER_AND_NEWER = (80, 86, 89, 100, 120)

STEPS = {"e4m3": 2**-3, "e5m2": 2**-2, "e2m1": 2**-1, "int8": 2**-3}
"""The gap between codes, over the size of a value. Hidden values reach 16 times their usual size,
which sets the gap of INT8."""


def everywhere(test):
    """Every row on NumPy, on the GPU, and within the limits of each other architecture."""

    def case(name, size, device, architecture, usual):
        marks = [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.exhaustive] * (not usual)
        id = f"{name}-{size}-{device}" + (f"-sm_{architecture}" if architecture else "")
        return pytest.param(FORMAT_ROWS[name], size, device, architecture, id=id, marks=marks)

    found = []
    for i, name in enumerate(FORMAT_ROWS):
        for size in COUNTS:
            found.append(case(name, size, "cpu", None, size != "many"))
            found.append(case(name, size, "cuda", None, size != "some"))
            for j, architecture in enumerate(OLDER_AND_NEWER):
                usual = size == "many" and (architecture == 80 or i % 4 == j - 1)
                usual |= size == "few" and i % 5 == j
                found.append(case(name, size, "cuda", architecture, usual))
    return pytest.mark.parametrize(("row", "size", "device", "architecture"), found)(test)


def limits_of(architecture):
    return nullcontext() if architecture is None else cumoe.limited_to(architecture)


def result_type(row, device):
    """16 bits on a GPU, where `matmul` then shares its kernel with the second GEMM of `moe`."""
    return FP32 if device == "cpu" else cases.activation_type(row.activations)


def product_error(row, device):
    """The relative error of one product, before its result is rounded.

    A GPU may round a scale to 16 bits, then each scaled weight, and quantized activations to BF16.
    Where it multiplies FP8 directly it does none of that, and its accumulator errs by less.
    """
    if device == "cpu":
        return 2.0**-19
    return (2 if row.act_format is None else 3) * ROUNDOFF[result_type(row, device)]


def assert_product(got, a, w, row, device):
    want = formulas.values(a) @ formulas.values(w).mT
    assert_rows_close(got, want, ROUNDOFF[got.dtype] + product_error(row, device))


def assert_layer(got, want, row, device):
    """Hold a layer's output to the formulas.

    The roundings of the three matrices' scales may each be common to a whole matrix, so they add
    up. Six more are independent, and add in squares: three of weights, and those of the hidden
    values, of each expert's output and of the result.

    If the hidden values are quantized, an error of `e` before that moves a share `e / step` of them
    by a step: `sqrt(e * step)` in all. A few large values may dominate a row, and triple that.
    """
    rounding = 1e-5 if device == "cpu" else (3 + 6**0.5) * ROUNDOFF[got.dtype]
    if row.act_format is None:
        assert_rows_close(got, want, rounding)
        return
    moved = (product_error(row, "cuda") * STEPS[row.act_format.element]) ** 0.5
    assert_rows_close(got, want, np.hypot(rounding, 3 * moved))
    assert relative_error(got, want) < np.hypot(rounding, moved)
    if device == "cpu":  # where most rows have no value that moves
        errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
        assert np.quantile(errors, 0.75) < rounding


def check_stacked(rng, row, device, a_shape, w):
    a = cases.matrix(rng, a_shape, row.activations)
    got = cumoe.matmul(*put((a, w), device), dtype=result_type(row, device))
    assert_product(got, a, w, row, device)


def check_grouped(rng, row, device, counts, w):
    groups, live = cases.groups(counts, gap=int(sum(counts) > 4))  # dead rows count as rows
    a = cases.matrix(rng, (len(live), w.shape[-1]), row.activations)
    for part in (a,) if row.act_format is None else (a.data, a.scale):
        if len(part) == len(live):
            part[~live] = dirty((), part.dtype, "cpu")
    out = dirty((len(live), w.shape[1]), result_type(row, device), device)
    cumoe.matmul(*put((a, w, groups), device), out=out)
    for expert, (start, count) in enumerate(zip(groups.starts.tolist(), counts, strict=True)):
        rows = slice(start, start + count)
        assert_product(get(out)[rows], a[rows], w[expert], row, device)
    assert is_dirty(get(out)[~live])


@everywhere
def test_matmul_dense_batched_and_grouped(row, size, device, architecture, rng):
    m, k = COUNTS[size][-1], 1216 if row.ragged else 1152
    w = cases.weights(rng, (EXPERTS, 136 if device == "cpu" else 328, k), row, k**-0.5)
    with limits_of(architecture):
        check_stacked(rng, row, device, (m, k), w[1])
        check_stacked(rng, row, device, (EXPERTS, m, k), w)
        check_grouped(rng, row, device, COUNTS[size], w)


def problem(rng, row, size):
    """The arguments of `moe`. Gate and up differ in scale, and static scales clip many values."""
    inner, hidden = (320, 576) if row.ragged else (384, 512)
    gate = cases.weights(rng, (EXPERTS, inner, hidden), row, 1.5 * hidden**-0.5)
    up = cases.weights(rng, (EXPERTS, inner, hidden), row, 0.5 * hidden**-0.5)
    down = cases.weights(rng, (EXPERTS, hidden, inner), row, inner**-0.5)
    experts = cumoe.Experts(gate, up, down, act_format=row.act_format)
    if row.static:
        top = formulas.largest(row.act_format.element) * (
            448 if row.act_format.scale == "e4m3" else 1
        )
        experts = replace(experts, input_scale=2.1 / top, hidden_scale=np.array([1.1 / top], FP32))
    count = sum(COUNTS[size]) // 2
    x = cases.tokens(rng, count, hidden, row.activations, row.act_format, experts.input_scale)
    return x, experts, *cases.routing(rng, count, EXPERTS, 2)


def run(row, device, x, experts, ids, weights, **options):
    """`moe` into a dirty output, with dirty scratch of exactly the size that it asks for."""
    size = cumoe.workspace_size(experts, *ids.shape)
    scratch = dirty((size + 256,), UINT8, device)
    out = dirty(x.shape, result_type(row, device), device)
    x, ids, weights = put((x, ids, weights), device)
    cumoe.moe(x, experts, ids, weights, workspace=scratch[:size], out=out, **options)
    assert is_dirty(scratch[size:])
    return get(out)


def check(row, device, x, experts, ids, weights):
    got = run(row, device, x, put(experts, device), ids, weights)
    assert_layer(got, formulas.moe(x, experts, ids, weights), row, device)


def rows(*names):
    return pytest.mark.parametrize("row", [FORMAT_ROWS[name] for name in names], ids=names)


@everywhere
def test_moe(row, size, device, architecture, rng):
    x, experts, ids, weights = problem(rng, row, size)
    ids[1, 0] = -1
    with limits_of(architecture):
        check(row, device, x, experts, ids, weights)


@rows("fp8row_x_fp8row", "int4g128_zero_order_x_fp8row", "mxfp8_x_mxfp8", "nvfp4_x_nvfp4_dynamic")
def test_moe_takes_tokens_that_are_quantized_already(row, device, rng):
    x, *rest = problem(rng, row, "few")
    check(row, device, cases.matrix(rng, x.shape, row.act_format), *rest)


@rows("fp8tensor_x_fp8tensor_dynamic", "nvfp4_x_nvfp4_dynamic")
def test_all_experts_share_a_dynamic_scale_for_the_hidden_values(row, device, rng):
    x, experts, ids, weights = problem(rng, row, "few")
    up = experts.up
    (up.scale if up.outer_scale is None else up.outer_scale)[0] *= 1e12
    ids[:], ids[0, 0] = (1, 2), 0
    got = wide(run(row, device, x, put(experts, device), ids, weights))
    assert got[0].any()
    assert not got[1:].any()


@rows("int4g128_x_bf16", "fp8row_x_fp8row", "fp8tensor_x_fp8tensor_static", "nvfp4_x_nvfp4_static")
def test_batch_invariant(row, device, rng):
    x, experts, ids, weights = problem(rng, row, "few" if device == "cpu" else "many")
    x[0] = (wide(x[0]) * 1000).astype(BF16)
    experts = put(experts, device)
    together = run(row, device, x, experts, ids, weights, batch_invariant=True)
    alone = run(row, device, x[3:4], experts, ids[3:4], weights[3:4], batch_invariant=True)
    assert wide(alone).any()
    assert_same_bits(alone, together[3:4])


@rows("mxfp4_x_bf16")
@pytest.mark.parametrize("size", ["few", "many"])
def test_interleaved_gate_and_up_with_biases(row, size, device, rng):
    x, experts, ids, weights = problem(rng, row, size)
    _, inner, hidden = experts.up.shape
    both = cases.weights(rng, (EXPERTS, 2 * inner, hidden), row, hidden**-0.5)
    bias, down_bias = (cases.matrix(rng, (EXPERTS, n), BF16, 0.5) for n in (2 * inner, hidden))

    def gpt_oss(device):
        w, b = put((both, bias), device)
        return cumoe.Experts(
            w[:, 0::2],
            w[:, 1::2],
            put(experts.down, device),
            activation=cumoe.Activation("swiglu", alpha=1.702, beta=1, limit=2),
            gate_bias=b[:, 0::2],
            up_bias=b[:, 1::2],
            down_bias=put(down_bias, device),
        )

    got = run(row, device, x, gpt_oss(device), ids, weights)
    assert_layer(got, formulas.moe(x, gpt_oss("cpu"), ids, weights), row, device)


@rows("int4g64_zero_order_x_bf16")
@pytest.mark.parametrize("ordered", [["gate"], ["up", "down"]], ids=str)
def test_act_order_on_only_some_matrices(row, ordered, device, rng):
    x, experts, ids, weights = problem(rng, row, "few")
    plain = {"gate", "up", "down"} - set(ordered)
    parts = {name: replace(getattr(experts, name), group_index=None) for name in plain}
    check(row, device, x, replace(experts, **parts), ids, weights)


@rows("int4g64_zero_order_x_bf16")
def test_gate_and_up_that_share_an_act_order(row, device, rng):
    x, experts, ids, weights = problem(rng, row, "few")
    up = replace(experts.up, group_index=experts.gate.group_index)
    check(row, device, x, replace(experts, up=up), ids, weights)


@rows("int4g32_zero_x_fp16", "int4g64_zero_order_x_bf16", "nvfp4_x_bf16")
def test_weights_with_any_strides_packed_or_not(row, device, rng):
    a, w = cases.matrix(rng, (7, 448), row.activations), cases.weights(rng, (72, 448), row, 0.05)
    names = [name for name in ("data", "scale", "zero") if getattr(w, name) is not None]
    view = replace(put(w, device), **{name: transposed(getattr(w, name), device) for name in names})
    packed = view.packed()
    assert packed.packed() is packed
    assert (packed.data.nbytes, packed.scale.dtype) == (w.data.nbytes, w.scale.dtype)
    assert (packed.tiled is None) == (device == "cpu")
    assert device == "cpu" or packed.group_index is None
    np.testing.assert_array_equal(formulas.values(get(packed)), formulas.values(w))
    for each in (view, packed):
        got = cumoe.matmul(put(a, device), each, dtype=result_type(row, device))
        assert_product(got, a, w, row, device)


@rows("int4g32_zero_x_fp16", "mxfp4_x_bf16")
@pytest.mark.parametrize("index", [1, np.s_[1:], np.s_[:, 3:61], np.s_[..., 32:96]], ids=str)
def test_packed_weights_keep_their_values(row, index, device, rng):
    w = cases.weights(rng, (3, 75, 208), row, 0.05)
    packed, want = put(w, device).packed()[index], formulas.values(w)[index]
    assert packed.shape == want.shape
    for each in (packed, pickle.loads(pickle.dumps(packed))):
        np.testing.assert_array_equal(formulas.values(get(each)), want)
        np.testing.assert_allclose(wide(cumoe.dequantize(each, FP32)), want, rtol=2.0**-22)


@rows("mxfp4_x_bf16", "mxfp4_x_fp8row")
@pytest.mark.parametrize("tokens", [2, 7])
def test_mxfp4_rows_far_apart_in_size(row, tokens, device, rng):
    w = cases.weights(rng, (72, 448), row)
    w = replace(w, scale=(w.scale + rng.integers(-40, 40, (72, 1))).astype(UINT8))
    a = cases.matrix(rng, (tokens, 448), row.activations)
    sizes = np.linalg.norm(formulas.values(w), axis=1)
    got = cumoe.matmul(*put((a, w), device), dtype=result_type(row, device))
    want = formulas.values(a) @ formulas.values(w).T
    limit = ROUNDOFF[got.dtype] + product_error(row, device)
    assert_rows_close(wide(got) / sizes, want / sizes, limit)


@rows("int4g128_x_bf16", "nvfp4_x_bf16")
def test_matmul_reads_weights_that_were_quantized_again(row, device, rng):
    a, w = cases.matrix(rng, (7, 448)), put(cases.matrix(rng, (72, 448), row.weights), device)
    cumoe.matmul(put(a, device), w)
    cumoe.quantize(put(cases.matrix(rng, w.shape, size=8), device), row.weights, out=w)
    got = cumoe.matmul(put(a, device), w, dtype=result_type(row, device))
    assert_product(got, a, get(w), row, device)


@rows("fp8block_x_fp16")
def test_scales_that_fp16_holds_only_as_subnormals(row, device, rng):
    check_stacked(rng, row, device, (7, 448), cases.weights(rng, (72, 448), row, 3e-4))


@rows("fp8block_x_fp8group", "e5m2_x_e5m2")
@pytest.mark.parametrize("tokens", [2, 7])
def test_a_nan_in_a_token_spoils_its_row_alone(row, tokens, device, rng):
    a, w = cases.matrix(rng, (tokens, 1152), row.act_format), cases.weights(rng, (72, 1152), row)
    a.data[1, 77] = 0x7F
    got = wide(cumoe.matmul(*put((a, w), device)))
    assert (np.isnan(got) == (np.arange(tokens) == 1)[:, None]).all()


@rows("int4g64_zero_order_x_bf16", "int4g128_zero_outer_x_int8row", "nvfp4_x_nvfp4_static")
def test_refresh_takes_up_every_part_of_the_weights(row, device, rng):
    x, old, ids, weights = problem(rng, row, "few")
    new = problem(rng, row, "few")[1]
    if row.static:
        new = replace(new, hidden_scale=old.hidden_scale / 4)
    experts = put(old, device)
    run(row, device, x, experts, ids, weights)
    for target, source in zip(arrays(experts), arrays(put(new, device)), strict=True):
        target[...] = source
    experts.refresh()
    got = run(row, device, x, experts, ids, weights)
    assert_layer(got, formulas.moe(x, new, ids, weights), row, device)


@rows("int4g128_x_bf16", "nvfp4_x_nvfp4_static")
def test_a_layer_with_a_shared_expert(row, device, rng):
    x, experts, _, _ = problem(rng, row, "few")
    shared = replace(experts, gate=experts.up[:1], up=experts.gate[1:2], down=experts.down[2:])
    router = cumoe.Router(cases.matrix(rng, (EXPERTS, x.shape[1]), BF16, 0.05), 2)
    layer = cumoe.MoE(router, experts, shared=shared).to(device)
    want = formulas.moe(x, experts, *get(layer.route(put(x, device))))
    want += formulas.moe(x, shared, np.zeros((len(x), 1), INT32), np.ones((len(x), 1)))
    got = get(layer(put(x.astype(result_type(row, device)), device)))
    assert_layer(got, want, row, device)


def test_trace_has_a_line_for_each_kernel(device, rng):
    row = FORMAT_ROWS["int4g128_x_bf16"]
    arguments = put(problem(rng, row, "few"), device)
    cumoe.moe(*arguments)
    with cumoe.trace() as lines:
        cumoe.moe(*arguments)
    assert sum("gemm" in line.split()[0] for line in lines) == (0 if device == "cpu" else 2)
    assert not any("\n" in line for line in lines)


def test_a_dry_run_names_the_same_kernels_and_launches_none(device, rng):
    arguments = put(problem(rng, FORMAT_ROWS["int4g128_x_bf16"], "few"), device)
    out = dirty(arguments[0].shape, BF16, device)
    with cumoe.trace(dry_run=True) as planned:
        cumoe.moe(*arguments, out=out)
    assert is_dirty(out) == (device == "cuda")
    with cumoe.trace() as launched:
        cumoe.moe(*arguments, out=out)
    assert planned == launched
