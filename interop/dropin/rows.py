"""`dispatch` and `combine`, by row numbers that the caller holds in place of a `Plan`."""

from ...formats import FP8_TENSOR, FP32, INT32, UINT8
from ...groups import Groups, Plan
from ...packing import contiguous
from ...qarray import QArray
from ...verbs import combine, dispatch
from ..dlpack import Array, namespace
from .arguments import bits, filling


def row_numbers(index: Array, count: int, is_used: Array | bool = True) -> Array:
    """`index` in int32, with -1 where it is unused or names none of `count` rows."""
    return namespace(index).where((index >= 0) & (index < count) & is_used, index, -1).astype(INT32)


def scatter(x: Array, rows: Array, out: Array) -> None:
    """`out[rows[t, j]] = x[t]`, bit for bit, for the `row_numbers` of `out`."""
    xp = namespace(x)
    slots = xp.full(len(out) + 1, -1, INT32)  # the spare last entry takes the slots with no row
    slots[rows.ravel()] = xp.arange(rows.size, dtype=INT32)
    _copy_rows(x, _plan(rows, slots[:-1]), out)


def gather(x: Array, rows: Array, out: Array) -> None:
    """`out[r] = x[rows[r]]`, bit for bit, for the `row_numbers` of `x`."""
    _copy_rows(x, _plan(namespace(x).empty((len(x), 1), INT32), rows), out)


def weighted_sum(y: Array, rows: Array, weights: Array, out: Array) -> None:
    """`out[t]` is the sum of `weights[t, j] * y[rows[t, j]]`, for the `row_numbers` of `y`."""
    with filling(out) as target:
        combine(y, _plan(rows, namespace(y).empty(len(y), INT32)), weights, out=target)


def _plan(rows: Array, slots: Array) -> Plan:
    """`dispatch` reads only the slots of a plan, and `combine` only its rows."""
    unread = namespace(rows).empty(1, INT32)
    return Plan(Groups(unread, unread), rows, slots, unread)


def _copy_rows(x: Array, plan: Plan, out: Array) -> None:
    if x.size and out.size:
        with filling(out) as target:
            dispatch(_as_codes(x), plan, out=_as_codes(target))


def _as_codes(x: Array) -> QArray:
    """Rows of any type, in the form in which `dispatch` moves bytes."""
    data = contiguous(bits(x)).ravel().view(UINT8).reshape(len(x), -1)
    return QArray(data, namespace(x).empty((1, 1), FP32), FP8_TENSOR)
