"""The router's source, run as Python on an emulated warp, against the reference."""

import formulas
import numpy as np
import pytest

pytest.importorskip("cupy")

from emulated_warp import Warp

import cumoe
from cumoe.base.dtypes import FP32
from cumoe.gpu import router_kernel
from cumoe.gpu.route import GateSettings, route_kernel
from cumoe.reference.route import Rule, RuleArrays

SIGMOID = {"score": "sigmoid"}
THREE_GROUPS = {"n_groups": 3, "top_groups": 2}
TABLE, TOKEN_IDS = np.arange(-2, 43).reshape(15, 3), np.array([13, 0, 15, -1, 14, 3, 9])
RULES = {
    "deepseek-v3": (256, 8, True, {**SIGMOID, "n_groups": 8, "top_groups": 4}),
    "deepseek-v2": (160, 6, False, {"n_groups": 8, "top_groups": 3, "group_score": "max"}),
    "qwen3": (128, 8, False, {}),
    "qwen2": (60, 4, False, {"normalize": False}),
    "llama4": (16, 1, False, {**SIGMOID, "normalize": False}),
    "longcat": (768, 12, True, {"normalize": False}),
    "one-expert": (1, 1, False, {}),
    "all-experts": (70, 70, False, {}),
    "two-slots-a-lane": (34, 33, False, {}),
    "odd-groups": (105, 7, True, {**SIGMOID, **THREE_GROUPS}),
    "pairs": (4, 1, False, {**SIGMOID, "n_groups": 2, "top_groups": 1}),
    "a-lane-a-group": (51, 6, False, {**SIGMOID, "n_groups": 17, "top_groups": 2}),
    "groups-of-one": (32, 3, True, {"n_groups": 32, "top_groups": 3, "group_score": "max"}),
    "deepseek-v4": (40, 6, True, {"score": "sqrtsoftplus"}),
    "by-logits": (40, 3, True, {"choose_by": "logits"}),
    "capped": (60, 4, False, {"logit_scale": 2.0, "softcap": 4.0, "normalize": False}),
    "dropped-groups": (105, 7, True, {**SIGMOID, **THREE_GROUPS, "dropped_score": 0.625}),
    "phi": (16, 3, False, {"score": "sparsemixer", "jitter": 0.25, "normalize": False}),
    "expert-scale": (40, 3, False, {"expert_scale": np.linspace(1, 2, 40, dtype=FP32)}),
    "given": (40, 3, False, {"ids": TABLE[:7], "expert_scale": np.arange(40, dtype=FP32)}),
    "by-token-id": (40, 3, False, {**SIGMOID, "ids": TABLE, "token_ids": TOKEN_IDS}),
}
SLOW = {"all-experts", "groups-of-one"}


def awkward_logits(experts):
    """Two plain rows, then ties, signed zeros, NaN and infinities."""
    rng = np.random.default_rng(experts)
    pools = [-1, 0, 2], [0.0, -0.0], [np.nan, -np.inf], [np.nan, -np.inf, np.inf, 1], [-np.inf, 1]
    rows = [*rng.normal(size=(2, experts)), *(rng.choice(pool, experts) for pool in pools)]
    return np.array(rows, FP32)


@pytest.mark.parametrize(
    ("experts", "k", "has_bias", "rule"),
    [
        pytest.param(*rule, id=name, marks=pytest.mark.exhaustive if name in SLOW else ())
        for name, rule in RULES.items()
    ],
)
def test_the_router_matches_the_reference(experts, k, has_bias, rule, monkeypatch):
    warp = Warp()
    for name, stand_in in warp.globals().items():
        monkeypatch.setattr(router_kernel, name, stand_in)
    bias = np.random.default_rng(0).choice([-1, -0.9, 0.03], experts).astype(FP32)
    rule = rule | {"bias": bias if has_bias else None}
    arrays = RuleArrays(*map(rule.get, RuleArrays._fields))
    types = RuleArrays(*(None if x is None else x.dtype for x in arrays))
    constants = Rule(k, **{name: rule[name] for name in rule.keys() & Rule._fields})
    settings = route_kernel(experts, constants, FP32, types, 16).settings
    kernel, _ = router_kernel.build(settings)

    logits = awkward_logits(experts)
    inputs = logits.ravel(), experts, *(None if x is None else x.ravel() for x in arrays)
    table_rows = len(rule.get("ids", ()))
    tokens, scale = len(logits), np.float32(2.5)
    ids, weights = np.full(tokens * k, -1, np.int32), np.full(tokens * k, np.nan, FP32)
    for token in range(tokens + 1):
        place = divmod(token, settings.warps)
        warp.run(kernel, *place, *inputs, table_rows, ids, weights, tokens, scale, *[0] * 5)

    wanted = cumoe.route(logits, k, scale=scale, **rule)
    wanted_ids, wanted_weights = (part.ravel() for part in wanted)
    np.testing.assert_array_equal(ids, wanted_ids)
    defined = ~np.isnan(wanted_weights)
    np.testing.assert_allclose(weights[defined], wanted_weights[defined], rtol=2e-6)


@pytest.mark.parametrize(("columns", "width"), [(512, 8), (264, 8), (37, 1)])
def test_the_gate_matches_the_formula(columns, width, monkeypatch, rng):
    warp = Warp()
    for name, stand_in in warp.globals().items():
        monkeypatch.setattr(router_kernel, name, stand_in)
    gate = GateSettings("float32", "float32", columns, width)
    settings = route_kernel(1, Rule(1), FP32, RuleArrays(), 16, gate).settings
    kernel, _ = router_kernel.build(settings)

    x, weight = rng.normal(size=(3, columns)).astype(FP32), rng.normal(0, 0.1, columns).astype(FP32)
    got, routed = np.full(3, np.nan, FP32), 2
    routing = (
        np.zeros(2, FP32),
        1,
        *[None] * 4,
        0,
        np.zeros(2, np.int32),
        np.zeros(2, FP32),
        routed,
        1,
    )
    for token in range(routed, routed + 4):
        warp.run(
            kernel, *divmod(token, settings.warps), *routing, x.ravel(), columns, weight, got, 3
        )
    np.testing.assert_allclose(got, formulas.sigmoid(x.astype(float) @ weight), rtol=1e-5)
