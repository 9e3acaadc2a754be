"""What a launch needs of CuPy and torch, asked of them directly.

A DLPack view and a `Scope` each cost more than a launch does.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from .dlpack import Array

ALIGNMENT = 256
"""A new tensor starts on a multiple of this many bytes."""


class Framework(ABC):
    @abstractmethod
    def address(self, x: Array) -> int:
        """That of the first element."""

    @abstractmethod
    def layout(self, x: Array) -> Hashable | None:
        """The device, type, shape and strides of a tensor, if it is a plain one on a GPU."""

    @abstractmethod
    def stream(self, device: int) -> int | None:
        """The current stream, or None if allocating for it takes a `Scope`."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any]:
        """A function that allocates such a tensor, to call while `device` is the current one."""


class _Cupy(Framework):
    def address(self, x: Array) -> int:
        address: int = x.data.ptr
        return address

    def layout(self, x: Array) -> Hashable:
        return x.data.device_id, x.dtype, x.shape, x.strides

    def stream(self, device: int) -> int | None:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return None if stream.ptr and stream.is_capturing() else stream.ptr

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any]:
        return partial(sys.modules["cupy"].ndarray, shape, dtype)


class _Torch(Framework):
    def address(self, x: Array) -> int:
        address: int = x.data_ptr()
        return address

    def layout(self, x: Array) -> Hashable | None:
        if not x.is_cuda or x.is_neg():
            return None
        return x.get_device(), x.dtype, x.shape, x.stride()

    def stream(self, device: int) -> int:
        # Triton's launcher asks in this way too: `current_stream` takes microseconds.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        place = torch.device("cuda", device)
        return partial(torch.empty, shape, dtype=getattr(torch, dtype.name), device=place)


FRAMEWORKS: dict[str | None, Framework] = {"cupy": _Cupy(), "torch": _Torch()}
"""By the names that `dlpack.framework` gives."""
