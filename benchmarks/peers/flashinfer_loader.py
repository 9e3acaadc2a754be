"""Imports single modules of FlashInfer, without its other kernels or their dependencies."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

# The packages whose `__init__` would import every kernel below them.
EAGER = ("", ".cute_dsl", ".fused_moe", ".fused_moe.cute_dsl", ".gemm", ".gemm.kernels")
EAGER += (".gemm.kernels.cute_dsl", ".jit", ".quantization")


@cache
def _register_packages() -> None:
    spec = find_spec("flashinfer")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("flashinfer-python is not installed; see benchmarks/README.md")
    root = Path(next(iter(spec.submodule_search_locations)))
    for name in EAGER:
        package = sys.modules[f"flashinfer{name}"] = ModuleType(f"flashinfer{name}")
        package.__path__ = [str(root.joinpath(*name.split(".")))]


@cache
def module(name: str) -> Any:
    """The module `flashinfer.<name>`."""
    _register_packages()
    return importlib.import_module(f"flashinfer.{name}")


def fused_moe(name: str) -> Any:
    return module(f"fused_moe.{name}")
