"""One projection of every expert, presented the same way however the checkpoint lays it out."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..base.dtypes import BF16, FP32
from ..base.limits import round_up
from .tensors import ALL_FLOATS, DTYPES, FLOATS, Tensors, Window

Shape = tuple[int, ...]

Layout = Callable[[int, int], Shape]
"""The shape of the tensor that holds so many rows and columns of weights."""

PACKED_RUN = 32
"""So many weights fill whole bytes, words or blocks in every layout, along either axis."""

SCALE_POWER = 42
"""Scales must be under 2 to this power. A GPU's decoders fold another power into them."""


@dataclass(frozen=True)
class Linear:
    """Matrices of `shape` [N, K], each stored as `<module>.weight`, `<module>.weight_scale`, ...

    A scheme's reader asks for one suffix at a time, and gets that tensor of every expert stacked.

    With a `window`, the weights outside it are not read, and come as bytes of zero. Scales and all
    else are still whole, so what is made of the window is just what the whole matrix would give.
    """

    tensors: Tensors
    modules: Sequence[str]
    shape: tuple[int, int]
    window: Window | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.modules)

    def __iter__(self) -> Iterator[Self]:
        """Each expert on its own."""
        return (self.select([expert]) for expert in range(len(self)))

    def select(self, experts: Sequence[int]) -> Self:
        """Only these experts, in this order."""
        return replace(self, modules=[self.modules[expert] for expert in experts])

    def names(self, suffix: str) -> list[str]:
        return [f"{module}.{suffix}" for module in self.modules]

    def has(self, suffix: str) -> bool:
        return self.names(suffix)[0] in self.tensors

    def type_of(self, suffix: str, stored: Collection[str]) -> str:
        return self.tensors.type_of(self.names(suffix)[0], stored)

    @property
    def is_unquantized(self) -> bool:
        """Judged by the tensors, since configs' lists of excluded modules are unreliable."""
        return self.has("weight") and self.tensors[self.names("weight")[0]].dtype in FLOATS

    def read(
        self,
        suffix: str,
        shape: Shape,
        stored: Collection[str],
        dtype: DTypeLike | None = None,
        window: Window | None = None,
    ) -> NDArray[Any]:
        """The tensors, each of `shape` and of a type in `stored`, as [E, *shape].

        They are converted to `dtype`. Without one, all must have the type of the first.
        """
        if dtype is None:
            first = self.type_of(suffix, stored)
            stored, dtype = [first], DTYPES[first]
        return self._stack(suffix, shape, stored, dtype, window)

    def read_weights(
        self, suffix: str, layout: Layout, stored: Collection[str], dtype: DTypeLike | None = None
    ) -> NDArray[Any]:
        """`read`, for the tensor that holds the weights or their codes. It heeds the window."""

        def as_stored(*sides: range) -> tuple[range, range]:
            rows, columns = map(rounded_out, sides, (PACKED_RUN, PACKED_RUN), self.shape)
            starts, stops = layout(rows.start, columns.start), layout(rows.stop, columns.stop)
            return range(starts[0], stops[0]), range(starts[1], stops[1])

        window = self.window and [as_stored(*sides) for sides in self.window]
        return self.read(suffix, layout(*self.shape), stored, dtype, window)

    def read_unquantized(self, for_gpu: bool = False) -> NDArray[Any]:
        """The weights in their stored type, except that a GPU takes float32 ones as BF16."""
        if for_gpu and self.type_of("weight", FLOATS) == "F32":
            return self.read_weights("weight", lambda n, k: (n, k), ["F32"], BF16)
        return self.read_weights("weight", lambda n, k: (n, k), FLOATS)

    def check_alike(self, suffix: str, stored: Collection[str]) -> None:
        """For experts that are read one at a time: all must have the type of the first."""
        first = self.type_of(suffix, stored)
        for name in self.names(suffix):
            self.tensors.type_of(name, [first])

    def read_floats(self, suffix: str, shape: Shape, *, widen: bool = True) -> NDArray[Any]:
        """Scales or biases, from any float type, in float32. Unless `widen`, 16 bits stay 16."""
        types = {self.tensors[name].dtype for name in self.names(suffix)}
        narrow = not widen and types in ({"BF16"}, {"F16"})
        stack = self.read(suffix, shape, ALL_FLOATS, None if narrow else FP32)
        self.refuse(suffix, ~np.isfinite(stack), "a NaN or an infinity")
        return stack

    def read_scales(self, suffix: str, shape: Shape, *, widen: bool = True) -> NDArray[Any]:
        """`read_floats`, for the scales of blocks of weights."""
        scales = self.read_floats(suffix, shape, widen=widen)
        self.check_scales(suffix, scales)
        return scales

    def check_scales(self, suffix: str, scales: NDArray[Any]) -> None:
        too_large = largest_magnitudes(scales) >= 2.0**SCALE_POWER
        self.refuse(suffix, too_large, f"a scale of 2^{SCALE_POWER} or more")

    def read_to_quantize(self) -> NDArray[Any]:
        """`read_unquantized`, of weights that must give codes and scales that a GPU can decode."""
        weights = self.read_unquantized()
        largest = largest_magnitudes(weights)
        self.refuse("weight", ~np.isfinite(largest), "a NaN or an infinity")
        self.refuse("weight", largest >= 2.0**SCALE_POWER, f"a weight of 2^{SCALE_POWER} or more")
        return weights

    def refuse(self, suffix: str, wrong: NDArray[np.bool], what: str) -> None:
        """Raises, naming the expert, if any of the [E, ...] values read from `suffix` is wrong."""
        if wrong.any():
            expert = int(np.argwhere(wrong)[0, 0])
            raise ValueError(f"{self.where(suffix, expert)} holds {what}")

    def where(self, suffix: str, expert: int = 0) -> str:
        """What messages call one expert's tensor."""
        return self.tensors.where(self.names(suffix)[expert])

    def _stack(
        self,
        suffix: str,
        shape: Shape,
        stored: Collection[str],
        dtype: DTypeLike,
        window: Window | None,
    ) -> NDArray[Any]:
        names = self.names(suffix)
        for name in names:
            self.tensors.check(name, shape, stored)
        stack = np.zeros((len(names), *shape), dtype)
        for expert, name in enumerate(names):
            self.tensors.read_into(name, stack[expert, ...], window=window)
        return stack


@dataclass(frozen=True)
class StackedLinear(Linear):
    """A `Linear` whose one module holds all `count` experts: `<module>`, `<module>_bias`, ...

    If `transposed`, the weights and their scales are stored [E, K, N]. They are read as [E, N, K].
    """

    count: int
    transposed: bool
    only: Sequence[int] | None = None  # The experts to read, if not all.

    @property
    def ids(self) -> Sequence[int]:
        return range(self.count) if self.only is None else self.only

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, experts: Sequence[int]) -> Self:
        return replace(self, only=[self.ids[expert] for expert in experts])

    def names(self, suffix: str) -> list[str]:
        (module,) = self.modules
        if module.endswith(".weight"):
            return [module.removesuffix("weight") + suffix]
        # The module's own name stands for "weight", though some writers spell it out in a scale's.
        spelled_out = f"{module}_{suffix}"
        if spelled_out in self.tensors:
            return [spelled_out]
        return [module + f"_{suffix}".removeprefix("_weight")]

    def where(self, suffix: str, expert: int = 0) -> str:
        return f"{super().where(suffix)}, in expert {self.ids[expert]},"

    def _stack(
        self,
        suffix: str,
        shape: Shape,
        stored: Collection[str],
        dtype: DTypeLike,
        window: Window | None,
    ) -> NDArray[Any]:
        (name,) = self.names(suffix)
        if not shape and math.prod(self.tensors[name].shape) == 1:  # One number for all experts.
            return super()._stack(suffix, shape, stored, dtype, window).repeat(len(self))
        transposed = self.transposed and suffix.startswith("weight") and len(shape) == 2
        self.tensors.check(name, (self.count, *(shape[::-1] if transposed else shape)), stored)
        if window and transposed:
            window = [(columns, rows) for rows, columns in window]
        stack = np.zeros((len(self), *shape), dtype)
        for place, expert in enumerate(self.ids):
            own = stack[place, ...]
            self.tensors.read_into(name, own.T if transposed else own, expert, window)
        return stack


def largest_magnitudes(stack: NDArray[Any]) -> NDArray[Any]:
    """`float32 [E]`, of floats `[E, ...]`. It is NaN for an expert that has one.

    Floats of one sign are ordered as their bits are, with NaN last. Comparing those needs no copy,
    and is many times as fast for narrow types.
    """
    size, axes = stack.itemsize, tuple(range(1, stack.ndim))
    # Read as signed, the greatest is a positive float if there is one; as unsigned, a negative one.
    ends = [stack.view(f"{kind}{size}").max(axes).view(stack.dtype) for kind in "iu"]
    with np.errstate(invalid="ignore"):  # for a signalling NaN
        largest: NDArray[Any] = abs(np.array(ends).astype(FP32)).max(0)
    return largest


def rounded_out(run: range, step: int, size: int) -> range:
    """The whole steps that `run` touches, on an axis of `size`."""
    return range(run.start - run.start % step, min(round_up(run.stop, step), size))
