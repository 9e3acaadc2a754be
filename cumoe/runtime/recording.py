"""The launches of one call, made again on arrays that lie elsewhere.

Each address in a kernel's arguments is kept as an offset from a base. The bases are those of the
caller's arrays, of the results, and of one block that holds all other memory that the call took.
The arguments' ctypes types say where the addresses are.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

import cupy

from ..base.dtypes import UINT8
from ..base.limits import round_up
from ..interop.core.direct import ALIGNMENT, Framework
from ..interop.core.dlpack import Array
from ..interop.core.spans import overlap, span
from . import device
from .launch import Launch, address
from .recorder import Log
from .tensor_map import TensorMap


class Unrepeatable(Exception):
    """An address or a result of the call cannot be traced to exactly one array."""


class Memory(NamedTuple):
    """The CuPy arrays of a call.

    Attributes:
        given: Those that the caller may replace.
        written: Those among them that may overlap no other.
        fixed: Those that stay where they are for as long as the recording is used.
        results: Those that it allocated and returned.
    """

    given: Sequence[Array]
    written: Sequence[Array]
    fixed: Sequence[Array]
    results: Sequence[Array]


class Recording:
    """It holds no arrays. A replay writes into it, so it serves one thread."""

    def __init__(self, log: Log, memory: Memory, framework: Framework) -> None:
        self._framework, self._device, self._launches = framework, device.current(), log.launches
        self._clashes = _clashes(memory)
        self._allocators = [framework.empty(x.shape, x.dtype, self._device) for x in memory.results]
        self._results = len(memory.results)
        regions, scratch = _regions(log, memory)
        if scratch:
            self._allocators.append(framework.empty((scratch,), UINT8, self._device))

        self._pointers: list[tuple[Any, int, int]] = []
        self._maps: list[tuple[Any, int, int, Callable[[int], Any]]] = []
        for slot in _slots(log.launches):
            noted = log.maps.get(bytes(slot))
            if noted and (place := _locate(noted.pointer, regions)):
                self._maps.append((slot, *place, noted.encode))
            elif isinstance(slot, ctypes.c_void_p) and (place := _locate(slot.value or 0, regions)):
                self._pointers.append((slot, *place))
            elif not memory.fixed:  # so nothing is known to keep that memory where it is
                raise Unrepeatable

    def replay(self, addresses: list[int]) -> list[Array] | None:
        """Launch on the arrays at `addresses`, and return the results.

        None means that nothing was done, and that the call must be made in full.
        """
        bases = [0, *addresses]
        for first, second, distances in self._clashes:
            if bases[first] - bases[second] in distances:
                return None
        previous = cupy.cuda.runtime.getDevice()
        cupy.cuda.runtime.setDevice(self._device)  # a new thread has no context until then
        try:
            return self._launch(bases)
        finally:
            if previous != self._device:
                cupy.cuda.runtime.setDevice(previous)

    def _launch(self, bases: list[int]) -> list[Array] | None:
        if (stream := self._framework.stream(self._device)) is None:
            return None
        made = [allocate() for allocate in self._allocators]
        bases += map(self._framework.address, made)
        for slot, base, offset in self._pointers:
            slot.value = bases[base] + offset
        for slot, base, offset, encode in self._maps:
            ctypes.memmove(slot, encode(bases[base] + offset), len(slot))
        for launch in self._launches:
            launch.start(stream)
        return made[: self._results]


class _Region(NamedTuple):
    """Addresses of the recorded call, which are offsets from `origin` in base number `base`.

    Base 0 is the null address. Those of the given arrays, the results and the scratch follow.
    """

    span: range
    base: int
    origin: int


def _region(x: Array, base: int) -> _Region:
    return _Region(span(x), base, address(x))


def _regions(log: Log, memory: Memory) -> tuple[list[_Region], int]:
    """The regions that move from call to call, and the bytes of scratch."""
    regions = [_region(x, base) for base, x in enumerate((*memory.given, *memory.results), 1)]
    unreturned = [span(x) for x in log.arrays]
    for x in memory.results:
        if span(x) not in unreturned or not x.flags.c_contiguous:
            raise Unrepeatable
        unreturned.remove(span(x))
    base, size = len(regions) + 1, 0
    for taken in unreturned:
        regions.append(_Region(taken, base, taken.start - size))
        size += round_up(len(taken), ALIGNMENT)
    return regions, size


def _clashes(memory: Memory) -> list[tuple[int, int, range]]:
    """Pairs of bases, and the distances between them at which a written array overlaps another."""
    given = [_region(x, base) for base, x in enumerate(memory.given, 1)]
    fixed = [_Region(span(x), 0, 0) for x in memory.fixed]
    written = {base for base, x in enumerate(memory.given, 1) for y in memory.written if x is y}
    clashes = []
    for a, b in (*combinations(given, 2), *product(given, fixed)):
        if overlap(a.span, b.span):  # an address there could belong to either
            raise Unrepeatable
        if a.base in written or b.base in written:
            apart = a.origin - b.origin
            low, high = b.span.start - a.span.stop, b.span.stop - a.span.start
            clashes.append((a.base, b.base, range(apart + low + 1, apart + high)))
    return clashes


def _locate(pointer: int, regions: list[_Region]) -> tuple[int, int] | None:
    """The base and offset of an address that moves."""
    for region in regions:
        if pointer in region.span:
            return region.base, pointer - region.origin
    return None


def _slots(launches: list[Launch]) -> Iterator[Any]:
    """The pointers and tensor maps that are set in the launches' arguments, as views of them."""
    for launch in launches:
        for argument in launch.arguments:
            for kind, offset in _slot_offsets(argument.__class__):
                slot = kind.from_address(ctypes.addressof(argument) + offset)
                if any(bytes(slot)):
                    yield slot


@cache
def _slot_offsets(kind: Any) -> list[tuple[Any, int]]:
    if kind in (ctypes.c_void_p, TensorMap):
        return [(kind, 0)]
    members = []
    if issubclass(kind, ctypes.Structure):
        members = [(member, getattr(kind, name).offset) for name, member, *_ in kind._fields_]
    elif issubclass(kind, ctypes.Array):
        item: Any = kind._type_
        members = [(item, at) for at in range(0, ctypes.sizeof(kind), ctypes.sizeof(item))]
    return [(slot, at + offset) for member, at in members for slot, offset in _slot_offsets(member)]
