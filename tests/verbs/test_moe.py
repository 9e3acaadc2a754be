"""`moe`, against the formulas on the same quantized weights."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import ACTIVATIONS, STORAGES, assert_layer_close, problem
from support import (
    ROUNDOFF,
    assert_rows_close,
    assert_same_bits,
    dirty,
    get,
    is_dirty,
    put,
    strided,
    transposed,
    wide,
)

import cumoe
from cumoe import FP8_BLOCK
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64, UINT8

every_storage = pytest.mark.parametrize("storage", STORAGES, ids=str)
bf16_and_fp8 = pytest.mark.parametrize("storage", [BF16, FP8_BLOCK], ids=str)

COUNTS = {
    "empty experts": [0, 5, 0, 0, 1, 0],
    "all on one expert": [0, 0, 700],
    "around 8 and 16": [7, 8, 9, 15, 16, 17],
    "around 32 and 64": [31, 33, 63, 64, 65],
    "around 128 and 160": [127, 128, 129, 159, 160, 161],
    "around 256": [255, 256, 257, 300],
    "one heavy expert among light ones": [1, 2, 0, 300, *[1] * 20],
}


def run(device, x, experts, ids, weights, dtype=None, **options):
    """`moe` into a dirty output, with dirty scratch of exactly the size that it asks for."""
    x, experts, ids, weights = put((x, experts, ids, weights), device)
    size = cumoe.workspace_size(experts, *ids.shape)
    scratch = dirty((size + 256,), UINT8, device)
    out = dirty(x.shape, dtype or getattr(x, "dtype", BF16), device)
    options = {name: put(value, device) for name, value in options.items()}
    assert cumoe.moe(x, experts, ids, weights, workspace=scratch[:size], out=out, **options) is out
    assert is_dirty(scratch[size:])
    return get(out)


def check(device, x, experts, ids, weights, local=None, **options):
    want = formulas.moe(x, experts, ids if local is None else local, weights)
    assert_layer_close(run(device, x, experts, ids, weights, **options), want, experts, device)


@every_storage
@pytest.mark.parametrize(
    ("tokens", "k", "count", "inner", "hidden"),
    [
        pytest.param(1, 8, 16, 256, 512, id="one token"),
        pytest.param(5, 1, 1, 128, 128, id="one expert"),
        pytest.param(37, 3, 5, 100, 328, id="unaligned"),
        pytest.param(64, 6, 60, 192, 136, id="off the block"),
        pytest.param(3, 10, 160, 64, 64, id="more experts than slots"),
        pytest.param(1100, 4, 8, 384, 640, id="more tiles than SMs"),
    ],
)
def test_shapes(tokens, k, count, inner, hidden, storage, device, rng):
    check(device, *problem(rng, storage, tokens, k, count=count, inner=inner, hidden=hidden))


@bf16_and_fp8
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
def test_rows_for_each_expert(counts, storage, device, rng):
    x, experts, _, weights = problem(rng, storage, sum(counts), 1, count=len(counts), inner=256)
    ids = rng.permutation(np.repeat(np.arange(len(counts), dtype=INT32), counts))[:, None]
    check(device, x, experts, ids, weights)


@bf16_and_fp8
@pytest.mark.parametrize(
    ("tokens", "k"), [(1, 1), (1, 32), (1, 33), (3, 7), (4, 8), (4, 9), (5, 6)]
)
def test_a_few_slots_with_and_without_a_plan(tokens, k, storage, device, rng):
    x, experts, _, _ = problem(rng, storage, tokens, count=5, inner=160, hidden=544, biases=True)
    ids = rng.integers(0, 7, (tokens, k), INT32)  # so an expert may have more rows than tokens
    weights, table = rng.uniform(0.25, 1, ids.shape).astype(FP32), np.int32([4, 0, 3, 1, -1, 2, 2])
    check(device, x, experts, ids, weights, table[ids], expert_map=table)


@every_storage
def test_no_tokens(storage, device, rng):
    x, *rest = put(problem(rng, storage, 0), device)
    y = cumoe.moe(x, *rest)
    assert (y.shape, y.dtype) == ((0, 256), x.dtype)


@pytest.mark.parametrize(
    ("name", "storage"),
    [*((name, BF16) for name in ACTIVATIONS), ("clamped", FP8_BLOCK), ("geglu", FP8_BLOCK)],
    ids=str,
)
def test_activations(name, storage, device, rng):
    check(device, *problem(rng, storage, activation=ACTIVATIONS[name]))


@bf16_and_fp8
@pytest.mark.parametrize("inner", [100, 384])
def test_ungated(inner, storage, device, rng):
    options = {"gated": False, "biases": True, "activation": cumoe.RELU2}
    check(device, *problem(rng, storage, inner=inner, **options))


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [3, 300])
def test_biases_and_parameters_for_each_expert(tokens, storage, device, rng):
    activation = cases.per_expert_activation(4)
    check(device, *problem(rng, storage, tokens, inner=200, biases=True, activation=activation))


@bf16_and_fp8
@pytest.mark.parametrize(("tokens", "k"), [(37, 1), (37, 2), (2, 2)])
def test_weight_on_input(tokens, k, storage, device, rng):
    check(device, *problem(rng, storage, tokens, k, biases=True, weight_on_input=True))


@pytest.mark.parametrize("format", cases.PRESETS[:3], ids=str)
def test_other_weight_formats(format, device, rng):
    check(device, *problem(rng, format, inner=192, hidden=328))


def test_input_that_is_quantized_already(device, rng):
    _, experts, ids, weights = problem(rng, FP8_BLOCK, hidden=384)
    x = cases.matrix(rng, (37, 384), cumoe.FP8_GROUP)
    y = cumoe.moe(*put((x, experts, ids, weights), device))
    assert y.dtype == BF16
    assert_layer_close(y, formulas.moe(x, experts, ids, weights), experts, device)


def test_float32_result(device, rng):
    check(device, *problem(rng, BF16), dtype=FP32)


def test_numpy_keeps_fp8_weights_exact_without_an_act_format(rng):
    check("cpu", *problem(rng, FP8_BLOCK, inner=192, hidden=328, act_format=None), dtype=FP32)


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [2, 300])
def test_expert_offset(tokens, storage, device, rng):
    x, experts, _, _ = problem(rng, storage, tokens)
    ids, weights = cases.routing(rng, tokens, 16, 4)
    ids[0] = 7, 8, 11, 12
    check(device, x, experts, ids.astype(INT64), weights, ids - 8, expert_offset=8)


@bf16_and_fp8
def test_expert_map(storage, device, rng):
    x, experts, _, _ = problem(rng, storage)
    ids, weights = cases.routing(rng, 37, 8, 3)
    table = np.array([-1, 3, -1, 0, 2, -1, -1, 1], INT32)
    check(device, x, experts, ids, weights, table[ids], expert_map=table)


@bf16_and_fp8
@pytest.mark.parametrize("first", [2, -1], ids=["one live slot", "no live slot"])
def test_skipped_slots_add_nothing(first, storage, device, rng):
    x, experts, _, _ = problem(rng, storage, 2, biases=True)
    x[1] = np.nan
    ids = np.array([[first, -1], [4, 4]], INT32)
    check(device, x, experts, ids, np.where(ids == 2, 0.5, np.nan).astype(FP32))


def test_one_expert_twice_for_a_token(device, rng):
    x, experts, ids, weights = problem(rng, BF16, 150, 3)
    check(device, x, experts, np.ones_like(ids), weights)


def test_the_down_bias_is_inside_the_weighting(device):
    zeros = np.zeros((2, 128, 128), BF16)
    experts = cumoe.Experts(zeros, zeros, zeros, down_bias=np.ones((2, 128), FP32))
    ids, weights = np.array([[0, 1]], INT32), np.array([[0.75, 0.25]], FP32)
    assert (wide(run(device, np.ones((1, 128), BF16), experts, ids, weights)) == 1).all()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_tokens_need_less_workspace(device, rng):
    x, experts, ids, weights = put(problem(rng, BF16, 20), device)
    parts = (cumoe.quantize(w, cumoe.INT4) for w in (experts.gate, experts.up, experts.down))
    experts = cumoe.Experts(*parts)
    size = cumoe.workspace_size(experts, *ids.shape, x_dtype=BF16)
    assert size < cumoe.workspace_size(experts, *ids.shape)
    got = cumoe.moe(x, experts, ids, weights, workspace=dirty((size,), UINT8, device))
    assert_same_bits(got, cumoe.moe(x, experts, ids, weights))


@pytest.mark.parametrize(("tokens", "k"), [(3, 2), (3, 12), (20, 2), (300, 2)])
@pytest.mark.parametrize("format", [None, cumoe.Format("int4", (1, 32))], ids=str)
def test_hidden_values_past_the_range_of_fp16(format, tokens, k, device, rng):
    """Gate and up are 300 times a token's size, so their product is from 1,406 to 360,000."""
    x, up, down = np.zeros((tokens, 128), FP16), *np.zeros((2, 3, 128, 128), FP16)
    x[:, 0], up[:, 0, 0], down[:, 0, 0] = np.resize([1, 2, 1 / 8], tokens), 300, 2.0**-10
    if format is not None:
        up, down = (cumoe.quantize(w, format) for w in (up, down))
    experts = cumoe.Experts(up, up, down, down_bias=np.ones((3, 128), FP32))
    ids, weights = rng.integers(-1, 3, (tokens, k), INT32), np.full((tokens, k), 0.25, FP32)
    want = formulas.moe(x, experts, ids, weights)
    assert_rows_close(run(device, x, experts, ids, weights), want, (3 + 6**0.5) * ROUNDOFF[FP16])


@pytest.mark.parametrize(
    ("storage", "halves"),
    [
        pytest.param(BF16, (np.s_[:, :128], np.s_[:, 128:]), id="gate first"),
        pytest.param(BF16, (np.s_[:, 128:], np.s_[:, :128]), id="up first"),
        pytest.param(BF16, (np.s_[:, 0::2], np.s_[:, 1::2]), id="interleaved"),
        pytest.param(FP8_BLOCK, (np.s_[:, :128], np.s_[:, 128:]), id="fp8"),
    ],
)
def test_gate_and_up_as_views_of_one_array(storage, halves, device, rng):
    x, experts, ids, weights = problem(rng, storage)
    both = cases.matrix(rng, (4, 256, 256), storage, 1 / 16)
    experts = replace(experts, gate=both[halves[0]], up=both[halves[1]])
    there = put(both, device)
    views = replace(put(experts, device), gate=there[halves[0]], up=there[halves[1]])
    got = run(device, x, views, ids, weights)
    assert_layer_close(got, formulas.moe(x, experts, ids, weights), experts, device)


@pytest.mark.parametrize("layout", [strided, transposed])
def test_strided_inputs_are_read_and_left_alone(layout, device, rng):
    x, experts, ids, weights = problem(rng, BF16)
    views = cumoe.Experts(*(layout(w, device) for w in (experts.gate, experts.up, experts.down)))
    inputs = [layout(part, device) for part in (x, ids, weights)]
    got = cumoe.moe(inputs[0], views, *inputs[1:])
    assert_layer_close(got, formulas.moe(x, experts, ids, weights), experts, device)
    for after, before in zip(inputs, (x, ids, weights), strict=True):
        assert_same_bits(after, before)


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [2, 300])
def test_same_bits_on_every_run(tokens, storage, device, rng):
    arguments = put(problem(rng, storage, tokens, 8, count=8, hidden=1024), device)
    first = run(device, *arguments)
    for _ in range(2 if device == "cpu" else 50):
        assert_same_bits(cumoe.moe(*arguments), first)


@bf16_and_fp8
def test_batch_invariant(storage, device, rng):
    tokens = 9 if device == "cpu" else 501
    x, experts, ids, weights = problem(rng, storage, tokens, inner=512, hidden=1024)
    x[0] = (wide(x[0]) * 1000).astype(BF16)
    together = run(device, x, experts, ids, weights, FP32, batch_invariant=True)
    alone = run(device, x[7:8], experts, ids[7:8], weights[7:8], FP32, batch_invariant=True)
    assert_same_bits(alone, together[7:8])
    assert_layer_close(
        alone, formulas.moe(x[7:8], experts, ids[7:8], weights[7:8]), experts, device
    )


@bf16_and_fp8
@pytest.mark.parametrize("layout", [{}, {"align": 128}, {"capacity": 40}], ids=str)
def test_the_steps_give_what_the_fused_verb_does(layout, storage, device, rng):
    arguments = problem(rng, storage)
    x, experts, ids, weights = put(arguments, device)
    format = experts.act_format
    plan = cumoe.plan(ids, len(experts), **layout)
    rows = cumoe.dispatch(x if format is None else cumoe.quantize(x, format), plan)
    gate, up = (cumoe.matmul(rows, w, plan.groups, dtype=FP32) for w in (experts.gate, experts.up))
    hidden = cumoe.activate(gate, up, cumoe.SWIGLU, groups=plan.groups, format=format)
    if format is None and device != "cpu":
        hidden = hidden.astype(BF16)
    y = cumoe.matmul(hidden, experts.down, plan.groups, dtype=FP32)
    got = cumoe.combine(y, plan, weights)
    assert_layer_close(got, formulas.moe(*arguments), experts, device)
