"""Reading side by side. One thread copies from the page cache at a fraction of a GPU's link."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

READERS = 4


def read_ahead(read: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """As `map`, with threads at work on so many items beyond the one that was last given."""
    if not ahead:
        yield from map(read, items)
        return
    with ThreadPoolExecutor(ahead, "cumoe reader") as pool:
        started: deque[Future[R]] = deque()
        for item in items:
            started.append(pool.submit(read, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
