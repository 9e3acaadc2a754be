"""Preparing a call: the code in `cumoe.gpu` runs once, on placeholders, and lists its launches.

No memory exists yet. Each argument's array, and each allocation, is a numbered *base*, and its
placeholder gets an address whose high bits are that number. So addresses can be added to and put in
a kernel's parameters like real ones, and `Program` can still tell the base and the offset of each.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..base.dtypes import DType
from ..base.limits import round_up
from ..interop.core.placeholder import Placeholder, c_strides
from . import device
from .architecture import Gpu, limits
from .compile import Kernel
from .launch import Grid, Launch

BUFFER_ALIGNMENT = 256
"""A framework's allocation starts on a multiple of this many bytes, and so does each buffer."""

_BASE_BITS = 48


def origin(base: int) -> int:
    """The address at which a base starts. Offsets may be negative, as strides may."""
    return (base + 1) << _BASE_BITS


def base_of(address: int) -> int:
    """The base that a placeholder's address belongs to."""
    return (address - origin(0) // 2) >> _BASE_BITS


class Builder:
    """What a call has asked for so far.

    Attributes:
        origins: The address of each base. The arguments come first.
        allocations: The contiguous placeholder of each further base.
        workspace: The caller's own memory for the buffers, if any.
        buffer_bytes: What those take together.
        notes: What one launch leaves for later ones to find.
    """

    def __init__(self) -> None:
        self.origins: list[int] = []
        self.allocations: list[Placeholder] = []
        self.launches: list[Launch] = []
        self.workspace: Placeholder | None = None
        self.buffer_bytes = 0
        self.notes: dict[str, Any] = {}

    def argument(self, misalignment: int, *layout: Any) -> Placeholder:
        """The placeholder of the next array among the arguments."""
        self.origins.append(origin(len(self.origins)) + misalignment)
        return Placeholder(self.origins[-1], *layout)


BUFFERS = 2**14
"""The base of the buffers, which a launch puts in the workspace or in an allocation."""

_builder: ContextVar[Builder] = ContextVar("builder")


@contextmanager
def building() -> Iterator[Builder]:
    """Within the block, the functions below add to a new `Builder`."""
    token = _builder.set(Builder())
    try:
        yield _builder.get()
    finally:
        _builder.reset(token)


def current_gpu() -> Gpu:
    """What the kernels of this call may use."""
    index = device.current()
    gpu = Gpu.of(device.architecture(index), device.shared_bytes(index))
    return Gpu(*map(min, gpu, limits() or gpu))  # type: ignore[arg-type]


def empty(shape: tuple[int, ...], dtype: DType) -> Placeholder:
    """A result, or a copy of an input, from the allocator of the caller's framework."""
    builder = _builder.get()
    made = builder.argument(0, shape, dtype, c_strides(shape, dtype), device.current())
    builder.allocations.append(made)
    return made


def buffer(shape: tuple[int, ...], dtype: DType) -> Placeholder:
    """Scratch that lasts for the call, in the caller's workspace if there is one."""
    builder = _builder.get()
    address = origin(BUFFERS) + builder.buffer_bytes
    builder.buffer_bytes += round_up(math.prod(shape) * dtype.itemsize, BUFFER_ALIGNMENT)
    return Placeholder(address, shape, dtype, c_strides(shape, dtype), device.current())


def use_workspace(workspace: Placeholder) -> bool:
    """Put all buffers in `workspace`, wherever it starts. Returns whether they fit."""
    builder = _builder.get()
    builder.workspace = workspace
    return builder.buffer_bytes + BUFFER_ALIGNMENT <= workspace.size


def launch_count() -> int:
    return len(_builder.get().launches)


def notes() -> dict[str, Any]:
    return _builder.get().notes


def is_argument(x: Placeholder) -> bool:
    """Whether `x` is the caller's, and so was written before any of these launches."""
    builder = _builder.get()
    return base_of(x.address) < len(builder.origins) - len(builder.allocations)


def launch(
    kernel: Kernel,
    ctas: int,
    threads: int,
    *arguments: Any,
    shared: int = 0,
    cluster: int = 1,
    index: int | None = None,
) -> None:
    """Add a launch, unless it has no CTAs. It takes the place of any that has its `index`.

    Arguments are ctypes values, in which every address is a `c_void_p` or a `TensorMap`'s.
    """
    if shared > (most := current_gpu().shared_bytes):
        raise ValueError(f"{kernel} needs {shared} bytes of shared memory, and the GPU has {most}")
    if ctas:
        copies = tuple(type(argument).from_buffer_copy(argument) for argument in arguments)
        at = launch_count() if index is None else index
        made = Launch(kernel, Grid(ctas, threads, shared, cluster), copies)
        _builder.get().launches[at : at + 1] = [made]
