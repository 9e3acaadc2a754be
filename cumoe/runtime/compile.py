"""Kernels as values: a description that needs no GPU, compiled on first use."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import cupy

from .. import formats
from ..formats import DType
from . import sources

_TYPES = {
    formats.BF16: "bf16",
    formats.FP16: "f16",
    formats.FP32: "float",
    formats.E4M3: "e4m3",
    formats.E5M2: "e5m2",
    formats.E8M0: "e8m0",
    formats.E2M1: "e2m1",
    formats.UINT4: "u4",
    formats.UINT8: "u8",
    formats.INT8: "i8",
    formats.INT32: "int",
    formats.INT64: "i64",
}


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
        lines = [_include("types.cuh")]
        for name, value in self.constants.items():
            keyword = "constexpr auto" if isinstance(value, int) else "using"
            lines.append(f"{keyword} {name} = {_literal(value)};")
        return "\n".join((*lines, _include(self.file), ""))

    def load(self, architecture: int) -> Any:
        # No name_expressions: with them, CuPy skips its disk cache.
        module = cupy.RawModule(code=self.source, options=options(architecture))
        return module.get_function(self.name)


@cache
def cuda_kernel(file: str, name: str, **constants: DType | int) -> CudaKernel:
    """Equal arguments give the same object, which is loaded once for each GPU."""
    return CudaKernel(file, name, constants)


def _include(file: str) -> str:
    return f'#include "{file}"  // {sources.digest(file)}'


def _literal(value: DType | int) -> str:
    return str(value).lower() if isinstance(value, int) else _TYPES[value]
