"""Sorting the ids: `plan` by expert, and `destinations` by rank."""

import numpy as np

from ..base.dtypes import INT32
from ..groups import Plan
from ..interop.core.dlpack import Array


def plan(
    ids: Array,
    out: Plan,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    align: int = 1,
    capacity: int | None = None,
) -> Plan:
    """See `cumoe.plan`."""
    num_experts = len(out.groups)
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
    starts = np.cumsum(sizes) - sizes

    out.groups.starts[...], out.groups.counts[...] = starts, counts
    out.rows[...], out.slots[...], out.overflow[...] = -1, -1, wanted - counts
    for own, start, count in zip(members, starts, counts, strict=True):
        out.rows.flat[own[:count]] = np.arange(start, start + count)
        out.slots[start : start + count] = own[:count]
    return out


def destinations(ids: Array, holds: Array, width: int) -> Array:
    """`int32 [T, width]`: the ranks that hold one of a token's experts, ascending, and then -1.

    Args:
        ids: `int32 [T, k]`, each from 0 to `E - 1`, or -1 for no expert.
        holds: `bool [E, ranks]`.
        width: The most ranks that one token can have.
    """
    held = (holds[ids] & (ids >= 0)[..., None]).any(1)
    first = np.argsort(~held, stable=True)[:, :width]
    return np.where(np.take_along_axis(held, first, 1), first, -1).astype(INT32)
