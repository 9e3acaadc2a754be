"""How far a GPU has come with the exchanges of its graphs, which the host can read at any time.

A replay runs none of cumoe's host code, so the ranks cannot compare their steps. If one skips a
replay, the others' GPUs wait for it inside NCCL. These counts show that without a call of CUDA,
which could block, or break another thread's capture.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy
import cupyx
import numpy as np

COUNT = 'extern "C" __global__ void count(unsigned* counter) { atomicAdd_system(counter, 1u); }'


class Progress:
    """That of the current GPU. It must outlive every graph that captured `counting`.

    Attributes:
        counts: The exchanges that have begun, and those that have ended, in pinned host memory.
    """

    def __init__(self) -> None:
        self.counts = cupyx.zeros_pinned(2, np.uint32)
        self._kernel = cupy.RawKernel(COUNT, "count")
        with self.counting():  # which loads the kernel, as a capture could not
            pass

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count what the block puts on the current stream as one exchange."""
        self._count(0)
        try:
            yield
        finally:
            self._count(1)

    def _count(self, index: int) -> None:
        self._kernel((1,), (1,), (np.uint64(self.counts[index:].ctypes.data),))
