"""Number formats, as values."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BF16: DType = np.dtype(ml_dtypes.bfloat16)
FP16: DType = np.dtype(np.float16)
FP32: DType = np.dtype(np.float32)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)

HALVES = (BF16, FP16)
FLOATS = (BF16, FP16, FP32)
INDICES = (INT32, INT64)
ELEMENTS = {"e4m3": E4M3}


@dataclass(frozen=True)
class Format:
    """How a matrix is quantized: `value = code * scale`, with one scale for each block.

    Attributes:
        element: The type of a code: "e4m3".
        block: The rows and columns that share a scale. None spans the whole axis.
        scale: The type of the scales that `quantize` computes: "float32".
    """

    element: str
    block: tuple[int | None, int | None]
    scale: str = "float32"

    def __post_init__(self) -> None:
        if self.element not in ELEMENTS:
            raise ValueError(f"Format: element is {self.element!r}; known: {', '.join(ELEMENTS)}")
        if self.scale != "float32":
            raise ValueError(f"Format: scale is {self.scale!r}; known: float32")
        sides = self.block if isinstance(self.block, tuple | list) else ()
        if len(sides) != 2 or not all(n is None or (type(n) is int and n > 0) for n in sides):
            raise ValueError(
                f"Format: block is {self.block!r}, but must be (rows, columns), "
                "each a positive integer or None for the whole axis"
            )
        object.__setattr__(self, "block", tuple(sides))

    def __str__(self) -> str:
        return next((name for name, preset in PRESETS.items() if preset == self), repr(self))


FP8_TENSOR = Format("e4m3", (None, None))
FP8_ROW = Format("e4m3", (1, None))
FP8_GROUP = Format("e4m3", (1, 128))
FP8_BLOCK = Format("e4m3", (128, 128))

PRESETS = {
    "FP8_TENSOR": FP8_TENSOR,
    "FP8_ROW": FP8_ROW,
    "FP8_GROUP": FP8_GROUP,
    "FP8_BLOCK": FP8_BLOCK,
}


def ceil_div(n: int, step: int) -> int:
    return -(-n // step)


def round_up(n: int, step: int) -> int:
    return ceil_div(n, step) * step


def block_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a block, in a matrix of `shape`."""
    return format.block[0] or max(shape[-2], 1), format.block[1] or max(shape[-1], 1)


def scale_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    sides = zip(shape[-2:], format.block, strict=True)
    return (*shape[:-2], *(ceil_div(n, side) if side else 1 for n, side in sides))
