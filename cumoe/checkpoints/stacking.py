"""Gathers experts that are converted one at a time, so that the codes are never held twice."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats import FP32, INT8, INT32, UINT8, ZEROS, block_shape
from ..qarray import Operand, QArray
from .linear import Linear


def stack_experts(linear: Linear, convert: Callable[[Linear], Sequence[QArray]]) -> list[QArray]:
    """`convert` gives one expert's matrices, each [N, K]. Returns each of them as [E, N, K]."""
    stacks: list[_Stack] = []
    for expert in linear:
        matrices = convert(expert)
        stacks = stacks or [_Stack(len(linear), matrix) for matrix in matrices]
        for stack, matrix in zip(stacks, matrices, strict=True):
            stack.append(matrix)
    return [stack.result() for stack in stacks]


def stack(matrices: Sequence[Any]) -> Operand:
    """`np.stack`, of arrays or of `QArray`s."""
    if not isinstance(matrices[0], QArray):
        return np.stack(matrices)
    stacked = _Stack(len(matrices), matrices[0])
    for matrix in matrices:
        stacked.append(matrix)
    return stacked.result()


class _Stack:
    """Room for `count` matrices with the shape and the format of `like`."""

    def __init__(self, count: int, like: QArray) -> None:
        self._format, self._shape = like.format, like.shape
        self._data = np.empty((count, *like.data.shape), UINT8)
        self._parts: dict[str, list[Any]] = {
            name: [] for name in ("scale", "zero", "outer_scale", "group_index", "order")
        }

    def append(self, matrix: QArray) -> None:
        self._data[len(self._parts["scale"])] = matrix.data
        for name, parts in self._parts.items():
            parts.append(getattr(matrix, name))

    def result(self) -> QArray:
        parts, format = self._parts, self._format
        integer = UINT8 if format.element == "int4" else INT8
        zero = np.full(parts["scale"][0].shape, ZEROS.get(format.element, 0), integer)
        in_order = np.arange(self._shape[1], dtype=INT32) // block_shape(format, self._shape)[1]
        outer_scales = [s if s is None else np.atleast_2d(s) for s in parts["outer_scale"]]
        return QArray(
            self._data,
            _stacked(parts["scale"]),
            format,
            zero=_stacked(parts["zero"], zero),
            outer_scale=_stacked(outer_scales),
            group_index=_stacked(parts["group_index"], in_order),
            order=_stacked(parts["order"]),
        )


def _stacked(parts: list[Any], default: NDArray[Any] | None = None) -> NDArray[Any] | None:
    """None if no expert has this part. If only some have, the others get its default."""
    if all(part is None for part in parts):
        return None
    parts = [default if part is None else part for part in parts]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(FP32) for part in parts]
    return np.stack(parts)
