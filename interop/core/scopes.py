"""Running CuPy code on behalf of a framework: on its GPU, its stream and its allocator."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

from . import dlpack, views
from .captures import FrameworkAllocator, cupy_allocations
from .dlpack import Array
from .failures import explain_failure
from .spans import span


class Scope(ExitStack):
    """Within it, work and new arrays belong with `like`; `export` hands results to its framework.

    This base serves the CPU, where there is nothing to set up.
    """

    def __init__(self, like: Array, arguments: Iterable[Array]) -> None:
        super().__init__()
        self._like, self._arguments = like, arguments

    @cached_property
    def _tensors(self) -> list[tuple[Array, range]]:
        return [(x, span(x)) for x in self._arguments if dlpack.framework(x) == "torch"]

    def export(self, array: Array) -> Array:
        """A result within a torch argument becomes torch's own view of it, to share its changes."""
        if dlpack.framework(self._like) == "torch" and self._tensors and (own := span(array)):
            for x, whole in self._tensors:
                if own.start in whole and own.stop <= whole.stop:
                    return _torch_view(x, array, own.start - whole.start)
        return self._export_new(array)

    def _export_new(self, array: Array) -> Array:
        return dlpack.export(array, self._like) if dlpack.is_foreign(self._like) else array


class _GpuScope(Scope):
    """The base for GPUs. Of an unknown framework we know no stream, so we wait for our work."""

    def __enter__(self) -> Self:
        self._cuda = dlpack.import_cupy().cuda
        self._device = dlpack.device_of(self._like)
        if self._cuda.runtime.getDevice() != self._device:
            self.enter_context(self._cuda.Device(self._device))
        self._cuda.runtime.setDevice(self._device)  # a new thread has no context until then
        self.push(explain_failure)
        self._adopt()
        return self

    def _adopt(self) -> None:
        self.callback(self._cuda.get_current_stream().synchronize)


class _CupyScope(_GpuScope):
    def _adopt(self) -> None:
        self.enter_context(cupy_allocations())


class _TorchScope(_GpuScope, FrameworkAllocator):
    def _adopt(self) -> None:
        self._torch = sys.modules["torch"]
        self._blocks: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.enter_context(_cupy_stream(self._torch.cuda.current_stream(self._device)))
        self.enter_context(self._cuda.using_allocator(self._allocate))

    def _allocate(self, size: int) -> Any:
        block = self._torch.empty(size, dtype=self._torch.uint8, device=self._like.device)
        self._blocks[block.data_ptr()] = block
        memory = self._cuda.UnownedMemory(block.data_ptr(), size, block, self._device)
        return self._cuda.MemoryPointer(memory, 0)

    def _export_new(self, array: Array) -> Array:
        """Return torch's own block where there is one, so that `record_stream` works on it."""
        block = self._blocks.get(array.data.ptr)
        if block is None or len(block) != array.nbytes or not array.flags.c_contiguous:
            return super()._export_new(array)
        # An axis of size 1 keeps its stride too, by which a table of scales counts as aligned.
        strides = [abs(n) // array.itemsize for n in array.strides]
        return block.view(getattr(self._torch, array.dtype.name)).as_strided(array.shape, strides)


def _torch_view(x: Array, array: Array, start: int) -> Array:
    """The view of `x` that is `array`, which begins `start` bytes into it."""
    torch = sys.modules["torch"]
    memory = x.detach().as_strided([dlpack.reach(x.shape, x.stride())], [1]).view(torch.uint8)
    flat = memory[start : start + len(span(array))].view(getattr(torch, array.dtype.name))
    return views.tie(flat.as_strided(array.shape, [n // array.itemsize for n in array.strides]), x)


@cache
def _cupy_stream(stream: Any) -> Any:
    """torch draws its streams from a small pool, and wrapping one takes 7 us."""
    return dlpack.import_cupy().cuda.Stream.from_external(stream)


_GPU_SCOPES: dict[str | None, type[Scope]] = {"cupy": _CupyScope, "torch": _TorchScope}


def scope(like: Array, arguments: Iterable[Array] = ()) -> Scope:
    """`arguments` are the tensors that results may be views of."""
    if dlpack.device_of(like) is None:
        return Scope(like, arguments)
    return _GPU_SCOPES.get(dlpack.framework(like), _GpuScope)(like, arguments)
