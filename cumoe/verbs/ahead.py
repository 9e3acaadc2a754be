"""Compiling the kernels of every batch size ahead of the first call, side by side.

A call can be prepared from a description alone, so this launches nothing and takes no GPU memory.
NVRTC releases the GIL, so threads compile while the caller goes on reading weights.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from threading import Lock
from typing import Any, Self, TypeVar

from ..base.descriptions import Description, Found, describe, describe_new
from ..base.dtypes import DType
from ..experts import Experts
from ..runtime.architecture import limits
from .boundary import prepare
from .moe import moe

T = TypeVar("T")

LARGEST_BATCH = 2**16
"""The tokens that are looked at. The choice of kernels has stopped changing long before."""

Row = tuple[tuple[int, ...], DType]
"""The shape and the type of what an argument holds for each token."""


def each_choice(kernels: Callable[[int], list[T]], tokens: int) -> Iterator[T]:
    """The `kernels(count)` of every count up to `tokens`, with repeats.

    Each choice of kernels serves one range of batches, so halving finds them all. The largest batch
    goes first, so that the others can reuse its memory.
    """
    kernels, ranges = cache(kernels), [(tokens, 1)]
    while ranges:
        most, least = ranges.pop()
        yield from kernels(most)
        yield from kernels(least)
        if kernels(most) != kernels(least) and most - least > 1:
            middle = (most + least) // 2
            ranges += (most, middle), (middle, least)


class Compiler:
    """A context within which layers are added. Leaving it after an error cancels what is left."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(os.cpu_count(), "cumoe compiler")
        self._tasks: dict[Any, Future[Any]] = {}
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, layer: Any, device: int, **rows: Row) -> None:
        """Start on a layer, such as a `MoE`, that will be called with these arguments.

        For `Experts` they are those of `moe`.
        It raises the error of any earlier layer that the GPU has turned out to refuse.
        """
        for task in filter(Future.done, self._started()):
            task.result()
        function, name = (
            (moe, "experts") if isinstance(layer, Experts) else (layer.__call__, "self")
        )
        names = name, *rows
        call = vars(function)["boundary"], names, describe((layer,), Found()), (*rows.values(),)
        self._start(device, self._find_kernels, *call, device)

    def __iter__(self) -> Iterator[None]:
        """A step for each kernel or kind of layer, once it is done. Their number grows."""
        waited = 0
        while waiting := self._started()[waited:]:
            for task in waiting:
                task.result()
                yield
            waited += len(waiting)

    def _started(self) -> list[Future[Any]]:
        with self._lock:
            return list(self._tasks.values())

    def _start(self, device: int, function: Callable[..., object], *arguments: Any) -> None:
        """Once for each set of arguments: layers of one kind have one description."""
        from ..runtime.device import switch

        def on_device() -> None:
            switch(device)
            function(*arguments)

        with self._lock:
            if arguments not in self._tasks:
                self._tasks[arguments] = self._pool.submit(copy_context().run, on_device)

    def _find_kernels(
        self,
        boundary: Any,
        names: tuple[str, ...],
        layer: Description,
        rows: tuple[Row, ...],
        device: int,
    ) -> None:
        from ..runtime.launch import loaded

        def kernels(count: int) -> list[Any]:
            inputs = (describe_new((count, *shape), dtype, device) for shape, dtype in rows)
            program, *_ = prepare(boundary, names, (*layer, *inputs), limits())
            return [launch.kernel for launch in program.launches]

        for kernel in each_choice(kernels, LARGEST_BATCH):
            self._start(device, loaded, kernel, device)
