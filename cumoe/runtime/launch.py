"""The one launcher, for raw CUDA and Numba kernels alike.

From Hopper on, every launch is a dependent launch: the kernel may start while the one before it
still runs, and must execute `griddepcontrol.wait` before it touches memory that another one uses.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import cupy
from cuda.bindings import driver

from ..interop.dlpack import Array
from . import device
from .compile import Kernel

_trace: ContextVar[tuple[list[Kernel], bool] | None] = ContextVar("trace", default=None)


@contextmanager
def trace(dry_run: bool = False) -> Iterator[list[Kernel]]:
    """Collect the kernels launched within the block. A dry run launches none of them."""
    kernels: list[Kernel] = []
    token = _trace.set((kernels, dry_run))
    try:
        yield kernels
    finally:
        _trace.reset(token)


def address(array: Array | None) -> int:
    """An array's first element as a kernel's pointer; null for None."""
    return 0 if array is None else int(array.data.ptr)


def launch(kernel: Kernel, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> None:
    """Launch on CuPy's current stream. Arguments are ctypes values; no blocks means no launch."""
    if not blocks:
        return
    if (tracing := _trace.get()) is not None:
        kernels, dry_run = tracing
        kernels.append(kernel)
        if dry_run:
            return
    index = device.current()
    function = _function(kernel, index)
    config = _config(index, blocks, threads, shared, cupy.cuda.get_current_stream().ptr)
    table = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    device.ok(driver.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0))


@cache
def _loaded(kernel: Kernel, index: int) -> Any:
    loaded = kernel.load(device.architecture(index))
    loaded.max_dynamic_shared_size_bytes = device.shared_bytes(index) - loaded.shared_size_bytes
    return loaded


@cache
def _function(kernel: Kernel, index: int) -> Any:
    return driver.CUfunction(_loaded(kernel, index).kernel.ptr)


@lru_cache(4096)
def _config(index: int, blocks: int, threads: int, shared: int, stream: int) -> Any:
    """Building one costs twice as much as the launch."""
    dependent = driver.CUlaunchAttribute()
    dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, driver.CUstream(stream)
    if device.architecture(index) >= 90:
        config.attrs, config.numAttrs = [dependent], 1
    return config
