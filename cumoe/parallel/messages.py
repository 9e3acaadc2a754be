"""Tokens as rows sorted by rank, in the form in which they travel.

Ranks play the part of experts: `plan` sorts the tokens, and `dispatch` copies them.
"""

from dataclasses import replace
from typing import NamedTuple

from ..experts import Experts
from ..formats import has_outer_scale, static_keyword
from ..groups import Plan
from ..interop import dlpack
from ..interop.dlpack import Array
from ..qarray import Operand, QArray
from ..verbs import quantize
from ..verbs.boundary import twins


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
    if format is None:
        return x
    if has_outer_scale(format):
        independent = format.block[0] == 1 and static is not None
    else:
        independent = format.block[0] == 1 or (format.block[0] is None and static is not None)
    if not independent:
        return x
    static = dlpack.view(static).reshape(()) if dlpack.is_array(static) else static
    return quantize(x, format, **{static_keyword(format): static})  # type: ignore[arg-type]


def plan_ranks(ids: Array, holds: Array, capacity: int | None) -> Plan:
    """A row for each token and each rank that holds one of its experts. `rows` is `[T, ranks]`."""
    machine = twins(ids)
    order: Plan = machine.plan(machine.destinations(ids, holds), holds.shape[1], capacity=capacity)
    return order


def pack(batch: Batch, order: Plan, rows: int) -> Batch:
    """The rows of a compact plan, of which the first `rows` are live."""
    live = replace(order, slots=order.slots[:rows])
    return batch.with_arrays([twins(x).dispatch(x, live) for x in batch.arrays()])


def pack_padded(batch: Batch, order: Plan) -> Batch:
    """The rows of a plan with a capacity. Dead rows name no expert.

    Unquantized ones are zeros too, since the rank that gets them may seek a scale for all rows.
    """
    xp = dlpack.namespace(batch.ids)

    def padded(x: Array) -> Array:
        rows = xp.empty((len(order.slots), x.shape[1]), x.dtype)
        if x is batch.ids:
            rows.fill(-1)
        elif x is batch.x:
            rows.view("uint8").fill(0)
        return twins(x).dispatch(x, order, out=rows)

    return batch.with_arrays([padded(x) for x in batch.arrays()])
