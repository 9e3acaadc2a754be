"""Weights converted once, though upstream's functions are handed their tensors on every call.

A conversion is found by the memory that it was made from, so a new view of the same weights finds
it too. It holds no reference to that memory, and is dropped when any of it is freed.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from ...base import checks
from ...base.values import arrays, common_array, map_arrays
from ...experts import Experts
from ..core import dlpack
from ..core.dlpack import Array
from ..core.scopes import scope
from .arguments import bits

T = TypeVar("T")


@dataclass
class _Conversion:
    value: Any
    repeat: Callable[[], Any]
    owners: dict[int, weakref.ref[Any]]


_conversions: dict[Hashable, _Conversion] = {}


def converted(call: str, convert: Callable[..., T], **arguments: Any) -> T:
    """`convert(call, **arguments)` on NumPy or CuPy views, computed once for these tensors.

    Each argument is a tensor, a hashable option or a tuple of those.
    """
    values = tuple(arguments.values())
    key = convert, *(map_arrays(partial(_identity, call, name), x) for name, x in arguments.items())
    try:
        found = _conversions.get(key)
    except TypeError:  # what cannot be hashed is no argument of a converter, which will say so
        found = None
    if found is None:
        if (first := common_array(call, arguments)) is None:
            return convert(call, **arguments)
        with scope(first):
            borrowed = {name: map_arrays(_borrowed, x) for name, x in arguments.items()}
            repeat = partial(convert, call, **borrowed)
            value = repeat()
        drop = partial(_drop, key)
        owners = {id(owner): weakref.ref(owner, drop) for owner in map(_owner, arrays(values))}
        found = _conversions[key] = _Conversion(value, repeat, owners)
    result: T = found.value
    return result


def refresh(tensor: Array, *others: Array) -> None:
    """Take up weights, scales or biases that were changed in place since a call converted them.

    The new values go where the old ones were, so captured graphs stay valid, unless they need
    other parts, such as zero points where there were none.
    """
    changed = {}
    for x in (tensor, *others):
        if not dlpack.is_array(x):
            checks.array("refresh", "an argument", x)
        changed[id(_owner(x))] = x
    for conversion in list(_conversions.values()):
        if shared := changed.keys() & conversion.owners.keys():
            alive = [owner() for owner in conversion.owners.values()]
            if all(owner is not None for owner in alive):
                with scope(changed[shared.pop()]):
                    conversion.value = _updated(conversion.value, conversion.repeat())


def _updated(old: T, new: T) -> T:
    """`old` with the contents of `new`, or else `new`, if its arrays do not fit."""
    targets, sources = list(arrays(old)), list(arrays(new))
    if [(x.shape, x.dtype) for x in targets] != [(x.shape, x.dtype) for x in sources]:
        return new
    for target, source in zip(targets, sources, strict=True):
        if not dlpack.namespace(target).may_share_memory(target, source):
            target[...] = source
    for part in old if isinstance(old, tuple) else (old,):
        if isinstance(part, Experts):
            part.refresh()
    return old


def _drop(key: Hashable, _: weakref.ref[Any]) -> None:
    _conversions.pop(key, None)


def _owner(tensor: Array) -> object:
    """What all views of a tensor keep alive, and its memory lives at least as long as."""
    if dlpack.framework(tensor) == "torch":
        return tensor.untyped_storage()
    while isinstance(base := getattr(tensor, "base", None), type(tensor)):
        tensor = base
    return tensor


def _identity(call: str, name: str, tensor: Array) -> Hashable:
    x = checks.view(call, name, tensor)
    address = x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
    return id(_owner(tensor)), address, x.shape, x.strides, x.dtype


def _borrowed(tensor: Array) -> Array:
    """A view that does not keep the tensor alive, since the array interface has only an address."""
    x = dlpack.view(tensor)
    protocol = "__array_interface__" if isinstance(x, np.ndarray) else "__cuda_array_interface__"
    interface = getattr(bits(x), protocol) | {"stream": None}
    return dlpack.namespace(x).asarray(SimpleNamespace(**{protocol: interface})).view(x.dtype)
