"""The one launcher, for raw CUDA and Numba kernels alike.

From Hopper on, every launch is a dependent launch: the kernel may start while the one before it
still runs, and must wait for it before it touches memory that the other uses. Most do so by
`griddepcontrol.wait`; kernels_cu/gemm/params.cuh has the GEMMs' finer ways.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from . import device
from .compile import Kernel
from .unique import unique

_MUCH_SHARED_BYTES = 32 * 1024
"""Every GEMM takes more, and leaves room for the next to start beside it."""


class Grid(NamedTuple):
    ctas: int
    threads: int
    shared_bytes: int
    cluster: int


class Launch(NamedTuple):
    """A kernel, its grid, and its arguments as ctypes values."""

    kernel: Kernel
    grid: Grid
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        return str(self.kernel)


def bind(launch: Launch, stream: int, arguments: list[int]) -> Callable[[], tuple[Any, ...]]:
    """What starts it on the current GPU, with arguments at these addresses, and gives a status."""
    index, much_shared = device.current(), launch.grid.shared_bytes > _MUCH_SHARED_BYTES
    function = _function(launch.kernel, index, much_shared)
    config, table = _config(index, launch.grid, stream), np.array(arguments, np.int64)
    start = partial(driver.cuLaunchKernelEx, config, function, table.ctypes.data, 0)
    vars(start)["table"] = table  # which the driver reads through its address
    return start


@cache
def resident_clusters(kernel: Kernel, index: int, size: int) -> int:
    """How many clusters run at once, if each CTA has an SM to itself. Chips of a model differ."""
    config = _config(index, Grid(size, 32, device.shared_bytes(index) * 3 // 4, size), 0)
    function = _function(kernel, index, True)
    return int(device.ok(driver.cuOccupancyMaxActiveClusters(function, config)))


@unique
def loaded(kernel: Kernel, index: int) -> Any:
    """The kernel, compiled if need be, as a `cupy.RawKernel` on the current GPU."""
    raw = kernel.load(device.architecture(index))
    raw.max_dynamic_shared_size_bytes = device.shared_bytes(index) - raw.shared_size_bytes
    return raw


@cache
def _function(kernel: Kernel, index: int, much_shared: bool) -> Any:
    raw = loaded(kernel, index)
    if much_shared:  # an SM cannot turn more of L1 into shared memory while a CTA runs on it
        raw.preferred_shared_memory_carveout = 100
    return driver.CUfunction(raw.kernel.ptr)


@lru_cache(4096)
def _config(index: int, grid: Grid, stream: int) -> Any:
    """Building one costs twice as much as the launch."""
    ctas, threads, shared, size = grid
    dependent = driver.CUlaunchAttribute()
    dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent.value.programmaticStreamSerializationAllowed = 1
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, driver.CUstream(stream)
    if device.architecture(index) >= 90:
        config.attrs, config.numAttrs = [dependent, cluster], 1 + (size > 1)
    return config
