"""What a quantization method says of one module."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...formats import SCALES, Format, data_shape, scale_shape
from ...interop.core.dlpack import Array
from ...qarray import QArray
from ..linear import ALL_ROWS, Linear

if TYPE_CHECKING:
    from .readers import InputScale

Parts = Mapping[str, Array]
"""Tensors `[E, ...]` of any framework and device, by their suffixes."""


class Reader(ABC):
    """One layout of quantized weights. Each is a value, so that schemes can be compared."""

    if TYPE_CHECKING:  # A subclass has each as a field, a constant or a property.

        @property
        def format(self) -> Format:
            """That of the `QArray`s that it gives."""

        @property
        def bits(self) -> int:
            """The width of a stored code's value, which may be less than the format's."""

    @property
    def has_zero_points(self) -> bool:
        return False

    @property
    def scale_bytes(self) -> int:
        """The size of one scale in memory."""
        return SCALES[self.format.scale].itemsize

    @abstractmethod
    def __call__(self, linear: Linear) -> QArray:
        """One matrix of a checkpoint, whose tensors and values are all checked."""

    @abstractmethod
    def shape_of(self, linear: Linear) -> tuple[int, int]:
        """N and K as the tensors give them, whatever `linear.shape` is."""

    @abstractmethod
    def assemble(self, parts: Parts, rows: Sequence[slice] = ALL_ROWS) -> list[QArray]:
        """`[E, N, K]` for each run of `rows`, from tensors that an engine has read and stacked.

        The results are on the tensors' device, and are views where the layout allows. Shapes and
        types are checked, and values are not.
        """

    def fits(self, linear: Linear) -> bool:
        """Whether the tensors' types could be this layout's. See `Scheme.otherwise`."""
        return True


@dataclass(frozen=True)
class Scheme:
    """How a projection is quantized. Experts can be stacked only if their schemes are equal.

    Attributes:
        read: Reads one expert's weights.
        act_format: What the projection's input is meant to be quantized to.
        input_scale: If the input's scale is static, reads it: 0 if it was never calibrated.
        otherwise: The scheme of a module whose tensors do not fit `read`, in checkpoints that mix
            schemes and do not say where.
    """

    read: Reader
    act_format: Format | None = None
    input_scale: "InputScale | None" = None
    otherwise: "Scheme | None" = None

    @property
    def format(self) -> Format:
        """That of the weights in memory."""
        return self.read.format

    @property
    def bits(self) -> int:
        """The width of a code in the checkpoint."""
        return self.read.bits

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The memory that the codes, scales and zero points of weights `[..., N, K]` take."""
        blocks = math.prod(scale_shape(self.format, shape))
        per_block = self.read.scale_bytes + self.read.has_zero_points
        return math.prod(data_shape(self.format, shape)) + blocks * per_block

    def __str__(self) -> str:
        bits = f" of {self.bits} bits" if self.bits != self.format.bits else ""
        return f"{self.format}{bits}{' with zero points' if self.read.has_zero_points else ''}"

    def fitting(self, linear: Linear) -> "Scheme | None":
        """The first of this scheme and those after it that the tensors fit."""
        if self.read.fits(linear):
            return self
        return self.otherwise and self.otherwise.fitting(linear)
