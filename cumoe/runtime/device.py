"""The GPU that kernels run on, and calls into its driver."""

from functools import cache
from typing import Any

import cupy

from . import toolchain
from .architecture import ARCHITECTURES


def ok(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda.bindings` call, which returns its status first."""
    status, *values = result
    if status:
        raise OSError(f"CUDA failed with {status.name}")
    return values[0] if values else None


def current() -> int:
    return int(cupy.cuda.runtime.getDevice())


def switch(index: int) -> int:
    """Make a GPU the current one, and return the last. A new thread has no context until then."""
    previous = current()
    cupy.cuda.runtime.setDevice(index)
    return previous


@cache
def multiprocessors(index: int) -> int:
    return int(cupy.cuda.Device(index).attributes["MultiProcessorCount"])


@cache
def shared_bytes(index: int) -> int:
    """The most that one CTA may have."""
    return int(cupy.cuda.Device(index).attributes["MaxSharedMemoryPerBlockOptin"])


@cache
def architecture(index: int) -> int:
    """The compute capability, as in `sm_90`. Raises if the kernels cannot be compiled for it."""
    found = int(cupy.cuda.Device(index).compute_capability)
    if found < ARCHITECTURES[0]:
        raise OSError(
            f"cuda:{index} is sm_{found}, but cumoe's kernels need an Ampere GPU (sm_80) or a "
            "later one. NumPy arrays run anywhere"
        )
    toolchain.check_nvrtc(found)
    return found
