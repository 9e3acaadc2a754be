"""`dispatch` and `combine`, by row numbers that the caller holds in place of a `Plan`."""

from typing import Any

from ... import FP8_TENSOR, Groups, Plan, QArray, combine, dispatch
from ...base.dtypes import FLOATS, FP32, INDICES, INT32, UINT8
from ...packing import contiguous
from ...verbs.dispatch import copy_rows
from ..core.dlpack import Array, namespace
from . import checks
from .arguments import bits, filling, flat_rows


def row_numbers(index: Array, count: int, is_used: Array | bool = True) -> Array:
    """`index` in int32, with -1 where it is unused or names none of `count` rows."""
    return namespace(index).where((index >= 0) & (index < count) & is_used, index, -1).astype(INT32)


def slot_rows(index: Any, ids: Any, k: Any, tokens: int, count: int, skip: Any = None) -> Array:
    """The `row_numbers`, `[tokens, k]`, in an `index` that may be flat.

    A slot is unused if its id is `skip` or, where there is no such id, negative.
    """
    index = flat_rows("src2dst", index, INDICES, checks.integer("topk", k, 1), tokens)
    ids = flat_rows("topk_ids", ids, INDICES, k, tokens)
    return row_numbers(index, count, ids >= 0 if skip is None else ids != skip)


def scatter(x: Array, rows: Array, out: Array) -> None:
    """`out[rows[t, j]] = x[t]`, bit for bit, for the `row_numbers` of `out`."""
    if x.size and out.size:
        with filling(out) as target:
            dispatch(_as_codes(x), _plan(rows, len(out)), out=_as_codes(target))


def gather(x: Array, rows: Array, out: Array) -> None:
    """`out[r] = x[rows[r]]`, bit for bit, for the `row_numbers` of `x`. Rows have one width."""
    if x.size and out.size:
        own = row_numbers(namespace(x).arange(len(out)), len(out), rows >= 0)
        with filling(out) as target:
            copy_rows((_as_bytes(x),), own[:, None], rows, out=(_as_bytes(target),))


def weighted_sum(y: Array, rows: Array, weights: Any, out: Array) -> None:
    """`out[t]` is the sum of `weights[t, j] * y[rows[t, j]]`, for the `row_numbers` of `y`."""
    weights = flat_rows("topk_weights", weights, FLOATS, rows.shape[1], len(rows))
    with filling(out) as target:
        combine(y, _plan(rows, len(y)), weights, out=target)


def _plan(rows: Array, count: int) -> Plan:
    """`dispatch` and `combine` read only the rows of a plan, and the number of its slots."""
    unread = namespace(rows).empty(count + 1, INT32)
    return Plan(Groups(unread[:1], unread[:1]), rows, unread[:count], unread[:1])


def _as_bytes(x: Array) -> Array:
    return contiguous(bits(x)).ravel().view(UINT8).reshape(len(x), -1)


def _as_codes(x: Array) -> QArray:
    """Rows of any type, in the form in which `dispatch` moves bytes."""
    return QArray(_as_bytes(x), namespace(x).empty((1, 1), FP32), FP8_TENSOR)
