"""A prepared call: its launches, with a base and an offset in place of each address."""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from struct import Struct
from threading import get_ident
from typing import Any

import numpy as np

from ..base.dtypes import UINT8
from ..base.limits import round_up
from ..base.values import Value, arrays, unchecked
from ..interop.core.dlpack import Array
from ..interop.core.frameworks import Framework
from ..interop.core.placeholder import Placeholder
from . import device, launch, tensor_map
from .builder import BUFFER_ALIGNMENT, BUFFERS, Builder, base_of, origin
from .tensor_map import TensorMap
from .trace import note

_WORD = 8


class Program:
    """It holds no arrays, so all layers of one shape and format share it.

    The arguments of all its kernels lie in one block of words. A launch fills each word that is a
    pointer with an address plus an offset. The addresses are numbered: those of the arguments, of
    the results, of one allocation for all temporaries, and of the buffers.
    """

    def __init__(self, builder: Builder, result: Any) -> None:
        self.launches, self._result, self._device = builder.launches, result, device.current()
        self._lay_out_memory(builder, list(arrays(result)))
        self._lay_out_arguments()

    def _lay_out_memory(self, builder: Builder, results: list[Placeholder]) -> None:
        """Find `_places`: for each base, an address's number, and what to add to an offset."""
        given = len(builder.origins) - len(builder.allocations)
        self._allocations = [(x.shape, x.dtype) for x in results]
        self._temporaries = given + len(results)
        self._places = {base: (base, -builder.origins[base]) for base in range(given)}
        for number, x in enumerate(results, given):
            self._places[base_of(x.address)] = number, -x.address
        workspace = builder.workspace
        self._buffers = self._temporaries if workspace is None else base_of(workspace.address)
        self._alignment = 1 if workspace is None else BUFFER_ALIGNMENT
        self._places[BUFFERS] = self._temporaries + 1, -origin(BUFFERS)
        size = builder.buffer_bytes if workspace is None else 0
        for x in builder.allocations:
            if base_of(x.address) not in self._places:
                self._places[base_of(x.address)] = self._temporaries, size - x.address
                size += round_up(x.size * x.itemsize, BUFFER_ALIGNMENT)
        self._allocations += [((size,), UINT8)] if size else []

    def _lay_out_arguments(self) -> None:
        block, patches = bytearray(), {}
        self._maps: list[tuple[int, bytes, int, int]] = []
        self._starts: list[list[int]] = []
        for each in self.launches:
            self._starts.append([])
            for argument in each.arguments:
                self._starts[-1].append(start := len(block))
                block += bytes(argument).ljust(round_up(ctypes.sizeof(argument), _WORD), b"\0")
                for at, kind in _pointers(argument.__class__):
                    at += start
                    if pointer := int.from_bytes(block[at : at + _WORD], "little"):
                        number, shift = self._places[base_of(pointer)]
                        patches[at // _WORD] = number, pointer + shift
                        if kind is TensorMap:
                            layout = bytes(_WORD) + block[at + _WORD : at + ctypes.sizeof(kind)]
                            self._maps.append((at, layout, number, pointer + shift))
        self._block, self._patched = bytes(block), np.array([*patches], np.intp)
        self._numbers, self._offsets = (
            np.array([*patches.values()], np.int64).reshape(-1, 2).T.copy()
        )

    def run(self, addresses: list[int], framework: Framework) -> Any:
        """Launch on the arrays at `addresses`, on the stream and in the memory of `framework`."""
        previous = device.switch(self._device)
        try:
            stream, is_dry = framework.stream(self._device), note(self.launches)
            made = _bind(self, framework, stream, is_dry, get_ident())(addresses)
        finally:
            if previous != self._device:
                device.switch(previous)
        return _filled(self._result, iter(made))


@lru_cache(4096)
def _bind(
    program: Program, framework: Framework, stream: int, is_dry: bool, thread: int
) -> Callable[[list[int]], list[Array]]:
    """What allocates, fills a thread's own block of arguments, and starts the kernels.

    Every kernel is compiled here, before any of them starts. The driver copies the arguments of a
    launch, so the next call may overwrite them at once.
    """
    block = memoryview(bytearray(program._block))
    words = np.frombuffer(block, np.int64)
    starters = [
        launch.bind(each, stream, [words.ctypes.data + start for start in starts])
        for each, starts in zip(program.launches, program._starts, strict=True)
        if not is_dry
    ]
    allocators = [framework.allocator(*layout) for layout in program._allocations]
    table = np.empty(program._temporaries + 2, np.int64)  # of addresses; NumPy fills it more slowly
    fill = partial(Struct(f"{len(table)}n").pack_into, table.data.cast("B"), 0)
    maps = [(block[at : at + 128], layout, n, offset) for at, layout, n, offset in program._maps]

    def run(addresses: list[int]) -> list[Array]:
        made = []
        for allocate in allocators:
            made.append(x := allocate())
            addresses.append(framework.address(x))
        if len(addresses) == program._temporaries:
            addresses.append(0)
        addresses.append(round_up(addresses[program._buffers], program._alignment))
        fill(*addresses)
        words[program._patched] = table[program._numbers] + program._offsets
        for place, layout, number, offset in maps:
            place[:] = tensor_map.encode(layout, addresses[number] + offset)
        for start in starters:
            if (status := start())[0]:
                device.ok(status)
        return made

    return run


def _filled(x: Any, made: Iterator[Array]) -> Any:
    """A result, with the arrays that were `made` in place of its placeholders."""
    if isinstance(x, Placeholder):
        return next(made)
    if isinstance(x, Value):
        return unchecked(type(x), {name: _filled(part, made) for name, part in x._fields.items()})
    return tuple(_filled(part, made) for part in x) if isinstance(x, tuple) else x


@cache
def _pointers(kind: Any) -> list[tuple[int, Any]]:
    """The offset and the type of each `c_void_p` and `TensorMap` within a ctypes type."""
    if kind in (ctypes.c_void_p, TensorMap):
        return [(0, kind)]
    members = []
    if issubclass(kind, ctypes.Structure):
        members = [(getattr(kind, name).offset, member) for name, member, *_ in kind._fields_]
    elif issubclass(kind, ctypes.Array):
        item: Any = kind._type_
        members = [(at, item) for at in range(0, ctypes.sizeof(kind), ctypes.sizeof(item))]
    return [(at + inner, own) for at, member in members for inner, own in _pointers(member)]
