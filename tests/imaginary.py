"""A GPU that is not there, for tests of what the host launches. This needs CuPy."""

import importlib
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import cupy

import cumoe
from cumoe.base.limits import round_up
from cumoe.base.values import map_arrays
from cumoe.runtime import device, launch, recording, tensor_map

matmul = importlib.import_module("cumoe.gpu.matmul")  # the package has a function of that name


class ImaginaryGpu:
    """An H100 whose arrays have addresses but no memory. Any kernel of CuPy's own raises."""

    def __init__(self):
        self.next_address, self.started, self.replays = 2**40, [], 0
        self.current, self.launched_on = 0, set()
        self.stream = SimpleNamespace(ptr=0, is_capturing=lambda: False)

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

    def replays_exactly(self, call):
        """Whether `call` is replayed. It must launch and return what it does when made in full.

        The second call of a kind is recorded, so the third is the first replay.
        """
        outcomes, first_address, replays = [], self.next_address, self.replays
        for in_full in (False, True):
            self.next_address, self.started = first_address, []
            if in_full:
                with cumoe.trace():
                    result = call()
            else:
                result = call()
            layout = map_arrays(lambda x: (x.data.ptr, x.shape, x.dtype), result)
            outcomes.append((layout, self.started))
        assert outcomes[0] == outcomes[1]
        return self.replays > replays


@contextmanager
def installed(monkeypatch):
    gpu, replay = ImaginaryGpu(), recording.Recording.replay

    def start(self, stream):
        gpu.launched_on |= {gpu.current, self._device}
        gpu.started.append((self.kernel, self._grid, stream, [*map(bytes, self.arguments)]))

    def counted_replay(self, addresses):
        results = replay(self, addresses)
        gpu.replays += results is not None
        return results

    def encode(*description):
        return tensor_map.TensorMap.from_buffer_copy(repr(description).encode().ljust(128))

    monkeypatch.setattr(launch.Launch, "start", start)
    monkeypatch.setattr(recording.Recording, "replay", counted_replay)
    monkeypatch.setattr(tensor_map, "_encode", encode)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: gpu.stream)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: gpu.current)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", partial(setattr, gpu, "current"))
    monkeypatch.setattr(cupy.cuda, "Device", gpu.device)
    for name, value in {"architecture": 90, "multiprocessors": 132, "shared_bytes": 232448}.items():
        monkeypatch.setattr(device, name, lambda _, value=value: value)
    monkeypatch.setattr(matmul, "resident_clusters", lambda kernel, index, size: 128 // size)
    cumoe.verbs.replay._entry.cache_clear()
    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(gpu.allocate)
    yield gpu
    cupy.cuda.set_allocator(before)
