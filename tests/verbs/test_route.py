"""`route`, against transformers' routers and the formulas."""

import json
import re

import formulas
import numpy as np
import pytest
from support import assert_same_bits, dirty, get, put, strided, transposed, vector

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64

VECTOR_RULES = {
    "deepseek_v3": {"score": "sigmoid"},
    "deepseek_v3_no_renorm": {"score": "sigmoid"},
    "deepseek_v2": {"group_score": "max"},
    "softmax": {},
    "softmax_renorm": {},
    "gpt_oss": {},
    "llama4": {"score": "sigmoid", "normalize": False},
}
KEYWORDS = {
    "top_k": "k",
    "n_group": "n_groups",
    "topk_group": "top_groups",
    "renormalize": "normalize",
    "routed_scaling_factor": "scale",
}
DEEPSEEK = {"score": "sigmoid", "n_groups": 8, "top_groups": 4, "scale": 2.5}

# The experts, k, the size of the bias, and the other keywords.
RULES = {
    "one expert": (1, 1, 0, {"score": "sigmoid", "normalize": False}),
    "mixtral": (8, 2, 0, {}),
    "k is E": (6, 6, 0, {}),
    "qwen2": (60, 4, 0, {"normalize": False}),
    "scaled top 1": (16, 1, 0, {"scale": 2.5}),
    "deepseek v2": (160, 6, 0, {"n_groups": 8, "top_groups": 3, "group_score": "max"}),
    "deepseek v3": (256, 8, 0.1, DEEPSEEK),
    "groups of two": (64, 4, 0.1, {"score": "sigmoid", "n_groups": 32, "top_groups": 2}),
    "kimi": (384, 8, 0.1, {"score": "sigmoid", "scale": 2.827}),
    "longcat": (768, 12, 0.002, {"normalize": False, "scale": 6.0}),
    "odd count": (1025, 10, 0, {}),
    "deepseek v4": (256, 6, 0.1, {"score": "sqrtsoftplus", "scale": 1.5}),
    "bias on the logits": (96, 6, 1, {"score": "sigmoid", "choose_by": "logits"}),
    "scaled and capped": (60, 4, 0, {"logit_scale": 3.0, "softcap": 4.0, "normalize": False}),
    "dropped groups compete": (40, 8, 0.5, {**DEEPSEEK, "n_groups": 5, "dropped_score": 0.5}),
    "phi": (16, 2, 0, {"score": "sparsemixer", "jitter": 0.2, "normalize": False}),
}


def route(logits, device, k, bias=None, **rule):
    ids, weights = cumoe.route(put(logits, device), k, bias=put(bias, device), **rule)
    assert (ids.dtype, weights.dtype) == (INT32, FP32)
    assert ids.shape == weights.shape == (len(logits), k)
    return get(ids), get(weights)


def assert_valid(ids, experts):
    assert ((ids >= 0) & (ids < experts)).all()
    assert (np.diff(np.sort(ids)) > 0).all()


@pytest.mark.parametrize("name", VECTOR_RULES)
def test_matches_transformers(name, device):
    v, about = vector(f"router_{name}")
    rule = {ours: json.loads(about[key]) for key, ours in KEYWORDS.items() if key in about}
    ids, weights = route(v["logits"], device, bias=v.get("bias"), **rule, **VECTOR_RULES[name])
    assert_valid(ids, v["logits"].shape[1])
    assert np.isfinite(weights).all()
    order, unique = np.argsort(ids), v["unique"]
    ids, weights = (np.take_along_axis(part, order, 1)[unique] for part in (ids, weights))
    np.testing.assert_array_equal(ids, v["topk_ids"][unique])
    np.testing.assert_allclose(weights, v["topk_weights"][unique], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, FP32) for name in RULES), ("deepseek v3", BF16), ("mixtral", FP16)],
    ids=str,
)
def test_matches_formulas(name, dtype, device, rng):
    experts, k, bias_size, rule = RULES[name]
    logits = rng.standard_normal((131, experts)).astype(dtype)
    bias = rng.normal(0, bias_size, experts).astype(dtype) if bias_size else None
    ids, weights = route(logits, device, k, bias, **rule)
    want_ids, want_weights, clear = formulas.route(logits, k, bias=bias, **rule)
    assert clear.mean() > 0.9
    np.testing.assert_array_equal(ids[clear], want_ids[clear])
    np.testing.assert_allclose(weights[clear], want_weights[clear], rtol=1e-5)


def test_a_scale_for_each_expert_is_no_part_of_the_sum(device, rng):
    logits, by_expert = rng.standard_normal((9, 60), FP32), rng.uniform(0.5, 2, 60).astype(BF16)
    ids, weights = route(logits, device, 4, expert_scale=strided(by_expert, device))
    plain_ids, plain = route(logits, device, 4)
    np.testing.assert_array_equal(ids, plain_ids)
    np.testing.assert_allclose(weights, plain * by_expert.astype(FP32)[ids], rtol=1e-6)


def test_sqrtsoftplus_neither_overflows_nor_rounds_to_zero(device):
    logits = np.array([[1e4, 100, -30, -60]], FP32)
    _, weights = route(logits, device, 4, score="sqrtsoftplus", normalize=False)
    np.testing.assert_allclose(weights, [[100, 10, np.exp(-15), np.exp(-30)]], rtol=1e-5)


@pytest.mark.parametrize(("score", "dtype"), [("softmax", INT32), ("sqrtsoftplus", INT64)], ids=str)
def test_given_ids_are_only_weighed(score, dtype, device, rng):
    logits, table = rng.standard_normal((9, 60), FP32), rng.integers(0, 60, (30, 4), dtype)
    token_ids = rng.integers(0, 30, 9, dtype)
    want_ids, want_weights, _ = formulas.route(logits, 4, score, ids=table[token_ids])
    for given in (
        {"ids": strided(table[token_ids], device)},
        {"ids": put(table, device), "token_ids": put(token_ids, device)},
    ):
        ids, weights = route(logits, device, 4, score=score, **given)
        np.testing.assert_array_equal(ids, want_ids)
        np.testing.assert_allclose(weights, want_weights, rtol=1e-5)


def test_given_ids_that_are_out_of_range_take_no_weight(device):
    table = np.array([[59, -1, 60, 2], [2**32, 0, -(2**32), -7]])
    token_ids = np.array([0, 1, 2, -1, 2**32])
    given = {"ids": put(table, device), "token_ids": put(token_ids, device)}
    ids, weights = route(np.zeros((5, 60), FP32), device, 4, score="sqrtsoftplus", **given)
    assert ids.tolist() == [[59, -1, -1, 2], [-1, 0, -1, -1], *[[-1] * 4] * 3]
    np.testing.assert_allclose(weights, [[0.5, 0, 0, 0.5], [0, 1, 0, 0], *[[0] * 4] * 3], rtol=1e-6)


IDS = np.zeros((3, 2), INT32)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"choose_by": "logit"}, "known: scores, logits"),
        ({"logit_scale": -1}, "logit_scale is -1, but must be positive"),
        ({"softcap": 0}, "softcap is 0, but must be positive"),
        ({"dropped_score": np.nan}, "dropped_score is nan"),
        ({"jitter": 0.1}, "jitter is 0.1"),
        ({"score": "sparsemixer", "n_groups": 2}, "'sparsemixer' takes no bias"),
        ({"expert_scale": np.ones(3)}, "expert_scale is [3], but must be [E=8]"),
        ({"ids": IDS[:2]}, "ids is [2, 2], but must be [T=3, k=2]"),
        ({"ids": IDS, "bias": np.ones(8)}, "the ids are given"),
        ({"token_ids": IDS[:, 0]}, "with token_ids, ids is a NoneType"),
        ({"ids": IDS[:0], "token_ids": IDS[:, 0]}, "the size of the vocabulary is 0"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(rule, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        cumoe.route(np.zeros((3, 8), FP32), 2, **rule)


@pytest.mark.parametrize("rule", [{}, DEEPSEEK], ids=["plain", "groups"])
def test_the_lower_index_wins_a_tie(rule, device):
    logits = np.zeros((2, 256), FP32)
    logits[1, [200, 37, 69]] = 1
    ids, _ = route(logits, device, 4, **rule)
    assert ids.tolist() == [[0, 1, 2, 3], [37, 69, 200, 0]]


def test_saturated_scores_do_not_tie(device):
    logits = np.array([[30, 50, 40, 20]], FP32)
    ids, weights = route(logits, device, 2, score="sigmoid", normalize=False)
    assert ids.tolist() == [[1, 2]]
    np.testing.assert_allclose(weights, 1, rtol=1e-6)


@pytest.mark.parametrize("rule", [{}, DEEPSEEK], ids=["plain", "groups"])
def test_nan_and_infinite_rows_get_valid_ids_and_spoil_no_other(rule, device, rng):
    clean = rng.standard_normal((8, 256), FP32)
    logits = clean.copy()
    logits[0], logits[1], logits[2, 5], logits[3, ::2] = np.nan, -np.inf, np.inf, np.nan
    (ids, weights), (want_ids, want_weights) = (
        route(x, device, 8, **rule) for x in (logits, clean)
    )
    assert_valid(ids, 256)
    assert_same_bits(ids[4:], want_ids[4:])
    assert_same_bits(weights[4:], want_weights[4:])


@pytest.mark.parametrize("layout", [strided, transposed])
def test_strided_logits_into_out(layout, device, rng):
    logits = rng.standard_normal((9, 60), FP32)
    out = dirty((9, 4), INT32, device), dirty((9, 4), FP32, device)
    assert cumoe.route(layout(logits, device), 4, out=out) is out
    for got, want in zip(out, route(logits, device, 4), strict=True):
        assert_same_bits(got, want)


def test_no_tokens(device):
    ids, _ = route(np.zeros((0, 256), FP32), device, 8, **DEEPSEEK)
    assert ids.shape == (0, 8)
