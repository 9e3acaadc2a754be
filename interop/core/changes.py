"""Whether tensors have changed since something was derived from them.

Two kinds of change can be seen: what torch records, and what cumoe writes itself. A raw write to a
CuPy array, to a torch tensor's `.data` or to an inference tensor leaves no trace.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from threading import Lock
from typing import Any
from weakref import WeakSet, ref

from . import dlpack, views
from .dlpack import Array
from .spans import overlap, span

_REGION_BYTES = 2**26

_watches: defaultdict[int, "WeakSet[Watch]"] = defaultdict(WeakSet)
"""By each region of addresses that they touch, so that a write looks at few of them."""

_lock = Lock()


class Watch:
    """The state of some tensors when a copy was made of them. It keeps none of them alive.

    Attributes:
        written: Whether cumoe has written to their memory since.
    """

    def __init__(self, tensors: Iterable[Array]) -> None:
        tensors = list(tensors)
        distinct = {id(x): i for i, x in enumerate(tensors) if dlpack.framework(x) == "torch"}
        of_torch = {i: tensors[i] for i in distinct.values()}
        self.written = False
        self._addresses = [(i, x.data_ptr()) for i, x in of_torch.items()]
        self._layouts, self._guard = _layouts(of_torch.values()), _guard(of_torch.values())
        # A new storage may have an old one's address.
        self._contents = [(i, ref(x.untyped_storage()), _version(x)) for i, x in of_torch.items()]
        ties = (tie for x in of_torch.values() for tie in views.ties(x))
        self._ties = [*{id(tie[0]): tie for tie in ties}.values()]
        self._spans = [span(x) for x in tensors]
        with _lock:
            for region in {region for own in self._spans for region in _regions(own)}:
                _watches[region].add(self)

    def changed(self, tensors: Sequence[Array], in_values: bool = True) -> bool:
        """Whether the same tensors have been given other memory, or left behind by what they view.

        Unless `in_values` is false, other values at the same addresses count too. Every call asks
        this of every weight. Only torch can count a tensor's writes, or give it other memory.
        """
        of_torch = []
        for i, address in self._addresses:
            if (x := tensors[i]).data_ptr() != address:
                return True
            of_torch.append(x)
        if not self._guard(*of_torch):
            if _layouts(of_torch) != self._layouts:
                return True
            self._guard = _guard(of_torch)
        for i, storage, version in self._contents if in_values else ():
            if (x := tensors[i]).untyped_storage() is not storage() or _version(x) != version:
                return True
        return (in_values and self.written) or views.any_broken(self._ties)

    def covers(self, addresses: range) -> bool:
        """Whether any of these addresses belonged to the tensors."""
        return any(overlap(addresses, own) for own in self._spans)


def _layouts(tensors: Iterable[Array]) -> list[tuple[Any, ...]]:
    return [(x.dtype, x.shape, x.stride()) for x in tensors]


def _guard(tensors: Collection[Array]) -> Any:
    """A function that says whether they still have these layouts, in a third of `_layouts`' time.

    It may say no for other reasons too, such as autocast or inference mode having been turned on.
    """
    make: Any = tensors and getattr(sys.modules["torch"]._C._dynamo.guards, "TensorGuards", None)
    if not make:  # it is private to torch, which may drop it
        return lambda *now: not now
    return make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _version(x: Array) -> int | None:
    return None if x.is_inference() else x._version


def wrote(tensors: Iterable[Array]) -> None:
    """Announce a write by cumoe, to every `Watch` of that memory and to torch."""
    for x in tensors:
        if dlpack.framework(x) == "torch" and not x.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(x)
        written = span(x)
        with _lock:
            near = [watch for region in _regions(written) for watch in _watches.get(region, ())]
        for watch in near:
            watch.written = watch.written or watch.covers(written)


def _regions(addresses: range) -> range:
    return range(addresses.start // _REGION_BYTES, addresses.stop // _REGION_BYTES + 1)
