"""Ids, logits and loads at their extremes."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from paths import (
    LOOPS,
    SIZES,
    assert_layer,
    check,
    every_loop,
    every_size,
    filled,
    layer_of,
    problem,
    result_type,
    results,
    stepwise,
    tokens_for,
)
from support import assert_same_bits, get, put, wide

import cumoe
from cumoe import FP8_GROUP, SWIGLU
from cumoe.base.dtypes import BF16, FP32, INT32, INT64


@every_size
@pytest.mark.parametrize(("loop", "mapped"), [*((loop, False) for loop in LOOPS), ("shared", True)])
def test_ids_of_no_expert_add_nothing(loop, mapped, tokens, device, rng):
    row = LOOPS[loop]
    x, experts, ids, weights = problem(rng, row, tokens)
    ids[2::3, 0] = rng.choice([-2, -(2**31), 2**31 - 1, 256, 2**16 + 1], len(ids[2::3]))
    ids[:2] = [2, -1], [4, 4]
    table = np.array([3, 0, 1, 2, -1] if mapped else [0, 1, 2, 3, -1], INT32)
    local = np.where((ids >= 0) & (ids < 4), table[ids.clip(0, 4)], -1)
    weights[local < 0], x[1] = np.nan, np.nan
    placement = {"expert_map": table} if mapped else {}
    want = check(device, x, experts, ids, weights, local=local, **placement)
    assert want[0].all()
    assert not want[1].any()


@pytest.mark.parametrize(("dtype", "wrong"), [(INT32, -1), (INT32, 4), (INT64, 2**32 + 1)], ids=str)
def test_check_ids_reports_the_first_and_counts_all(dtype, wrong, device):
    ids = np.array([[0, 3], [1, 2], [2, 0]], dtype)
    cumoe.check_ids(put(ids, device), 4)
    cumoe.check_ids(put(ids[:0], device), 4)
    ids[1, 1] = ids[2, 0] = wrong
    with pytest.raises(ValueError, match=rf"ids\[1, 1\] is {wrong}, .* 0 to 3; .* 2 of 6"):
        cumoe.check_ids(put(ids, device), 4)


@every_loop
def test_logits_that_are_not_finite_spoil_only_their_own_rows(row, device, rng):
    x, experts, _, _ = problem(rng, row, count=8)
    clean = rng.standard_normal((len(x), 8), FP32)
    logits = clean.copy()
    logits[0], logits[1], logits[2, 5] = np.nan, -np.inf, np.inf
    (ids, weights), wanted = (get(cumoe.route(put(each, device), 3)) for each in (logits, clean))
    assert [len(set(own) & set(range(8))) for own in ids.tolist()] == [3] * len(x)
    for got, want in zip((ids, weights), wanted, strict=True):
        assert_same_bits(got[3:], want[3:])
    want = formulas.moe(x, experts, *wanted)
    for got in results(device, x, experts, ids, weights):
        assert_layer(got[3:], want[3:], row.act_format)


TIES = {
    "plain": {},
    "bias": {"score": "sigmoid", "bias": np.ones(8, FP32)},
    "groups": {"n_groups": 4, "top_groups": 2},
}


@pytest.mark.parametrize("rule", TIES.values(), ids=TIES)
def test_tied_logits_choose_the_first_experts(rule, device, rng):
    router = cumoe.Router(cases.matrix(rng, (8, 256)), 3, **rule).to(device)
    logits, x = put((np.zeros((20, 8), FP32), np.zeros((20, 256), BF16)), device)
    for ids, _ in (cumoe.route(logits, 3, **rule | {"bias": router.bias}), router(x)):
        assert ids.tolist() == [[0, 1, 2]] * 20


@every_loop
def test_no_tokens(row, device, rng):
    x, experts, ids, weights = put(problem(rng, row, 0), device)
    layer, plan = layer_of(rng, row).to(device), cumoe.plan(ids, 4)
    q, (chosen, scores) = cumoe.quantize(x, FP8_GROUP), layer.route(x)
    tokens = (
        cumoe.moe(x, experts, ids, weights),
        layer(x),
        cumoe.dequantize(q, BF16),
        cumoe.dispatch(x, plan),
        cumoe.activate(x, x, SWIGLU, groups=plan.groups),
        cumoe.matmul(x[:, :128], experts.down[0]),
        cumoe.matmul(x[:, :128], experts.down, plan.groups),
        cumoe.combine(x, plan, weights),
    )
    assert [(y.shape, y.dtype) for y in tokens] == [((0, 256), BF16)] * len(tokens)
    routing = chosen, scores, *cumoe.route(put(np.zeros((0, 4), FP32), device), 2)
    assert [(y.shape, y.dtype) for y in routing] == [((0, 2), INT32), ((0, 2), FP32)] * 2
    assert (q.shape, plan.groups.counts.tolist()) == ((0, 256), [0] * 4)


@every_loop
@pytest.mark.parametrize("counts", [[0, 5, 0, 0, 1, 0], [0, 2, 0], [0, 0, 300]], ids=str)
def test_empty_experts(counts, row, device, rng):
    x, experts, _, weights = problem(rng, row, sum(counts), 1, count=len(counts))
    ids = np.repeat(np.arange(len(counts), dtype=INT32), counts)[:, None]
    assert check(device, x, experts, ids, weights).all()


@pytest.mark.parametrize(
    ("loop", "count", "k"),
    [
        *((loop, *shape) for loop in LOOPS for shape in [(1, 1), (60, 6), (60, 60)]),
        ("promoted", 160, 10),
        ("registers", 384, 6),
        ("shared", 1025, 10),
    ],
)
def test_awkward_numbers_of_experts(loop, count, k, device, rng):
    row = LOOPS[loop]
    x, experts, _, _ = problem(rng, row, 200, count=count, inner=64, hidden=64)
    logits = rng.standard_normal((200, count), FP32)
    ids, weights = get(cumoe.route(put(logits, device), k))
    np.testing.assert_array_equal(ids, np.argsort(-logits, stable=True)[:, :k])
    for tokens in (1, 200):
        check(device, x[:tokens], experts, ids[:tokens], weights[:tokens])
    with pytest.raises(ValueError, match=f"k is {count + 1}, but must be from 1 to {count}"):
        cumoe.route(put(logits, device), count + 1)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("normalize", [True, False])
def test_the_routed_scale_is_applied_once_and_not_to_the_shared_expert(normalize, k, device, rng):
    row, rule = LOOPS["shared"], {"normalize": normalize, "scale": 2.5}
    layer = layer_of(rng, row)
    layer = replace(layer, router=cumoe.Router(layer.router.weight, k, **rule), shared_gate=None)
    x = tokens_for(rng, row, layer.experts, 20)
    logits = wide(x) @ wide(layer.router.weight).T
    assert np.diff(np.sort(logits)).min() > 1e-4  # so that float32 makes the same choice
    routed = formulas.moe(x, layer.experts, *formulas.route(logits, k, **rule)[:2])
    shared = formulas.moe(x, layer.shared, np.zeros((20, 1)), np.ones((20, 1)))

    layer, x = put((layer, x.astype(result_type(device, x))), device)
    assert_layer(layer(x), routed + shared, None)
    for got in results(device, x, layer.experts, *layer.route(x)):
        assert_layer(got, routed, None)


def test_a_plan_that_points_past_its_rows_is_refused_on_numpy(rng):
    x, _, ids, weights = problem(rng, LOOPS["shared"])
    plan = cumoe.plan(ids, 4)
    with pytest.raises(ValueError, match=r"dispatch: plan\.rows has 40, but must be below 40"):
        cumoe.dispatch(x, replace(plan, rows=plan.rows + 1))
    with pytest.raises(ValueError, match=r"combine: plan\.rows has 40, but must be below 40"):
        cumoe.combine(cumoe.dispatch(x, plan), replace(plan, rows=plan.rows + 1), weights)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gpu_skips_the_rows_that_a_plan_has_no_room_for(device, rng):
    x, _, ids, weights = problem(rng, LOOPS["shared"])
    plan = cumoe.plan(ids, 4)

    def round_trip(row):
        rows = plan.rows.copy()
        rows[::3, 0] = row
        own = put(replace(plan, rows=rows), device)
        return cumoe.combine(cumoe.dispatch(put(x, device), own), own, put(weights, device))

    for row in 40, 2**31 - 1:
        assert_same_bits(round_trip(row), round_trip(-1))


@every_loop
def test_a_masked_plan_drops_what_overflows_and_says_so(row, device, rng):
    """The rows past the last expert's are out of bounds, and those past another's are its own."""
    tokens, capacity = SIZES["wide"], 100
    x, experts, ids, weights = problem(rng, row, tokens)
    ids[:], ids[::10, 0] = (0, 3), 1
    plan = cumoe.plan(put(ids, device), 4, capacity=capacity)
    assert plan.groups.counts.tolist() == [100, 30, 0, 100]
    assert plan.overflow.tolist() == [170, 0, 0, 200]

    memory = filled((4 * capacity + tokens, 256), BF16, device, -1)
    cumoe.dispatch(put(x, device), plan, out=memory[: 4 * capacity])
    written = ~np.isnan(wide(memory)).all(1)
    assert np.flatnonzero(written).tolist() == [*range(130), *range(300, 400)]

    kept = np.where(get(plan.rows) >= 0, ids, -1)
    got = stepwise(device, x, experts, ids, weights, capacity=capacity)
    assert_layer(got, formulas.moe(x, experts, kept, weights), row.act_format)
