"""Parts of a matrix, such as one rank's slice of each expert's width. All of it is in NumPy."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..base.values import map_arrays
from ..formats import block_shape
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, sorted_by_group
from ..shares import Share, columns_of
from .stacking import stack_experts


def slice_experts(
    count: int,
    experts: Iterable[Iterator[Operand | None]],
    biases: Iterable[Array | None],
    share: Share,
) -> tuple[list[Operand | None], list[Array | None]]:
    """The share's slices of gate, up and down, stacked over the experts, and of their biases.

    Args:
        count: The number of experts.
        experts: Each one's down, gate and up, `[N, K]`. Each is let go before the next is taken.
        biases: Those of gate, up and down, `[E, N]`. The first slice alone keeps the last.
    """
    *weights, units = stack_experts(count, (_slice_expert(share, own) for own in experts))
    gate_bias, up_bias, down_bias = biases
    firsts = map_arrays(lambda bias: np.take_along_axis(bias, units, 1), (gate_bias, up_bias))
    return weights, [*firsts, None if share.rank % share.tensor_parallel else down_bias]


def _slice_expert(share: Share, matrices: Iterator[Any]) -> tuple[Any, ...]:
    """Copies of the slices of gate, up and down, and the hidden units that they hold."""
    down, units = _columns(share, next(matrices))
    gate, up = (map_arrays(np.copy, _rows(next(matrices), units)) for _ in range(2))
    return gate, up, down, np.r_[units]


def _columns(share: Share, down: Any) -> tuple[Operand, slice | Array]:
    """A copy of the share's columns of down, and which they are.

    Under act-order, a run of down's columns would have a piece of every group. The order of hidden
    units is free, so they are sorted by group first, in gate and up too.
    """
    units = own = columns_of(share, down.shape[1])
    if share.tensor_parallel > 1 and isinstance(down, QArray):
        down = sorted_by_group(down)
        if down.order is not None:
            down, units = replace(down, order=None), down.order[own]
    return map_arrays(np.copy, down[:, own]), units


def _rows(w: Operand | None, index: slice | Array) -> Operand | None:
    """`w[index]`. Unless that is a slice, each row of a `QArray` gets a copy of its scales."""
    if isinstance(index, slice) or not isinstance(w, QArray):
        return None if w is None else w[index]
    return _gathered(w, index, block_rows=1)


def take_rows(q: QArray, rows: Array) -> QArray:
    """A copy of `q[rows]`, where `rows` is `[N]` or `[G, N]`.

    Its blocks are the tallest in which rows still share their scales: the GEMM is fastest on those.
    """
    if (height := q.format.block[0]) is None:
        return _gathered(q, rows, None)
    ends = np.nonzero(np.diff(rows // height))[-1] + 1
    return _gathered(q, rows, int(np.gcd.reduce(ends)) or height)


def _gathered(q: QArray, rows: Array, block_rows: int | None) -> QArray:
    """Each run of `block_rows` of the `rows` must lie within one block of `q`."""
    blocks = rows[..., :: block_rows or rows.shape[-1]] // block_shape(q.format, q.shape)[0]
    scale, zero = map_arrays(lambda x: x[blocks], (q.scale, q.zero))
    group_index, order = map_arrays(
        lambda x: np.tile(x, (*rows.shape[:-1], 1)), (q.group_index, q.order)
    )
    return QArray(
        q.data[rows],
        scale,
        replace(q.format, block=(block_rows, q.format.block[1])),
        zero=zero,
        outer_scale=map_arrays(lambda x: np.broadcast_to(x, (len(q), 1))[rows], q.outer_scale),
        group_index=group_index,
        order=order,
    )
