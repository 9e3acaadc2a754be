"""Tokens as rows sorted by rank, in the form in which they travel.

Ranks play the part of experts: `plan` sorts the tokens, and `dispatch` copies them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from ..base.values import view
from ..experts import Experts, as_scalar
from ..formats import shares_scales, static_keyword
from ..groups import Plan
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..layer import MoE
from ..qarray import Operand, QArray
from ..reference.combine import Addend
from ..reference.moe import SharedExpert
from ..router import fill_gate
from ..verbs.boundary import backend, prepared
from ..verbs.dispatch import copy_rows
from ..verbs.plan import plan
from ..verbs.quantize import quantize


class Batch(NamedTuple):
    """The arguments of `moe` that have a row for each token."""

    x: Operand
    ids: Array
    weights: Array

    def arrays(self) -> list[Array]:
        """All that has to be sent. A static scale is the same on every rank, so it is not."""
        if not isinstance(self.x, QArray):
            return [*self]
        scales = [self.x.scale] if self.x.format.block[0] == 1 else []
        return [self.ids, self.weights, self.x.data, *scales]

    def with_arrays(self, arrays: list[Array]) -> "Batch":
        """A batch of the same kind, from its `arrays`."""
        if not isinstance(self.x, QArray):
            return Batch(*arrays)
        ids, weights, data, *scales = arrays
        x = replace(self.x, data=data, scale=scales[0] if scales else self.x.scale)
        return Batch(x, ids, weights)


def as_sent(x: Array, experts: Experts) -> Operand:
    """`x` in `act_format`, unless a scale would depend on which other tokens are at hand."""
    format, static = experts.act_format, experts.input_scale
    if (
        format is None
        or shares_scales(format, static is not None)
        or format.block[0] not in (1, None)
    ):
        return x
    static = as_scalar(view(static))
    return quantize(x, format, **{static_keyword(format): static})  # type: ignore[arg-type]


@prepared
def plan_ranks(ids: Array, holds: Array, copies: int, capacity: int | None) -> Plan:
    """A row for each token and each rank that holds one of its experts, which `copies` ranks do."""
    ranks = holds.shape[1]
    chosen = backend(ids).destinations(ids, holds, min(ids.shape[1] * copies, ranks))
    return plan(chosen, ranks, capacity=capacity)


def pack(batch: Batch, order: Plan, live: int | None = None) -> Batch:
    """The first `live` rows of a compact plan, or all the rows of one with a capacity.

    Dead rows name no expert, so the rank that gets them uses nothing else of them.
    """
    xp, count = dlpack.namespace(batch.ids), len(order.slots) if live is None else live
    rows = [xp.empty((count, x.shape[1]), x.dtype) for x in batch.arrays()]
    packed = batch.with_arrays(rows)
    if live is None:
        packed.ids.fill(-1)
    copy_rows(tuple(batch.arrays()), order.rows, out=tuple(rows))
    return packed


@prepared
def sum_ranks(
    y: Array, rows: Array, layer: MoE | None = None, batch: Any = None, x: Any = None, *, out: Array
) -> Array:
    """Add up what the ranks sent back for each token, in rank order.

    With a `layer`, go on to its output for the tokens `x` and their `Batch`. One rank does this for
    each token, so shared and identity experts count once, and a norm sees the whole sum.
    """
    if layer is None:
        return backend(y).combine(y, rows, None, out)
    inputs, ids, weights = batch
    identity = (inputs, ids, weights, layer._identity_ids) if layer.identity_experts else None

    def add_up(total: Array, addend: Addend | None, shared: SharedExpert | None) -> Array:
        if shared is not None:
            shared.run()
        return backend(y).combine(y, rows, None, total, addend, identity)

    if (gate := layer._gate(x)) is not None:
        fill_gate(gate)
    layer._finish(add_up, x, (ids, weights), gate, out)
    return out
