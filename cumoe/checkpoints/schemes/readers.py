"""Readers of a projection whose codes and scales are laid out as a `QArray`'s, or nearly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.dtypes import FP32, INT8, UINT8
from ...formats import ELEMENTS, SCALES, Format, data_shape, scale_shape
from ...interop.core.dlpack import Array, as_bytes
from ...packing.rows import pack_codes
from ...qarray import QArray
from ...verbs.boundary import verb
from ..linear import ALL_ROWS, Linear, spellings_of
from ..storage.tensors import ALL_FLOATS
from .scheme import Parts, Reader

CODE_TYPES = {"e4m3": ["F8_E4M3"], "int8": ["I8"], "e2m1": ["U8", "I8"]}
SCALE_BYTES = {"e8m0": ["U8", "F8_E8M0"], "e4m3": ["U8", "F8_E4M3"]}
NVFP4_RANGE = ELEMENTS["e2m1"].largest * ELEMENTS["e4m3"].largest


@dataclass(frozen=True)
class Number:
    """One scale for a whole matrix, read as `float32 [1, 1]`. One that `divides` is inverted.

    If gate and up are stored as one matrix, each may have its own. Then every row gets one.
    """

    suffix: str
    divides: bool = False

    @np.errstate(over="ignore")
    def __call__(self, linear: Linear) -> NDArray[Any]:
        numbers = linear.read_numbers(self.suffix)
        linear.finite(self.suffix, numbers.astype(FP32))
        linear.refuse(self.suffix, numbers < np.finfo(FP32).tiny, "a scale of 0 or less")
        return linear.by_row(self.convert(numbers).astype(FP32))

    def convert(self, stored: Array) -> Array:
        """What multiplies."""
        return 1 / stored if self.divides else stored

    def assemble(self, parts: Parts, which: int) -> Array:
        """`[E, 1, 1]`, from `[E]` or from column `which` of `[E, 2]`."""
        stored = part(parts, self.suffix)
        stored = stored.reshape(len(stored), -1)
        return self.convert(stored[:, which % stored.shape[1]]).reshape(-1, 1, 1)


@dataclass(frozen=True)
class Ratio(Number):
    """A scale that is stored as one number divided `by` another."""

    by: str = ""

    def __call__(self, linear: Linear) -> NDArray[Any]:
        ratio: NDArray[Any] = super().__call__(linear) / Number(self.by)(linear)
        return ratio

    def assemble(self, parts: Parts, which: int) -> Array:
        return super().assemble(parts, which) / Number(self.by).assemble(parts, which)


class InputScale(Number):
    """A static scale of activations, `float32 [1]`, or `[2]` if gate and up each have one.

    It is 0 for an expert that calibration sent no token to.
    """

    @np.errstate(divide="ignore", over="ignore")
    def __call__(self, linear: Linear) -> NDArray[Any]:
        if linear.has(zero := "input_zero_point"):
            points = linear.read(zero, (), ["I8", *ALL_FLOATS], FP32)
            linear.refuse(zero, points != 0, "a zero point, but config.json says symmetric")
        if not linear.has(suffix := self.suffix) and linear.has("input_amax"):  # Inkling's NVFP4
            exact = linear.read_numbers(suffix := "input_amax") / NVFP4_RANGE
        else:
            exact = self.convert(linear.read_numbers(suffix))
        scales: NDArray[Any] = exact.astype(FP32)
        usable = np.isfinite(scales) & (scales >= 0)
        linear.refuse(suffix, ~usable, "what gives a negative, infinite or NaN scale")
        return scales


@dataclass(frozen=True)
class Plain(Reader):
    """Codes that are laid out as a `QArray`'s, and so are read straight into one."""

    format: Format
    codes: str = "weight"
    scale: str = "weight_scale"
    zero: str | None = None
    outer_scale: Number | None = None

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def has_zero_points(self) -> bool:
        return self.zero is not None

    def __call__(self, linear: Linear) -> QArray:
        format, blocks = self.format, scale_shape(self.format, linear.shape)
        codes = self.read_codes(linear)
        if format.block != (None, None):
            scale = read_scales(linear, self.scale, format)
        elif len(scale := Number(self.scale)(linear)) > 1:
            format = replace(format, block=(1, None))
        return QArray(
            codes,
            scale,
            format,
            zero=linear.read(self.zero, blocks, ["I8"]) if self.zero else None,
            outer_scale=self.outer_scale(linear) if self.outer_scale else None,
        )

    def read_codes(self, linear: Linear) -> NDArray[Any]:
        element, (_, columns) = self.format.element, linear.shape
        codes = linear.read(self.codes, data_shape(self.format, linear.shape), CODE_TYPES[element])
        linear.refuse(self.codes, columns * self.bits % 8, f"pairs of codes for {columns} columns")
        if element == "e4m3":
            linear.finite(self.codes, codes)
        return codes.view(UINT8)

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        rows, width = linear.matrix_shape(self.codes)
        return rows, width * 8 // self.bits

    def fits(self, linear: Linear) -> bool:
        codes, scale = linear.stored_type(self.codes), linear.stored_type(self.scale)
        has_e4m3_scales = self.format.scale == "e4m3"
        return codes in CODE_TYPES[self.format.element] and (scale == "F8_E4M3") == has_e4m3_scales

    def assemble(self, parts: Parts, rows: Sequence[slice] = ALL_ROWS) -> list[QArray]:
        codes, scale = part(parts, self.codes, "weight"), part(parts, self.scale, "weight_scale")
        format = self.format
        if format.element == "e2m1" and codes.itemsize == 1:
            codes = as_bytes(codes)
        if format.scale != "e4m3":  # An engine may have widened powers of two, or narrowed them.
            format = replace(format, scale="e8m0" if scale.itemsize == 1 else "float32")

        def whole(which: int) -> QArray:
            """All the rows, with the numbers that are meant for one run of them."""
            by_tensor = format.block == (None, None)
            return QArray(
                codes,
                Number(self.scale).assemble(parts, which) if by_tensor else by_block(scale),
                format,
                zero=by_block(part(parts, self.zero)) if self.zero else None,
                outer_scale=self.outer_scale and self.outer_scale.assemble(parts, which),
            )

        return [whole(which)[:, own] for which, own in enumerate(rows)]


def part(parts: Parts, *suffixes: str) -> Array:
    """The first that is there, under any of its spellings."""
    for suffix in suffixes:
        for spelling in spellings_of(suffix):
            if parts.get(spelling) is not None:
                return parts[spelling]
    raise ValueError(f"the scheme needs {suffixes[0]}, but the tensors are {', '.join(parts)}")


def by_block(scale: Array) -> Array:
    """`[E, blocks along N, blocks along K]`, whatever axes of size 1 a writer gave it."""
    return scale.reshape(len(scale), scale.shape[1] if scale.ndim > 1 else 1, -1)


def read_scales(linear: Linear, suffix: str, format: Format) -> NDArray[Any]:
    """The scale of each block, as a `QArray` of `format` holds it.

    Where scales have 8 bits, other floats must convert exactly, as the codes depend on them.
    """
    blocks, kind = scale_shape(format, linear.shape), format.scale
    if kind == "float32":
        return linear.read_floats(suffix, blocks, widen=False)
    if linear.type_of(suffix, ["U8", *ALL_FLOATS]) in SCALE_BYTES[kind]:
        scales = linear.read(suffix, blocks, SCALE_BYTES[kind]).view(SCALES[kind])
        linear.refuse(suffix, np.isnan(scales), "a NaN")
    else:
        wide = linear.read_floats(suffix, blocks)
        scales = wide.astype(SCALES[kind])
        linear.refuse(suffix, scales.astype(FP32) != wide, f"a scale that is no {kind} value")
    return scales


class Blocks(Plain):
    """GPT-OSS's layout, which gives the bytes of each block an axis."""

    def read_codes(self, linear: Linear) -> NDArray[Any]:
        blocks = linear.read(self.codes, (*scale_shape(self.format, linear.shape), 16), ["U8"])
        return blocks.reshape(len(blocks), -1)

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        rows, blocks = linear.matrix_shape(self.scale)
        return rows, 32 * blocks


@dataclass(frozen=True)
class Narrowed(Reader):
    """Signed codes of up to 4 bits that are stored in a byte each, as INT4."""

    stored: Plain
    bits: int

    @property
    def format(self) -> Format:
        return replace(self.stored.format, element="int4")

    @property
    def has_zero_points(self) -> bool:
        return self.stored.has_zero_points

    def __call__(self, linear: Linear) -> QArray:
        wide, half = self.stored(linear), 2 ** (self.bits - 1)
        for suffix, stored in (self.stored.codes, wide.data), (self.stored.zero, wide.zero):
            if suffix is not None and stored is not None:
                outside = (stored.view(INT8) < -half) | (stored.view(INT8) >= half)
                linear.refuse(suffix, outside, f"a value of more than {self.bits} bits")
        return as_int4(wide)

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        return self.stored.shape_of(linear)

    def assemble(self, parts: Parts, rows: Sequence[slice] = ALL_ROWS) -> list[QArray]:
        return [as_int4(wide) for wide in self.stored.assemble(parts, rows)]


@verb
def as_int4(wide: QArray) -> QArray:
    def unsigned(signed: Array) -> Array:
        return (signed.view(INT8) + ELEMENTS["int4"].zero).view(UINT8)

    return QArray(
        pack_codes(unsigned(wide.data), 4),
        wide.scale,
        replace(wide.format, element="int4"),
        zero=None if wide.zero is None else unsigned(wide.zero),
    )
