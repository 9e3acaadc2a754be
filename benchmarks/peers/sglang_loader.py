"""Imports SGLang's kernel library without its server or the server's dependencies."""

from __future__ import annotations

import importlib
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton


def _stub(name: str, **members: Any) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({"__path__": [], **members})


def plain_function(function: Any = None, **_: Any) -> Any:
    """Stands in for a decorator that only torch.compile needs."""
    return function if callable(function) else lambda decorated: decorated


@cache
def sglang_root() -> Path:
    """SGLang's folder. The first call replaces the server modules that its kernels import."""
    spec = find_spec("sglang")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("sglang is not installed; see benchmarks/README.md")
    root = Path(next(iter(spec.submodule_search_locations)))
    absent = ("is_cpu", "is_hip", "is_musa", "is_npu", "is_sail", "is_xpu")
    platform: dict[str, Any] = dict.fromkeys(absent, lambda: False) | {
        "is_cuda": lambda: True,
        "is_sm90_supported": lambda: torch.cuda.get_device_capability()[0] == 9,
        "get_device_sm": lambda: int("{}{}".format(*torch.cuda.get_device_capability())),
        "get_device_capability": torch.cuda.get_device_capability,
        "ceil_div": triton.cdiv,
        "ceil_align": lambda n, step: triton.cdiv(n, step) * step,
    }
    _stub("sglang", __path__=[str(root)])
    _stub("sglang.srt", __path__=[str(root / "srt")])
    _stub("sglang.srt.utils", **platform)
    _stub("sglang.srt.utils.device", **platform)
    _stub("sglang.srt.utils.custom_op", register_custom_op=plain_function)
    _stub("sglang.srt.utils.patch_torch", register_fake_if_exists=plain_function)
    _stub("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=lambda: False)
    _stub("sglang.srt.layers.moe.utils", get_moe_padding_size=lambda _: 0)
    _stub("sgl_kernel.scalar_type", scalar_types=SimpleNamespace(float8_e4m3fn=None))
    return root


def ops(name: str) -> Any:
    """The module `sglang.kernels.ops.<name>`."""
    sglang_root()
    return importlib.import_module(f"sglang.kernels.ops.{name}")
