"""A router: the GEMM that scores the experts, and the rule that chooses among them."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from .base import checks
from .base.dtypes import FP32, HALVES, DType
from .base.limits import MAX_WIDTH, check_router, check_rows
from .base.resident import Resident
from .base.values import on_gpu
from .interop.core.dlpack import Array, namespace
from .packing.rows import padded
from .reference.route import Rule
from .verbs.boundary import backend, prepared
from .verbs.route import check_rule, empty_choice


@dataclass(frozen=True, eq=False)
class Router(Resident):
    """`route(x @ weight.T + linear_bias, k, ...)`, with the logits in float32.

    Attributes:
        weight: `[E, H]`, over all the experts of the model. On a GPU a float32 weight is split
            into a high and a low 16-bit part, which together keep 16 or more bits of it.
        linear_bias: `[E]`, a part of the logits, as in GPT-OSS. Unlike `bias` it moves the weights.
        k, score, bias, n_groups, top_groups, group_score, normalize, scale: As in `route`.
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

    _parts: ClassVar[tuple[Array, ...]] = ()
    """While a call is prepared: a float32 weight, split for each type of `HALVES`."""

    def __post_init__(self) -> None:
        checks.array("Router", "weight", self.weight, E=None, H=None)
        checks.integer("Router", "H", self.weight.shape[1], 1, MAX_WIDTH)
        if self.linear_bias is not None:
            checks.array("Router", "linear_bias", self.linear_bias, E=len(self))
        _ = self._rule
        if on_gpu(self):
            check_router("Router", self.k, self.n_groups)
        self.refresh()

    def __len__(self) -> int:
        return int(self.weight.shape[0])

    def __repr__(self) -> str:
        return f"Router(E={len(self)}, H={self.weight.shape[1]}, k={self.k}, score={self.score!r})"

    @prepared
    def __call__(self, x: Array, *, batch_invariant: bool = False) -> tuple[Array, Array]:
        """The `(ids, weights)` of `x`, `[..., H]`: `int32 [..., k]` and `float32 [..., k]`.

        With `batch_invariant`, each token gets the same bits whatever else is in the batch.
        """
        invariant = checks.flag("Router", "batch_invariant", batch_invariant)
        check_tokens("Router", x, self)
        ids, weights = choose(self, backend(x).as_matrix(x), invariant)
        shape = (*x.shape[:-1], self._rule.k)
        return ids.reshape(shape), weights.reshape(shape)

    @cached_property
    def _rule(self) -> Rule:
        rule = Rule(*(self._fields[name] for name in Rule._fields))
        return check_rule("Router", len(self), rule, self.bias)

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


def choose(router: Router, x: Array, batch_invariant: bool) -> tuple[Array, Array]:
    """The `(ids, weights)` of checked tokens, within a prepared function."""
    machine = backend(x)
    logits = machine.logits(x, router.weight, router.linear_bias, router._parts, batch_invariant)
    return machine.route(logits, router._rule, router.bias, empty_choice(logits, router._rule.k))
