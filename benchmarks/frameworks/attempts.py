"""Variants that may fail, each without losing the others' results."""

import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def attempt(run: Callable[[], T]) -> T | None:
    """The result of `run`, or None once its error is printed."""
    try:
        return run()
    except Exception:
        traceback.print_exc()
        return None


def cell(number: float | None, format: str) -> str:
    return "failed" if number is None else f"{number:{format}}"
