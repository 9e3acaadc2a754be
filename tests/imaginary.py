"""A GPU that is not there, for tests of what the host launches. This needs CuPy."""

import ctypes
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import cupy
import numpy as np
from support import forget_programs

from cumoe.base.limits import round_up
from cumoe.base.values import map_arrays
from cumoe.gpu import matmul
from cumoe.interop.core.captures import FrameworkAllocator
from cumoe.runtime import device, launch, tensor_map


class Started(NamedTuple):
    """A launch as the driver would have got it."""

    kernel: Any
    grid: launch.Grid
    stream: int
    arguments: list

    @property
    def words(self):
        """All that may be an address."""
        data = b"".join(
            bytes(x).ljust(round_up(ctypes.sizeof(x), 8), b"\0") for x in self.arguments
        )
        return np.frombuffer(data, np.int64)


class ImaginaryGpu(FrameworkAllocator):
    """An H100 whose arrays have addresses but no memory. Any kernel of CuPy's own raises."""

    def __init__(self):
        self.next_address, self.started = 2**40, []
        self.current, self.launched_on = 0, set()
        self.stream = SimpleNamespace(ptr=0, is_capturing=lambda: False, synchronize=lambda: None)

    def allocate(self, size):
        memory = cupy.cuda.UnownedMemory(self.next_address, size, None, self.current)
        self.next_address += round_up(size, 256)
        return cupy.cuda.MemoryPointer(memory, 0)

    @contextmanager
    def device(self, index):
        """In place of `cupy.cuda.Device`. There are as many GPUs as are asked for."""
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def put(self, x):
        return map_arrays(lambda array: cupy.empty(array.shape, array.dtype), x)

    def start(self, prepared, stream, pointers):
        arguments = [
            type(like).from_buffer_copy(ctypes.string_at(pointer, ctypes.sizeof(like)))
            for like, pointer in zip(prepared.arguments, pointers, strict=True)
        ]
        self.launched_on.add(self.current)
        self.started.append(Started(prepared.kernel, prepared.grid, stream, arguments))
        return (0,)

    def launches(self, call):
        """What `call` starts."""
        self.started = []
        call()
        return self.started


def encode(layout, pointer):
    return pointer.to_bytes(8, "little") + layout[8:]


@contextmanager
def installed(monkeypatch):
    gpu = ImaginaryGpu()
    monkeypatch.setattr(launch, "bind", partial(partial, gpu.start))
    monkeypatch.setattr(tensor_map, "encode", encode)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: gpu.stream)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: gpu.current)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", partial(setattr, gpu, "current"))
    monkeypatch.setattr(cupy.cuda, "Device", gpu.device)
    for name, value in {"architecture": 90, "multiprocessors": 132, "shared_bytes": 232448}.items():
        monkeypatch.setattr(device, name, lambda _, value=value: value)
    monkeypatch.setattr(matmul, "resident_clusters", lambda kernel, index, size: 128 // size)
    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(gpu.allocate)
    with forget_programs():
        yield gpu
    cupy.cuda.set_allocator(before)
