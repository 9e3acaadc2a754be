"""Functions named by a string, so that only the process that calls one imports its module."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any


def lazy(name: str, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Like `functools.partial`, for the function `benchmarks.<name>`. It can be pickled."""
    return partial(_call, name, *args, **kwargs)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    module, _, function = f"{__package__}.{name}".rpartition(".")
    return getattr(importlib.import_module(module), function)(*args, **kwargs)
