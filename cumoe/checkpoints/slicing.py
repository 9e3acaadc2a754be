"""One rank's slice of each expert's width, for tensor parallelism. All of it is in NumPy."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..formats import block_shape
from ..interop.dlpack import Array
from ..qarray import Operand, QArray, sorted_by_group
from ..shares import Share, columns_of
from ..values import map_arrays
from .stacking import stack


def slice_experts(
    experts: Iterable[Sequence[Operand | None]], biases: Iterable[Array | None], share: Share
) -> tuple[list[Operand | None], list[Array | None]]:
    """The share's slices of gate, up and down, stacked over the experts, and of their biases.

    Args:
        experts: Each one's gate, up and down, `[N, K]`. Only one is held whole at a time.
        biases: Those of gate, up and down, `[E, N]`. The first slice alone keeps the last.
    """
    slices = (map_arrays(np.copy, _slice_expert(share, *matrices)) for matrices in experts)
    *weights, units = (None if own[0] is None else stack(own) for own in zip(*slices, strict=True))
    gate_bias, up_bias, down_bias = biases
    firsts = map_arrays(lambda bias: np.take_along_axis(bias, units, 1), (gate_bias, up_bias))  # type: ignore[arg-type]
    return weights, [*firsts, None if share.rank % share.tensor_parallel else down_bias]


def _slice_expert(share: Share, gate: Any, up: Any, down: Any) -> tuple[Any, ...]:
    """Slices of the three, and the hidden units that they hold.

    Under act-order, a run of down's columns would have a piece of every group. The order of hidden
    units is free, so they are sorted by group first, in gate and up too.
    """
    own = columns_of(share, width := down.shape[1])
    if share.tensor_parallel > 1 and isinstance(down, QArray):
        down = sorted_by_group(down)
        if down.order is not None:
            units = down.order[own]
            return _rows(gate, units), _rows(up, units), replace(down, order=None)[:, own], units
    return None if gate is None else gate[own], up[own], down[:, own], np.arange(width)[own]


def _rows(w: Operand | None, index: Array) -> Operand | None:
    """`w[index]`, in which each row of a `QArray` has its own copy of its scales."""
    if not isinstance(w, QArray):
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
