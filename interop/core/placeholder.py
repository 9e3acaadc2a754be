"""An array with no memory, which stands for any array of its layout while a call is prepared."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np


class Flags(NamedTuple):
    c_contiguous: bool
    writeable: bool = True


@dataclass(frozen=True, eq=False, slots=True)
class Placeholder:
    """It has NumPy's names for a layout, and gives views of itself, but has no values.

    Attributes:
        address: Where its first element would be: see `cumoe.runtime.builder.Builder`.
        strides: In bytes.
        device: The index of a GPU.
    """

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    device: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def flags(self) -> Flags:
        axes = zip(self.shape, self.strides, c_strides(self.shape, self.dtype), strict=True)
        return Flags(not self.size or all(n == 1 or own == dense for n, own, dense in axes))

    def __repr__(self) -> str:
        return f"an array, {self.dtype} {list(self.shape)}"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Self:
        """Index the leading axes by integers, and by slices with a step of 1."""
        address, axes = self.address, list(zip(self.shape, self.strides, strict=True))
        for axis, part in reversed([*enumerate(index if isinstance(index, tuple) else (index,))]):
            size, stride = axes[axis]
            taken = range(size)[part]
            address += stride * (taken if isinstance(taken, int) else taken.start)
            axes[axis : axis + 1] = [] if isinstance(taken, int) else [(len(taken), stride)]
        shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
        return replace(self, address=address, shape=shape, strides=strides)

    def reshape(self, shape: tuple[int, ...]) -> Self:
        """A contiguous array in another shape."""
        return replace(self, shape=shape, strides=c_strides(shape, self.dtype))

    def merged(self, kept: int) -> Self | None:
        """With one axis in place of all but the last `kept`. None if the strides forbid it."""
        count, step = 1, 0
        for size, stride in zip(self.shape[::-1][kept:], self.strides[::-1][kept:], strict=True):
            if count == 1:
                step = stride
            elif size > 1 and stride != count * step and self.size:
                return None
            count *= size
        shape, strides = (count, *self.shape[-kept:]), (step, *self.strides[-kept:])
        return replace(self, shape=shape, strides=strides)

    def swapaxes(self, a: int, b: int) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        for sides in (shape, strides):
            sides[a], sides[b] = sides[b], sides[a]
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * len(shape), *own)[self.ndim :])


def c_strides(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Those of a contiguous array."""
    sides = [max(side, 1) for side in shape]
    return tuple(dtype.itemsize * math.prod(sides[axis + 1 :]) for axis in range(len(shape)))
