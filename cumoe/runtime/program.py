"""A prepared call: its launches, with a base and an offset in place of each address."""

import ctypes
from collections.abc import Iterator
from functools import cache, lru_cache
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

_WORD = 8


class Program:
    """It holds no arrays and never changes, so layers, streams and threads all share it.

    The arguments of all its kernels lie in one block of words, each kernel's followed by the table
    of pointers to them that the driver takes. A launch copies that block, and adds an address to
    each word that holds an offset. The addresses are numbered: those of the arguments, of the
    results, of one allocation for all temporaries, of the buffers, and of the block itself.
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
        self._maps: list[tuple[int, bytes]] = []
        self._tables: list[int] = []
        for each in self.launches:
            starts = []
            for argument in each.arguments:
                starts.append(len(block))
                block += bytes(argument).ljust(round_up(ctypes.sizeof(argument), _WORD), b"\0")
                for at, kind in _pointers(argument.__class__):
                    at += starts[-1]
                    if pointer := int.from_bytes(block[at : at + _WORD], "little"):
                        number, shift = self._places[base_of(pointer)]
                        patches[at // _WORD] = number, pointer + shift
                        if kind is TensorMap:
                            layout = bytes(_WORD) + block[at + _WORD : at + ctypes.sizeof(kind)]
                            self._maps.append((at // _WORD, layout))
            self._tables.append(len(block))
            for start in starts:
                patches[len(block) // _WORD] = self._temporaries + 2, start
                block += bytes(_WORD)
        self._words = np.frombuffer(block, np.int64)
        self._patched = np.array([*patches], np.intp)
        self._numbers, self._offsets = np.array([*patches.values()], np.int64).reshape(-1, 2).T

    def run(self, addresses: list[int], framework: Framework) -> Any:
        """Launch on the arrays at `addresses`, on the stream and in the memory of `framework`."""
        previous = device.switch(self._device)
        try:
            made = framework.allocate(self._allocations, self._device)
            if not launch.note(self.launches):
                addresses += map(framework.address, made)
                self._start(addresses, framework.stream(self._device))
        finally:
            if previous != self._device:
                device.switch(previous)
        return _filled(self._result, iter(made))

    def _start(self, addresses: list[int], stream: int) -> None:
        kernels, words = _bound(self, stream), self._words.copy()
        if len(addresses) == self._temporaries:
            addresses.append(0)
        block = words.ctypes.data
        addresses += round_up(addresses[self._buffers], self._alignment), block
        words[self._patched] = np.array(addresses)[self._numbers] + self._offsets
        for at, layout in self._maps:
            words[at : at + 16] = tensor_map.encode(layout, words.item(at))
        for start, table in zip(kernels, self._tables, strict=True):
            device.ok(start(block + table, 0))


@lru_cache(4096)
def _bound(program: Program, stream: int) -> list[launch.Starter]:
    """Every kernel is compiled here, before any of them starts."""
    return [launch.bind(each, stream) for each in program.launches]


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
