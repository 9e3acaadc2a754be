"""`dispatch` and `combine`, by row numbers that the caller holds in place of a `Plan`."""

from typing import Any

from ... import Groups, Plan, combine
from ...base.dtypes import FLOATS, INDICES, INT32, UINT8
from ...base.limits import check_rows
from ...layouts import checks
from ...packing.rows import contiguous
from ...verbs.dispatch import copy_rows
from ..core.dlpack import Array, bits, namespace
from .arguments import filling, flat_rows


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


def scatter(x: Array, rows: Array, out: Array, sources: Array | None = None) -> None:
    """`out[rows[t, j]] = x[t]`, or `x[sources[t]]`, bit for bit, for the `row_numbers` of `out`."""
    check_rows("dispatch", len(out))
    if x.size and out.size:
        with filling(out) as target:
            copy_rows((_as_bytes(x),), rows, sources, out=(_as_bytes(target),))


def weighted_sum(y: Array, rows: Array, weights: Any, out: Array) -> None:
    """`out[t]` is the sum of `weights[t, j] * y[rows[t, j]]`, for the `row_numbers` of `y`."""
    weights = flat_rows("topk_weights", weights, FLOATS, rows.shape[1], len(rows))
    unread = namespace(rows).empty(len(y) + 1, INT32)  # Of a plan, `combine` reads only the rows.
    plan = Plan(Groups(unread[:1], unread[:1]), rows, unread[:-1], unread[:1])
    with filling(out) as target:
        combine(y, plan, weights, out=target)


def _as_bytes(x: Array) -> Array:
    return contiguous(bits(x)).ravel().view(UINT8).reshape(len(x), -1)
