"""A whole MoE layer."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from .base import checks
from .base.display import Facts, Summarized
from .base.dtypes import FP32, INT32
from .base.limits import check_weights
from .base.values import Value, first_array, footprint, view
from .experts import Experts
from .interop.core import dlpack
from .interop.core.dlpack import Array
from .router import Router, as_tokens, choose
from .verbs.boundary import twins
from .verbs.moe import check_invariance
from .verbs.outputs import result_type
from .verbs.permutation import check_placement
from .verbs.replay import replayed_verb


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

    @replayed_verb
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        """The layer's output, `[..., H]`, in the type of `out`, or else of `x`.

        On a GPU `x` is BF16 or FP16, and nothing waits for the host, so a graph can capture this.
        """
        tokens = as_tokens("MoE", x, self.router)
        dtype = result_type("MoE", x, x.shape, None, out)
        y = twins(x).moe(
            tokens,
            self.experts,
            *choose(self.router, tokens, self.batch_invariant),
            expert_offset=int(self.expert_offset),
            expert_map=self.expert_map,
            dtype=dtype,
            batch_invariant=self.batch_invariant,
            out=None if out is None else out.reshape(tokens.shape),
            addend=self._shared_output(tokens),
            identity=range(len(self.router) - self.identity_experts, len(self.router)),
        )
        return y.reshape(x.shape)

    def route(self, x: Array) -> tuple[Array, Array]:
        """The `(ids, weights)` of `x`, `[..., H]`: `int32 [..., k]` and `float32 [..., k]`."""
        return self.router(x, batch_invariant=self.batch_invariant)

    def refresh(self) -> None:
        """Take up weights that were changed in place. Captured graphs stay valid."""
        for part in (self.router, self.experts, self.shared, self._gate):
            if part is not None:
                part.refresh()

    @cached_property
    def _gate(self) -> Router | None:
        """The shared gate, which is a router over one expert."""
        if self.shared_gate is None:
            return None
        if (own := view(self)) is not self:  # one gate serves both, so `refresh` reaches it
            return own._gate
        return Router(self.shared_gate, 1, score="sigmoid", normalize=False)

    def _shared_output(self, x: Array) -> Array | None:
        if self.shared is None:
            return None
        if self._gate is not None:
            ids, weights = choose(self._gate, x, self.batch_invariant)
        else:
            xp = dlpack.namespace(x)
            ids, weights = xp.zeros((len(x), 1), INT32), xp.ones((len(x), 1), FP32)
        return twins(x).moe(
            x, self.shared, ids, weights, dtype=x.dtype, batch_invariant=self.batch_invariant
        )
