"""Readers of one projection's tensors. Each is a value, so that schemes can be compared."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ... import layouts
from ...base.dtypes import UINT8
from ...base.limits import ceil_div
from ...formats import MXFP4, SCALES, ZEROS, Format, data_shape, scale_shape
from ...packing import pack_codes
from ...qarray import QArray
from ..linear import Linear, Shape, largest_magnitudes
from ..stacking import stack_experts
from ..tensors import ALL_FLOATS

CODE_TYPES = {"e4m3": ["F8_E4M3"], "int8": ["I8"], "e2m1": ["U8"]}
SCALE_BYTES = {"e8m0": ["U8", "F8_E8M0"], "e4m3": ["U8", "F8_E4M3"]}
WORD_BITS = 32
W4AFP8_GROUP = 128


@dataclass(frozen=True)
class Number:
    """One scale for a whole matrix, read as `float32 [E]`. One that `divides` is inverted."""

    suffix: str
    divides: bool = False

    def __call__(self, linear: Linear) -> NDArray[Any]:
        numbers = linear.read_floats(self.suffix, ())
        linear.refuse(self.suffix, numbers < np.finfo(numbers.dtype).tiny, "a scale of 0 or less")
        return 1 / numbers if self.divides else numbers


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
        codes = linear.read_weights(self.codes, lambda n, k: data_shape(format, (n, k)), types)
        if format.element == "e4m3":  # A GPU would read a NaN as a number.
            linear.refuse(self.codes, np.isnan(largest_magnitudes(codes)), "a NaN")
        return QArray(
            codes.view(UINT8),
            read_scales(linear, self.scale, format),
            format,
            zero=linear.read(self.zero, blocks, ["I8"]) if self.zero else None,
            outer_scale=self.outer_scale(linear)[:, None, None] if self.outer_scale else None,
        )


def read_scales(linear: Linear, suffix: str, format: Format) -> NDArray[Any]:
    """The scale of each block, as a `QArray` of `format` holds it."""
    blocks = scale_shape(format, linear.shape)
    if format.scale in SCALE_BYTES:
        return np.concatenate([read_narrow_scales(e, suffix, blocks, format.scale) for e in linear])
    if format.block == (None, None):
        linear.check_scales(suffix, numbers := Number(suffix)(linear))
        return numbers[:, None, None]
    return linear.read_scales(suffix, blocks)


def read_narrow_scales(expert: Linear, suffix: str, blocks: Shape, kind: str) -> NDArray[Any]:
    """One expert's 8-bit scales. Other floats must convert exactly, as the codes depend on them."""
    if expert.type_of(suffix, ["U8", *ALL_FLOATS]) in SCALE_BYTES[kind]:
        scales = expert.read(suffix, blocks, SCALE_BYTES[kind]).view(SCALES[kind])
        expert.refuse(suffix, np.isnan(scales), "a NaN")
    else:
        wide = expert.read_floats(suffix, blocks)
        scales = wide.astype(SCALES[kind])
        expert.refuse(suffix, scales.astype(wide.dtype) != wide, f"a scale that is no {kind} value")
    expert.check_scales(suffix, scales)
    return scales.view(UINT8)


def read_mxfp4_blocks(linear: Linear) -> QArray:
    """GPT-OSS's layout, which gives the bytes of each block an axis."""
    blocks = linear.read_weights("blocks", lambda n, k: (*scale_shape(MXFP4, (n, k)), 16), ["U8"])
    data = blocks.reshape(len(linear), linear.shape[0], -1)
    return QArray(data, read_scales(linear, "scales", MXFP4), MXFP4)


@dataclass(frozen=True)
class Converted(ABC):
    """The base of the layouts that `cumoe.layouts` converts, which it does an expert at a time."""

    def __call__(self, linear: Linear) -> QArray:
        stack: QArray = stack_experts(len(linear), ([self.convert(e)] for e in linear))[0]
        return stack

    @abstractmethod
    def convert(self, expert: Linear) -> QArray:
        """One expert's weights, [N, K]."""


@dataclass(frozen=True)
class Narrowed(Converted):
    """Signed codes of up to 4 bits that are stored in a byte each, as INT4."""

    stored: Plain

    def convert(self, expert: Linear) -> QArray:
        wide, middle = self.stored(expert), ZEROS["int4"]
        codes = wide.data + middle  # Bytes wrap, so this is right for negative codes too.
        expert.refuse(self.stored.codes, codes >= 2 * middle, "a code of more than 4 bits")
        return QArray(
            pack_codes(codes[0], 4),
            wide.scale[0],
            replace(wide.format, element="int4"),
            zero=None if wide.zero is None else wide.zero[0].view(UINT8) + middle,
        )


@dataclass(frozen=True)
class Grouped(Converted):
    """Integers that are packed into words. A `group_size` of None is the whole row."""

    bits: int
    group_size: int | None
    act_order: bool = False
    index_suffix: ClassVar[str | None] = None

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def words(self, count: int) -> int:
        return ceil_div(count * self.bits, WORD_BITS)

    def group_index(self, expert: Linear) -> NDArray[Any] | None:
        """Required under act-order. Other checkpoints may have it too, in order."""
        suffix = self.index_suffix
        if suffix is None or not (self.act_order or expert.has(suffix)):
            return None
        columns = expert.shape[1]
        index = expert.read(suffix, (columns,), ["I32", "I64"])
        outside = (index < 0) | (index >= self.groups(columns))
        expert.refuse(suffix, outside, f"a group outside 0 to {self.groups(columns) - 1}")
        return index.reshape(columns).astype(np.int32)

    def is_reordered(self, expert: Linear) -> bool:
        """Whether any column is in another group than its place gives it."""
        index, columns = self.group_index(expert), expert.shape[1]
        in_order = np.arange(columns) // (self.group_size or columns)
        return index is not None and not np.array_equal(index, in_order)


@dataclass(frozen=True)
class Gptq(Grouped):
    version: int = 1
    index_suffix = "g_idx"

    def convert(self, expert: Linear) -> QArray:
        rows, columns = expert.shape
        groups = self.groups(columns)
        if columns * self.bits % WORD_BITS:
            raise ValueError(
                f"{expert.where('qweight')} is for {columns} columns, whose {self.bits}-bit codes "
                "do not fill whole words, as they must in GPTQ"
            )
        return layouts.from_gptq(
            expert.read_weights("qweight", lambda n, k: (self.words(k), n), ["I32"])[0],
            expert.read("qzeros", (groups, self.words(rows)), ["I32"])[0],
            expert.read_scales("scales", (groups, rows), widen=False)[0],
            self.group_index(expert),
            bits=self.bits,
            group_size=self.group_size,
            version=self.version,
        )


@dataclass(frozen=True)
class Awq(Grouped):
    def convert(self, expert: Linear) -> QArray:
        rows, columns = expert.shape
        groups = self.groups(columns)
        if groups > 1 and groups * (self.group_size or columns) != columns:
            raise ValueError(
                f"{expert.where('scales')} is for {columns} columns, which config.json's "
                f"group_size of {self.group_size} does not divide, as it must in AWQ"
            )
        return layouts.from_awq(
            expert.read_weights("qweight", lambda n, k: (k, self.words(n)), ["I32"])[0],
            expert.read("qzeros", (groups, self.words(rows)), ["I32"])[0],
            expert.read_scales("scales", (groups, rows), widen=False)[0],
        )


@dataclass(frozen=True)
class PackQuantized(Grouped):
    symmetric: bool = True
    index_suffix = "weight_g_idx"

    def convert(self, expert: Linear) -> QArray:
        rows, columns = expert.shape
        groups = self.groups(columns)
        if expert.has("weight_shape"):
            shape = expert.read("weight_shape", (2,), ["I64", "I32"])
            expert.refuse("weight_shape", shape != expert.shape, "another shape than config.json's")
        zero_point = None
        if not self.symmetric:
            zero_point = expert.read("weight_zero_point", (self.words(rows), groups), ["I32"])[0]
        return layouts.from_compressed_tensors(
            expert.read_weights("weight_packed", lambda n, k: (n, self.words(k)), ["I32"])[0],
            expert.read_scales("weight_scale", (rows, groups), widen=False)[0],
            zero_point,
            self.group_index(expert),
            bits=self.bits,
            columns=columns,
            group_size=self.group_size,
        )


@dataclass(frozen=True)
class W4afp8(Converted):
    def convert(self, expert: Linear) -> QArray:
        rows, columns = expert.shape
        groups = ceil_div(columns, W4AFP8_GROUP)
        return layouts.from_w4afp8(
            expert.read_weights("weight", lambda n, k: (n, ceil_div(k, 2)), ["I8"])[0],
            expert.read_scales("weight_scale_inv", (rows, groups), widen=False)[0],
        )
