"""Kernels as values: a description that needs no GPU, compiled on first use."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import cupy

from ..formats import BF16, E4M3, FP16, FP32, INT8, INT32, INT64, UINT8, DType
from . import sources

_TYPES = {BF16: "bf16", FP16: "f16", FP32: "float", E4M3: "e4m3", INT32: "int"}
_TYPES |= {INT64: "i64", INT8: "i8", UINT8: "u8"}


def options(architecture: int) -> tuple[str, ...]:
    target = "90a" if architecture == 90 else architecture  # wgmma needs the suffix
    return f"-arch=sm_{target}", "-std=c++20", "-default-device", f"-I{sources.FOLDER}"


class Kernel(ABC):
    """One specialisation of a kernel. `str` describes it in a line."""

    @abstractmethod
    def load(self, architecture: int) -> Any:
        """Compile it, or find it in the disk cache, as a `cupy.RawKernel`."""


class CudaKernel(Kernel):
    """The kernel `name` of a file in `kernels_cu`, with the types and constants that it expects."""

    def __init__(self, file: str, name: str, constants: dict[str, DType | int]) -> None:
        self.file, self.name, self.constants = file, name, constants

    def __str__(self) -> str:
        settings = (f"{name}={_literal(value)}" for name, value in self.constants.items())
        return " ".join((self.name, *settings))

    @property
    def source(self) -> str:
        lines = [f"// {sources.digest()}", '#include "types.cuh"']
        for name, value in self.constants.items():
            keyword = "constexpr auto" if isinstance(value, int) else "using"
            lines.append(f"{keyword} {name} = {_literal(value)};")
        return "\n".join((*lines, f'#include "{self.file}"', ""))

    def load(self, architecture: int) -> Any:
        # No name_expressions: with them, CuPy skips its disk cache.
        module = cupy.RawModule(code=self.source, options=options(architecture))
        return module.get_function(self.name)


@cache
def cuda_kernel(file: str, name: str, **constants: DType | int) -> CudaKernel:
    """Equal arguments give the same object, which is loaded once for each GPU."""
    return CudaKernel(file, name, constants)


def _literal(value: DType | int) -> str:
    return str(value).lower() if isinstance(value, int) else _TYPES[value]
