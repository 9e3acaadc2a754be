"""`plan`, `dispatch` and `combine`, and the check of ids that they leave out."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..base import checks
from ..base.dtypes import INDICES
from ..base.limits import MAX_EXPERTS, check_matrices, check_rows
from ..groups import Plan, row_bound
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, check_operand
from .boundary import twins, verb
from .outputs import check_out, check_quantized_out, result_type


@verb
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
    check_rows("plan", max(ids.size, row_bound(ids.size, num_experts, align, capacity)))
    order: Plan = twins(ids).plan(
        ids,
        num_experts,
        expert_offset=expert_offset,
        expert_map=expert_map,
        align=align,
        capacity=capacity,
    )
    return order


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


@verb
def dispatch(x: Operand, plan: Plan, *, out: Operand | None = None) -> Operand:
    """Each row's token, `[R, H]`, in the type or format of `x`. Dead rows are not written.

    Args:
        x: `[T, H]`: an array, or a `QArray` whose blocks are one row high or span all rows. It
            may have one outer scale, but no zero points and no act-order.
        plan: From `plan`, for the same tokens.
        out: An array or a `QArray` to fill.
    """
    checks.instance("dispatch", "plan", plan, Plan)
    check_operand("dispatch", "x", x, T=len(plan.rows), H=None)
    shape = len(plan.slots), x.shape[1]
    check_matrices("dispatch", "the result", shape)
    _check_indices("dispatch", "plan.rows", plan.rows, len(plan.slots))
    if not isinstance(x, QArray):
        check_out("dispatch", out, shape, x.dtype)
    elif x.format.block[0] not in (1, None):
        raise ValueError(
            f"dispatch: x is in {x.format}, whose rows share scales and cannot be reordered; "
            "use blocks that are one row high or span all rows"
        )
    elif any(part is not None for part in (x.zero, x.group_index, x.order, x.tiled)) or (
        x.outer_scale is not None and x.outer_scale.size != 1
    ):
        raise ValueError(
            "dispatch: x is packed, or has zero points, act-order or several outer scales, which "
            "are for weights; quantize tokens with cumoe.quantize"
        )
    else:
        check_quantized_out("dispatch", out, shape, x.format, like=x)
    return twins(x).dispatch(x, plan, out=out)


@verb
def combine(
    y: Array,
    plan: Plan,
    weights: Array,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The weighted sum of each token's rows, `[T, H]`, taken in float32 and in slot order.

    Args:
        y: `[R, H]`, in plan order.
        plan: From `plan`.
        weights: `[T, k]`. Those of skipped slots are not used.
        dtype: BF16, FP16 or float32. By default that of `out`, or else of `y`.
        out: An array to fill.
    """
    checks.instance("combine", "plan", plan, Plan)
    tokens, k = plan.rows.shape
    checks.array("combine", "y", y, R=len(plan.slots), H=None)
    checks.array("combine", "weights", weights, T=tokens, k=k)
    check_matrices("combine", "y", y.shape)
    _check_indices("combine", "plan.rows", plan.rows, len(y))
    dtype = result_type("combine", y, (tokens, y.shape[1]), dtype, out)
    return twins(y).combine(y, plan, weights, dtype=dtype, out=out)


def _check_indices(call: str, name: str, indices: Array, count: int) -> None:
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
