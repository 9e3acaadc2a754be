"""What a quantization method says of one module."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...formats import Format
from ...qarray import QArray
from ..linear import Linear


@dataclass(frozen=True)
class Scheme:
    """How a projection is quantized. Experts can be stacked only if their schemes are equal.

    Attributes:
        read: Reads one expert's weights.
        act_format: What the projection's input is meant to be quantized to.
        input_scale: If the input's scale is static, reads it: 0 if it was never calibrated.
    """

    read: Callable[[Linear], QArray]
    act_format: Format | None = None
    input_scale: Callable[[Linear], NDArray[Any]] | None = None


Method = Callable[[str], Scheme]
"""The scheme of a quantized module, given its whole name."""
