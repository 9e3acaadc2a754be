"""Kernels as values: a description that needs no GPU, compiled on first use."""

import os
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import cupy

from . import sources, toolchain
from .unique import unique

_IN_MEMORY = "CUPY_CACHE_IN_MEMORY"
_in_memory_lock = threading.Lock()


def options(architecture: int) -> tuple[str, ...]:
    return *toolchain.target_options(architecture), "-std=c++20", f"-I{sources.FOLDER}"


class Kernel(ABC):
    """One specialisation of a kernel. `str` describes it in a line."""

    @abstractmethod
    def load(self, architecture: int) -> Any:
        """Compile it, or find it in the disk cache, as a `cupy.RawKernel`."""


class CudaKernel(Kernel):
    """The kernel that a file in `kernels_cu` is named for, with its types and constants."""

    def __init__(self, file: str, **constants: sources.Setting | sources.Settings) -> None:
        self.file, self.name, self.constants = file, Path(file).stem, constants

    def __str__(self) -> str:
        settings = (f"{name}={sources.literal(value)}" for name, value in self.constants.items())
        return " ".join((self.name, *settings))

    @property
    def source(self) -> str:
        return sources.program_text(self.file, self.constants)

    def load(self, architecture: int) -> Any:
        # No name_expressions: with them, CuPy skips its disk cache.
        module = cupy.RawModule(code=self.source, options=options(architecture))
        try:
            return module.get_function(self.name)
        except OSError:
            # CuPy drops a kernel that it cannot save. Compile it again, this once with no cache.
            with _in_memory_lock:
                before, os.environ[_IN_MEMORY] = os.environ.get(_IN_MEMORY, ""), "1"
                try:
                    return module.get_function(self.name)
                finally:
                    os.environ[_IN_MEMORY] = before


cuda_kernel = unique(CudaKernel)
"""Equal arguments give the same object, which is loaded once for each GPU."""
