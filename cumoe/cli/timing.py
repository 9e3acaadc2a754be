"""One call of a layer: its output, the kernels that it launches and its time."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..base.dtypes import FP32
from ..base.values import first_array, on_gpu
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..layer import MoE
from ..runtime.trace import collecting
from ..serving import trace
from .models import random_ids

REPLAYS = 20

FLUSH_BYTES = 2**28
"""Five times the L2 cache of an H100."""


class Measurement(NamedTuple):
    output: Array
    kernels: list[str]
    seconds: float
    method: str


def measure(layer: Callable[[Array], Array], x: Array, *, cold: bool = False) -> Measurement:
    """Time `layer(x)` on the device of `x`. If `cold`, a GPU's cache holds nothing of either."""
    if on_gpu(x):
        with scope(first_array(x)):
            return _replay(layer, x, cold)
    start = time.perf_counter()
    output = layer(x)
    return Measurement(output, ["none: cumoe.reference"], time.perf_counter() - start, "one call")


def compile_together(layer: MoE, *batches: Array) -> None:
    """Compile the CUDA kernels for these batches side by side, if `layer` is on a GPU."""
    if not on_gpu(layer):
        return
    from ..runtime import device
    from ..runtime.compile import CudaKernel

    with collecting(dry_run=True) as launches:
        for x in batches:
            layer(x, random_ids(layer, x))

    def load(kernel: CudaKernel) -> None:
        with scope(first_array(layer)):
            kernel.load(device.architecture(device.current()))

    with ThreadPoolExecutor() as pool:
        list(pool.map(load, {x.kernel for x in launches if isinstance(x.kernel, CudaKernel)}))


def _replay(layer: Callable[[Array], Array], x: Array, cold: bool) -> Measurement:
    cupy = dlpack.import_cupy()
    cuda = cupy.cuda
    flush = cupy.ones(FLUSH_BYTES // FP32.itemsize, FP32) if cold else None
    with trace() as kernels:
        layer(x)  # compiles
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            output = layer(x)
        finally:
            graph = stream.end_capture()
        spans = [(cuda.Event(), cuda.Event()) for _ in range(REPLAYS + 1)]
        for start, stop in spans:
            if flush is not None:
                flush.sum()  # A write would leave dirty lines for the layer to evict.
            start.record(stream)
            graph.launch(stream)
            stop.record(stream)
        stream.synchronize()
    milliseconds = statistics.median(cuda.get_elapsed_time(*span) for span in spans[1:])
    method = f"the median of {REPLAYS} graph replays{', each from a cold cache' if cold else ''}"
    return Measurement(output, kernels, milliseconds / 1e3, method)
