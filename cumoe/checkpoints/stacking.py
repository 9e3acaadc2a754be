"""Gathers experts that are read one at a time, so that the codes are never held twice.

A stack for a GPU is made there. The host then reuses the memory of one expert, which is much
faster than touching a whole layer's for the first time.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.dtypes import FP32, INT32
from ..base.values import check_device, move
from ..formats import block_shape, scale_shape
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..qarray import QArray

PARTS = ("scale", "zero", "outer_scale", "group_index", "order")


def stack_experts(count: int, experts: Iterable[Sequence[Any]], device: str = "cpu") -> list[Any]:
    """Each of `count` experts gives its arrays, `QArray`s or Nones. Returns their stacks."""
    stacks: list[Any] = []
    for expert, parts in enumerate(experts):
        stacks = stacks or [_room(count, part, device) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            if stack is not None:
                stack[expert] = part
    return [None if stack is None else stack.result() for stack in stacks]


def _room(count: int, like: Any, device: str) -> Any:
    if isinstance(like, QArray):
        return _QuantizedStack(count, like, device)
    return None if like is None else _Stack(count, like, device)


class _Stack:
    """Room on a device for `count` NumPy arrays with the shape and the type of `like`."""

    def __init__(self, count: int, like: NDArray[Any], device: str) -> None:
        shape, self._gpu = (count, *like.shape), check_device(device)
        self._array: Array
        if self._gpu is None:
            self._array = np.empty(shape, like.dtype)
        else:
            cupy = dlpack.import_cupy()
            with cupy.cuda.Device(self._gpu):
                self._array = cupy.empty(shape, like.dtype)

    def __setitem__(self, expert: int, part: NDArray[Any]) -> None:
        if self._gpu is None:
            self._array[expert] = part
            return
        cuda = dlpack.import_cupy().cuda
        part = np.ascontiguousarray(part, self._array.dtype)
        with cuda.Device(self._gpu):
            self._array[expert].set(part)
            cuda.get_current_stream().synchronize()  # before `part` is freed

    def result(self) -> Array:
        return self._array


class _QuantizedStack:
    """The same for `QArray`s. Only their codes are large, so the other parts are joined last."""

    def __init__(self, count: int, like: QArray, device: str) -> None:
        self._format, self._shape, self._device = like.format, like.shape, device
        self._codes = _Stack(count, like.data, device)
        self._parts: dict[str, list[Any]] = {name: [None] * count for name in PARTS}

    def __setitem__(self, expert: int, matrix: QArray) -> None:
        self._codes[expert] = matrix.data
        for name, parts in self._parts.items():
            parts[expert] = getattr(matrix, name)

    def result(self) -> QArray:
        format, shape = self._format, self._shape
        zero = np.full(scale_shape(format, shape), format.code.zero or 0, format.code.zero_dtype)
        in_order = np.arange(shape[1], dtype=INT32) // block_shape(format, shape)[1]
        defaults = {"zero": zero, "group_index": in_order}
        parts = {
            name: move(self._stacked(name, defaults.get(name)), self._device) for name in PARTS
        }
        return QArray(self._codes.result(), format=format, **parts)

    def _stacked(self, name: str, default: NDArray[Any] | None) -> NDArray[Any] | None:
        """None if no expert has this part. If only some have, the others get its default."""
        parts = self._parts[name]
        if all(part is None for part in parts):
            return None
        parts = [default if part is None else part for part in parts]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(FP32) for part in parts]
        return np.stack([np.atleast_2d(part) for part in parts] if name == "outer_scale" else parts)
