"""One rank's slice of each expert's width, for tensor parallelism. All of it is in NumPy."""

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
    blocks = index // block_shape(w.format, w.shape)[0]
    scale, zero = map_arrays(lambda x: x[blocks], (w.scale, w.zero))
    return replace(
        w,
        data=w.data[index],
        scale=scale,
        format=replace(w.format, block=(1, w.format.block[1])),
        zero=zero,
        outer_scale=map_arrays(lambda x: np.broadcast_to(x, (len(w), 1))[index], w.outer_scale),
    )
