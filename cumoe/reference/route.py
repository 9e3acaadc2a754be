"""`route`."""

from typing import NamedTuple

import numpy as np

from ..base.dtypes import FP32
from ..interop.core.dlpack import Array
from .rows import store


class Rule(NamedTuple):
    """A way of choosing experts: the keywords of `cumoe.route` that are no arrays."""

    k: int
    score: str = "softmax"
    n_groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    normalize: bool = True
    scale: float = 1.0
    choose_by: str = "scores"
    dropped_score: float | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    jitter: float = 0.0


class RuleArrays(NamedTuple):
    """The keywords that are arrays. `token_ids` may have any shape, with an element a token."""

    bias: Array | None = None
    expert_scale: Array | None = None
    ids: Array | None = None
    token_ids: Array | None = None


Choice = tuple[Array, Array]
"""Ids and weights."""


class Gate(NamedTuple):
    """A shared expert's: `out`, `float32 [T, 1]`, is to be `sigmoid(x @ weight.T)`."""

    x: Array
    weight: Array
    out: Array


@np.errstate(all="ignore")
def route(
    logits: Array, rule: Rule, arrays: RuleArrays, out: Choice, gate: Gate | None = None
) -> Choice:
    """See `cumoe.route`. It also works out any `gate`, whose tokens may be others."""
    if gate is not None:  # A sum along each row, unlike BLAS, has the same bits in any batch.
        products = gate.x.astype(FP32, order="C") * gate.weight.astype(FP32)
        store(_scores(products.sum(1, keepdims=True), "sigmoid"), gate.out)
    logits = logits.astype(FP32, order="C") * rule.logit_scale  # so that sums run in one order
    if rule.softcap is not None:
        logits = rule.softcap * np.tanh(logits / rule.softcap)
    scores = _scores(logits, rule.score)
    if arrays.ids is None:
        ids = _best(logits, scores, rule, arrays.bias)
    else:
        ids = _given(arrays.ids, arrays.token_ids, logits.shape[1])

    if rule.score == "sparsemixer":
        weights = _sparsemixer(logits, ids, rule.jitter)
    else:
        weights = np.where(ids >= 0, np.take_along_axis(scores, ids, 1), 0)
    if rule.normalize:
        weights /= weights.sum(1, keepdims=True) + np.float32(1e-20)
    weights *= rule.scale
    if arrays.expert_scale is not None:
        weights *= np.where(ids >= 0, arrays.expert_scale.astype(FP32)[ids], 1)
    return store(ids, out[0]), store(weights, out[1])


def _scores(logits: Array, score: str) -> Array:
    if score == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    if score == "sqrtsoftplus":
        return np.sqrt(np.logaddexp(logits, 0))
    scores = np.exp(logits - np.fmax.reduce(logits, 1, keepdims=True))
    return scores / scores.sum(1, keepdims=True)


def _best(logits: Array, scores: Array, rule: Rule, bias: Array | None) -> Array:
    """The ids of each token's best experts within its best groups."""
    tokens, size = len(logits), logits.shape[1] // rule.n_groups
    by_score = rule.choose_by == "scores" and (bias is not None or rule.n_groups > 1)
    choice = scores if by_score else logits
    if bias is not None:
        choice = choice + bias.astype(FP32)
    choice = np.fmax(choice, -np.inf)  # NaN counts as the lowest score

    members = np.sort(choice.reshape(tokens, rule.n_groups, size))
    merit = members[..., -2:].sum(-1) if rule.group_score == "top2" else members[..., -1]
    place = np.argsort(np.argsort(-np.fmax(merit, -np.inf), stable=True))
    dropped = np.repeat(place >= rule.top_groups, size, 1)
    if rule.dropped_score is None:
        return np.lexsort((-choice, dropped))[:, : rule.k]
    return np.argsort(-np.where(dropped, rule.dropped_score, choice), stable=True)[:, : rule.k]


def _given(ids: Array, token_ids: Array | None, experts: int) -> Array:
    """Each token's row of `ids`, with -1 wherever there is no such row or no such expert."""
    rows = np.arange(len(ids)) if token_ids is None else token_ids.ravel()
    has_row = (rows >= 0) & (rows < len(ids))
    own = ids[np.where(has_row, rows, 0)]
    return np.where(has_row[:, None] & (own >= 0) & (own < experts), own, -1)


def _sparsemixer(logits: Array, ids: Array, jitter: float) -> Array:
    """Each slot's softmax among the experts that no earlier slot took, and that come close."""
    weights, is_left = np.empty(ids.shape, FP32), np.ones(logits.shape, bool)
    for slot in range(ids.shape[1]):
        best = np.take_along_axis(logits, ids[:, slot, None], 1)
        np.put_along_axis(is_left, ids[:, slot, None], False, 1)
        is_close = best - logits <= 2 * jitter * np.maximum(abs(logits), best)
        weights[:, slot] = 1 / (1 + np.where(is_left & is_close, np.exp(logits - best), 0).sum(1))
    return weights
