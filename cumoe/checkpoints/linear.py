"""One projection of every expert, presented the same way however the checkpoint lays it out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .tensors import DTYPES, FLOATS, Tensors


@dataclass(frozen=True)
class Linear:
    """Matrices of `shape` [N, K], each stored as `<module>.weight`, `<module>.weight_scale`, ...

    A scheme's reader asks for one suffix at a time, and gets that tensor of every expert stacked.
    """

    tensors: Tensors
    modules: Sequence[str]
    shape: tuple[int, int]

    def names(self, suffix: str) -> list[str]:
        return [f"{module}.{suffix}" for module in self.modules]

    @property
    def is_unquantized(self) -> bool:
        """Judged by the tensors, since configs' lists of excluded modules are unreliable."""
        name = self.names("weight")[0]
        return name in self.tensors and self.tensors[name].dtype in FLOATS

    def read(
        self, suffix: str, shape: tuple[int, ...], stored: Collection[str], dtype: DTypeLike
    ) -> NDArray[Any]:
        """The tensors, each of `shape` and of a type in `stored`, as [E, *shape] of `dtype`."""
        names = self.names(suffix)
        for name in names:
            self.tensors.check(name, shape, stored)
        stack = np.empty((len(names), *shape), dtype)
        for expert, name in enumerate(names):
            self.tensors.read_into(name, stack[expert, ...])
        return stack

    def read_float32(self, suffix: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Scales or biases, from any float type. One NaN among them would spoil every output."""
        stack = self.read(suffix, shape, (*FLOATS, "F64", "F8_E8M0"), DTYPES["F32"])
        names = self.names(suffix)
        for name, values in zip(names, np.split(stack, len(names)), strict=True):
            if not np.isfinite(values).all():
                raise ValueError(f"{self.tensors.where(name)} holds a NaN or an infinity")
        return stack


@dataclass(frozen=True)
class StackedLinear(Linear):
    """A `Linear` whose one module holds every expert: `<module>`, `<module>_bias`, ...

    If `transposed`, the weights and their scales are stored [E, K, N]. They are read as [E, N, K].
    """

    count: int
    transposed: bool

    def names(self, suffix: str) -> list[str]:
        (module,) = self.modules
        # The module's own name stands for "weight", though some writers spell it out in a scale's.
        spelled_out = f"{module}_{suffix}"
        if spelled_out in self.tensors:
            return [spelled_out]
        return [module + f"_{suffix}".removeprefix("_weight")]

    def read(
        self, suffix: str, shape: tuple[int, ...], stored: Collection[str], dtype: DTypeLike
    ) -> NDArray[Any]:
        (name,) = self.names(suffix)
        transposed = self.transposed and suffix.startswith("weight")
        self.tensors.check(name, (self.count, *(shape[::-1] if transposed else shape)), stored)
        stack = np.empty((self.count, *shape), dtype)
        self.tensors.read_into(name, stack.swapaxes(1, -1) if transposed else stack)
        return stack
