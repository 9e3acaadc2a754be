"""The engines as the benchmark sees them: processes that share one GPU's memory."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Condition
from typing import Any

from . import engine, model
from .engine import Setup

OVERHEAD = 7 << 29
"""An allowance for attention, its cache, activations and a CUDA context, at 24 layers."""


class Process:
    """It imports vLLM at once, and takes GPU memory only when it is started."""

    def __init__(self, setup: Setup, layers: int, logs: Path) -> None:
        self.setup, self._arguments = setup, (setup, layers, logs)
        self.size = model.expert_bytes(setup.scheme, layers) + OVERHEAD
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._prepared = self._pool.submit(engine.prepare, setup, logs)

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(function, *arguments).result()

    def start(self) -> str:
        self._prepared.result()
        return str(self(engine.start, *self._arguments))

    def stop(self) -> None:
        """At once, without waiting for vLLM's threads. That breaks the pool, which then raises."""
        with self._pool, suppress(RuntimeError):
            self(os._exit, 0)


class Memory:
    """Lets engines run side by side, as far as the GPU holds them."""

    def __init__(self, free: int) -> None:
        self._free, self._changed = free, Condition()

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: size <= self._free)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()
