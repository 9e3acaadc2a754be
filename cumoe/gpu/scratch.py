"""Dividing one allocation among the buffers of a call."""

from typing import Any

import cupy

from .. import packing
from ..base.dtypes import FP32, UINT8, DType
from ..base.limits import round_up
from ..formats import ELEMENTS, Format, data_shape, has_outer_scale, scale_dtype, scale_shape
from ..interop.core.dlpack import Array
from ..qarray import QArray
from ..runtime.launch import address
from ..runtime.sources import struct

_ALIGNMENT = 256


class Scratch:
    """Hands out addresses in `memory`, an array of bytes. With none it only measures."""

    def __init__(self, memory: Any = None) -> None:
        self._memory = memory
        self._start = self._end = round_up(address(memory), _ALIGNMENT)

    def take(self, size: int) -> int:
        taken, self._end = self._end, self._end + round_up(size, _ALIGNMENT)
        return taken

    @property
    def size(self) -> int:
        """The bytes that hold all that was taken, wherever they start."""
        return self._end - self._start + _ALIGNMENT

    def array(self, start: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype, self._memory.data + (start - address(self._memory)))


class Matrix:
    """Aligned rows in scratch, of a 16-bit type or in a format.

    Attributes:
        element: The type of a value or a code.
        stride: The elements of `data` from one row to the next.
    """

    def __init__(self, scratch: Scratch, rows: int, columns: int, storage: Format | DType) -> None:
        self._scratch, self.rows, self.storage = scratch, rows, storage
        self.width, self.scales, self.groups = columns, 0, 0
        if isinstance(storage, Format):
            self.element, self._dtype = ELEMENTS[storage.element], UINT8
            self.width = data_shape(storage, (columns,))[0]
            self._scale_rows, self.groups = scale_shape(storage, (rows, columns))
            self.scales = scratch.take(self._scale_rows * self.groups * FP32.itemsize)
            self._outer_scale = scratch.take(has_outer_scale(storage) * FP32.itemsize)
        else:
            self.element = self._dtype = storage
        self.stride = round_up(self.width, packing.ALIGNMENT // self._dtype.itemsize)
        self.data = scratch.take(rows * self.stride * self._dtype.itemsize)

    def tokens(self) -> Any:
        tokens = struct("Tokens")(self.data, self.stride * self._dtype.itemsize)
        if self.groups:
            tokens.scales = self.scales, 0, (self._scale_rows > 1) * self.groups, self.groups > 1
        return tokens

    def output(self) -> Any:
        return struct("Output")(self.data, self.scales, self.stride, self.groups)

    def array(self) -> Any:
        """As an array or a `QArray`."""
        array, format = self._scratch.array, self.storage
        data = array(self.data, (self.rows, self.stride), self._dtype)[:, : self.width]
        if not isinstance(format, Format):
            return data
        scale = array(self.scales, (self._scale_rows, self.groups), scale_dtype(format))
        outer = array(self._outer_scale, (1, 1), FP32) if has_outer_scale(format) else None
        return QArray(data, scale, format, outer_scale=outer)
