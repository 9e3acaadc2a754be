"""Gathers experts that are converted one at a time, so that the codes are never held twice."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.dtypes import FP32, INT8, INT32, UINT8
from ..formats import ZEROS, block_shape
from ..qarray import QArray


def stack_experts(count: int, experts: Iterable[Sequence[Any]]) -> list[Any]:
    """Each of `count` experts gives its arrays, `QArray`s or Nones. Returns their stacks."""
    stacks: list[Any] = []
    for expert, parts in enumerate(experts):
        stacks = stacks or [_room(count, part) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            if stack is not None:
                stack[expert] = part
    return [stack.result() if isinstance(stack, _Stack) else stack for stack in stacks]


def _room(count: int, like: Any) -> Any:
    if isinstance(like, QArray):
        return _Stack(count, like)
    return None if like is None else np.empty((count, *like.shape), like.dtype)


class _Stack:
    """Room for `count` matrices with the shape and the format of `like`."""

    def __init__(self, count: int, like: QArray) -> None:
        self._format, self._shape = like.format, like.shape
        self._data = np.empty((count, *like.data.shape), UINT8)
        self._parts: dict[str, list[Any]] = {
            name: [None] * count
            for name in ("scale", "zero", "outer_scale", "group_index", "order")
        }

    def __setitem__(self, expert: int, matrix: QArray) -> None:
        self._data[expert] = matrix.data
        for name, parts in self._parts.items():
            parts[expert] = getattr(matrix, name)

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
