"""A whole MoE layer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from .base import checks
from .base.display import Facts, Summarized
from .base.dtypes import FP32
from .base.limits import check_weights
from .base.resident import Composite
from .base.values import Value, first_array, footprint
from .experts import Experts
from .interop.core.dlpack import Array
from .norm import RMSNorm, check_norm
from .projection import Projection, check_invariant_projection, project
from .reference.combine import Addend
from .reference.moe import SharedExpert
from .reference.route import Choice, Gate
from .router import Router, check_token_ids, check_tokens, choose
from .verbs.boundary import backend, prepared
from .verbs.moe import check_invariance
from .verbs.outputs import result
from .verbs.plan import check_placement

AddUp = Callable[[Array, Addend | None, SharedExpert | None], Array]
"""Runs any shared expert, and fills an array with the routed experts' sum and any addend."""


@dataclass(frozen=True, eq=False, repr=False)
class MoE(Value, Composite, Summarized):
    """A router and its experts: `layer(x)` maps `[..., H]` to `[..., H]`.

    The router and the shared expert see `x`. Each other step here is optional too:

        routed = experts(input_norm(input_proj(x)))  # the weighted sum
        layer(x) = output_norm(output_proj(sum_norm(routed)) + shared(x))

    Attributes:
        router: Chooses among all the experts of the model, identity experts included.
        experts: The local experts.
        shared: One expert, of any width, that every token goes through with weight 1.
        shared_gate: `[1, H]`. The shared expert's weight is then `sigmoid(x @ shared_gate.T)`.
        identity_experts: How many of the router's last outputs are experts that return their input.
        expert_offset: The id of local expert 0.
        expert_map: In place of an offset, the local expert of each id that is no identity, or -1.
        batch_invariant: Give each token the same bits whatever else is in the batch.
        input_proj, output_proj: `[L, H]` and `[H, L]`, for experts that map `L` columns to `L`.
        input_norm, sum_norm, output_norm: Of `L`, `L` and `H` columns.
        routed_shared: `shared` has any number of experts, which are the router's last outputs, and
            are weighted like the others. An infinite `bias` makes every token choose them.

    If the outputs of several ranks are summed, give `shared`, `identity_experts` and the bias of
    `output_proj` to one of them. With `sum_norm` or `output_norm`, ranks need a `ParallelMoE`.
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
    input_proj: Projection | None = None
    input_norm: RMSNorm | None = None
    sum_norm: RMSNorm | None = None
    output_proj: Projection | None = None
    output_norm: RMSNorm | None = None
    routed_shared: bool = False

    def __post_init__(self) -> None:
        checks.instance("MoE", "router", self.router, Router)
        checks.instance("MoE", "experts", self.experts, Experts)
        check_weights("MoE", "experts.up", self.experts.up.shape)
        self._check_widths()
        self._check_shared()
        if checks.flag("MoE", "batch_invariant", self.batch_invariant):
            self._check_invariance()
        self._check_ids()
        first_array(self)

    def _check_widths(self) -> None:
        hidden, latent = self.router.weight.shape[1], self.experts.up.shape[2]
        for name, (n, k) in ("input_proj", (latent, hidden)), ("output_proj", (hidden, latent)):
            if (projection := getattr(self, name)) is None:
                checks.shape("MoE", "router.weight", self.router.weight, E=None, H=latent)
            else:
                checks.instance("MoE", name, projection, Projection)
                checks.shape("MoE", f"{name}.weight", projection.weight, N=n, K=k)
        check_norm("MoE", "input_norm", self.input_norm, latent)
        check_norm("MoE", "sum_norm", self.sum_norm, latent)
        check_norm("MoE", "output_norm", self.output_norm, hidden)

    def _check_shared(self) -> None:
        hidden = self.router.weight.shape[1]
        is_routed = checks.flag("MoE", "routed_shared", self.routed_shared)
        if self.shared is not None:
            checks.instance("MoE", "shared", self.shared, Experts)
            count = None if is_routed else 1
            checks.shape("MoE", "shared.up", self.shared.up, E=count, I=None, H=hidden)
            check_weights("MoE", "shared.up", self.shared.up.shape)
        if self.shared_gate is not None:
            checks.array("MoE", "shared_gate", self.shared_gate, E=1, H=hidden)
            if self.shared is None:
                raise ValueError("MoE: there is a shared_gate but no expert for it; pass shared=")
        has_other_terms = self.shared_gate is not None or self.identity_experts
        if is_routed and (self.shared is None or has_other_terms):
            raise ValueError(
                "MoE: routed_shared needs shared=, and takes no shared_gate or identity_experts"
            )

    def _check_invariance(self) -> None:
        for experts in filter(None, (self.experts, self.shared)):
            check_invariance("MoE", experts)
        for projection in filter(None, (self.input_proj, self.output_proj)):
            check_invariant_projection("MoE", projection)

    def _check_ids(self) -> None:
        checks.integer("MoE", "identity_experts", self.identity_experts, 0, len(self.router) - 1)
        real = routed_experts(self)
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
        facts = {"routing": routing, **self.experts._facts(), **footprint(self), **shared}
        hidden = self.router.weight.shape[1]
        return facts if facts["H"] == hidden else facts | {"H": hidden, "latent": facts["H"]}

    @prepared
    def __call__(
        self, x: Array, token_ids: Array | None = None, *, out: Array | None = None
    ) -> Array:
        """The layer's output, `[..., H]`, in the type of `out`, or else of `x`.

        `token_ids`, `[...]`, are for a router with a `table`; others ignore them. On a GPU `x` is
        BF16 or FP16, and nothing waits for the host, so a graph can capture this.
        """
        check_tokens("MoE", x, self.router)
        check_token_ids("MoE", token_ids, x, self.router)
        self._check_whole()
        machine, out = backend(x), result("MoE", x, x.shape, None, out)
        tokens = machine.as_matrix(x)
        gate = self._gate(tokens)
        choice = choose(self.router, tokens, self.batch_invariant, token_ids, gate)
        inputs = self._experts_input(tokens)

        def add_up(total: Array, addend: Addend | None, shared: SharedExpert | None) -> Array:
            return machine.moe(
                inputs,
                self.experts,
                *choice,
                total,
                self.batch_invariant,
                int(self.expert_offset),
                self.expert_map,
                addend=addend,
                identity=self._identity_ids,
                shared=shared,
            )

        self._finish(add_up, tokens, choice, gate, machine.as_matrix(out))
        return out

    def route(self, x: Array, token_ids: Array | None = None) -> tuple[Array, Array]:
        """The `(ids, weights)` of `x`, `[..., H]`: `int32 [..., k]` and `float32 [..., k]`."""
        return self.router(x, token_ids, batch_invariant=self.batch_invariant)

    def logits(self, x: Array) -> Array:
        """The router's logits for `x`, `[..., H]`: `float32 [..., E]`."""
        return self.router.logits(x, batch_invariant=self.batch_invariant)

    def refresh(self) -> None:
        """Take up weights that were changed in place, as `Experts.refresh` does."""
        projections = self.input_proj, self.output_proj
        for part in (self.router, self.experts, self.shared, *projections):
            if part is not None:
                part.refresh()

    @property
    def _identity_ids(self) -> range:
        return range(len(self.router) - self.identity_experts, len(self.router))

    def _check_whole(self) -> None:
        has_norm = self.sum_norm is not None or self.output_norm is not None
        if has_norm and len(self.experts) < routed_experts(self):
            raise ValueError(
                f"MoE: this layer normalizes the sum of its {routed_experts(self)} experts, but "
                f"holds only {len(self.experts)}; run its shares with cumoe.parallel.ParallelMoE"
            )

    # The steps of a call. They take checked tokens, `[T, H]`, within a prepared function.

    def _experts_input(self, x: Array) -> Array:
        machine, shape = backend(x), (len(x), self.experts.up.shape[2])
        if self.input_proj is not None:
            x = project(self.input_proj, x, self.batch_invariant, machine.empty(shape, x.dtype))
        if self.input_norm is not None:
            x = machine.normalize(x, self.input_norm, machine.empty(shape, x.dtype))
        return x

    def _gate(self, x: Array) -> Gate | None:
        """For `route` to fill."""
        if self.shared_gate is None:
            return None
        return Gate(x, self.shared_gate, backend(x).empty((len(x), 1), FP32))

    def _finish(
        self, add_up: AddUp, x: Array, choice: Choice, gate: Gate | None, out: Array
    ) -> None:
        """Fill `out` from the routed experts' sum, which is another's job to make."""
        machine, (addend, shared) = backend(x), self._shared_output(x, choice, gate)
        total = out if self.output_norm is None else machine.empty(out.shape, FP32)
        if self.sum_norm is None and self.output_proj is None:
            add_up(total, addend, shared)
        else:
            dtype = x.dtype if self.sum_norm is None else FP32
            y = add_up(machine.empty((len(x), self.experts.up.shape[2]), dtype), None, shared)
            routed = self._routed_output(y, x, total if addend is None else None)
            if routed is not total:
                machine.combine(routed, None, None, total, addend)
        if self.output_norm is not None:
            machine.normalize(total, self.output_norm, out)

    def _routed_output(self, y: Array, x: Array, out: Array | None) -> Array:
        """`output_proj(sum_norm(y))`. A projection fills any `out`."""
        machine = backend(x)
        if self.sum_norm is not None:
            y = machine.normalize(y, self.sum_norm, machine.empty(y.shape, x.dtype))
        if self.output_proj is None:
            return y
        out = machine.empty(x.shape, x.dtype) if out is None else out
        return project(self.output_proj, y, self.batch_invariant, out)

    def _shared_output(
        self, x: Array, choice: Choice, gate: Gate | None
    ) -> tuple[Addend | None, SharedExpert | None]:
        """What the shared experts add, and the one that has yet to run for that, if any."""
        if self.shared is None:
            return None, None
        machine, invariant = backend(x), self.batch_invariant
        if self.routed_shared:
            total, first = machine.empty(x.shape, FP32), routed_experts(self)
            return (machine.moe(x, self.shared, *choice, total, invariant, first), None), None
        weights = None if gate is None else gate.out
        on_input, on_output = (weights, None) if self.shared.weight_on_input else (None, weights)
        shared = machine.shared_expert(x, self.shared, on_input, invariant)
        return (shared.out, on_output), shared


@prepared
def experts_input(x: Array, layer: MoE) -> Array:
    """Checked tokens after the layer's `input_proj` and `input_norm`, of which it must have one."""
    return layer._experts_input(x)


def routed_experts(layer: MoE) -> int:
    """How many of the router's outputs are experts that `experts` holds, on one rank or another."""
    shared = len(layer.shared) if layer.routed_shared and layer.shared is not None else 0
    return len(layer.router) - int(layer.identity_experts) - shared


def check_share(call: str, layer: MoE, tensor_parallel: int) -> None:
    """A slice of an expert gives only a part of its output, and cannot tell that it is a slice."""
    norms = layer.experts.output_norm, layer.sum_norm, layer.output_norm
    if tensor_parallel > 1 and any(norms):
        raise ValueError(
            f"{call}: tensor_parallel is {tensor_parallel}, but this layer normalizes what "
            "its experts give, which their slices cannot do; divide it by experts alone"
        )
