"""The GPU that kernels run on, and calls into its driver."""

from functools import cache
from typing import Any

import cupy

ARCHITECTURE = 90


def ok(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda.bindings` call, which returns its status first."""
    status, *values = result
    if status:
        raise OSError(f"CUDA failed with {status.name}")
    return values[0] if values else None


def current() -> int:
    return int(cupy.cuda.runtime.getDevice())


@cache
def multiprocessors(index: int) -> int:
    return int(cupy.cuda.Device(index).attributes["MultiProcessorCount"])


def check_architecture(index: int) -> None:
    found = int(cupy.cuda.Device(index).compute_capability)
    if found != ARCHITECTURE:
        raise OSError(
            f"cuda:{index} is sm_{found}, but cumoe's kernels need a Hopper GPU (sm_90), "
            "such as an H100. NumPy arrays run anywhere"
        )
