"""What a launch needs of CuPy and torch, asked of them directly.

A DLPack view and a `Scope` each cost more than a launch does.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from . import dlpack
from .captures import cupy_allocations
from .dlpack import Array

Shape = tuple[int, ...]

Layout = tuple[int, np.dtype[Any], Shape, Shape, int]
"""The index of a GPU, a dtype, a shape, strides, and the bytes in a unit of those strides."""


class Framework(NamedTuple):
    """
    Attributes:
        locate: A tensor's address and layout, or None unless it is a plain one on a GPU.
        address: That of a tensor's first element.
        stream: The current stream of a GPU.
        allocate: New tensors of some shapes and types, on a GPU that is the current one.
    """

    locate: Callable[[Array], tuple[int, Layout] | None]
    address: Callable[[Array], int]
    stream: Callable[[int], int]
    allocate: Callable[[Sequence[tuple[Shape, np.dtype[Any]]], int], list[Array]]


def _cupy_allocate(layouts: Sequence[tuple[Shape, np.dtype[Any]]], device: int) -> list[Array]:
    with cupy_allocations():
        return [sys.modules["cupy"].ndarray(shape, dtype) for shape, dtype in layouts]


CUPY = Framework(
    lambda x: (x.data.ptr, (x.data.device_id, x.dtype, x.shape, x.strides, 1)),
    lambda x: x.data.ptr,
    lambda device: sys.modules["cupy"].cuda.get_current_stream().ptr,
    _cupy_allocate,
)


def _torch_locate(x: Array) -> tuple[int, Layout] | None:
    if not x.is_cuda or dlpack.torch_fault(x) or (dtype := _numpy_dtype(x.dtype)) is None:
        return None
    return x.data_ptr(), (x.get_device(), dtype, x.shape, x.stride(), dtype.itemsize)


@cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    try:
        return dlpack.view(sys.modules["torch"].empty(0, dtype=dtype, device="cpu")).dtype  # type: ignore[no-any-return]
    except dlpack.Unreadable:
        return None


@cache
def _torch_empty(dtype: np.dtype[Any], device: int) -> dict[str, Any]:
    torch = sys.modules["torch"]
    return {"dtype": getattr(torch, dtype.name), "device": torch.device("cuda", device)}


def _torch_allocate(layouts: Sequence[tuple[Shape, np.dtype[Any]]], device: int) -> list[Array]:
    empty = sys.modules["torch"].empty
    return [empty(shape, **_torch_empty(dtype, device)) for shape, dtype in layouts]


TORCH = Framework(
    _torch_locate,
    lambda x: x.data_ptr(),
    # Triton's launcher asks in this way too: `current_stream` takes microseconds.
    lambda device: sys.modules["torch"]._C._cuda_getCurrentRawStream(device),
    _torch_allocate,
)

FRAMEWORKS: dict[str | None, Framework] = {"cupy": CUPY, "torch": TORCH}
"""By the names that `dlpack.framework` gives."""
