"""Time by the wall clock, which is what a framework's user sees."""

import statistics
import time
from collections.abc import Callable


def microseconds(run: Callable[[], object], seconds: float = 0.2) -> float:
    """The median time of `run`, which must wait for its own work, after three calls to warm up."""
    for _ in range(3):
        run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
