"""Frozen records that hold arrays, all on one device, in whichever framework they came from."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from .display import Facts, in_bytes

T = TypeVar("T")


class Value:
    """The base of `QArray`, `Groups`, `Plan`, `MoE` and its parts, such as `Experts`."""

    def to(self, device: str) -> Self:
        """This value in NumPy arrays ("cpu") or CuPy arrays ("cuda", "cuda:1")."""
        return move(self, device)

    def _on_cpu(self) -> "Value":
        """What it becomes once it has been moved there."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has only the fields, and derives all else anew."""
        return dict(self._fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    @cached_property
    def _first_array(self) -> Array | None:
        return common_array(type(self).__name__, self._fields)


def first_array(x: Any) -> Array | None:
    if isinstance(x, Value):
        return x._first_array
    return x if dlpack.is_array(x) else None


def arrays(x: Any) -> Iterator[Array]:
    """Every array in `x`, looking into tuples and values."""
    if isinstance(x, Value):
        x = tuple(x._fields.values())
    if isinstance(x, tuple):
        for part in x:
            yield from arrays(part)
    elif dlpack.is_array(x):
        yield x


def nbytes(x: Any) -> int:
    """The memory of the arrays in `x`."""
    return sum(dlpack.view(array).nbytes for array in arrays(x))


def bits_per_weight(weights: tuple[Any, ...]) -> float:
    """The mean over arrays or `QArray`s, scales included."""
    count: int = sum(math.prod(w.shape) for w in weights)
    return 8 * nbytes(weights) / count


def footprint(x: Any, weights: tuple[Any, ...] = ()) -> Facts:
    """The memory and the device of `x`, and the bits that each element of `weights` takes."""
    try:
        size, device = nbytes(x), dlpack.device_of(first_array(x))
    except TypeError:  # a JAX tracer has neither
        return {}
    has_weights = any(all(w.shape) for w in weights)
    bits = {"bits/weight": f"{bits_per_weight(weights):.3g}"} if has_weights else {}
    return {**bits, "memory": in_bytes(size), "device": device_name(device)}


def view(x: T) -> T:
    """An array, a tuple or a value in NumPy or CuPy arrays: `x` itself, if it is in those."""
    viewed: T = map_arrays(dlpack.view, x) if any(map(dlpack.is_foreign, arrays(x))) else x
    return viewed


def unchecked(kind: type[T], parts: dict[str, Any]) -> T:
    """A value with these fields, made without its constructor."""
    value = object.__new__(kind)
    vars(value).update(parts)
    return value


def map_arrays(function: Callable[[Array], Array], x: Any) -> Any:
    """`x` with `function` applied to each array, looking into tuples and values."""
    if isinstance(x, tuple) and next(arrays(x), None) is not None:
        return tuple(map_arrays(function, part) for part in x)
    if isinstance(x, Value) and x._first_array is not None:
        return replace(x, **{k: map_arrays(function, v) for k, v in x._fields.items()})  # type: ignore[type-var]
    return function(x) if dlpack.is_array(x) else x


def common_array(call: str, arguments: dict[str, Any]) -> Array | None:
    """The first array in `arguments`, once all are known to be on one device."""
    first, first_name, device = None, "", None
    for name, argument in arguments.items():
        if isinstance(argument, tuple):
            array = common_array(call, {f"{name}[{i}]": part for i, part in enumerate(argument)})
        else:
            array = first_array(argument)
        if array is None:
            continue
        try:
            other = dlpack.device_of(array)
        except dlpack.Unreadable as error:
            raise error.named(call, name) from None
        if first is None:
            first, first_name, device = array, name, other
        elif other != device:
            raise ValueError(
                f"{call}: {first_name} is on {device_name(device)}, but {name} is on "
                f"{device_name(other)}. Move them to one device; cumoe's values have .to(device)"
            )
    return first


def on_gpu(x: Any) -> bool:
    return dlpack.device_of(first_array(x)) is not None


def device_name(index: int | None) -> str:
    return "cpu" if index is None else f"cuda:{index}"


def check_device(device: str) -> int | None:
    """The index of the GPU that `device` names, or None for the CPU."""
    match = re.fullmatch(r"(cpu)|cuda(?::(\d+))?", str(device))
    if match is None:
        raise ValueError(f"device is {device!r}, but must be 'cpu', 'cuda' or 'cuda:N'")
    if match[1]:
        return None
    cuda = dlpack.import_cupy().cuda
    count = cuda.runtime.getDeviceCount() if cuda.is_available() else 0
    if int(match[2] or 0) >= count:
        raise OSError(f"device is {device!r}, but {count} GPUs were found (see `cumoe info`)")
    return int(match[2] or cuda.runtime.getDevice())


def move(x: T, device: str) -> T:
    """An array or a value on `device`. What is there already is not copied."""
    index = check_device(device)

    def move_array(array: Array) -> Array:
        if dlpack.device_of(array) == index:
            return dlpack.view(array)
        with scope(array):
            array = dlpack.view(array)
            array = array if isinstance(array, np.ndarray) else array.get()
        if index is None:
            return array
        cupy = dlpack.import_cupy()
        with cupy.cuda.Device(index):
            return cupy.asarray(array, order="C", blocking=True)

    def move_part(part: Any) -> Any:
        if not isinstance(part, Value) or part._first_array is None:
            return map_arrays(move_array, part)
        moved = replace(part, **{k: move_part(v) for k, v in part._fields.items()})  # type: ignore[type-var]
        return moved._on_cpu() if index is None else moved

    moved: T = move_part(x)
    return moved
