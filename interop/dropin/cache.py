"""Weights converted once, though upstream's functions are handed their tensors on every call.

A conversion is found by the memory that it was made from, so a new view of the same weights finds
it too. It reads in place what needs no copy, yet holds no reference to that memory, and is dropped
when any of it is freed. A change that a `Watch` can see renews it in place. On the CPU nothing is
kept, so every change is followed.
"""

import inspect
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

from ... import Experts, QArray, trace
from ...base.values import arrays, map_arrays, on_gpu
from ...layouts import checks
from ..core import dlpack
from ..core.captures import is_capturing
from ..core.changes import Watch
from ..core.dlpack import Array, bits
from ..core.scopes import scope
from ..core.spans import overlap, span
from .arguments import any_array, store

T = TypeVar("T")

_signature = cache(inspect.signature)


class _Conversion:
    """A converted value, and all that `refresh` needs to convert it again.

    Attributes:
        convert: Reads the tensors by their addresses alone, so it is valid until `has_moved`.
        owners: The `_owner` of each tensor.
        extents: The `_extent` of each owner, when those addresses were taken.
        tensors: Those that `watch` was last shown. They may be views that have since gone.
    """

    def __init__(self, key: Hashable, convert: Callable[[], Any], tensors: list[Array]) -> None:
        self.convert, self.is_captured = convert, False
        drop = partial(_conversions.pop, key)  # which takes the dead reference as its default
        self.owners = [weakref.ref(_owner(x), drop) for x in tensors]
        self.extents = [_extent(owner()) for owner in self.owners]
        self.value: Any = None

    def has_moved(self) -> bool:
        return self.extents != [_extent(owner()) for owner in self.owners]

    def renew(self, tensors: list[Array | None]) -> bool:
        """Convert, into the same arrays if the result fits. Returns whether graphs stay valid."""
        if is_capturing():
            raise ValueError(
                "these weights are new or have changed, and a CUDA graph cannot capture their "
                "conversion; make one call before capturing"
            )
        with trace(dry_run=False):  # what is kept must be computed, even within a dry run
            new = self.convert()
        value = _updated(self.value, new.packed() if isinstance(new, QArray) else new)
        _synchronize()  # so that any other stream may read it
        if all(x is not None for x in tensors):
            self.tensors, self.watch = [*map(weakref.ref, tensors)], Watch(tensors)
        breaks_graphs = self.is_captured and value is not self.value
        self.value, self.is_captured = value, self.is_captured and not breaks_graphs
        return not breaks_graphs


_conversions: dict[Hashable, _Conversion] = {}

_BROKEN_GRAPHS = (
    "the new weights need other parts than the old ones, such as zero points or act-order, so the "
    "CUDA graphs that read them cannot be replayed; capture those again"
)


def converted(convert: Callable[..., T], *arguments: Any) -> T:
    """The weights that `convert(*arguments)` makes of views, packed. For a `scoped` function.

    Each argument is one of the caller's own tensors, an option that its `repr` describes, or a
    tuple of those.
    """
    named = zip(_signature(convert).parameters, arguments, strict=False)
    views = tuple(map_arrays(partial(checks.view, name), x) for name, x in named)
    tensors = list(arrays(arguments))
    if not tensors or not on_gpu(tensors[0]):
        return convert(*views)

    key = convert, *(id(_owner(x)) for x in tensors), _identity(views)
    if (found := _conversions.get(key)) is None or found.has_moved():
        for moved in [other for other, x in list(_conversions.items()) if x.has_moved()]:
            _conversions.pop(moved, None)
        found = _Conversion(key, partial(convert, *map_arrays(_borrowed, views)), tensors)
        found.renew(tensors)
        _conversions[key] = found
    elif found.watch.changed(tensors) and not found.renew(tensors):
        raise ValueError(_BROKEN_GRAPHS)
    found.is_captured |= is_capturing()
    return cast(T, found.value)


@checks.named
def refresh(tensor: Array, *others: Array) -> None:
    """Convert again whatever was converted from these tensors. Captured graphs stay valid.

    Call it before a graph's replay, and after a write that neither torch nor cumoe has seen.
    """
    changed = {}
    for x in (tensor, *others):
        any_array("an argument", x)
        changed[id(_owner(x))] = x
    are_valid = []
    for key, conversion in list(_conversions.items()):
        owners = [owner() for owner in conversion.owners]  # which stay alive while they are read
        if conversion.has_moved():  # the next call will find the tensors where they now are
            _conversions.pop(key, None)
        elif shared := changed.keys() & map(id, owners):
            with scope(changed[shared.pop()]):
                are_valid.append(conversion.renew([x() for x in conversion.tensors]))
    if not all(are_valid):
        raise ValueError(_BROKEN_GRAPHS)


def _synchronize() -> None:
    dlpack.import_cupy().cuda.get_current_stream().synchronize()


def _updated(old: T, new: T) -> T:
    """`old` with the contents of `new`, or else `new`, if its arrays do not fit."""
    targets, sources = list(arrays(old)), list(arrays(new))
    if [(x.shape, x.dtype) for x in targets] != [(x.shape, x.dtype) for x in sources]:
        return new
    for target, source in zip(targets, sources, strict=True):
        if not overlap(span(target), span(source)):  # or else both are the caller's own memory
            store(target, source)
    if isinstance(old, Experts):
        old.refresh()
    return old


def _owner(tensor: Array) -> object:
    """What all views of a tensor keep alive."""
    if dlpack.framework(tensor) == "torch":
        return tensor.untyped_storage()
    while isinstance(base := getattr(tensor, "base", None), type(tensor)):
        tensor = base
    return tensor


def _extent(owner: Any) -> Hashable:
    """Where a torch storage lies: unlike an array, it can be freed and restored while it lives."""
    return (owner.data_ptr(), owner.nbytes()) if hasattr(owner, "data_ptr") else owner is None


def _identity(x: Any) -> Hashable:
    if isinstance(x, tuple):
        return tuple(map(_identity, x))
    return (span(x).start, x.shape, x.strides, x.dtype) if dlpack.is_array(x) else repr(x)


def _borrowed(x: Array) -> Array:
    """A view that does not keep `x` alive, since the array interface has only an address."""
    protocol = "__array_interface__" if isinstance(x, np.ndarray) else "__cuda_array_interface__"
    interface = getattr(bits(x), protocol) | {"stream": None}
    return dlpack.namespace(x).asarray(SimpleNamespace(**{protocol: interface})).view(x.dtype)
