"""Number formats, as values."""

from dataclasses import dataclass
from typing import NamedTuple

from .base import checks
from .base.display import Facts, Summarized
from .base.dtypes import E2M1, E4M3, E5M2, E8M0, FP32, INT8, UINT4, UINT8, DType
from .base.limits import ceil_div


class Element(NamedTuple):
    """A type of code. Its traits in CUDA are in kernels_cu/common/types.cuh.

    Attributes:
        dtype: That of one code, unpacked.
        largest: What `quantize` maps a block's largest magnitude to.
        error: The relative error in a layer's output past which `cumoe run` fails.
        zero: The default zero point of an integer code. A float has none.
        zero_dtype: That of zero points which are integers.
    """

    dtype: DType
    bits: int
    largest: float
    error: float
    zero: int | None = None
    zero_dtype: DType = UINT8

    @property
    def has_nan(self) -> bool:
        """Whether it has a code for NaN, as only FP8 does."""
        return self.bits == 8 and self.zero is None


ELEMENTS = {
    "e4m3": Element(E4M3, 8, 448.0, error=0.06),
    "e5m2": Element(E5M2, 8, 57344.0, error=0.12),
    "int8": Element(INT8, 8, 127.0, error=0.06, zero=0, zero_dtype=INT8),
    "int4": Element(UINT4, 4, 7.0, error=0.4, zero=8),
    "e2m1": Element(E2M1, 4, 6.0, error=0.3),
}

SCALES = {"float32": FP32, "e8m0": E8M0, "e4m3": E4M3}


@dataclass(frozen=True, repr=False)
class Format(Summarized):
    """How a matrix is quantized: a code for each value, and a scale for each block.

    Attributes:
        element: The type of a code: "e4m3", "e5m2", "int8", "int4" or "e2m1".
        block: The rows and columns that share a scale. None spans the whole axis.
        scale: The type of a scale: "float32", which admits BF16 and FP16 too; "e8m0", a power of
            two; or "e4m3", whose short range `quantize` extends with an outer scale.
    """

    element: str
    block: tuple[int | None, int | None]
    scale: str = "float32"

    def __post_init__(self) -> None:
        checks.choice("Format", "element", self.element, ELEMENTS)
        checks.choice("Format", "scale", self.scale, SCALES)
        sides = self.block if isinstance(self.block, tuple | list) else ()
        if len(sides) != 2 or not all(n is None or (type(n) is int and n > 0) for n in sides):
            raise ValueError(
                f"Format: block is {self.block!r}, but must be (rows, columns), "
                "each a positive integer or None for the whole axis"
            )
        object.__setattr__(self, "block", tuple(sides))

    @property
    def bits(self) -> int:
        """The width of a code: 8 or 4."""
        return self.code.bits

    @property
    def code(self) -> Element:
        """All that is known of its element type."""
        return ELEMENTS[self.element]

    def __str__(self) -> str:
        scale = "" if self.scale == "float32" else f", {self.scale!r}"
        spelled = f"Format({self.element!r}, {self.block}{scale})"
        return next((name for name, preset in PRESETS.items() if preset == self), spelled)

    def _facts(self) -> Facts:
        """A scale that spans an axis counts for nothing, as it does in a large matrix."""
        rows, columns = self.block
        scale_bits = 8 * SCALES[self.scale].itemsize / (rows * columns) if rows and columns else 0
        return {
            **({"name": self} if self in PRESETS.values() else {}),
            "element": self.element,
            "block": f"{rows or 'N'}x{columns or 'K'}",
            "scale": self.scale,
            "bits/weight": f"{self.bits + scale_bits:.3g}",
        }


FP8_TENSOR = Format("e4m3", (None, None))
FP8_ROW = Format("e4m3", (1, None))
FP8_GROUP = Format("e4m3", (1, 128))
FP8_BLOCK = Format("e4m3", (128, 128))
INT8_ROW = Format("int8", (1, None))
INT8_GROUP = Format("int8", (1, 128))
INT4 = Format("int4", (1, 128))
MXFP8 = Format("e4m3", (1, 32), "e8m0")
MXFP4 = Format("e2m1", (1, 32), "e8m0")
NVFP4 = Format("e2m1", (1, 16), "e4m3")

PRESETS = {name: x for name, x in dict(vars()).items() if isinstance(x, Format)}


def block_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, int]:
    """The rows and columns of a block, in a matrix of `shape`."""
    return format.block[0] or max(shape[-2], 1), format.block[1] or max(shape[-1], 1)


def scale_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    sides = zip(shape[-2:], format.block, strict=True)
    return (*shape[:-2], *(ceil_div(n, side) if side else 1 for n, side in sides))


def data_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the bytes that hold the codes."""
    return (*shape[:-1], shape[-1] * format.bits // 8)


def scale_dtype(format: Format) -> DType:
    """The type that `quantize` stores scales in."""
    return FP32 if format.scale == "float32" else UINT8


def has_outer_scale(format: Format) -> bool:
    return format.scale == "e4m3"


def static_keyword(format: Format) -> str:
    """The keyword of `quantize` that takes a calibrated scale."""
    return "outer_scale" if has_outer_scale(format) else "scale"


def shares_scales(format: Format, is_static: bool) -> bool:
    """Whether a row's codes depend on the other rows, with or without a calibrated scale."""
    spans_rows = format.block[0] != 1
    if has_outer_scale(format):  # only the outer scale can be static
        return spans_rows or not is_static
    return spans_rows and not is_static
