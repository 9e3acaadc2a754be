"""What a quantization method says of one module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...formats import Format
from ...qarray import QArray
from ..linear import Linear
from .readers import Grouped


@dataclass(frozen=True)
class Scheme:
    """How a projection is quantized. Experts can be stacked only if their schemes are equal.

    Attributes:
        read: Reads the weights of every expert.
        act_format: What the projection's input is meant to be quantized to.
        input_scales: If the input's scale is static, reads that of every expert.
    """

    read: Callable[[Linear], QArray]
    act_format: Format | None = None
    input_scales: Callable[[Linear], NDArray[Any]] | None = None

    def is_reordered(self, expert: Linear) -> bool:
        """Whether act-order has scattered the columns of an expert's groups."""
        return isinstance(self.read, Grouped) and self.read.is_reordered(expert)


Method = Callable[[str], Scheme]
"""The scheme of a quantized module, given its whole name."""
