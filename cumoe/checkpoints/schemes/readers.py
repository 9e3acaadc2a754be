"""Readers of one expert's projection. Each is a value, so that schemes can be compared."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ... import layouts
from ...base.dtypes import FP32, UINT8
from ...base.limits import ceil_div
from ...formats import ELEMENTS, INT4, MXFP4, SCALES, Format, data_shape, scale_shape
from ...layouts.fields import fields
from ...layouts.integers import data_of_stream, integer_array, words_for
from ...packing.rows import pack_codes
from ...qarray import QArray
from ..linear import Linear
from ..storage.tensors import ALL_FLOATS

CODE_TYPES = {"e4m3": ["F8_E4M3"], "int8": ["I8"], "e2m1": ["U8"]}
SCALE_BYTES = {"e8m0": ["U8", "F8_E8M0"], "e4m3": ["U8", "F8_E4M3"]}


@dataclass(frozen=True)
class Number:
    """One scale for a whole matrix, read as `float32 [1, 1]`. One that `divides` is inverted."""

    suffix: str
    divides: bool = False

    def __call__(self, linear: Linear) -> NDArray[Any]:
        number = linear.read_floats(self.suffix, ()).reshape(1, 1)
        linear.refuse(self.suffix, number < np.finfo(FP32).tiny, "a scale of 0 or less")
        return 1 / number if self.divides else number


class InputScale(Number):
    """A static scale of activations. It is 0 for an expert that calibration sent no token to."""

    @np.errstate(divide="ignore", over="ignore")
    def __call__(self, linear: Linear) -> NDArray[Any]:
        if linear.has(zero := "input_zero_point"):
            points = linear.read(zero, (), ["I8", *ALL_FLOATS], FP32)
            linear.refuse(zero, points != 0, "a zero point, but config.json says symmetric")
        stored = linear.read(self.suffix, (), ALL_FLOATS, FP32)
        scales = 1 / stored if self.divides else stored
        usable = np.isfinite(scales) & (scales >= 0)
        linear.refuse(self.suffix, ~usable, "what gives a negative, infinite or NaN scale")
        return scales


@dataclass(frozen=True)
class Plain:
    """Codes that are laid out as a `QArray`'s, and so are read straight into one."""

    format: Format
    codes: str = "weight"
    scale: str = "weight_scale"
    zero: str | None = None
    outer_scale: Number | None = None

    def __call__(self, linear: Linear) -> QArray:
        format = self.format
        types, blocks = CODE_TYPES[format.element], scale_shape(format, linear.shape)
        codes = linear.read(self.codes, data_shape(format, linear.shape), types)
        if format.element == "e4m3":
            linear.finite(self.codes, codes)
        return QArray(
            codes,
            read_scales(linear, self.scale, format),
            format,
            zero=linear.read(self.zero, blocks, ["I8"]) if self.zero else None,
            outer_scale=self.outer_scale(linear) if self.outer_scale else None,
        )


def read_scales(linear: Linear, suffix: str, format: Format) -> NDArray[Any]:
    """The scale of each block, as a `QArray` of `format` holds it.

    Where scales have 8 bits, other floats must convert exactly, as the codes depend on them.
    """
    blocks, kind = scale_shape(format, linear.shape), format.scale
    if format.block == (None, None):
        return Number(suffix)(linear)
    if kind == "float32":
        return linear.read_floats(suffix, blocks)
    if linear.type_of(suffix, ["U8", *ALL_FLOATS]) in SCALE_BYTES[kind]:
        scales = linear.read(suffix, blocks, SCALE_BYTES[kind]).view(SCALES[kind])
        linear.refuse(suffix, np.isnan(scales), "a NaN")
    else:
        wide = linear.read_floats(suffix, blocks)
        scales = wide.astype(SCALES[kind])
        linear.refuse(suffix, scales.astype(FP32) != wide, f"a scale that is no {kind} value")
    return scales


def read_mxfp4_blocks(linear: Linear) -> QArray:
    """GPT-OSS's layout, which gives the bytes of each block an axis."""
    blocks = linear.read("blocks", (*scale_shape(MXFP4, linear.shape), 16), ["U8"])
    return QArray(blocks.reshape(len(blocks), -1), read_scales(linear, "scales", MXFP4), MXFP4)


@dataclass(frozen=True)
class Narrowed:
    """Signed codes of up to 4 bits that are stored in a byte each, as INT4."""

    stored: Plain
    bits: int

    def __call__(self, linear: Linear) -> QArray:
        def unsigned(suffix: str, signed: Any) -> Any:
            values, half = signed.view(np.int8), 2 ** (self.bits - 1)
            outside = (values < -half) | (values >= half)
            linear.refuse(suffix, outside, f"a value of more than {self.bits} bits")
            return (values + ELEMENTS["int4"].zero).view(UINT8)

        wide, zero = self.stored(linear), self.stored.zero
        return QArray(
            pack_codes(unsigned(self.stored.codes, wide.data), 4),
            wide.scale,
            replace(wide.format, element="int4"),
            zero=unsigned(zero, wide.zero) if zero else None,
        )


@dataclass(frozen=True)
class Grouped:
    """Integers that are packed into words. A `group_size` of None is the whole row."""

    bits: int
    group_size: int | None
    act_order: bool = False
    index_suffix: ClassVar[str | None] = None

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def words(self, count: int) -> int:
        return words_for(count, self.bits)

    def group_index(self, linear: Linear) -> NDArray[Any] | None:
        """Required under act-order. Other checkpoints may have it too, in order."""
        suffix = self.index_suffix
        if suffix is None or not (self.act_order or linear.has(suffix)):
            return None
        columns = linear.shape[1]
        index = linear.read(suffix, (columns,), ["I32", "I64"])
        outside = (index < 0) | (index >= self.groups(columns))
        linear.refuse(suffix, outside, f"a group outside 0 to {self.groups(columns) - 1}")
        return index.astype(np.int32)


@dataclass(frozen=True)
class Gptq(Grouped):
    """Version 2 stores zero points as they are, and version 1 less one.

    Attributes:
        symmetric: Whether the config says that every zero point is the middle code.
        subtracted: What the writer took from the words of `qzeros`, in turn. None if it took one
            from each field.
    """

    symmetric: bool = False
    subtracted: tuple[int, ...] | None = (0,)
    index_suffix = "g_idx"

    def __call__(self, linear: Linear) -> QArray:
        rows, columns = linear.shape
        if columns * self.bits % 32:
            raise ValueError(
                f"{linear.where('qweight')} is for {columns} columns, whose {self.bits}-bit codes "
                "do not fill whole words, as they must in GPTQ"
            )
        qweight = linear.read("qweight", (self.words(columns), rows), ["I32"])
        return integer_array(
            data_of_stream(qweight.T, self.bits, columns),
            linear.read_floats("scales", (self.groups(columns), rows), widen=False).T,
            self.zero_points(linear).T,
            self.bits,
            self.group_size or columns,
            group_index=self.group_index(linear),
        )

    def zero_points(self, linear: Linear) -> NDArray[Any]:
        """`[groups, N]`. Adding to whole words also returns what a zero point of 0 borrowed."""
        rows, columns = linear.shape
        words = linear.read("qzeros", (self.groups(columns), self.words(rows)), ["I32"])
        if self.subtracted is None:
            zero: NDArray[Any] = (fields(words, self.bits, rows) + 1) % 2**self.bits
        else:
            subtracted = np.resize(np.array(self.subtracted, np.uint32), self.words(rows))
            zero = fields(words.view(np.uint32) + subtracted, self.bits, rows)
        if self.symmetric:
            cause = "zero points that contradict config.json's sym or its checkpoint_format"
            linear.refuse("qzeros", zero != 2 ** (self.bits - 1), cause)
        return zero


class Awq(Grouped):
    def __call__(self, linear: Linear) -> QArray:
        rows, columns = linear.shape
        groups = self.groups(columns)
        if groups > 1 and groups * (self.group_size or columns) != columns:
            raise ValueError(
                f"{linear.where('scales')} is for {columns} columns, which config.json's "
                f"group_size of {self.group_size} does not divide, as it must in AWQ"
            )
        return layouts.from_awq(
            linear.read("qweight", (columns, self.words(rows)), ["I32"]),
            linear.read("qzeros", (groups, self.words(rows)), ["I32"]),
            linear.read_floats("scales", (groups, rows), widen=False),
        )


@dataclass(frozen=True)
class PackQuantized(Grouped):
    symmetric: bool = True
    index_suffix = "weight_g_idx"

    def __call__(self, linear: Linear) -> QArray:
        rows, columns = linear.shape
        groups = self.groups(columns)
        if linear.has("weight_shape"):
            shape = linear.read("weight_shape", (2,), ["I64", "I32"])
            linear.refuse("weight_shape", shape != linear.shape, "another shape than config.json's")
        zero_point = None
        if not self.symmetric:
            zero_point = linear.read("weight_zero_point", (self.words(rows), groups), ["I32"])
        return layouts.from_compressed_tensors(
            linear.read("weight_packed", (rows, self.words(columns)), ["I32"]),
            linear.read_floats("weight_scale", (rows, groups), widen=False),
            zero_point,
            self.group_index(linear),
            bits=self.bits,
            columns=columns,
            group_size=self.group_size,
        )


def read_w4afp8(linear: Linear) -> QArray:
    rows, columns = linear.shape
    return layouts.from_w4afp8(
        linear.read("weight", (rows, ceil_div(columns, 2)), ["I8"]),
        linear.read_floats("weight_scale_inv", scale_shape(INT4, linear.shape), widen=False),
    )
