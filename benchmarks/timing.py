"""The time of a callable: on the GPU, under CUDA-graph replay with a cold L2, or on the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.problems import Output, Run, empty, randn, tensors

FLUSH_BYTES = 256 << 20  # five times an H100's L2
HEAVY_US = 300  # for a call: shorter ones stay under the power cap
REST_SECONDS = 0.2  # before 20 ms of heavy work


@triton.jit
def _read_kernel(src, dst, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(dst + block, tl.sum(tl.load(src + block * BLOCK + tl.arange(0, BLOCK))))


def reader(size: int, block: int = 8192, warps: int = 8) -> Callable[[], Tensor]:
    """A callable that reads `size` bytes of random data and writes next to nothing."""
    src, sums = randn(size // 4), empty(size // 4 // block, dtype=torch.float32)

    def run() -> Tensor:
        _read_kernel[(len(sums),)](src, sums, BLOCK=block, num_warps=warps)
        return sums

    return run


def warm_up() -> None:
    """Compile and load the flush's kernel, without holding on to its buffer."""
    reader(1 << 20)()


def free_flush() -> None:
    _flush.cache_clear()


@cache
def _flush() -> Callable[[], Tensor]:
    # Flush by reading: writing would leave dirty lines for the timed code to evict.
    return reader(FLUSH_BYTES)


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Replay:
    """One graph of: flush L2, start event, `run`, stop event. A run may be several `calls`."""

    def __init__(self, run: Run, calls: int = 1) -> None:
        self._heavy_us = HEAVY_US * calls
        self._run = run  # keeps the graph's inputs alive
        self._graph = torch.cuda.CUDAGraph()
        self._start = torch.cuda.Event(enable_timing=True, external=True)
        self._stop = torch.cuda.Event(enable_timing=True, external=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(_stream()):
            _flush()()
            run()
        with torch.cuda.graph(self._graph, stream=_stream()):
            _flush()()
            self._start.record()
            self._output = run()
            self._stop.record()

    def _once(self) -> float:
        self._graph.replay()
        torch.cuda.synchronize()
        return self._start.elapsed_time(self._stop) * 1e3

    def output(self) -> Output:
        """What a replay writes over an output filled with NaN, or its largest integer."""
        for tensor in tensors(self._output):
            tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
        self._once()
        return self._output

    def burst(self) -> float:
        """Median microseconds over 20 ms on a rested card, before the power cap slows it."""
        if self._once() > self._heavy_us:
            time.sleep(REST_SECONDS)
        return _median(self._once, 0.02)

    def trial(self) -> float:
        """Like `burst`, to rank variants: it has fewer replays, and less rest to match."""
        seconds = max(0.005, 6 * (first := self._once()) / 1e6)
        if first > self._heavy_us:
            time.sleep(REST_SECONDS * min(1, seconds / 0.02))
        return _median(self._once, seconds)

    def sustained(self) -> float:
        """Median microseconds once the clock has settled under the power cap."""
        if self._once() < self._heavy_us:
            return _median(self._once, 0.05)
        _median(self._once, 2)
        return _median(self._once, 0.3)


class Eager:
    """The host's time in a call of `run`. The GPU is idle before it, and is not waited for."""

    def __init__(self, run: Run, average: Literal["median", "mean"]) -> None:
        self._run, self._average = run, average

    def _once(self) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._run()
        return (time.perf_counter() - start) * 1e6

    def output(self) -> Tensor:
        """What a call returns, as a tensor. CuPy's BF16 crosses DLPack as integers."""
        out: Any = self._run()
        torch.cuda.synchronize()
        if isinstance(out, Tensor):
            return out
        return torch.from_dlpack(out.view("int16")).view(torch.bfloat16)

    def burst(self) -> float:
        """Microseconds, over 2 s: a shared host's speed can change by half within one."""
        if self._average == "mean":
            return statistics.mean(_sample(self._once, 2))
        return _median(self._once, 2)

    trial = sustained = burst


def _median(once: Callable[[], float], seconds: float) -> float:
    return statistics.median(_sample(once, seconds))


def _sample(once: Callable[[], float], seconds: float) -> list[float]:
    once()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(once())
    return times
