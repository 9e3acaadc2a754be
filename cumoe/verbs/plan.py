"""`plan`, and the check of ids that it leaves out."""

from typing import Any

import numpy as np

from ..base import checks
from ..base.dtypes import INDICES
from ..base.limits import MAX_EXPERTS
from ..groups import Plan, empty_plan
from ..interop.core.dlpack import Array
from .boundary import backend, prepared, verb


@prepared
def plan(
    ids: Array,
    num_experts: int,
    *,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    align: int = 1,
    capacity: int | None = None,
) -> Plan:
    """The stable sort of slots by expert. A slot whose expert is not local is skipped.

    The number of rows, `R`, follows from the shapes alone: it holds any routing.

    Args:
        ids: `[T, k]`, in int32 or int64.
        num_experts: The local experts, `E`.
        expert_offset: The id of local expert 0.
        expert_map: In place of an offset, each id's local expert, or -1.
        align: Start each expert's rows at a multiple of this: the padded layout.
        capacity: Give each expert exactly this many rows: the masked layout. Its later slots are
            dropped, and counted in `plan.overflow`.
    """
    checks.array("plan", "ids", ids, INDICES, T=None, k=None)
    checks.integer("plan", "k, the width of ids,", ids.shape[1], 1)
    num_experts = checks.integer("plan", "num_experts", num_experts, 1, MAX_EXPERTS)
    expert_offset = check_placement("plan", expert_offset, expert_map)
    align = checks.integer("plan", "align", align, 1)
    if capacity is not None:
        capacity = checks.integer("plan", "capacity", capacity, 1)
        if align != 1:
            raise ValueError("plan: give align or capacity, not both; capacity sets the spacing")
    out = empty_plan(ids, num_experts, backend(ids).empty, align, capacity)
    return backend(ids).plan(ids, out, expert_offset, expert_map, align, capacity)


@verb
def check_ids(ids: Array, num_experts: int) -> None:
    """Raise if an id is no expert's. `plan` and `moe` skip such a slot without a word.

    On a GPU this waits for the ids, so a CUDA graph cannot capture it.

    Args:
        ids: `[T, k]`, in int32 or int64.
        num_experts: The experts of the whole model, not only the local ones.
    """
    checks.array("check_ids", "ids", ids, INDICES, T=None, k=None)
    num_experts = checks.integer("check_ids", "num_experts", num_experts, 1)
    wrong = ((ids < 0) | (ids >= num_experts)).ravel()
    if count := int(wrong.sum()):
        token, choice = divmod(int(wrong.argmax()), ids.shape[1])
        raise ValueError(
            f"check_ids: ids[{token}, {choice}] is {int(ids[token, choice])}, but must be from 0 "
            f"to {num_experts - 1}; ids out of range: {count} of {ids.size}"
        )


def check_indices(call: str, name: str, indices: Array, count: int) -> None:
    """Only on the CPU, where that does not wait for a device."""
    if isinstance(indices, np.ndarray) and (largest := indices.max(initial=-1)) >= count:
        raise ValueError(
            f"{call}: {name} has {largest}, but must be below {count}; make plans with cumoe.plan"
        )


def check_placement(call: str, expert_offset: Any, expert_map: Any) -> int:
    """Check how ids become local experts. Returns the offset."""
    offset = checks.integer(call, "expert_offset", expert_offset, 0)
    if expert_map is not None:
        checks.array(call, "expert_map", expert_map, INDICES, ids=None)
        if offset:
            raise ValueError(f"{call}: give expert_offset or expert_map, not both")
    return offset
