"""Ends a process that overruns, even inside a driver call, and notes where it was."""

from __future__ import annotations

import faulthandler
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_descriptor = 2
_limits: list[float] = []


def report_to(log: Path) -> None:
    """Have this process write its stack to `log` if it overruns or crashes."""
    global _descriptor
    _descriptor = os.open(log, os.O_WRONLY)
    faulthandler.enable(_descriptor, all_threads=False)


@contextmanager
def limit(seconds: float) -> Iterator[None]:
    """End the process if the block takes longer. A limit around it starts afresh afterwards."""
    _limits.append(seconds)
    _arm()
    try:
        yield
    finally:
        _limits.pop()
        _arm()


def _arm() -> None:
    if _limits:
        faulthandler.dump_traceback_later(_limits[-1], file=_descriptor, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def read(log: Path) -> tuple[bool, list[str]]:
    """Whether a dead process overran, and its main thread's frames, the innermost last."""
    text = log.read_text(errors="replace")
    main_thread = text.rpartition("(most recent call first):")[2]
    frames = [line for line in main_thread.splitlines() if line.startswith("  File ")]
    return text.startswith("Timeout"), frames[::-1]
