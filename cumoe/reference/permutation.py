"""`plan`, `dispatch` and `combine`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from ..base.dtypes import FP32, INT32
from ..groups import Groups, Plan, row_bound
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray
from .rows import result


def plan(
    ids: Array,
    num_experts: int,
    *,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    align: int = 1,
    capacity: int | None = None,
) -> Plan:
    """See `cumoe.plan`."""
    local = ids.ravel().astype(np.int64) - expert_offset
    if expert_map is not None:
        known = (local >= 0) & (local < len(expert_map))
        local = np.append(expert_map, -1)[np.where(known, local, -1)]
    members = [np.flatnonzero(local == expert) for expert in range(num_experts)]
    wanted = np.array([len(own) for own in members], INT32)
    if capacity is None:
        counts, sizes = wanted, -(-wanted // align) * align
    else:
        counts, sizes = np.minimum(wanted, capacity), np.full(num_experts, capacity)
    starts = (np.cumsum(sizes) - sizes).astype(INT32)

    rows = np.full(ids.size, -1, INT32)
    slots = np.full(row_bound(ids.size, num_experts, align, capacity), -1, INT32)
    for own, start, count in zip(members, starts, counts, strict=True):
        rows[own[:count]] = np.arange(start, start + count)
        slots[start : start + count] = own[:count]
    return Plan(Groups(starts, counts, len(slots)), rows.reshape(ids.shape), slots, wanted - counts)


def dispatch(x: Operand, plan: Plan, *, out: Operand | None = None) -> Operand:
    """See `cumoe.dispatch`."""
    if isinstance(x, QArray):
        data = dispatch(x.data, plan, out=None if out is None else out.data)
        if x.format.block[0] is None:
            scale = result(x.scale, x.scale.dtype, None if out is None else out.scale)
        else:
            scale = dispatch(x.scale, plan, out=None if out is None else out.scale)
        if (outer := x.outer_scale) is not None:
            outer = result(outer, outer.dtype, None if out is None else out.outer_scale)
        return QArray(data, scale, x.format, outer_scale=outer) if out is None else out
    rows: Array = np.zeros((len(plan.slots), x.shape[1]), x.dtype) if out is None else out
    copy_rows([(x, rows)], plan.rows)
    return rows


def copy_rows(
    pairs: Sequence[tuple[Array, Array]], rows: Array, sources: Array | None = None
) -> None:
    """`out[rows[t, j]] = x[t]` for each pair `(x, out)` of matrices. `out` is contiguous.

    Args:
        rows: `int32 [T, k]`. A row of -1 is skipped.
        sources: Contiguous `int32 [T]`, to copy `x[sources[t]]` in place of `x[t]`.
    """
    tokens = np.nonzero(live := rows >= 0)[0]
    for x, out in pairs:
        out[rows[live]] = x[tokens if sources is None else sources[tokens]]


def combine(
    y: Array,
    plan: Plan,
    weights: Array,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """See `cumoe.combine`."""
    total = np.zeros((len(plan.rows), y.shape[1]), FP32)
    for rows, weight in zip(plan.rows.T, weights.astype(FP32).T, strict=True):
        live = rows >= 0
        total[live] += weight[live, None] * y[rows[live]].astype(FP32)
    return result(total, y.dtype if dtype is None else dtype, out)
