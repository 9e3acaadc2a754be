"""A router: the GEMM that scores the experts, and the rule that chooses among them."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from .base import checks
from .base.dtypes import FP32, HALVES, INDICES, DType
from .base.limits import MAX_WIDTH, check_router, check_rows
from .base.resident import Resident
from .base.values import on_gpu
from .interop.core.dlpack import Array, namespace
from .norm import RMSNorm, check_norm
from .packing.rows import padded
from .reference.route import Choice, Gate, Rule, RuleArrays
from .verbs.boundary import backend, prepared
from .verbs.route import check_rule, check_table, empty_choice


@dataclass(frozen=True, eq=False)
class Router(Resident):
    """`route(norm(x) @ weight.T + linear_bias, k, ...)`, with the logits in float32.

    Attributes:
        weight: `[E, H]`, over all the experts of the model. On a GPU a float32 weight is split
            into a high and a low 16-bit part, which together keep 16 or more bits of it.
        linear_bias: `[E]`, a part of the logits, as in GPT-OSS. Unlike `bias` it moves the weights.
        norm: Normalizes the tokens for this GEMM alone.
        table: `[vocabulary, k]`, in int32 or int64: the experts of each token id, which the logits
            then only weigh. Calls need `token_ids`.

    All others are as in `route`.
    """

    weight: Array
    k: int
    _: KW_ONLY
    linear_bias: Array | None = None
    score: str = "softmax"
    bias: Array | None = None
    n_groups: int = 1
    top_groups: int = 1
    group_score: str = "top2"
    normalize: bool = True
    scale: float = 1.0
    expert_scale: Array | None = None
    choose_by: str = "scores"
    dropped_score: float | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    jitter: float = 0.0
    norm: RMSNorm | None = None
    table: Array | None = None

    _parts: ClassVar[tuple[Array, ...]] = ()
    """While a call is prepared: a float32 weight, split for each type of `HALVES`."""

    def __post_init__(self) -> None:
        checks.array("Router", "weight", self.weight, E=None, H=None)
        checks.integer("Router", "H", self.weight.shape[1], 1, MAX_WIDTH)
        if self.linear_bias is not None:
            checks.array("Router", "linear_bias", self.linear_bias, E=len(self))
        check_norm("Router", "norm", self.norm, self.weight.shape[1])
        k = self._rule.k
        if self.table is not None:
            check_table("Router", "table", self.table, k)
        if on_gpu(self):
            check_router("Router", self.k, self.n_groups)
        self.refresh()

    def __len__(self) -> int:
        return int(self.weight.shape[0])

    def __repr__(self) -> str:
        return f"Router(E={len(self)}, H={self.weight.shape[1]}, k={self.k}, score={self.score!r})"

    @prepared
    def __call__(
        self, x: Array, token_ids: Array | None = None, *, batch_invariant: bool = False
    ) -> tuple[Array, Array]:
        """The `(ids, weights)` of `x`, `[..., H]`: `int32 [..., k]` and `float32 [..., k]`.

        Args:
            token_ids: `[...]`, in int32 or int64. Only a router with a `table` reads them.
            batch_invariant: Give each token the same bits whatever else is in the batch.
        """
        invariant = checks.flag("Router", "batch_invariant", batch_invariant)
        check_tokens("Router", x, self)
        check_token_ids("Router", token_ids, x, self)
        ids, weights = choose(self, backend(x).as_matrix(x), invariant, token_ids)
        shape = (*x.shape[:-1], self._rule.k)
        return ids.reshape(shape), weights.reshape(shape)

    @prepared
    def logits(self, x: Array, *, batch_invariant: bool = False) -> Array:
        """What `route` is given for `x`, `[..., H]`: `float32 [..., E]`."""
        invariant = checks.flag("Router.logits", "batch_invariant", batch_invariant)
        check_tokens("Router.logits", x, self)
        logits = _logits(self, backend(x).as_matrix(x), invariant)
        return logits.reshape((*x.shape[:-1], len(self)))

    @cached_property
    def _rule(self) -> Rule:
        rule = Rule(*(self._fields[name] for name in Rule._fields))
        return check_rule("Router", len(self), rule, self._arrays(None))

    def _arrays(self, token_ids: Array | None) -> RuleArrays:
        rows = None if self.table is None else token_ids
        return RuleArrays(self.bias, self.expert_scale, self.table, rows)

    def _for_kernels(self, views: dict[str, Any]) -> dict[str, Any]:
        if (weight := views["weight"]).dtype != FP32:
            return {}
        return {"_parts": tuple(_split(weight, dtype) for dtype in HALVES)}


def _split(weight: Array, dtype: DType) -> Array:
    """A float32 weight as `[2E, H]` in a 16-bit type: its high parts, then what those leave."""
    parts = padded((2 * len(weight), weight.shape[1]), dtype, namespace(weight).empty)
    parts[: len(weight)] = high = weight.astype(dtype)
    parts[len(weight) :] = (weight - high.astype(FP32)).astype(dtype)
    return parts


def check_tokens(call: str, x: Any, router: Router) -> None:
    """Check a layer's input, `[..., H]`."""
    checks.array(call, "x", x)
    hidden = router.weight.shape[1]
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"{call}: x is {list(x.shape)}, but must be [..., H={hidden}]")
    if on_gpu(x):
        checks.array(call, "on a GPU, x", x, HALVES)
    check_rows(call, math.prod(x.shape[:-1]) * router.k)


def check_token_ids(call: str, token_ids: Any, x: Array, router: Router) -> None:
    """Check the ids of checked tokens, which only a router with a table needs."""
    if token_ids is None:
        if router.table is not None:
            raise ValueError(f"{call}: the router takes its experts from a table; pass token_ids")
    elif checks.array(call, "token_ids", token_ids, INDICES).shape != x.shape[:-1]:
        raise ValueError(
            f"{call}: token_ids is {list(token_ids.shape)}, but must be {list(x.shape[:-1])}, "
            "with an id for each token of x"
        )


def choose(
    router: Router,
    x: Array,
    batch_invariant: bool,
    token_ids: Array | None = None,
    gate: Gate | None = None,
) -> Choice:
    """The `(ids, weights)` of checked tokens, within a prepared function. It fills any `gate`."""
    logits, rule = _logits(router, x, batch_invariant), router._rule
    arrays = router._arrays(token_ids)
    return backend(x).route(logits, rule, arrays, empty_choice(logits, rule.k), gate)


def fill_gate(gate: Gate) -> None:
    """The same for a gate alone, by routing no tokens."""
    logits = backend(gate.x).empty((0, 1), FP32)
    backend(gate.x).route(logits, Rule(1), RuleArrays(), empty_choice(logits, 1), gate)


def _logits(router: Router, x: Array, batch_invariant: bool) -> Array:
    machine = backend(x)
    if router.norm is not None:
        x = machine.normalize(x, router.norm, machine.empty(x.shape, x.dtype))
    return machine.logits(x, router.weight, router.linear_bias, router._parts, batch_invariant)
