"""Memory for a CUDA graph that CuPy captures, which lives exactly as long as the graph.

A graph keeps the addresses that it captured, but CuPy's pool would hand them out again. So each
capture draws on a pool of its own. torch's graphs do the same by themselves.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from threading import Thread
from typing import Any

from .dlpack import import_cupy


class FrameworkAllocator:
    """Marks what allocates for CuPy from a framework that keeps its graphs' memory by itself."""


class _Keeper:
    """In place of a pool, for any other allocator: it keeps all that it has handed out."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._blocks: list[Any] = []

    def malloc(self, size: int) -> Any:
        self._blocks.append(block := self._allocate(size))
        return block

    def free_all_blocks(self) -> None:
        self._blocks.clear()


_pools: dict[int, Any] = {}


def is_capturing() -> bool:
    """Whether a graph is capturing CuPy's current stream."""
    stream = import_cupy().cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def cupy_allocations() -> AbstractContextManager[None]:
    """Within it, CuPy allocates for any capture under way."""
    if not is_capturing():
        return nullcontext()
    cupy = import_cupy()
    allocate = cupy.cuda.get_allocator()
    parent = getattr(allocate, "__self__", allocate)
    if allocate is cupy.cuda.malloc_async or isinstance(parent, cupy.cuda.MemoryAsyncPool):
        return nullcontext()  # These allocate by nodes of the graph itself.
    if isinstance(parent, FrameworkAllocator):
        return nullcontext()
    from cuda.bindings import driver

    _, _, number, graph, *_ = driver.cuStreamGetCaptureInfo(cupy.cuda.get_current_stream().ptr)
    if (capture := int(number)) not in _pools:
        is_pool = isinstance(parent, cupy.cuda.MemoryPool)
        _pools[capture] = cupy.cuda.MemoryPool(allocate) if is_pool else _Keeper(allocate)
        _drop_pool_with(graph, capture)
    return cupy.cuda.using_allocator(_pools[capture].malloc)  # type: ignore[no-any-return]


def _drop_pool_with(graph: Any, capture: int) -> None:
    """The driver calls a user object's destructor once a graph and all its instances are gone.

    It does so on a thread of its own, perhaps while Python shuts down, so the destructor only posts
    a semaphore. The pool's memory goes back to the parent pool, which takes no call of CUDA that
    could disturb another capture.
    """
    from cuda.bindings import driver

    libc, semaphore = ctypes.CDLL(None), (ctypes.c_int64 * 8)()
    libc.sem_init(semaphore, 0, 0)
    device = import_cupy().cuda.Device()

    def wait() -> None:
        while libc.sem_wait(semaphore):  # a signal interrupted it
            pass
        with device:
            _pools.pop(capture).free_all_blocks()  # or its blocks would wait for the collector

    post = driver.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
    no_sync = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    _, owner = driver.cuUserObjectCreate(ctypes.addressof(semaphore), post, 1, no_sync)
    driver.cuGraphRetainUserObject(graph, owner, 1, move)
    Thread(target=wait, name="cumoe graph memory", daemon=True).start()
