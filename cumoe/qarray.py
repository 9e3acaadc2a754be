"""Quantized arrays: codes, scales and a format that travel together."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from . import checks, packing
from .formats import ELEMENTS, FLOATS, UINT8, DType, Format, scale_shape
from .interop import dlpack
from .interop.dlpack import Array
from .interop.scopes import scope
from .values import Value, first_array, map_arrays, on_gpu, view


@dataclass(frozen=True, eq=False)
class QArray(Value):
    """An array `[..., N, K]` whose values are `code * scale`.

    Attributes:
        data: The codes, `uint8 [..., N, K]`. An array of the element's own type is viewed as such.
        scale: `[..., ceil(N / block rows), ceil(K / block columns)]` in float32, BF16 or FP16.
        format: The element type and the block shape.

    Slicing gives a view of `data`. A slice that cuts through blocks gets a finer block, with the
    same scales repeated.
    """

    data: Array
    scale: Array
    format: Format

    def __post_init__(self) -> None:
        checks.instance("QArray", "format", self.format, Format)
        data = checks.array("QArray", "data", self.data, (UINT8, ELEMENTS[self.format.element]))
        scale = checks.array("QArray", "scale", self.scale, FLOATS)
        if data.ndim < 2:
            raise ValueError(f"QArray: data is {list(data.shape)}, but must be [..., N, K]")
        if scale.shape != (wanted := scale_shape(self.format, data.shape)):
            raise ValueError(
                f"QArray: scale is {list(scale.shape)}, but data of {list(data.shape)} "
                f"in {self.format} needs {list(wanted)}"
            )
        if data.dtype != UINT8:
            object.__setattr__(self, "data", dlpack.as_bytes(self.data))
        first_array(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"QArray({list(self.shape)}, {self.format})"

    def __getitem__(self, index: Any) -> Self:
        *leading, rows, columns = _full_index(index, self.ndim)
        block_rows, scale_rows = _slice_blocks(rows, self.shape[-2], self.format.block[0])
        block_columns, scale_columns = _slice_blocks(columns, self.shape[-1], self.format.block[1])
        return replace(
            self,
            data=self.data[(*leading, rows, columns)],
            scale=self.scale[(*leading, ...)][..., scale_rows, :][..., scale_columns],
            format=replace(self.format, block=(block_rows, block_columns)),
        )

    def packed(self) -> Self:
        """This array laid out as the GPU's GEMM reads it: `self`, if it is so already."""
        if not on_gpu(self):
            return self
        with scope(self.data) as owner:
            copy = view(self)._packed
            packed: Self = self if copy is None else map_arrays(owner.export, copy)
            return packed

    @cached_property
    def _packed(self) -> Self | None:
        """The copy that the GEMM reads, or None if it reads this array."""
        data, scale = packing.aligned(self.data), packing.float32(self.scale)
        if data is self.data and scale is self.scale:
            return None
        return replace(self, data=data, scale=scale)


Operand: TypeAlias = Array | QArray


def check_operand(call: str, name: str, x: Any, **sizes: int | None) -> None:
    """Check for an array of floats or a `QArray`, and for its axes if `sizes` are given."""
    if not isinstance(x, QArray):
        checks.array(call, name, x)
    if sizes:
        checks.shape(call, name, x, **sizes)


def storage(x: Operand) -> Format | DType:
    """The format of a `QArray`, or the dtype of an array."""
    return x.format if isinstance(x, QArray) else dlpack.view(x).dtype


def packed(x: Operand) -> Operand:
    """A GPU operand as the GEMM reads it. A `QArray` keeps any copy that this takes."""
    if not isinstance(x, QArray):
        return packing.aligned(x)
    return x if x._packed is None else x._packed


def _full_index(index: Any, ndim: int) -> list[Any]:
    """One entry for each axis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * (ndim - len(parts) + (at < len(parts)))
    if (
        len(parts) != ndim
        or not all(isinstance(part, int | np.integer | slice) for part in parts[:-2])
        or not all(isinstance(part, slice) for part in parts[-2:])
    ):
        raise TypeError(
            f"QArray: cannot index {ndim} axes with {index!r}. "
            "The last two take slices, and the others slices or integers"
        )
    return parts


def _slice_blocks(part: slice, size: int, block: int | None) -> tuple[int | None, Any]:
    """The block side along a sliced axis, and the index that picks its scales."""
    if block is None:
        return None, slice(None)
    owners = np.arange(size)[part] // block
    side = int(np.gcd.reduce(np.flatnonzero(np.diff(owners)) + 1)) or block
    picked = owners[::side].tolist()
    first = picked[0] if picked else 0
    run = range(first, first + len(picked))
    return side, slice(run.start, run.stop) if picked == list(run) else picked
