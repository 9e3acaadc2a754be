"""Gathers experts that are read one at a time, so that the codes are never held twice."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.dtypes import FP32, INT32, UINT8
from ..formats import block_shape, scale_shape
from ..qarray import QArray

PARTS = ("scale", "zero", "outer_scale", "group_index", "order")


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
    """Room for the codes of `count` matrices with the shape and the format of `like`."""

    def __init__(self, count: int, like: QArray) -> None:
        self._data = np.empty((count, *like.data.shape), UINT8)
        self._matrices: dict[int, QArray] = {}

    def __setitem__(self, expert: int, matrix: QArray) -> None:
        self._data[expert] = matrix.data
        self._matrices[expert] = replace(matrix, data=self._data[expert])

    def result(self) -> QArray:
        format, shape = self._matrices[0].format, self._matrices[0].shape
        zero = np.full(scale_shape(format, shape), format.code.zero or 0, format.code.zero_dtype)
        in_order = np.arange(shape[1], dtype=INT32) // block_shape(format, shape)[1]
        defaults = {"zero": zero, "group_index": in_order}
        parts = {name: self._stacked(name, defaults.get(name)) for name in PARTS}
        return QArray(self._data, format=format, **parts)

    def _stacked(self, name: str, default: NDArray[Any] | None) -> NDArray[Any] | None:
        """None if no expert has this part. If only some have, the others get its default."""
        parts = [getattr(matrix, name) for matrix in self._matrices.values()]
        if all(part is None for part in parts):
            return None
        parts = [default if part is None else part for part in parts]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(FP32) for part in parts]
        return np.stack([np.atleast_2d(part) for part in parts] if name == "outer_scale" else parts)
