"""`route`."""

from ..base import checks
from ..base.dtypes import FP32, INDICES, INT32
from ..base.limits import MAX_EXPERTS, check_rows
from ..interop.core.dlpack import Array
from ..reference.route import Choice, Rule, RuleArrays
from .boundary import backend, prepared
from .outputs import check_out

SCORES = ("softmax", "sigmoid", "sqrtsoftplus", "sparsemixer")
GROUP_SCORES = ("top2", "max")
CHOOSE_BY = ("scores", "logits")

_NO_ARRAYS = RuleArrays()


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
    expert_scale: Array | None = None,
    choose_by: str = "scores",
    dropped_score: float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    jitter: float = 0.0,
    ids: Array | None = None,
    token_ids: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Each token's `k` experts and their weights: `int32 [T, k]` and `float32 [T, k]`.

    The best expert comes first, and the lower index wins a tie. With no bias and no groups the
    choice is made on the logits, since scores saturate. A row that holds NaN or infinity still gets
    distinct, valid ids, but its weights may be NaN.

    Args:
        logits: `[T, E]`, over all the experts of the model.
        k: The experts to choose for each token.
        score: "softmax", "sigmoid", "sqrtsoftplus" or "sparsemixer", computed in float32.
        bias: `[E]`, added to the scores for the choice only. Infinity always chooses an expert.
        n_groups, top_groups: Split the experts into `n_groups` equal runs, and choose only within
            the best `top_groups`.
        group_score: What ranks a group: the sum of its best two ("top2"), or its best ("max").
        normalize: Divide the weights by their sum.
        scale: Multiplies the weights, after normalizing.
        expert_scale: `[E]`, which multiplies each expert's weight too.
        choose_by: With "logits", `bias` and the groups go by the logits, not by the "scores".
        dropped_score: What the choice takes for each expert outside the best groups, in place of
            its score and bias. By default such an expert is never chosen.
        logit_scale, softcap: Before all else the logits are multiplied by the first, and then each
            `z` becomes `softcap * tanh(z / softcap)`.
        jitter: For "sparsemixer". It weighs the expert with logit `m` by its softmax among those
            that no earlier slot took, and whose logits have `m - z <= 2 * jitter * max(|z|, m)`.
        ids: `[T, k]`, in int32 or int64: choose nothing, but weigh these experts, in this order.
            One that is out of range becomes -1, with weight 0.
        token_ids: `[T]`. `ids` is then a table `[vocabulary, k]`, and these name its rows. A token
            outside the table gets -1 in every slot.
        out: `(ids, weights)` to fill.
    """
    checks.array("route", "logits", logits, T=None, E=None)
    tokens, experts = logits.shape
    rule = Rule(
        k,
        score,
        n_groups,
        top_groups,
        group_score,
        normalize,
        scale,
        choose_by,
        dropped_score,
        logit_scale,
        softcap,
        jitter,
    )
    arrays = RuleArrays(bias, expert_scale, ids, token_ids)
    rule = check_rule("route", experts, rule, arrays)
    if token_ids is not None:
        checks.array("route", "token_ids", token_ids, INDICES, T=tokens)
        check_table("route", "with token_ids, ids", ids, rule.k)
    elif ids is not None:
        checks.array("route", "ids", ids, INDICES, T=tokens, k=rule.k)
    check_rows("route", tokens * rule.k)
    if out is not None:
        if not isinstance(out, tuple) or len(out) != 2 or any(part is None for part in out):
            raise TypeError("route: out must be a tuple of two arrays, (ids, weights)")
        check_out("route", out[0], (tokens, k), INT32, "out[0]")
        check_out("route", out[1], (tokens, k), FP32, "out[1]")
    return backend(logits).route(logits, rule, arrays, out or empty_choice(logits, rule.k))


def empty_choice(logits: Array, k: int) -> Choice:
    """New ids and weights."""
    empty, shape = backend(logits).empty, (len(logits), k)
    return empty(shape, INT32), empty(shape, FP32)


def check_table(call: str, name: str, table: Array, k: int) -> None:
    """Check a table of each token id's experts."""
    checks.array(call, name, table, INDICES, vocabulary=None, k=k)
    checks.integer(call, "the size of the vocabulary", len(table), 1)


def check_rule(call: str, experts: int, rule: Rule, arrays: RuleArrays = _NO_ARRAYS) -> Rule:
    """Check a way of choosing among `experts`. Returns it in Python's own types."""
    checks.integer(call, "the number of experts", experts, 1, MAX_EXPERTS)
    checks.choice(call, "score", rule.score, SCORES)
    checks.choice(call, "group_score", rule.group_score, GROUP_SCORES)
    checks.choice(call, "choose_by", rule.choose_by, CHOOSE_BY)
    for name, by_expert in ("bias", arrays.bias), ("expert_scale", arrays.expert_scale):
        if by_expert is not None:
            checks.array(call, name, by_expert, E=experts)
    rule = rule._replace(
        k=checks.integer(call, "k", rule.k, 1, experts),
        n_groups=(n_groups := checks.integer(call, "n_groups", rule.n_groups, 1, experts)),
        top_groups=checks.integer(call, "top_groups", rule.top_groups, 1, n_groups),
        normalize=checks.flag(call, "normalize", rule.normalize),
        scale=checks.number(call, "scale", rule.scale),
        logit_scale=checks.positive(call, "logit_scale", rule.logit_scale),
        jitter=checks.number(call, "jitter", rule.jitter),
    )
    if rule.dropped_score is not None:
        rule = rule._replace(dropped_score=checks.number(call, "dropped_score", rule.dropped_score))
    if rule.softcap is not None:
        rule = rule._replace(softcap=checks.positive(call, "softcap", rule.softcap))
    _check_groups(call, experts, rule)

    is_steered = arrays.bias is not None or n_groups > 1
    if arrays.ids is not None and is_steered:
        raise ValueError(f"{call}: the ids are given, so a bias or groups could choose nothing")
    if rule.score == "sparsemixer" and (is_steered or arrays.ids is not None):
        raise ValueError(f"{call}: 'sparsemixer' takes no bias, no groups and no given ids")
    if rule.jitter < 0 or (rule.jitter and rule.score != "sparsemixer"):
        raise ValueError(
            f"{call}: jitter is {rule.jitter}, but must be 0, or more with score='sparsemixer'"
        )
    return rule


def _check_groups(call: str, experts: int, rule: Rule) -> None:
    k, n_groups, top_groups = rule.k, rule.n_groups, rule.top_groups
    size, rest = divmod(experts, n_groups)
    if rest:
        raise ValueError(f"{call}: n_groups is {n_groups}, but must divide the {experts} experts")
    if n_groups > 1 and size < 2 and rule.group_score == "top2":
        raise ValueError(f"{call}: groups of one expert have no top two; use group_score='max'")
    if k > top_groups * size:
        raise ValueError(
            f"{call}: k is {k}, but top_groups={top_groups} keeps only {top_groups * size} "
            "experts; raise top_groups"
        )
