"""Collecting launches. It imports no CuPy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_trace: ContextVar[tuple[list[Any], bool] | None] = ContextVar("trace", default=None)


@contextmanager
def collecting(dry_run: bool = False) -> Iterator[list[Any]]:
    """Collect the launches within the block. A dry run starts none of them."""
    launches: list[Any] = []
    token = _trace.set((launches, dry_run))
    try:
        yield launches
    finally:
        _trace.reset(token)


def note(launches: list[Any]) -> bool:
    """Add these to any trace under way. Returns whether it is a dry run."""
    if (trace := _trace.get()) is None:
        return False
    collected, dry_run = trace
    collected += launches
    return dry_run
