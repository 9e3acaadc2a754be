"""Weights that stay on a GPU from call to call, and the copies of them that kernels read."""

from typing import Any, NamedTuple
from weakref import WeakSet

from ..interop.core import dlpack
from ..interop.core.captures import is_capturing
from ..interop.core.changes import Watch
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..interop.core.spans import address, span
from .descriptions import Description, Found, Indirect, describe_value, interned
from .values import Value, arrays, common_array, view

_residents: "WeakSet[Resident]" = WeakSet()


class _Packing(NamedTuple):
    """What kernels read of a value.

    Attributes:
        tensors: The value's own arrays, which `watch` is of.
        addresses: Of each array in the description.
        copies: Each of those arrays if it is a copy, or None if it is read in place.
        views: Of tensors from other frameworks, whose memory a view keeps in place.
    """

    watch: Watch
    tensors: list[Array]
    description: Description
    addresses: list[int]
    copies: list[Array | None]
    views: list[Array]


class Resident(Value):
    """A value that is packed and described once, and again whenever its tensors have changed."""

    _packing: _Packing | None = None

    def refresh(self) -> None:
        """Take up weights that were changed in place. Captured graphs stay valid.

        A call takes up every change that torch or cumoe has recorded. This is for a graph's replay,
        which runs no Python, and for a write that leaves no record.
        """
        first = common_array(type(self).__name__, self._fields)
        if dlpack.framework(first) == "placeholder" or dlpack.device_of(first) is None:
            vars(self)["_packing"] = None
            return
        with scope(first):
            vars(self)["_packing"] = self._pack()
        _residents.add(self)

    def _for_kernels(self, views: dict[str, Any]) -> dict[str, Any]:
        """What kernels read in place of these CuPy views of its fields, or beside them."""
        raise NotImplementedError

    def _describe(self, found: Found) -> Description:
        packing = self._packing
        if packing is None or packing.watch.changed(packing.tensors):
            if found.views is None:
                raise Indirect
            packing = self._follow()
            found.views += packing.copies
        found.addresses += packing.addresses
        return packing.description

    def _follow(self) -> _Packing:
        """Pack it again for a call, within the call's `Scope`."""
        common_array(type(self).__name__, self._fields)
        packing = self._pack()
        if not is_capturing():  # or nothing has been copied yet
            if any(copy is not None for copy in packing.copies):  # other streams may read them next
                dlpack.import_cupy().cuda.get_current_stream().synchronize()
            vars(self)["_packing"] = packing
        return packing

    def _pack(self) -> _Packing:
        views = {name: view(part) for name, part in self._fields.items()}
        sources, parts, found = list(arrays(self)), views | self._for_kernels(views), Found()
        watch = Watch(sources)
        description = interned(describe_value(type(self), parts, parts.values(), found))
        read = list(arrays(tuple(parts.values())))
        copies = [None if watch.covers(span(x)) else x for x in read]
        if self._packing and self._packing.description == description:
            for i, (old, new) in enumerate(zip(self._packing.copies, copies, strict=True)):
                if old is not None and new is not None:  # graphs have the old copy's address
                    old[...] = new
                    copies[i], found.addresses[i] = old, address(old)
        pairs = list(zip(sources, arrays(tuple(views.values())), strict=True))
        kept = [own for x, own in pairs if dlpack.framework(x) != "torch"]
        return _Packing(watch, sources, description, found.addresses, copies, kept)


def refresh_written() -> None:
    """Refresh every value whose memory cumoe has written, so that their graphs follow too."""
    for value in list(_residents):
        if value._packing and value._packing.watch.written:
            value.refresh()
