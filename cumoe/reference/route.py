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


Choice = tuple[Array, Array]
"""Ids and weights."""


@np.errstate(all="ignore")
def route(logits: Array, rule: Rule, bias: Array | None, out: Choice) -> Choice:
    """See `cumoe.route`."""
    k, score, n_groups, top_groups, group_score, normalize, scale = rule
    logits = logits.astype(FP32, order="C")  # so that sums run in one order
    tokens, experts = logits.shape
    if score == "sigmoid":
        scores = 1 / (1 + np.exp(-logits))
    else:
        scores = np.exp(logits - np.fmax.reduce(logits, 1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)

    choice = logits if bias is None and n_groups == 1 else scores
    if bias is not None:
        choice = choice + bias.astype(FP32)
    choice = np.fmax(choice, -np.inf)  # NaN counts as the lowest score

    members = np.sort(choice.reshape(tokens, n_groups, experts // n_groups))
    merit = members[..., -2:].sum(-1) if group_score == "top2" else members[..., -1]
    place = np.argsort(np.argsort(-np.fmax(merit, -np.inf), stable=True))
    dropped = np.repeat(place >= top_groups, experts // n_groups, 1)
    ids = np.lexsort((-choice, dropped))[:, :k]

    weights = np.take_along_axis(scores, ids, 1)
    if normalize:
        weights /= weights.sum(1, keepdims=True) + np.float32(1e-20)
    return store(ids, out[0]), store(weights * np.float32(scale), out[1])
