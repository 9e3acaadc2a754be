"""A whole MoE layer."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from .base import checks
from .base.descriptions import Description, Found, describe_value
from .base.display import Facts, Summarized
from .base.limits import check_weights
from .base.values import Value, first_array, footprint
from .experts import Experts
from .interop.core.dlpack import Array
from .reference.combine import Addend
from .router import Router, check_tokens, choose
from .verbs.boundary import backend, prepared
from .verbs.moe import check_invariance
from .verbs.outputs import result
from .verbs.plan import check_placement


@dataclass(frozen=True, eq=False, repr=False)
class MoE(Value, Summarized):
    """A router and its experts: `layer(x)` maps `[..., H]` to `[..., H]`.

    Attributes:
        router: Chooses among all the experts of the model, identity experts included.
        experts: The local experts.
        shared: One expert, of any width, that every token goes through with weight 1.
        shared_gate: `[1, H]`. The shared expert's weight is then `sigmoid(x @ shared_gate.T)`.
        identity_experts: How many of the router's last outputs are experts that return their input.
        expert_offset: The id of local expert 0.
        expert_map: In place of an offset, the local expert of each id that is no identity, or -1.
        batch_invariant: Give each token the same bits whatever else is in the batch.

    If the outputs of several ranks are summed, give `shared` and `identity_experts` to one of them.
    """

    router: Router
    experts: Experts
    _: KW_ONLY
    shared: Experts | None = None
    shared_gate: Array | None = None
    identity_experts: int = 0
    expert_offset: int = 0
    expert_map: Array | None = None
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        checks.instance("MoE", "router", self.router, Router)
        checks.instance("MoE", "experts", self.experts, Experts)
        check_weights("MoE", "experts.up", self.experts.up.shape)
        hidden = self.experts.up.shape[2]
        checks.shape("MoE", "router.weight", self.router.weight, E=None, H=hidden)
        if self.shared is not None:
            checks.instance("MoE", "shared", self.shared, Experts)
            checks.shape("MoE", "shared.up", self.shared.up, E=1, I=None, H=hidden)
            check_weights("MoE", "shared.up", self.shared.up.shape)
        if self.shared_gate is not None:
            checks.array("MoE", "shared_gate", self.shared_gate, E=1, H=hidden)
            if self.shared is None:
                raise ValueError("MoE: there is a shared_gate but no expert for it; pass shared=")
        if checks.flag("MoE", "batch_invariant", self.batch_invariant):
            for experts in filter(None, (self.experts, self.shared)):
                check_invariance("MoE", experts)
        self._check_ids()
        first_array(self)
        _ = self._gate  # made now, so that no graph captures its making

    def _check_ids(self) -> None:
        checks.integer("MoE", "identity_experts", self.identity_experts, 0, len(self.router) - 1)
        real = len(self.router) - self.identity_experts
        offset = check_placement("MoE", self.expert_offset, self.expert_map)
        if self.expert_map is not None:
            checks.shape("MoE", "expert_map", self.expert_map, ids=real)
        elif offset + len(self.experts) > real:
            raise ValueError(
                f"MoE: the experts have ids {offset} to {offset + len(self.experts) - 1}, but the "
                f"router has only {real} for them; it must cover all the experts of the model"
            )

    def _facts(self) -> Facts:
        """Those of the routed experts, but the memory is the whole layer's."""
        routing = f"top {self.router.k} of {len(self.router)} by {self.router.score}"
        shared = {} if self.shared is None else {"shared I": self.shared.up.shape[1]}
        return {"routing": routing, **self.experts._facts(), **footprint(self), **shared}

    @prepared
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """The layer's output, `[..., H]`, in the type of `out`, or else of `x`.

        On a GPU `x` is BF16 or FP16, and nothing waits for the host, so a graph can capture this.
        """
        check_tokens("MoE", x, self.router)
        machine, out = backend(x), result("MoE", x, x.shape, None, out)
        tokens = machine.as_matrix(x)
        machine.moe(
            tokens,
            self.experts,
            *choose(self.router, tokens, self.batch_invariant),
            machine.as_matrix(out),
            self.batch_invariant,
            int(self.expert_offset),
            self.expert_map,
            addend=self._shared_output(tokens),
            identity=self._identity_ids,
        )
        return out

    def route(self, x: Array) -> tuple[Array, Array]:
        """The `(ids, weights)` of `x`, `[..., H]`: `int32 [..., k]` and `float32 [..., k]`."""
        return self.router(x, batch_invariant=self.batch_invariant)

    def refresh(self) -> None:
        """Take up weights that were changed in place, as `Experts.refresh` does."""
        for part in (self.router, self.experts, self.shared, self._gate):
            if part is not None:
                part.refresh()

    @cached_property
    def _gate(self) -> Router | None:
        """The shared gate, which is a router over one expert."""
        if self.shared_gate is None:
            return None
        return Router(self.shared_gate, 1, score="sigmoid", normalize=False)

    @property
    def _identity_ids(self) -> range:
        return range(len(self.router) - self.identity_experts, len(self.router))

    @cached_property
    def _parts(self) -> tuple[tuple[str, ...], tuple[Any, ...]]:
        """What a call describes, by name. To save it time, that leaves out the defaults."""
        parts = self._fields | {"shared_gate": None, "_gate": self._gate}
        given = {k: v for k, v in parts.items() if v is not None and v is not getattr(MoE, k, ...)}
        return tuple(given), tuple(given.values())

    def _describe(self, found: Found) -> Description:
        return describe_value(MoE, *self._parts, found)

    def _shared_output(self, x: Array) -> Addend | None:
        """That of the shared expert for checked tokens, within a prepared function."""
        if self.shared is None:
            return None
        weights = None
        if (gate := self._gate) is not None:
            checks.shape("MoE", "shared_gate", gate.weight, E=1, H=x.shape[1])  # as it is today
            weights = choose(gate, x, self.batch_invariant)[1]
        on_input, on_output = (weights, None) if self.shared.weight_on_input else (None, weights)
        return backend(x).shared_expert(x, self.shared, on_input, self.batch_invariant), on_output
