"""Readers of a projection whose integer codes are packed into words, or two to a byte."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ... import layouts
from ...base.limits import ceil_div
from ...formats import INT4, Format, scale_shape
from ...interop.core.dlpack import Array, namespace
from ...layouts.fields import fields
from ...layouts.integers import data_of_stream, integer_array, words_for
from ...qarray import QArray
from ...verbs.boundary import verb
from ..linear import ALL_ROWS, Linear
from .readers import part
from .scheme import Parts, Reader

TALL_ROWS = 1 << 15
"""A matrix with more has a row for each token of a vocabulary."""
BAND_ROWS = 1024
"""A multiple of 32, so that a band's fields fill whole words at any width."""


class Converted(Reader):
    """A layout that is converted as a whole, and whose scales keep their 16 bits."""

    scale_bytes = 2

    @abstractmethod
    def convert(self, parts: Parts) -> QArray:
        """The matrices of tensors that may have leading axes."""

    def assemble(self, parts: Parts, rows: Sequence[slice] = ALL_ROWS) -> list[QArray]:
        whole = self.convert(parts)
        return [whole[:, own] for own in rows]


@dataclass(frozen=True)
class Grouped(Converted):
    """Integers that are packed into words. A `group_size` of None is the whole row."""

    bits: int
    group_size: int | None
    act_order: bool = False
    symmetric: bool = False
    index_suffix: ClassVar[str | None] = None

    @property
    def format(self) -> Format:
        return Format("int8" if self.bits == 8 else "int4", (1, self.group_size))

    @property
    def has_zero_points(self) -> bool:
        return not self.symmetric

    def groups(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def words(self, count: int) -> int:
        return words_for(count, self.bits)

    def by_bands(
        self, rows: int, convert: Callable[[slice, slice], QArray], streams: Array | None = None
    ) -> QArray:
        """A matrix, of which `convert` gives some rows, from those and the words that span them.

        Converting takes a few bytes for each code, which in an embedding or an `lm_head` would be
        more than any tensor of the model. So those are converted a band at a time.

        Args:
            streams: Each row's words, if `convert` reads them from there. With 4 or 8 bits they
                have the size of the row's codes, which then take their place.
        """
        if rows <= TALL_ROWS:
            return convert(slice(None), slice(None))
        scales, zeros, has_zero_points = [], [], False
        for first in range(0, rows, BAND_ROWS):
            own = slice(first, first + BAND_ROWS)
            band = convert(own, slice(self.words(own.start), self.words(own.stop)))
            if not first:
                data = room_for(rows, band.data[0], streams)
            data[own], code = band.data, band.format.code
            has_zero_points |= band.zero is not None
            default = np.full(band.scale.shape, code.zero, code.zero_dtype)
            scales.append(band.scale)
            zeros.append(default if band.zero is None else band.zero)
        zero = np.concatenate(zeros) if has_zero_points else None
        return replace(band, data=data, scale=np.concatenate(scales), zero=zero)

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

    def assembled_index(self, parts: Parts) -> Array | None:
        return part(parts, self.index_suffix) if self.act_order and self.index_suffix else None


def room_for(rows: int, row: NDArray[Any], streams: NDArray[Any] | None) -> NDArray[Any]:
    """For so many rows like this one: the memory of `streams`, if theirs have its size."""
    if streams is not None and streams[0].nbytes == row.nbytes:
        return streams.view(row.dtype)
    return np.empty((rows, len(row)), row.dtype)


@dataclass(frozen=True)
class GptqWords(Grouped):
    """Version 2 stores zero points as they are, and version 1 less one.

    Attributes:
        subtracted: What the writer took from the words of `qzeros`, in turn. None if it took one
            from each field.
    """

    subtracted: tuple[int, ...] | None = (0,)
    index_suffix = "g_idx"

    def __call__(self, linear: Linear) -> QArray:
        rows, columns = linear.shape
        if columns * self.bits % 32:
            raise ValueError(
                f"{linear.where('qweight')} is for {columns} columns, whose {self.bits}-bit codes "
                "do not fill whole words, as they must in GPTQ"
            )
        groups = self.groups(columns)
        shape = self.words(columns), rows
        if rows > TALL_ROWS:
            qweight = linear.read_transposed("qweight", shape, "I32").T
        else:
            qweight = linear.read("qweight", shape, ["I32"])
        qzeros = linear.read("qzeros", (groups, self.words(rows)), ["I32"])
        scales = linear.read_floats("scales", (groups, rows), widen=False)
        index = self.group_index(linear)

        def convert(own: slice, words: slice) -> QArray:
            return unpack_gptq(qweight[:, own], qzeros[:, words], scales[:, own], index, self)

        weights = self.by_bands(rows, convert, qweight.T)
        cause = "zero points that contradict config.json's sym or its checkpoint_format"
        linear.refuse("qzeros", self.symmetric and weights.zero is not None, cause)
        return weights

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        words, rows = linear.matrix_shape("qweight")
        return rows, words * 32 // self.bits

    def convert(self, parts: Parts) -> QArray:
        qzeros = None if self.symmetric else part(parts, "qzeros")
        qweight, scales = part(parts, "qweight"), part(parts, "scales")
        return unpack_gptq(qweight, qzeros, scales, self.assembled_index(parts), self)

    def zero_points(self, words: Array, rows: int) -> Array:
        """`[..., groups, N]`. Adding to whole words also returns what a zero of 0 borrowed."""
        if self.subtracted is None:
            return (fields(words, self.bits, rows) + 1) % 2**self.bits
        subtracted = np.resize(np.array(self.subtracted, np.uint32), words.shape[-1])
        return fields(words.view(np.uint32) + namespace(words).asarray(subtracted), self.bits, rows)


@verb
def unpack_gptq(
    qweight: Array, qzeros: Array | None, scales: Array, g_idx: Array | None, layout: GptqWords
) -> QArray:
    rows, columns = qweight.shape[-1], qweight.shape[-2] * 32 // layout.bits
    return integer_array(
        data_of_stream(qweight.mT, layout.bits, columns),
        scales.mT,
        None if qzeros is None else layout.zero_points(qzeros, rows).mT,
        layout.bits,
        layout.group_size or columns,
        group_index=g_idx,
    )


class AwqWords(Grouped):
    def __call__(self, linear: Linear) -> QArray:
        rows, columns = linear.shape
        groups = self.groups(columns)
        if groups > 1 and groups * (self.group_size or columns) != columns:
            raise ValueError(
                f"{linear.where('scales')} is for {columns} columns, which config.json's "
                f"group_size of {self.group_size} does not divide, as it must in AWQ"
            )
        qweight = linear.read("qweight", (columns, self.words(rows)), ["I32"])
        qzeros = linear.read("qzeros", (groups, self.words(rows)), ["I32"])
        scales = linear.read_floats("scales", (groups, rows), widen=False)

        def convert(own: slice, words: slice) -> QArray:
            return layouts.from_awq(qweight[:, words], qzeros[:, words], scales[:, own])

        return self.by_bands(rows, convert)

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        columns, words = linear.matrix_shape("qweight")
        return words * 32 // self.bits, columns

    def convert(self, parts: Parts) -> QArray:
        return layouts.from_awq(*(part(parts, name) for name in ("qweight", "qzeros", "scales")))


class PackQuantized(Grouped):
    """compressed-tensors' layout of that name."""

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
        packed = linear.read("weight_packed", (rows, self.words(columns)), ["I32"])
        scale = linear.read_floats("weight_scale", (rows, groups), widen=False)
        index = self.group_index(linear)

        def convert(own: slice, words: slice) -> QArray:
            return layouts.from_compressed_tensors(
                packed[own],
                scale[own],
                None if zero_point is None else zero_point[words],
                index,
                bits=self.bits,
                columns=columns,
                group_size=self.group_size,
            )

        if self.bits == 4:  # These words are a `QArray`'s data already.
            return convert(slice(None), slice(None))
        return self.by_bands(rows, convert, packed)

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        """The last word of a row may be partly padding, which only `weight_shape` tells."""
        rows, words = linear.matrix_shape("weight_packed")
        if not linear.has("weight_shape"):
            return rows, words * 32 // self.bits
        columns = linear.read("weight_shape", (2,), ["I64", "I32"])[1]
        linear.refuse("weight_shape", columns < 1, f"{columns} for the number of columns")
        return rows, int(columns)

    def convert(self, parts: Parts) -> QArray:
        packed = part(parts, "weight_packed")
        return layouts.from_compressed_tensors(
            packed,
            part(parts, "weight_scale"),
            None if self.symmetric else part(parts, "weight_zero_point"),
            self.assembled_index(parts),
            bits=self.bits,
            columns=packed.shape[-1] * 32 // self.bits,
            group_size=self.group_size,
        )


@dataclass(frozen=True)
class Nibbles(Converted):
    """W4AFP8's layout: signed codes, two to a byte."""

    format = INT4
    bits = 4

    def __call__(self, linear: Linear) -> QArray:
        rows, columns = linear.shape
        return layouts.from_w4afp8(
            linear.read("weight", (rows, ceil_div(columns, 2)), ["I8"]),
            linear.read_floats("weight_scale_inv", scale_shape(INT4, linear.shape), widen=False),
        )

    def shape_of(self, linear: Linear) -> tuple[int, int]:
        rows, width = linear.matrix_shape("weight")
        return rows, 2 * width

    def convert(self, parts: Parts) -> QArray:
        return layouts.from_w4afp8(part(parts, "weight"), part(parts, "weight_scale_inv"))
