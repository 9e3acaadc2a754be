"""One projection of one expert, presented the same way however the checkpoint lays it out."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..base.dtypes import BF16, FP32, DType
from .storage.tensors import ALL_FLOATS, DTYPES, FLOATS, Tensors

Shape = tuple[int, ...]

ALL_ROWS = (slice(None),)
BAND_ROWS = 256
FP64 = np.dtype(np.float64)

# Each row is one tensor's suffix, as different writers spell it. All these scales multiply.
SPELLINGS = [
    ("weight_scale", "weight_scale_inv", "scale", "qscale_weight"),
    ("weight_scale_2", "scale2"),
    ("input_scale", "activation_scale", "qscale_act"),
]


def spellings_of(suffix: str) -> tuple[str, ...]:
    """The suffix, then any others for the same tensor."""
    return (suffix, *next((row for row in SPELLINGS if suffix in row), ()))


@dataclass(frozen=True)
class Linear:
    """A matrix of `shape` [N, K], stored as `<module>.weight`, `<module>.weight_scale`, ...

    A scheme's reader asks for one suffix at a time. `consumed` has the names that it was given.
    """

    tensors: Tensors
    module: str
    shape: tuple[int, int]
    consumed: set[str] = field(default_factory=set, compare=False, repr=False, kw_only=True)

    def name(self, suffix: str) -> str:
        """The tensor's, under whichever spelling the checkpoint has, or else the usual one."""
        names = (name for spelling in spellings_of(suffix) for name in self.names(spelling))
        return next((name for name in names if name in self.tensors), self.names(suffix)[0])

    def names(self, suffix: str) -> Sequence[str]:
        """The ways in which a suffix may be joined to the module's name."""
        return [f"{self.module}.{suffix}"]

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self.tensors

    def type_of(self, suffix: str, stored: Collection[str]) -> str:
        return self.tensors.type_of(self.name(suffix), stored)

    def stored_type(self, suffix: str) -> str | None:
        """The safetensors type of a tensor, if it is there."""
        return self.tensors[self.name(suffix)].dtype if self.has(suffix) else None

    def matrix_shape(self, suffix: str) -> tuple[int, int]:
        """The shape of a tensor that must be a matrix, whatever its sides."""
        shape = self.tensors[self.name(suffix)].shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"{self.where(suffix)} is {list(shape)}, but should be a matrix")
        return shape[0], shape[1]

    @property
    def is_unquantized(self) -> bool:
        """Judged by the tensors, since configs' lists of excluded modules are unreliable."""
        return self.stored_type("weight") in FLOATS

    def read(
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DType | None = None
    ) -> NDArray[Any]:
        """A tensor of `shape` and of a type in `stored`, converted to any `dtype`."""
        self.tensors.check(name := self.name(suffix), shape, stored)
        self.consumed.add(name)
        return self.tensors.read(name, shape, dtype)

    def read_transposed(self, suffix: str, shape: tuple[int, int], stored: str) -> NDArray[Any]:
        """The transpose of a matrix of `shape`, which is too large to be held twice."""
        self.tensors.check(name := self.name(suffix), shape, [stored])
        self.consumed.add(name)
        out, rows = np.empty(shape[::-1], DTYPES[stored]), math.gcd(shape[0], 16)
        for i, band in enumerate(np.split(out.T, shape[0] // rows)):
            band[...] = self.tensors.read(name, band.shape, None, i)
        return out

    def read_numbers(self, suffix: str) -> NDArray[Any]:
        """`float64 [1]`: a number for the whole matrix. Or one for each matrix that it fuses."""
        return self.read(suffix, (), ALL_FLOATS, FP64).reshape(1)

    def by_row(self, numbers: NDArray[Any]) -> NDArray[Any]:
        """Numbers such as `read_numbers` gives, in a shape that broadcasts to `[N, 1]`."""
        return numbers.reshape(1, 1)

    def read_unquantized(self, for_gpu: bool = False) -> NDArray[Any]:
        """The weights in their stored type, except that a GPU takes float32 ones as BF16."""
        dtype = BF16 if for_gpu and self.type_of("weight", FLOATS) == "F32" else None
        return self.finite("weight", self.read("weight", self.shape, FLOATS, dtype))

    def read_floats(self, suffix: str, shape: Shape, *, widen: bool = True) -> NDArray[Any]:
        """Scales or biases, from any float type, in float32. Unless `widen`, 16 bits stay 16."""
        narrow = not widen and self.type_of(suffix, ALL_FLOATS) in FLOATS
        return self.finite(suffix, self.read(suffix, shape, ALL_FLOATS, None if narrow else FP32))

    def finite(self, suffix: str, floats: NDArray[Any]) -> NDArray[Any]:
        """What was read from `suffix`, once it is seen to be finite."""
        self.refuse(suffix, not is_finite(floats), "a NaN or an infinity")
        return floats

    def refuse(self, suffix: str, wrong: ArrayLike, what: str) -> None:
        """Raises if any of the values read from `suffix` is wrong."""
        if np.any(wrong):
            raise ValueError(f"{self.where(suffix)} holds {what}")

    def where(self, suffix: str) -> str:
        """What messages call a tensor."""
        return self.tensors.where(self.name(suffix))


@dataclass(frozen=True)
class StackedLinear(Linear):
    """One `expert` of a module that holds `count` of them: `<module>`, `<module>_bias`, ...

    If `transposed`, the weights and their scales are stored [E, K, N]. They are read as [N, K].
    If it fuses gate and up, `rows` has those of each.
    """

    expert: int
    count: int
    transposed: bool
    rows: Sequence[slice] = ALL_ROWS

    def names(self, suffix: str) -> Sequence[str]:
        if self.module.endswith(".weight"):
            return [self.module.removesuffix("weight") + suffix]
        # The module's own name stands for "weight", though some writers spell it out in a scale's.
        shortest = self.module + f"_{suffix}".removeprefix("_weight")
        return [shortest, f"{self.module}_{suffix}", f"{self.module}.{suffix}"]

    def read_transposed(self, suffix: str, shape: tuple[int, int], stored: str) -> NDArray[Any]:
        return transpose(self.read(suffix, shape, [stored]))

    def read_numbers(self, suffix: str) -> NDArray[Any]:
        if self.tensors[self.name(suffix)].shape[:2] == (self.count, len(self.rows)):
            return self.read(suffix, (len(self.rows),), ALL_FLOATS, FP64)
        return super().read_numbers(suffix)

    def by_row(self, numbers: NDArray[Any]) -> NDArray[Any]:
        if len(numbers) == 1:
            return super().by_row(numbers)
        column = np.empty((self.shape[0], 1), FP32)
        for rows, number in zip(self.rows, numbers, strict=True):
            column[rows] = number
        return column

    def where(self, suffix: str) -> str:
        return f"{super().where(suffix)}, in expert {self.expert},"

    def read(
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DType | None = None
    ) -> NDArray[Any]:
        name = self.name(suffix)
        if not shape and math.prod(self.tensors[name].shape) == 1:  # One number for all experts.
            return super().read(suffix, shape, stored, dtype)
        transposed = self.transposed and suffix.startswith("weight") and len(shape) == 2
        shape = shape[::-1] if transposed else shape
        self.tensors.check(name, (self.count, *shape), stored)
        self.consumed.add(name)
        own = self.tensors.read(name, shape, dtype, self.expert)
        return transpose(own) if transposed else own


@dataclass(frozen=True)
class FlatLinear(StackedLinear):
    """One expert of an unquantized stack that has no axis for them: DBRX's `[E * I, H]`."""

    def read(
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DType | None = None
    ) -> NDArray[Any]:
        if len(shape) != 2:
            return super().read(suffix, shape, stored, dtype)
        rows, columns = shape[::-1] if self.transposed else shape
        self.tensors.check(name := self.name(suffix), (self.count * rows, columns), stored)
        self.consumed.add(name)
        own = self.tensors.read(name, (rows, columns), dtype, self.expert)
        return transpose(own) if self.transposed else own


@dataclass(frozen=True)
class UnderscoredLinear(Linear):
    """One that is no module, and whose tensors are `<name>_weight` and so on."""

    def names(self, suffix: str) -> Sequence[str]:
        return [f"{self.module}_{suffix}"]


@dataclass(frozen=True)
class BareLinear(Linear):
    """A matrix that is a tensor and not a module, stored `[K, N]` as JAX and Paddle have it."""

    def names(self, suffix: str) -> Sequence[str]:
        return [self.module + f"_{suffix}".removeprefix("_weight")]

    def read(
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DType | None = None
    ) -> NDArray[Any]:
        if len(shape) != 2:
            return super().read(suffix, shape, stored, dtype)
        return transpose(super().read(suffix, shape[::-1], stored, dtype))


def transpose(matrix: NDArray[Any]) -> NDArray[Any]:
    """A copy, made in bands. A band stays in cache, which makes it four times as fast."""
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    for row in range(0, len(matrix), BAND_ROWS):
        out.T[row : row + BAND_ROWS] = matrix[row : row + BAND_ROWS]
    return out


def is_finite(floats: NDArray[Any]) -> bool:
    """Floats of one sign are ordered as their bits are, with infinity and NaN last.

    Comparing those needs no copy, and is many times as fast for narrow types.
    """
    # Read as signed, the greatest is a positive float if there is one; as unsigned, a negative one.
    ends = [floats.view(f"{kind}{floats.itemsize}").max().view(floats.dtype) for kind in "iu"]
    with np.errstate(invalid="ignore"):  # for a signalling NaN
        return bool(np.isfinite(ends).all())
