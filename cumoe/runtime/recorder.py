"""Watching one call: what it launches, what it allocates, and the tensor maps that it makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cupy
from numpy.typing import DTypeLike

from ..interop.core.dlpack import Array
from .launch import Launch, trace


class NotedMap(NamedTuple):
    """A tensor map is opaque, so to move it takes its address and the function that encoded it."""

    pointer: int
    encode: Callable[[int], Any]


@dataclass
class Log:
    """What a call did.

    Attributes:
        allocator: The one that was in use when it began.
        arrays: Those from `empty`. They are held, so that no two have the same address.
        maps: The tensor maps, by their bytes.
        used_cupy: Whether CuPy allocated anything else, which is how its copies and casts show.
    """

    launches: list[Launch]
    allocator: Callable[[int], Any]
    arrays: list[Array] = field(default_factory=list)
    maps: dict[bytes, NotedMap] = field(default_factory=dict)
    used_cupy: bool = False


_log: ContextVar[Log | None] = ContextVar("log", default=None)


@contextmanager
def watch() -> Iterator[Log]:
    def allocate(size: int) -> Any:
        log.used_cupy = True
        return log.allocator(size)

    with trace() as launches:
        token = _log.set(log := Log(launches, cupy.cuda.get_allocator()))
        try:
            with cupy.cuda.using_allocator(allocate):
                yield log
        finally:
            _log.reset(token)


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """`cupy.empty` for a call's result or scratch, which only launches may write."""
    if (log := _log.get()) is None:
        return cupy.empty(shape, dtype)
    with cupy.cuda.using_allocator(log.allocator):
        log.arrays.append(cupy.empty(shape, dtype))
    return log.arrays[-1]


def note_map(encoded: Any, pointer: int, encode: Callable[[int], Any]) -> None:
    """Tell whoever watches that `encoded` is `encode(pointer)`."""
    if (log := _log.get()) is not None:
        log.maps[bytes(encoded)] = NotedMap(pointer, encode)
