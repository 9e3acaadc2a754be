"""A router: the GEMM that scores the experts, and the rule that chooses among them."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

from . import packing
from .base import checks
from .base.dtypes import FP32, HALVES, DType
from .base.limits import MAX_WIDTH, check_rows
from .base.values import Value, check_unmoved, first_array, on_gpu, view
from .interop.core.dlpack import Array
from .interop.core.scopes import scope
from .verbs.boundary import twins
from .verbs.replay import replayed_verb
from .verbs.route import check_rule


@dataclass(frozen=True, eq=False)
class Router(Value):
    """`route(x @ weight.T + linear_bias, k, ...)`, with the logits in float32.

    Attributes:
        weight: `[E, H]`, over all the experts of the model. On a GPU a float32 weight is split
            once into a high and a low 16-bit part, which together keep 16 or more bits of it.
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

    def __post_init__(self) -> None:
        checks.array("Router", "weight", self.weight, E=None, H=None)
        checks.integer("Router", "H", self.weight.shape[1], 1, MAX_WIDTH)
        if self.linear_bias is not None:
            checks.array("Router", "linear_bias", self.linear_bias, E=len(self))
        _ = self._rule
        if on_gpu(self):
            twins(self).check_router("Router", self.k, self.n_groups)
        self.refresh()

    def __len__(self) -> int:
        return int(self.weight.shape[0])

    def __repr__(self) -> str:
        return f"Router(E={len(self)}, H={self.weight.shape[1]}, k={self.k}, score={self.score!r})"

    @replayed_verb
    def __call__(self, x: Array, *, batch_invariant: bool = False) -> tuple[Array, Array]:
        """The `(ids, weights)` of `x`, `[..., H]`: `int32 [..., k]` and `float32 [..., k]`.

        With `batch_invariant`, each token gets the same bits whatever else is in the batch.
        """
        invariant = checks.flag("Router", "batch_invariant", batch_invariant)
        ids, weights = choose(self, as_tokens("Router", x, self), invariant)
        shape = (*x.shape[:-1], self.k)
        return ids.reshape(shape), weights.reshape(shape)

    def refresh(self) -> None:
        """Take up a weight that was changed in place. Captured graphs stay valid."""
        check_unmoved(self)
        if not on_gpu(self):
            return
        with scope(first_array(self)):
            own = view(self)
            for dtype, parts in own._parts.items():
                high = own.weight.astype(dtype)
                parts[: len(own)] = high
                parts[len(own) :] = (own.weight - high.astype(FP32)).astype(dtype)

    @cached_property
    def _rule(self) -> dict[str, Any]:
        rule = {k: v for k, v in self._fields.items() if k not in ("weight", "linear_bias")}
        return check_rule("Router", len(self), **rule)

    @cached_property
    def _parts(self) -> dict[DType, Array]:
        """For each type of input, a GPU's float32 weight as `[2E, H]`: high rows, then low rows."""
        if not on_gpu(self) or self.weight.dtype != FP32:
            return {}
        shape = 2 * len(self), self.weight.shape[1]
        return {dtype: packing.empty_aligned(shape, dtype) for dtype in HALVES}


def as_tokens(call: str, x: Any, router: Router) -> Array:
    """Check a layer's input, `[..., H]`, and return it as `[T, H]`."""
    checks.array(call, "x", x)
    hidden = router.weight.shape[1]
    if x.shape[-1:] != (hidden,):
        raise ValueError(f"{call}: x is {list(x.shape)}, but must be [..., H={hidden}]")
    if on_gpu(x):
        checks.array(call, "on a GPU, x", x, HALVES)
    check_rows(call, (tokens := math.prod(x.shape[:-1])) * router.k)
    return x if x.ndim == 2 else x.reshape(tokens, hidden)


def choose(router: Router, x: Array, batch_invariant: bool = False) -> tuple[Array, Array]:
    """The `(ids, weights)` of checked tokens. Both arguments are in NumPy or CuPy arrays."""
    machine = twins(x)
    matmul = partial(machine.matmul, x, dtype=FP32, batch_invariant=batch_invariant)
    if not router._parts:
        logits = matmul(router.weight, bias=router.linear_bias)
    else:
        both = matmul(router._parts[x.dtype])
        logits = both[:, : len(router)] + both[:, len(router) :]
        if router.linear_bias is not None:
            logits += packing.float32(router.linear_bias)
    choice: tuple[Array, Array] = machine.route(logits, **router._rule)
    return choice
