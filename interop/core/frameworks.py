"""What a launch needs of CuPy and torch, asked of them directly.

A DLPack view and a `Scope` each cost more than a launch does.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from . import dlpack
from .captures import cupy_allocations
from .dlpack import Array
from .placeholder import c_strides

Shape = tuple[int, ...]

Layout = tuple[int, np.dtype[Any], Shape, Shape, int]
"""The index of a GPU, a dtype, a shape, strides, and the bytes in a unit of those strides."""


@dataclass(frozen=True, eq=False)
class Framework:
    """
    Attributes:
        locate: A tensor's address and layout, or None unless it is a plain one on a GPU.
        address: That of a tensor's first element.
        stream: The current stream of a GPU.
        allocator: What makes a contiguous tensor of a shape and type, on the current GPU.
    """

    locate: Callable[[Array], tuple[int, Layout] | None]
    address: Callable[[Array], int]
    stream: Callable[[int], int]
    allocator: Callable[[Shape, np.dtype[Any]], Callable[[], Array]]


def _cupy_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    with cupy_allocations():
        return sys.modules["cupy"].ndarray(shape, dtype)


CUPY = Framework(
    lambda x: (x.data.ptr, (x.data.device_id, x.dtype, x.shape, x.strides, 1)),
    lambda x: x.data.ptr,
    lambda device: sys.modules["cupy"].cuda.get_current_stream().ptr,
    lambda shape, dtype: partial(_cupy_empty, shape, dtype),
)


def _torch_locate(x: Array) -> tuple[int, Layout] | None:
    if not x.is_cuda or (dtype := _numpy_dtype(x.dtype)) is None:
        return None
    try:
        address, shape, strides = dlpack.torch_place(x)
    except dlpack.Unreadable:  # which is raised again where the argument's name is known
        return None
    return address, (x.get_device(), dtype, shape, strides, dtype.itemsize)


@cache
def _numpy_dtype(dtype: Any) -> Any:
    try:
        return dlpack.view(sys.modules["torch"].empty(0, dtype=dtype, device="cpu")).dtype
    except dlpack.Unreadable:
        return None


def _torch_allocator(shape: Shape, dtype: np.dtype[Any]) -> Callable[[], Array]:
    torch, strides = sys.modules["torch"], c_strides(shape, np.dtype(np.uint8))
    empty = torch._C._dynamo.guards._empty_strided_cuda
    return partial(empty, shape, strides, getattr(torch, dtype.name))


# The two private functions are those that Inductor's programs call. The public ones take
# microseconds longer.
TORCH = Framework(
    _torch_locate,
    methodcaller("data_ptr"),
    lambda device: sys.modules["torch"]._C._cuda_getCurrentRawStream(device),
    _torch_allocator,
)

FRAMEWORKS: dict[str | None, Framework] = {"cupy": CUPY, "torch": TORCH}
"""By the names that `dlpack.framework` gives."""
