"""Which rows belong to which expert. These values stay on the device that made them."""

from dataclasses import dataclass
from typing import Any

from .base import checks
from .base.display import Facts, Summarized
from .base.dtypes import INT32
from .base.limits import MAX_EXPERTS, MAX_ROWS, check_rows
from .base.values import Value, first_array, footprint
from .interop.core.dlpack import Array
from .qarray import Allocator


@dataclass(frozen=True, eq=False)
class Groups(Value):
    """Expert `e` owns the rows from `starts[e]` to `starts[e] + counts[e]`.

    Both are `int32 [E]`. Each range, even an empty one, starts at or after the end of the last. A
    row in no range is dead: verbs given these groups neither use it nor write it.

    Verbs refuse an array with fewer rows than `num_rows`, which a plan sets to its `R`. Ranges are
    not read on the host, so one that runs past an array's rows is cut short.
    """

    starts: Array
    counts: Array
    num_rows: int = 0

    def __post_init__(self) -> None:
        checks.array("Groups", "starts", self.starts, (INT32,), E=None)
        checks.array("Groups", "counts", self.counts, (INT32,), E=len(self))
        checks.integer("Groups", "the number of groups", len(self), 1, MAX_EXPERTS)
        checks.integer("Groups", "num_rows", self.num_rows, 0, MAX_ROWS)
        first_array(self)

    def __len__(self) -> int:
        return int(self.starts.shape[0])


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Value, Summarized):
    """The stable sort of slots by expert. Slot `t * k + j` is token `t`'s `j`th choice.

    Attributes:
        groups: Each expert's rows.
        rows: `int32 [T, k]`, each slot's row, or -1 if it was skipped.
        slots: `int32 [R]`, each row's slot, or -1 if it is dead.
        overflow: `int32 [E]`, the slots that each expert dropped for want of `capacity`.
    """

    groups: Groups
    rows: Array
    slots: Array
    overflow: Array

    def __post_init__(self) -> None:
        checks.instance("Plan", "groups", self.groups, Groups)
        checks.array("Plan", "rows", self.rows, (INT32,), T=None, k=None)
        checks.array("Plan", "slots", self.slots, (INT32,), R=None)
        checks.array("Plan", "overflow", self.overflow, (INT32,), E=len(self.groups))
        first_array(self)

    def _facts(self) -> Facts:
        (tokens, k), (rows,) = self.rows.shape, self.slots.shape
        return {"T": tokens, "k": k, "E": len(self.groups), "R": rows, **footprint(self)}


def check_groups(call: str, groups: Groups, name: str, x: Any) -> None:
    """Check that `groups` can be those of the rows of `x`."""
    checks.instance(call, "groups", groups, Groups)
    checks.shape(call, f"with groups, {name}", x, R=None, K=None)
    if len(x) < groups.num_rows:
        raise ValueError(
            f"{call}: {name} has {len(x)} rows, but groups are for {groups.num_rows}; "
            "put tokens in plan order with cumoe.dispatch"
        )


def empty_plan(
    ids: Array, experts: int, allocate: Allocator, align: int = 1, capacity: int | None = None
) -> Plan:
    """One whose rows hold any routing of such ids."""
    rows = (ids.size + min(ids.size, experts) * (align - 1)) // align * align
    rows = rows if capacity is None else experts * capacity
    check_rows("plan", max(ids.size, rows))
    starts, counts, overflow = (allocate((experts,), INT32) for _ in range(3))
    groups = Groups(starts, counts, rows)
    return Plan(groups, allocate(ids.shape, INT32), allocate((rows,), INT32), overflow)
