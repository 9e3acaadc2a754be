"""`route`."""

from ..base import checks
from ..base.dtypes import FP32, INT32
from ..base.limits import MAX_EXPERTS, check_rows
from ..interop.core.dlpack import Array
from ..reference.route import Choice, Rule
from .boundary import backend, prepared
from .outputs import check_out

SCORES = ("softmax", "sigmoid")
GROUP_SCORES = ("top2", "max")


@prepared
def route(
    logits: Array,
    k: int,
    *,
    score: str = "softmax",
    bias: Array | None = None,
    n_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Each token's `k` experts and their weights: `int32 [T, k]` and `float32 [T, k]`.

    The best expert comes first, and the lower index wins a tie. With no bias and no groups the
    choice is made on the logits, since scores saturate. A row that holds NaN or infinity still gets
    distinct, valid ids, but its weights may be NaN.

    Args:
        logits: `[T, E]`, over all the experts of the model.
        k: The experts to choose for each token.
        score: "softmax" or "sigmoid", computed in float32.
        bias: `[E]`, added to the scores for the choice only.
        n_groups, top_groups: Split the experts into `n_groups` equal runs, and choose only within
            the best `top_groups`.
        group_score: What ranks a group: the sum of its best two ("top2"), or its best ("max").
        normalize: Divide the weights by their sum.
        scale: Multiplies the weights, after normalizing.
        out: `(ids, weights)` to fill.
    """
    checks.array("route", "logits", logits, T=None, E=None)
    tokens, experts = logits.shape
    rule = Rule(k, score, n_groups, top_groups, group_score, normalize, scale)
    rule = check_rule("route", experts, rule, bias)
    check_rows("route", tokens * rule.k)
    if out is not None:
        if not isinstance(out, tuple) or len(out) != 2 or any(part is None for part in out):
            raise TypeError("route: out must be a tuple of two arrays, (ids, weights)")
        check_out("route", out[0], (tokens, k), INT32, "out[0]")
        check_out("route", out[1], (tokens, k), FP32, "out[1]")
    return backend(logits).route(logits, rule, bias, out or empty_choice(logits, rule.k))


def empty_choice(logits: Array, k: int) -> Choice:
    """New ids and weights."""
    empty, shape = backend(logits).empty, (len(logits), k)
    return empty(shape, INT32), empty(shape, FP32)


def check_rule(call: str, experts: int, rule: Rule, bias: Array | None = None) -> Rule:
    """Check a way of choosing among `experts`. Returns it in Python's own types."""
    k, score, n_groups, top_groups, group_score, normalize, scale = rule
    checks.integer(call, "the number of experts", experts, 1, MAX_EXPERTS)
    checks.choice(call, "score", score, SCORES)
    checks.choice(call, "group_score", group_score, GROUP_SCORES)
    if bias is not None:
        checks.array(call, "bias", bias, E=experts)
    k = checks.integer(call, "k", k, 1, experts)
    n_groups = checks.integer(call, "n_groups", n_groups, 1, experts)
    top_groups = checks.integer(call, "top_groups", top_groups, 1, n_groups)
    size, rest = divmod(experts, n_groups)
    if rest:
        raise ValueError(f"{call}: n_groups is {n_groups}, but must divide the {experts} experts")
    if n_groups > 1 and size < 2 and group_score == "top2":
        raise ValueError(f"{call}: groups of one expert have no top two; use group_score='max'")
    if k > top_groups * size:
        raise ValueError(
            f"{call}: k is {k}, but top_groups={top_groups} keeps only {top_groups * size} "
            "experts; raise top_groups"
        )
    normalize = checks.flag(call, "normalize", normalize)
    scale = checks.number(call, "scale", scale)
    return Rule(k, score, n_groups, top_groups, group_score, normalize, scale)
