"""A format as compressed-tensors describes it, and a matrix as that format's tensors.

This is the inverse of `schemes/compressed.py`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.dtypes import E4M3, FP32, INT8, INT32, INT64, UINT8
from ...formats import MXFP4, MXFP8, NVFP4, Format, has_outer_scale
from ...layouts.fields import pad
from ...layouts.integers import words_for
from ...packing.rows import pack_codes
from ...qarray import QArray

PACKED_INTEGERS = "pack-quantized"
NARROW_SCALES = {
    NVFP4: "nvfp4-pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
    MXFP8: "mxfp8-quantized",
}
SCALE_TYPES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}


@dataclass(frozen=True)
class Encoding:
    """How a linear layer is stored. One that compressed-tensors cannot express raises.

    Attributes:
        format: That of its weights.
        zero_points: Whether they have those.
        act_format: What its input is quantized to.
        is_static: Whether that has a calibrated scale.
    """

    format: Format
    zero_points: bool = False
    act_format: Format | None = None
    is_static: bool = False

    def __post_init__(self) -> None:
        if not is_writable(self.format):
            raise ValueError(
                f"compressed-tensors has no weights in {self.format}; it has INT4 and INT8 by row "
                "or group, E4M3 by tensor, row, group or block, and MXFP8, MXFP4 and NVFP4"
            )
        if self.zero_points and self.format.code.zero is None:
            raise ValueError(f"zero points are for integer codes, and {self.format} has floats")
        if (inputs := self.act_format) is None:
            return
        if inputs.element == "e5m2" or (inputs.block[0] != 1 and inputs.block != (None, None)):
            raise ValueError(f"compressed-tensors has no activations in {inputs}")
        if has_outer_scale(inputs) and not (inputs == NVFP4 and self.is_static):
            raise ValueError(
                f"compressed-tensors needs a calibrated scale for activations in {inputs}; "
                "save without them, and give act_format when loading"
            )

    @property
    def layout(self) -> str:
        """What a config calls its `format`."""
        if self.format in NARROW_SCALES:
            return NARROW_SCALES[self.format]
        if self.format.element == "e4m3":
            return "float-quantized"
        takes_int8 = self.act_format is not None and self.act_format.element == "int8"
        return "int-quantized" if takes_int8 and self.format.bits == 8 else PACKED_INTEGERS

    def check_columns(self, module: str, *widths: int) -> None:
        """compressed-tensors has partial blocks, but no partial groups."""
        for format in filter(None, (self.format, self.act_format)):
            rows, size = format.block
            step = size if rows == 1 and size is not None else 8 // format.bits
            if odd := [width for width in widths if width % step]:
                fitting = math.gcd(step, *widths)
                is_free = format.scale == "float32" and fitting > 1
                raise ValueError(
                    f"{module} has {odd[0]} columns, but compressed-tensors needs a multiple of "
                    f"{step} for {format}" + (f"; use a group size of {fitting}" if is_free else "")
                )

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        """An entry of `config_groups`."""
        weights = arguments(self.format, "channel") | {"symmetric": not self.zero_points}
        inputs = None
        if self.act_format is not None:
            # "local" means dynamic block scales under a static outer one.
            dynamic = "local" if has_outer_scale(self.act_format) else not self.is_static
            inputs = arguments(self.act_format, "token") | {"dynamic": dynamic}
        return {
            "targets": targets,
            "format": self.layout,
            "weights": weights,
            "input_activations": inputs,
        }

    def tensors(self, q: QArray, input_scale: NDArray[Any] | None) -> dict[str, NDArray[Any]]:
        """Those of one matrix, by their suffixes."""
        tensors = self._integers(q) if self.format.code.zero is not None else self._floats(q)
        if input_scale is not None and self.act_format == NVFP4:
            tensors["input_global_scale"] = divisor(input_scale)
        elif input_scale is not None:
            tensors["input_scale"] = input_scale.reshape(1)
        return tensors

    def _integers(self, q: QArray) -> dict[str, NDArray[Any]]:
        code, tensors = self.format.code, {"weight_scale": q.scale}
        zero = np.full(q.scale.shape, code.zero, code.zero_dtype) if q.zero is None else q.zero
        if self.layout != PACKED_INTEGERS:
            zeros = {"weight_zero_point": zero} if self.zero_points else {}
            return tensors | zeros | {"weight": q.data.view(INT8)}

        # Packed codes are unsigned, as our INT4 is. INT8 becomes so if its sign bit is flipped.
        flip = 0x80 if code.bits == 8 else 0
        tensors["weight_packed"] = as_words(q.data ^ flip)
        tensors["weight_shape"] = np.array(q.shape, INT64)
        if self.zero_points:  # These are packed along N.
            unsigned = zero.view(UINT8).T ^ flip
            even = pad(unsigned, len(unsigned), len(zero) + len(zero) % (8 // code.bits))
            tensors["weight_zero_point"] = as_words(pack_codes(even, code.bits)).T
        return tensors

    def _floats(self, q: QArray) -> dict[str, NDArray[Any]]:
        if self.format == NVFP4:
            return {
                "weight_packed": q.data,
                "weight_scale": q.scale.view(E4M3),
                "weight_global_scale": divisor(q.outer_scale),
            }
        if self.format == MXFP4:
            return {"weight_packed": q.data, "weight_scale": q.scale}
        scale = q.scale.reshape(1) if self.format.block == (None, None) else q.scale
        return {"weight": q.data.view(E4M3), "weight_scale": scale}


def is_writable(weights: Format) -> bool:
    if weights.scale != "float32":
        return weights in NARROW_SCALES
    rows, columns = weights.block
    if weights.element == "e4m3":
        return rows == 1 or (rows is None) == (columns is None)
    return weights.code.zero is not None and rows == 1


def arguments(format: Format, by_row: str) -> dict[str, Any]:
    """A `QuantizationArgs`. `by_row` is its name for a scale for each row."""
    match format.block:
        case None, None:
            blocks: dict[str, Any] = {"strategy": "tensor"}
        case 1, None:
            blocks = {"strategy": by_row}
        case 1, size:
            strategy = "tensor_group" if has_outer_scale(format) else "group"
            blocks = {"strategy": strategy, "group_size": size}
        case sides:
            blocks = {"strategy": "block", "block_structure": list(sides)}
    return {
        "type": "float" if format.code.zero is None else "int",
        "num_bits": format.bits,
        "symmetric": True,
        "dynamic": False,
        **blocks,
        **({"scale_dtype": SCALE_TYPES[format.scale]} if format.scale in SCALE_TYPES else {}),
    }


def as_words(stream: NDArray[Any]) -> NDArray[Any]:
    """Rows of bytes as rows of int32, with the last word filled up."""
    rows, size = stream.shape
    words: NDArray[Any] = pad(stream, rows, 4 * words_for(size, 8)).view(INT32)
    return words


def divisor(scale: Any) -> NDArray[Any]:
    """The reciprocal of an outer scale, which a reader inverts again.

    One float32 in six is not the reciprocal of any other, and needs float64 to come back exactly.
    """
    scale = np.asarray(scale, FP32).reshape(1)
    narrow: NDArray[Any] = 1 / scale
    return narrow if 1 / narrow == scale else 1 / scale.astype(np.float64)
