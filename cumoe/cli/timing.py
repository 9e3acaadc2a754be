"""One call of a layer: its output, the kernels that it launches and its time."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from ..interop import dlpack
from ..interop.dlpack import Array
from ..interop.scopes import scope
from ..values import on_gpu

REPLAYS = 20


class Measurement(NamedTuple):
    output: Array
    kernels: list[str]
    seconds: float
    method: str


def measure(layer: Callable[[Array], Array], x: Array) -> Measurement:
    """Time `layer(x)` on the device of `x`."""
    if on_gpu(x):
        with scope(x):
            return _replay(layer, x)
    start = time.perf_counter()
    output = layer(x)
    return Measurement(output, ["none: cumoe.reference"], time.perf_counter() - start, "one call")


def _replay(layer: Callable[[Array], Array], x: Array) -> Measurement:
    from ..runtime.launch import trace

    cuda = dlpack.import_cupy().cuda
    with trace() as kernels:
        layer(x)  # compiles
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            output = layer(x)
        finally:
            graph = stream.end_capture()
        events = [cuda.Event() for _ in range(REPLAYS + 1)]
        for event in events:
            graph.launch(stream)
            event.record(stream)
        stream.synchronize()
    milliseconds = statistics.median(map(cuda.get_elapsed_time, events[:-1], events[1:]))
    method = f"the median of {REPLAYS} graph replays"
    return Measurement(output, [str(kernel) for kernel in kernels], milliseconds / 1e3, method)
