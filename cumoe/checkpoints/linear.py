"""One projection of every expert, presented the same way however the checkpoint lays it out."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..base.dtypes import BF16, FP32
from .storage.tensors import ALL_FLOATS, DTYPES, FLOATS, Tensors

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Linear:
    """Matrices of `shape` [N, K], each stored as `<module>.weight`, `<module>.weight_scale`, ...

    A scheme's reader asks for one suffix at a time, and gets that tensor of every expert stacked.
    """

    tensors: Tensors
    modules: Sequence[str]
    shape: tuple[int, int]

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
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DTypeLike | None = None
    ) -> NDArray[Any]:
        """The tensors, each of `shape` and of a type in `stored`, as [E, *shape].

        They are converted to `dtype`. Without one, all must have the type of the first.
        """
        if dtype is None:
            first = self.type_of(suffix, stored)
            stored, dtype = [first], DTYPES[first]
        return self._stack(suffix, shape, stored, dtype)

    def read_unquantized(self, for_gpu: bool = False) -> NDArray[Any]:
        """The weights in their stored type, except that a GPU takes float32 ones as BF16."""
        dtype = BF16 if for_gpu and self.type_of("weight", FLOATS) == "F32" else None
        return self.finite("weight", self.read("weight", self.shape, FLOATS, dtype))

    def read_floats(self, suffix: str, shape: Shape, *, widen: bool = True) -> NDArray[Any]:
        """Scales or biases, from any float type, in float32. Unless `widen`, 16 bits stay 16."""
        types = {self.tensors[name].dtype for name in self.names(suffix)}
        narrow = not widen and types in ({"BF16"}, {"F16"})
        return self.finite(suffix, self.read(suffix, shape, ALL_FLOATS, None if narrow else FP32))

    def finite(self, suffix: str, stack: NDArray[Any]) -> NDArray[Any]:
        """The floats `[E, ...]` that were read from `suffix`, once they are seen to be finite."""
        self.refuse(suffix, ~are_finite(stack), "a NaN or an infinity")
        return stack

    def refuse(self, suffix: str, wrong: NDArray[np.bool], what: str) -> None:
        """Raises, naming the expert, if any of the [E, ...] values read from `suffix` is wrong."""
        if wrong.any():
            expert = int(np.argwhere(wrong)[0, 0])
            raise ValueError(f"{self.where(suffix, expert)} holds {what}")

    def where(self, suffix: str, expert: int = 0) -> str:
        """What messages call one expert's tensor."""
        return self.tensors.where(self.names(suffix)[expert])

    def _stack(
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DTypeLike
    ) -> NDArray[Any]:
        names = self.names(suffix)
        for name in names:
            self.tensors.check(name, shape, stored)
        stack = np.empty((len(names), *shape), dtype)
        for expert, name in enumerate(names):
            self.tensors.read_into(name, stack[expert, ...])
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
        self, suffix: str, shape: Shape, stored: Collection[str], dtype: DTypeLike
    ) -> NDArray[Any]:
        (name,) = self.names(suffix)
        if not shape and math.prod(self.tensors[name].shape) == 1:  # One number for all experts.
            return super()._stack(suffix, shape, stored, dtype).repeat(len(self))
        transposed = self.transposed and suffix.startswith("weight") and len(shape) == 2
        self.tensors.check(name, (self.count, *(shape[::-1] if transposed else shape)), stored)
        stack = np.empty((len(self), *shape), dtype)
        for place, expert in enumerate(self.ids):
            own = stack[place, ...]
            self.tensors.read_into(name, own.T if transposed else own, expert)
        return stack


def are_finite(stack: NDArray[Any]) -> NDArray[np.bool]:
    """For each expert of the floats `[E, ...]`, whether all its values are finite.

    Floats of one sign are ordered as their bits are, with infinity and NaN last. Comparing those
    needs no copy, and is many times as fast for narrow types.
    """
    size, axes = stack.itemsize, tuple(range(1, stack.ndim))
    # Read as signed, the greatest is a positive float if there is one; as unsigned, a negative one.
    ends = [stack.view(f"{kind}{size}").max(axes).view(stack.dtype) for kind in "iu"]
    with np.errstate(invalid="ignore"):  # for a signalling NaN
        return np.asarray(np.isfinite(ends).all(0))
