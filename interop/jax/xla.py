"""A verb as one operation of an XLA program, on XLA's stream and buffers.

XLA must know the results and the scratch of an operation before it runs. So while JAX traces a
call, the verb is rehearsed on zeros of the same shapes, which also raises its errors and compiles
its kernels. When the program runs, a callback views XLA's buffers and calls the verb with `out=`.
XLA may capture the callback in a CUDA graph, after which no Python runs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ...base.dtypes import UINT8
from ...base.limits import round_up
from ..core import dlpack
from ..core.captures import FrameworkAllocator
from ..core.dlpack import Array
from .pytrees import checked, is_array

_ALIGNMENT = 256


def stage(verb: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`verb(*args, **kwargs)`, on JAX arrays or tracers. All other arguments are static."""
    for name in ("out", "workspace"):
        if name in kwargs:
            raise TypeError(f"{verb.__name__}: XLA provides all buffers, so there is no {name}=")
    leaves, tree = jax.tree.flatten((args, kwargs))
    call = _Call(verb, tree, tuple(... if is_array(leaf) else leaf for leaf in leaves))
    return _jitted(call, *filter(is_array, leaves))


class _Call(NamedTuple):
    """A call without its arrays, for which `constants` has `...`."""

    verb: Callable[..., Any]
    tree: Any
    constants: tuple[Any, ...]

    def arguments(self, arrays: Iterable[Array]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten(next(remaining) if x is ... else x for x in self.constants)

    def run(self, arrays: Iterable[Array], out: Any = None) -> Any:
        args, kwargs = checked(self.arguments(arrays))
        return self.verb(*args, **kwargs, out=checked(out))

    def names(self, arrays: Iterable[Array]) -> list[str | None]:
        """The field of a value that each array fills, if any."""
        leaves = jax.tree.leaves_with_path(self.arguments(arrays))
        return [getattr(path[-1], "name", None) for path, leaf in leaves if is_array(leaf)]


def _operation(call: _Call, *arrays: Array) -> Any:
    gpu = _default_gpu()
    result, size = _rehearse(call, arrays) if gpu is None else _rehearse_on(gpu, call, arrays)
    leaves, tree = jax.tree.flatten(result)
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]

    def callback(context: Any, buffers: list[Array], *inputs: Array) -> None:
        scratch, *out = buffers
        with _on_behalf_of(context, scratch):
            call.run(map(dlpack.view, inputs), tree.unflatten(map(dlpack.view, out)))

    _, *results = buffer_callback(
        callback,
        [jax.ShapeDtypeStruct((max(size, 1),), UINT8), *outputs],
        vmap_method="sequential",
        command_buffer_compatible=True,
    )(*arrays)
    return tree.unflatten(results)


def _refuse_gradient(call: _Call, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        f"{call.verb.__name__}: cumoe is for inference and has no gradient; to take one of the "
        "rest, pass its arguments through jax.lax.stop_gradient"
    )


_guarded = jax.custom_jvp(_operation, nondiff_argnums=(0,))
_guarded.defjvp(_refuse_gradient)
_jitted = jax.jit(_guarded, static_argnums=0)


def _default_gpu() -> int | None:
    """A tracer has no device, so a call is rehearsed on JAX's default one."""
    device = jax.config.jax_default_device
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return None if device.platform == "cpu" else int(device.local_hardware_id)


def _rehearse(call: _Call, arrays: tuple[Array, ...]) -> tuple[Any, int]:
    """A result, and the bytes of scratch that the call takes from XLA."""
    zeros = [np.zeros(x.shape, x.dtype) for x in arrays]
    for name, array in zip(call.names(arrays), zeros, strict=True):
        if name == "order":  # NumPy checks that it is a permutation
            array[...] = np.arange(array.shape[-1])
    with np.errstate(all="ignore"):
        return call.run(zeros), 0


def _rehearse_on(gpu: int, call: _Call, arrays: tuple[Array, ...]) -> tuple[Any, int]:
    """As `_rehearse`. The arguments share one block of zeros, and no pool keeps any memory."""
    if "group_index" in call.names(arrays):
        raise ValueError(
            f"{call.verb.__name__}: sorting act-order weights waits for the host, so do it once, "
            "outside jit, with cumoe.interop.jax.packed"
        )
    cupy, sizes = dlpack.import_cupy(), []

    def allocate(size: int) -> Any:
        sizes.append(round_up(size, _ALIGNMENT))
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    with cupy.cuda.Device(gpu), cupy.cuda.using_allocator(allocate):
        block = cupy.zeros(max([1, *(x.size * x.dtype.itemsize for x in arrays)]), UINT8)
        zeros = [block[: x.size * x.dtype.itemsize].view(x.dtype).reshape(x.shape) for x in arrays]
        for i, name in enumerate(call.names(arrays)):
            if name == "order":  # which packing refuses unless it names each column
                zeros[i] = zeros[i] + cupy.arange(zeros[i].shape[-1], dtype="int32")
        result = call.run(zeros)
        sizes.clear()
        call.run(zeros, result)
        cupy.cuda.get_current_stream().synchronize()
    return result, sum(sizes)


class _Stream(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class _Arena(FrameworkAllocator):
    """A CuPy allocator that hands out an array of bytes piece by piece, and frees nothing."""

    def __init__(self, memory: Array) -> None:
        self._memory, self._used = memory, 0

    def __call__(self, size: int) -> Any:
        start, self._used = self._used, self._used + round_up(size, _ALIGNMENT)
        if self._used > self._memory.size:
            raise ValueError(
                "cumoe needs more scratch than when this call was traced; was JAX's default "
                "device another then? Trace it under jax.default_device"
            )
        return self._memory.data + start


@contextmanager
def _on_behalf_of(context: Any, scratch: Array) -> Iterator[None]:
    """Within it, CuPy works on XLA's stream, and allocates from `scratch`."""
    if (gpu := dlpack.device_of(scratch)) is None:
        yield
        return
    cuda = dlpack.import_cupy().cuda
    with (
        cuda.Device(gpu),
        cuda.Stream.from_external(_Stream(context.stream)),
        cuda.using_allocator(_Arena(dlpack.view(scratch))),
    ):
        yield
