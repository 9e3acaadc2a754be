"""Whether tensors have changed since something was derived from them.

Two kinds of change can be seen: what torch records, and what cumoe writes itself. A raw write to a
CuPy array, to a torch tensor's `.data` or to an inference tensor leaves no trace.
"""

import sys
from collections.abc import Hashable, Iterable
from weakref import WeakSet

from . import dlpack
from .dlpack import Array
from .spans import overlap, span

_watches: "WeakSet[Watch]" = WeakSet()


class Watch:
    """The state of some tensors when a copy was made of them. It keeps none of them alive."""

    def __init__(self, tensors: Iterable[Array]) -> None:
        tensors = list(tensors)
        self._stamps = [_stamp(x) for x in tensors]
        self._spans = [span(dlpack.view(x)) for x in tensors]
        self._written = False
        _watches.add(self)

    def changed(self, tensors: Iterable[Array]) -> bool:
        """Whether the same tensors have since been written, or given other memory."""
        return self._written or self._stamps != [_stamp(x) for x in tensors]


def wrote(tensors: Iterable[Array]) -> None:
    """Announce a write by cumoe, to every `Watch` of that memory and to torch."""
    for x in tensors:
        if dlpack.framework(x) == "torch" and not x.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(x)
        written = span(dlpack.view(x))
        for watch in list(_watches):
            watch._written |= any(overlap(written, own) for own in watch._spans)


def _stamp(x: Array) -> Hashable:
    if dlpack.framework(x) != "torch":
        return None
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_inference() or x._version
