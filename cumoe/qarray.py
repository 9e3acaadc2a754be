"""Quantized arrays: codes, scales and a format that travel together."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, SupportsIndex, TypeAlias, cast

import numpy as np

from .base import checks
from .base.display import Facts, Summarized
from .base.dtypes import FLOATS, FP32, INDICES, INT32, UINT8, DType
from .base.values import Value, arrays, common_array, footprint, map_arrays, on_gpu, view
from .formats import (
    SCALES,
    Format,
    block_shape,
    data_shape,
    has_outer_scale,
    scale_dtype,
    scale_shape,
)
from .interop.core import dlpack, views
from .interop.core.captures import is_capturing
from .interop.core.dlpack import Array
from .interop.core.scopes import scope
from .packing import nibbles
from .packing.ranges import check_ranges
from .packing.rows import aligned, contiguous, has_aligned_rows, take_columns
from .packing.scales import has_gemm_scales, with_gemm_scales


@dataclass(frozen=True, eq=False, repr=False)
class QArray(Value, Summarized):
    """An array `[..., N, K]` whose values are `(code - zero) * scale * outer_scale`.

    Attributes:
        data: The codes, as `uint8`. 4-bit ones go two to a byte along K, low nibble first. INT4
            codes are unsigned and INT8 codes signed.
        scale: `[..., ceil(N / block rows), ceil(K / block columns)]`, in float32, BF16 or FP16, or
            as `uint8` if the format's scales have 8 bits.
        format: The element type, the block shape and the scale type.
        zero: The zero points of integer codes, shaped like `scale`: `uint8` for INT4 (by default
            8), `int8` for INT8 (by default 0), or floats.
        outer_scale: Floats that broadcast to `[..., N, 1]`. A number is made an array.
        group_index: `[..., K]`, each column's scale group under act-order.
        order: `int32 [..., K]`, in place of `group_index`: stored column `j` is column `order[j]`,
            and the blocks are those of the stored columns.

    Codes or scales in their own narrow type are viewed as `uint8`. Slicing gives a view of `data`.
    A slice that cuts through blocks gets a finer block, with the same scales repeated.
    """

    data: Array
    scale: Array
    format: Format
    _: KW_ONLY
    zero: Array | None = None
    outer_scale: Array | None = None
    group_index: Array | None = None
    order: Array | None = None

    def __post_init__(self) -> None:
        checks.instance("QArray", "format", self.format, Format)
        if self.format.element == "e2m1" and _is_torch_fp4(self.data):
            object.__setattr__(self, "data", dlpack.as_bytes(self.data))
        self._as_bytes("data", self.format.code.dtype if self.format.bits == 8 else UINT8)
        if self.data.ndim < 2:
            raise ValueError(f"QArray: data is {list(self.data.shape)}, but must be [..., N, K]")
        if self.format.scale == "float32":
            checks.array("QArray", "scale", self.scale, FLOATS)
        else:
            self._as_bytes("scale", SCALES[self.format.scale])
        self._check_shape("scale", scale_shape(self.format, self.shape))
        common_array("QArray", vars(self))
        if self.zero is not None:
            self._check_zero()
        if self.outer_scale is not None:
            self._check_outer_scale()
        if self.group_index is not None or self.order is not None:
            self._check_act_order()

    def _as_bytes(self, name: str, narrow: DType) -> None:
        given = getattr(self, name)
        if checks.array("QArray", name, given, dict.fromkeys((UINT8, narrow))).dtype != UINT8:
            object.__setattr__(self, name, dlpack.as_bytes(given))

    def _check_shape(self, name: str, wanted: tuple[int, ...]) -> None:
        if (shape := tuple(getattr(self, name).shape)) != wanted:
            raise ValueError(
                f"QArray: {name} is {list(shape)}, but data of {list(self.shape)} "
                f"in {self.format} needs {list(wanted)}"
            )

    def _check_zero(self) -> None:
        if self.format.code.zero is None:
            raise ValueError(f"QArray: zero is for integer codes, and {self.format} has floats")
        checks.array("QArray", "zero", self.zero, (self.format.code.zero_dtype, *FLOATS))
        self._check_shape("zero", tuple(self.scale.shape))

    def _check_outer_scale(self) -> None:
        if not dlpack.is_array(self.outer_scale):
            number = checks.number("QArray", "outer_scale", self.outer_scale)
            with scope(self.data) as owner:
                array = dlpack.namespace(view(self.data)).full((1, 1), number, FP32)
                object.__setattr__(self, "outer_scale", owner.export(array))
        outer = checks.array("QArray", "outer_scale", self.outer_scale)
        checks.broadcasts("QArray", "outer_scale", outer, (*self.shape[:-1], 1), "one for each row")

    def _check_act_order(self) -> None:
        """Values are checked only on the CPU, where that does not wait for a device."""
        if self.group_index is not None and self.order is not None:
            raise ValueError("QArray: give group_index or order, not both")
        name = "group_index" if self.order is None else "order"
        dtypes = INDICES if self.order is None else (INT32,)
        index = checks.array("QArray", name, getattr(self, name), dtypes)
        self._check_shape(name, (*self.shape[:-2], self.shape[-1]))
        if not isinstance(index, np.ndarray):
            return
        if self.order is None:
            if ((index < 0) | (index >= (groups := self.scale.shape[-1]))).any():
                raise ValueError(f"QArray: group_index must be from 0 to {groups - 1}")
        elif (np.sort(index) != np.arange(self.shape[-1])).any():
            raise ValueError(f"QArray: order must name each of the {self.shape[-1]} columns once")

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., N, K]`, in values, however the codes are packed."""
        *leading, width = self.data.shape
        return (*leading, width * 8 // self.format.bits)

    @property
    def ndim(self) -> int:
        """The number of axes in `shape`."""
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def _facts(self) -> Facts:
        return {"shape": list(self.shape), "format": self.format, **footprint(self, (self,))}

    @property
    def tiled(self) -> tuple[int, int] | None:
        """N and K if the codes are in the tiles that `packed()` makes, or None if in rows."""
        return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("tiled", None)  # cumoe 0.1 has this field, which is always None
        super().__setstate__(state)

    def __getitem__(self, index: Any) -> "QArray":
        *leading, rows, columns = _full_index(index, self.ndim)
        whole = range(self.shape[-1])[columns] == range(self.shape[-1])
        if not whole and self.order is not None:
            raise ValueError("QArray: packed() has sorted these columns; slice K before packing")
        block_rows, scale_rows = _slice_blocks(rows, self.shape[-2], self.format.block[0])
        block_columns, scale_columns = _slice_blocks(columns, self.shape[-1], self.format.block[1])
        data = self._data_at(leading, rows, columns)
        if dlpack.framework(data) == "torch":
            views.tie(data, self.data)
        group_index, order = map_arrays(
            lambda x: x[(*leading, ...)], (self.group_index, self.order)
        )
        scale, zero = map_arrays(
            lambda x: x[(*leading, ...)][..., scale_rows, :], (self.scale, self.zero)
        )
        if whole:
            block_columns = self.format.block[1]
        elif group_index is None:
            scale, zero = map_arrays(lambda x: x[..., scale_columns], (scale, zero))
        else:  # the groups that remain differ in size, so each column gets a scale of its own
            with scope(data) as owner:
                groups = view(group_index)[..., columns]
                scale, zero = map_arrays(
                    lambda x: owner.export(take_columns(view(x), groups)), (scale, zero)
                )
            block_columns, group_index = 1, None
        return replace(
            self,
            data=data,
            scale=scale,
            format=replace(self.format, block=(block_rows, block_columns)),
            zero=zero,
            outer_scale=map_arrays(lambda x: _slice_broadcast(x, leading, rows), self.outer_scale),
            group_index=group_index,
            order=order,
        )

    def _data_at(self, leading: list[Any], rows: slice, columns: slice) -> Array:
        return self.data[(*leading, rows, _byte_slice(columns, self.shape[-1], self.format.bits))]

    def packed(self) -> "QArray":
        """This array laid out as the GPU's GEMM reads it: `self`, if it is so already.

        Rows are aligned to 16 bytes, 4-bit codes are tiled, and act-order columns are
        sorted by group, which turns `group_index` into `order`. Scales may be transposed in memory,
        or repeated for a finer block. The values stay the same. On the CPU this does nothing.

        `matmul` does this on every call, so pack weights that it will use again. Outside a graph's
        capture this also waits for the GPU, and refuses scales that the GEMM cannot decode.
        """
        if not on_gpu(self):
            return self
        with scope(self.data, arrays(self)) as owner:
            own = view(self)
            new = _checked(laid_out(own))
            return self if new is own else cast(QArray, map_arrays(owner.export, new))

    def unpacked(self) -> "QArray":
        """The same values, with the codes in rows: `self`, unless `packed()` has tiled them."""
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Packed(QArray):
    """4-bit weights whose codes are in the order of the GPU's GEMM, as `packed()` gives them.

    `data` is `[..., ceil(N / 8), ceil(K / 32), 128]`: see cumoe/packing/nibbles.py. Moving to the
    CPU, pickling, and slicing N or K give an ordinary `QArray` again.

    Attributes:
        sides: N and K, which the padded tiles do not tell.
    """

    _: KW_ONLY
    sides: tuple[int, int]

    def __post_init__(self) -> None:
        tiles = tuple(getattr(self.data, "shape", ()))[-3:]
        if self.format.bits != 4 or tiles != nibbles.tiled_shape(self.sides):
            raise ValueError(f"Packed: data is not what packed() makes of {list(self.sides)} codes")
        super().__post_init__()

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., N, K]`, in values."""
        return (*self.data.shape[:-3], *self.sides)

    @property
    def tiled(self) -> tuple[int, int]:
        """N and K."""
        return self.sides

    def unpacked(self) -> QArray:
        """The same values, with a copy of the codes in rows."""
        with scope(self.data) as owner:
            data = owner.export(nibbles.untile(view(self.data), *self.sides))
        parts = {name: part for name, part in self._fields.items() if name != "sides"}
        return QArray(**parts | {"data": data})

    def _on_cpu(self) -> QArray:
        return self.unpacked()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return object.__new__, (QArray,), self.unpacked().__getstate__()

    def __getitem__(self, index: Any) -> QArray:
        parts = zip(self.sides, _full_index(index, self.ndim)[-2:], strict=True)
        whole = all(range(side)[part] == range(side) for side, part in parts)
        return super().__getitem__(index) if whole else self.unpacked()[index]

    def _data_at(self, leading: list[Any], rows: slice, columns: slice) -> Array:
        return self.data[(*leading, ...)]


Operand: TypeAlias = Array | QArray

Allocator: TypeAlias = Callable[[tuple[int, ...], DType], Array]

Static: TypeAlias = Array | float | None
"""A calibrated scale, if there is one: the outer scale, where a format has that."""


class WrongLayout(Exception):
    """A kernel cannot read an argument as it is: `WrongLayout(its name, what converts it)`."""


def check_operand(call: str, name: str, x: Any, **sizes: int | None) -> None:
    """Check for an array of floats or a `QArray`, and for its axes if `sizes` are given."""
    if dlpack.is_array(x) and (dtype := checks.view(call, name, x).dtype).itemsize == 1:
        raise TypeError(
            f"{call}: {name} is {dtype}; give codes their scales with "
            "cumoe.QArray(data, scale, format)"
        )
    if not isinstance(x, QArray):
        checks.array(call, name, x)
    if sizes:
        checks.shape(call, name, x, **sizes)


def storage(x: Operand) -> Format | DType:
    """The format of a `QArray`, or the dtype of an array."""
    return x.format if isinstance(x, QArray) else dlpack.view(x).dtype


def is_packed(q: QArray) -> bool:
    """Whether the GEMM can read it as it is. This looks only at types, shapes and strides."""
    if q.group_index is not None or not (q.order is None or q.order.flags.c_contiguous):
        return False
    if q.format.bits == 4 and not (isinstance(q, Packed) and q.data.flags.c_contiguous):
        return False
    return has_aligned_rows(q.data) and has_gemm_scales(q)


def packed(x: Operand) -> Operand:
    """As `laid_out`, for weights that are packed once. So a copy is checked too, which waits."""
    new = laid_out(x)
    return new if new is x or not isinstance(new, QArray) else _checked(new)


def _checked(q: QArray) -> QArray:
    if not (on_gpu(q) and is_capturing()):
        check_ranges(q)
    return q


def laid_out(x: Operand) -> Operand:
    """A GPU operand as the GEMM reads it: `x`, or a new one that shares what needs no change."""
    if not isinstance(x, QArray):
        return aligned(x)
    if is_packed(x):
        return x
    q = with_gemm_scales(sorted_by_group(x), is_lowered=isinstance(x, Packed))
    q = q if q.order is None else replace(q, order=contiguous(q.order))
    if isinstance(q, Packed):
        return replace(q, data=aligned(contiguous(q.data)))
    if q.format.bits == 8:
        return replace(q, data=aligned(q.data))
    return Packed(**q._fields | {"data": nibbles.tile(q.data)}, sides=(q.shape[-2], q.shape[-1]))


def sorted_by_group(q: QArray) -> QArray:
    """The same values, with `order` in place of any `group_index`. On a GPU this waits for it."""
    if q.group_index is None:
        return q
    xp, width = dlpack.namespace(q.data), block_shape(q.format, q.shape)[1]
    groups = contiguous(q.group_index)
    if (xp.sort(groups) != xp.arange(q.shape[-1]) // width).any():
        raise ValueError(
            f"QArray: to sort the columns of {q.format}, group_index must give {width} of them to "
            "each group, and any that remain to the last"
        )
    order = xp.argsort(groups, kind="stable").astype(INT32)
    data = take_columns(q.data, order, q.format.bits)
    return replace(q, data=data, group_index=None, order=order)


def _is_torch_fp4(x: Any) -> bool:
    """torch has a type for two E2M1 codes in a byte, and NumPy and CuPy have none."""
    return dlpack.framework(x) == "torch" and str(x.dtype) == "torch.float4_e2m1fn_x2"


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
    if block is None or part == slice(None):
        return block, slice(None)
    owners = np.arange(size)[part] // block
    side = int(np.gcd.reduce(np.flatnonzero(np.diff(owners)) + 1)) or block
    picked = owners[::side].tolist()
    first = picked[0] if picked else 0
    step = max(picked[1] - first, 1) if len(picked) > 1 else 1
    run = range(first, first + len(picked) * step, step)
    return side, slice(run.start, run.stop, step) if picked == list(run) else picked


def _byte_slice(columns: slice, size: int, bits: int) -> slice:
    """The bytes that hold `columns`."""
    if bits == 8:
        return columns
    run = range(size)[columns]
    if run and (run.step != 1 or run.start % 2 or len(run) % 2):
        raise ValueError(
            f"QArray: columns {run.start}:{run.stop}:{run.step} split bytes of two 4-bit codes; "
            "start and stop at even columns, with a step of 1"
        )
    return slice(run.start // 2, run.start // 2 + len(run) // 2)


def _slice_broadcast(x: Array, leading: list[Any], rows: slice) -> Array:
    """Index an array that broadcasts to `[..., N, 1]`, leaving its axes of size 1 to broadcast."""
    parts = [*leading, rows, slice(None)][len(leading) + 2 - x.ndim :]
    index = (
        part if size != 1 else slice(None) if isinstance(part, slice) else 0
        for part, size in zip(parts, x.shape, strict=True)
    )
    return x[(*index, ...)]


def empty_quantized(
    shape: tuple[int, ...], format: Format, allocate: Allocator, data: Array = None
) -> QArray:
    """One with the parts that `quantize` gives. Room for its codes may be given."""
    return QArray(
        allocate(data_shape(format, shape), UINT8) if data is None else data,
        allocate(scale_shape(format, shape), scale_dtype(format)),
        format,
        outer_scale=allocate((*shape[:-2], 1, 1), FP32) if has_outer_scale(format) else None,
    )
