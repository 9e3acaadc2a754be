"""Weights that stay on a GPU from call to call, and the copies of them that kernels read."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ..interop.core import dlpack
from ..interop.core.captures import is_capturing
from ..interop.core.changes import Watch
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..interop.core.spans import address, span
from ..interop.core.views import tie
from .descriptions import Description, Found, Indirect, describe_value, interned
from .values import Value, arrays, common_array, view

_residents: "WeakValueDictionary[int, Resident]" = WeakValueDictionary()


class _Packing(NamedTuple):
    """What kernels read of a value.

    Attributes:
        tensors: The value's own arrays, which `watch` is of.
        outline: What `description` is the interned form of. Only this compares by value.
        addresses: Of each array in the description.
        copies: Each of those arrays if it is a copy, or None if it is read in place.
        views: Of tensors from other frameworks, whose memory a view keeps in place.
        has_copies: If not, the tensors' values may change as they like.
    """

    watch: Watch
    tensors: list[Array]
    outline: Description
    description: Description
    addresses: list[int]
    copies: list[Array | None]
    views: list[Array]
    has_copies: bool


class Resident(Value):
    """A value that is packed and described once, and again whenever its tensors have changed."""

    _packing: _Packing | None = None

    def refresh(self) -> None:
        """Take up weights that were changed in place. Captured graphs stay valid.

        A call takes up every change that torch or cumoe has recorded. This is for a graph's replay,
        which runs no Python, and for a write that leaves no record.
        """
        first = common_array(type(self).__name__, self._fields)
        for x in arrays(self):
            if dlpack.framework(x) == "torch":
                tie(x, x._base)
        if dlpack.framework(first) == "placeholder" or dlpack.device_of(first) is None:
            vars(self)["_packing"] = None
            return
        with scope(first):
            if self._packing or not is_capturing():  # or else the call will pack, within the graph
                self._follow()

    def _for_kernels(self, views: dict[str, Any]) -> dict[str, Any]:
        """What kernels read in place of these CuPy views of its fields, or beside them."""
        raise NotImplementedError

    def _describe(self, found: Found) -> Description:
        packing = self._packing
        if packing is None or packing.watch.changed(packing.tensors, packing.has_copies):
            if found.views is None:
                raise Indirect
            packing = self._follow()
            found.views += packing.copies
        found.addresses += packing.addresses
        return packing.description

    def _follow(self) -> _Packing:
        """Pack it again, within a `Scope`."""
        common_array(type(self).__name__, self._fields)
        packing = self._pack()
        if packing.has_copies:
            if is_capturing():  # nothing has been copied yet
                return packing
            dlpack.import_cupy().cuda.get_current_stream().synchronize()  # for other streams
        vars(self)["_packing"] = packing
        _residents[id(self)] = self
        return packing

    def _pack(self) -> _Packing:
        sources = list(arrays(self))
        watch = Watch(sources)  # first, so that it sees whatever changes while they are read
        views = {name: view(part) for name, part in self._fields.items()}
        parts, found = views | self._for_kernels(views), Found()
        outline = describe_value(type(self), parts, found)
        read = list(arrays(tuple(parts.values())))
        copies = [None if watch.covers(span(x)) else x for x in read]
        if self._packing and self._packing.outline == outline:
            for i, (old, new) in enumerate(zip(self._packing.copies, copies, strict=True)):
                if old is not None and new is not None:  # graphs have the old copy's address
                    old[...] = new
                    copies[i], found.addresses[i] = old, address(old)
        pairs = zip(sources, arrays(tuple(views.values())), strict=True)
        kept = [own for x, own in pairs if dlpack.framework(x) != "torch"]
        has_copies = any(copy is not None for copy in copies)
        return _Packing(
            watch, sources, outline, interned(outline), found.addresses, copies, kept, has_copies
        )


class _Survey(NamedTuple):
    """A `Composite` as a call last found it. Most fields are as in `_Packing`.

    Attributes:
        parts: Each `Resident`, and the `watch` of the packing that it had then.
    """

    watch: Watch
    tensors: list[Array]
    description: Description
    addresses: list[int]
    has_copies: bool
    parts: list[tuple[Resident, Watch]]

    def holds(self) -> bool:
        for part, watch in self.parts:
            if (packing := part._packing) is None or packing.watch is not watch:
                return False
        return not self.watch.changed(self.tensors, self.has_copies)


class Composite:
    """For a value of `Resident`s and other arrays, to be described again only after a change."""

    _fields: Any
    _survey: _Survey | None = None

    def _describe(self, found: Found) -> Description:
        if (survey := self._survey) is not None and survey.holds():
            found.addresses += survey.addresses
            return survey.description
        description = interned(describe_value(type(self), self._fields, found))
        if found.views is None:  # so no address is that of a copy or a view for this call alone
            vars(self)["_survey"] = self._surveyed()
        return description

    def _surveyed(self) -> _Survey:
        """It is described again once it is watched, so that no change falls between the two."""
        residents = [x for x in self._fields.values() if isinstance(x, Resident)]
        packed = [(x, packing) for x in residents if (packing := x._packing)]
        tensors = [x for x in arrays(self) if dlpack.framework(x) == "torch"]
        tensors += [x for _, packing in packed for x in packing.views]
        has_copies = any(packing.has_copies for _, packing in packed)
        parts = [(x, packing.watch) for x, packing in packed]
        watch, found = Watch(tensors), Found()
        description = interned(describe_value(type(self), self._fields, found))
        return _Survey(watch, tensors, description, found.addresses, has_copies, parts)


def drop_offloaded() -> None:
    """Free the copies of every value whose tensors torch has moved to the CPU."""
    for value, packing in _packed():
        if getattr(packing.tensors[0], "is_cpu", False):
            vars(value)["_packing"] = None


def refresh_written() -> None:
    """Refresh every value whose memory cumoe has written, so that their graphs follow too."""
    for value, packing in _packed():  # if its tensors have moved, that memory is another's now
        if packing.watch.written and not packing.watch.changed(packing.tensors, in_values=False):
            value.refresh()


def _packed() -> list[tuple[Resident, _Packing]]:
    values = [ref() for ref in _residents.valuerefs()]  # a copy, since other threads may add more
    return [(x, packing) for x in values if x is not None and (packing := x._packing)]
