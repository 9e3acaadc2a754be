"""`plan`, `dispatch` and `combine`, against SGLang's kernels and plain loops."""

import cases
import formulas
import numpy as np
import pytest
from quantized import PRESETS, dirty_qarray
from support import ROUNDOFF, assert_same_bits, dirty, get, is_dirty, put, strided, vector, wide

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64

LAYOUTS = {"compact": {}, "padded": {"align": 16}, "masked": {"capacity": 24}}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_is_plan(plan, local, num_experts, align=1, capacity=None):
    """`plan` is the stable sort of the slots whose `local` ids are in range."""
    plan = get(plan)
    rows, slots, start = np.full(local.size, -1), np.full(len(plan.slots), -1), 0
    for expert in range(num_experts):
        wanted = np.flatnonzero(local.ravel() == expert)
        own = wanted[:capacity]
        assert (plan.groups.starts[expert], plan.groups.counts[expert]) == (start, len(own))
        assert plan.overflow[expert] == len(wanted) - len(own)
        rows[own] = start + np.arange(len(own))
        slots[rows[own]] = own
        start += capacity or -(-len(own) // align) * align
    assert start <= len(plan.slots)
    np.testing.assert_array_equal(plan.rows, rows.reshape(local.shape))
    np.testing.assert_array_equal(plan.slots, slots)


@every_layout
@pytest.mark.parametrize(
    ("tokens", "k", "num_experts"),
    [
        (0, 2, 4), (1, 1, 1), (1, 8, 256), (8, 4, 3), (11, 3, 3), (37, 3, 6), (300, 6, 60),
        (129, 10, 1025), (5000, 8, 32),
    ],
)  # fmt: skip
def test_plan_is_the_stable_sort(tokens, k, num_experts, layout, device, rng):
    ids = rng.integers(-1, num_experts + 1, (tokens, k), INT32)
    assert_is_plan(cumoe.plan(put(ids, device), num_experts, **layout), ids, num_experts, **layout)


@every_layout
@pytest.mark.parametrize("expert", [2, -1], ids=["all on one expert", "all skipped"])
@pytest.mark.parametrize("tokens", [16, 700])
def test_plan_of_one_id(tokens, expert, layout, device):
    ids = np.full((tokens, 2), expert, INT32)
    assert_is_plan(cumoe.plan(put(ids, device), 4, **layout), ids, 4, **layout)


@pytest.mark.parametrize("tokens", [7, 50])
def test_plan_with_an_offset_never_wraps(tokens, device, rng):
    ids = rng.integers(0, 24, (tokens, 4), INT64)
    ids[0] = 2**32 + 9, -(2**32) + 9, 2**63 - 1, -(2**63)
    local = np.where((ids >= 8) & (ids < 16), ids - 8, -1)
    assert_is_plan(cumoe.plan(strided(ids, device), 8, expert_offset=8), local, 8)


@pytest.mark.parametrize("dtype", [INT32, INT64], ids=str)
@pytest.mark.parametrize("tokens", [7, 50])
def test_plan_with_a_map(tokens, dtype, device, rng):
    table = [-1, 2, -1, 0, 3, 1, 2]  # 3 is past the local experts, and two ids share expert 2.
    ids = rng.integers(-2, 9, (tokens, 4), INT32)
    local = np.array([[table[i] if 0 <= i < 7 else -1 for i in row] for row in ids])
    plan = cumoe.plan(put(ids, device), 3, expert_map=put(np.array(table, dtype), device))
    assert_is_plan(plan, local, 3)


def test_compact_layout_matches_sglang(device):
    v, _ = vector("ep_deepep_permute")
    plan = cumoe.plan(put(v["topk_ids"], device), 6)
    rows = get(cumoe.dispatch(put(v["input"], device), plan))
    np.testing.assert_array_equal(get(plan.rows).ravel(), np.maximum(v["src2dst"], -1))
    np.testing.assert_array_equal(get(plan.groups.starts), v["seg_indptr"][:-1])
    assert_same_bits(rows[: v["seg_indptr"][-1]], v["gateup_input"])


def test_padded_layout_matches_sglang(device):
    v, _ = vector("ep_scatter")
    plan = cumoe.plan(put(v["recv_topk"], device), 3, align=128)
    x = cumoe.QArray(v["recv_x"], v["recv_x_scale"], cumoe.FP8_GROUP)
    got = get(cumoe.dispatch(put(x, device), plan))
    np.testing.assert_array_equal(get(plan.rows), v["output_index"])
    live = v["output_index"][v["output_index"] >= 0]
    assert_same_bits(got.data[live], v["output_tensor"][live])
    assert_same_bits(got.scale[live], v["output_tensor_scale"][live])


def test_masked_layout_matches_sglang(device):
    v, about = vector("ep_deepgemm_preprocess")
    capacity = int(about["m_max"])
    plan = cumoe.plan(put(v["topk_ids"], device), 6, capacity=capacity)
    x = cumoe.quantize(put(v["hidden_states"], device), cumoe.FP8_GROUP)
    got = get(cumoe.dispatch(x, plan))
    np.testing.assert_array_equal(get(plan.groups.counts), v["masked_m"])
    kept = v["topk_ids"].ravel() >= 0
    ours, theirs = get(plan.rows).ravel()[kept], np.divmod(v["src2dst"][kept], capacity)
    np.testing.assert_array_equal(ours // capacity, theirs[0])
    cases.assert_nearly_same_codes(got.data[ours], v["gateup_input"][theirs], 0.005)
    np.testing.assert_allclose(got.scale[ours], v["gateup_input_scale"][theirs], rtol=1e-6)


@every_layout
@pytest.mark.parametrize(("hidden", "dtype"), [(256, BF16), (101, FP16), (6, FP32)], ids=str)
def test_dispatch_fills_only_live_rows(hidden, dtype, layout, device, rng):
    x = cases.matrix(rng, (37, hidden), dtype)
    plan = cumoe.plan(rng.integers(-1, 4, (37, 3), INT32), 4, **layout)
    out, live = dirty((len(plan.slots), hidden), dtype, device), plan.slots >= 0
    assert cumoe.dispatch(strided(x, device), put(plan, device), out=out) is out
    assert_same_bits(get(out)[live], x[plan.slots[live] // 3])
    assert is_dirty(get(out)[~live])


def test_dispatch_takes_long_rows_and_more_slots_than_lanes(device, rng):
    x = cases.matrix(rng, (5, 4104), cumoe.FP8_ROW)
    plan = cumoe.plan(rng.integers(0, 4, (5, 70), INT32), 4)
    got = get(cumoe.dispatch(put(x, device), put(plan, device)))
    np.testing.assert_array_equal(formulas.values(got), formulas.values(x)[plan.slots // 70])


@pytest.mark.parametrize("format", [f for f in PRESETS if f != cumoe.FP8_BLOCK], ids=str)
def test_dispatch_moves_scales_with_their_codes(format, device, rng):
    x = cases.matrix(rng, (37, 328), format)
    plan = cumoe.plan(rng.integers(0, 4, (37, 3), INT32), 4)
    for out in (None, dirty_qarray((111, 328), format, device)):
        got = get(cumoe.dispatch(put(x, device), put(plan, device), out=out))
        assert got.format == format
        np.testing.assert_array_equal(formulas.values(got), formulas.values(x)[plan.slots // 3])


def test_combine_matches_sglang(device):
    v, _ = vector("ep_gather")
    rows = np.where(v["recv_topk_ids"] >= 0, v["input_index"], -1).astype(INT32)
    slots = np.full(rows.size, -1, INT32)
    slots[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
    zero = np.zeros(1, INT32)
    plan = cumoe.Plan(cumoe.Groups(zero, zero + rows.size), rows, slots, zero)
    y, plan, weights = put((v["input_tensor"], plan, v["recv_topk_weight"]), device)
    want = v["output_f32"]
    error = np.abs(get(cumoe.combine(y, plan, weights, dtype=FP32)) - want)
    assert (error <= 1e-6 * np.abs(want).max(1, keepdims=True)).all()


@every_layout
@pytest.mark.parametrize(("hidden", "dtype"), [(328, BF16), (101, FP16), (6, FP32)], ids=str)
def test_combine_uses_no_dead_row_or_weight(hidden, dtype, layout, device, rng):
    ids = rng.integers(-1, 5, (37, 3), INT32)
    ids[1] = 4
    plan = cumoe.plan(ids, 4, **layout)
    y = cases.matrix(rng, (len(plan.slots), hidden), dtype)
    weights = rng.standard_normal(ids.shape, FP32)
    terms = np.where(plan.rows[..., None] >= 0, wide(weights)[..., None] * wide(y)[plan.rows], 0)
    y[plan.slots < 0], weights[plan.rows < 0] = np.nan, np.nan

    out = dirty((37, hidden), dtype, device)
    got = cumoe.combine(put(y, device), put(plan, device), strided(weights, device), out=out)
    assert got is out
    np.testing.assert_allclose(wide(out), terms.sum(1), rtol=ROUNDOFF[dtype], atol=2e-6)
    assert (wide(out)[1] == 0).all()


def test_no_tokens(device):
    x, ids, weights = put(
        (np.zeros((0, 256), BF16), np.zeros((0, 2), INT32), np.zeros((0, 2), FP32)), device
    )
    plan = cumoe.plan(ids, 4)
    y = cumoe.combine(cumoe.dispatch(x, plan), plan, weights)
    assert (y.shape, y.dtype) == ((0, 256), BF16)
