"""The two sides of the GEMM: which pairs it multiplies, and how it is told of them."""

from dataclasses import dataclass
from typing import Any

from ..formats import E4M3, HALVES, DType, Format
from ..interop.dlpack import Array
from ..qarray import Operand, QArray, storage
from ..runtime.launch import address
from ..runtime.sources import struct
from ..runtime.tensor_map import tensor_map
from ..tiles import HALF_ROWS, STEP_BYTES


def check_pair(call: str, names: str, a: Format | DType, w: Format | DType) -> None:
    """Check that there is a kernel for activations stored as `a` and weights stored as `w`."""
    if isinstance(a, Format) and isinstance(w, Format):
        columns = {a.block[1], w.block[1]}
        supported = a.block[0] in (1, None) and columns <= {STEP_BYTES, None}
    else:
        supported = not isinstance(a, Format) and not isinstance(w, Format)
        supported = supported and a in HALVES and w in HALVES
    if not supported:
        raise TypeError(
            f"{call}: {names} are {a} and {w}, which the GPU does not multiply. It takes bfloat16 "
            "or float16 on both sides, or FP8_GROUP, FP8_ROW or FP8_TENSOR by FP8 weights whose "
            "blocks are 128 columns or whole rows wide"
        )


def codes(x: Operand) -> Array:
    return x.data if isinstance(x, QArray) else x


def element(x: Operand) -> DType:
    return E4M3 if isinstance(x, QArray) else x.dtype


def has_row_scales(w: Operand) -> bool:
    """Whether the scales of `w` may differ within a half of a tile."""
    format = storage(w)
    return isinstance(format, Format) and (format.block[0] or HALF_ROWS) % HALF_ROWS != 0


def tokens_of(x: Operand) -> Any:
    """The `Tokens` of a matrix that is laid out as `qarray.packed` leaves it."""
    data = codes(x)
    tokens = struct("Tokens")(address(data), data.strides[0], data.shape[1] * data.itemsize)
    if isinstance(x, QArray):
        tokens.scales = _scales(x)
    return tokens


@dataclass(frozen=True)
class Weights:
    """One GEMM's weights. `halves` and `maps` are gate and up, or the only matrix twice."""

    element: DType
    features: int
    gated: bool
    biased: bool
    row_scales: bool
    halves: tuple[Any, ...]
    maps: tuple[Any, ...]


def weights_of(*matrices: tuple[Operand, Array | None]) -> Weights:
    """Describe one or two pairs of packed weights `[E, N, K]` and contiguous float32 biases."""
    first, last = matrices[0], matrices[-1]
    return Weights(
        element=element(first[0]),
        features=first[0].shape[-2],
        gated=len(matrices) == 2,
        biased=any(bias is not None for _, bias in matrices),
        row_scales=any(has_row_scales(w) for w, _ in matrices),
        halves=tuple(struct("Weights")(_scales(w), address(bias)) for w, bias in (first, last)),
        maps=tuple(_weight_map(w) for w, _ in (first, last)),
    )


def _weight_map(w: Operand) -> Any:
    data = codes(w)
    experts, features, columns = (1, *data.shape)[-3:]
    strides = data.strides[-2], data.strides[0]
    sizes = columns * data.itemsize, features, experts
    return tensor_map(address(data), sizes, strides, HALF_ROWS)


def _scales(x: Operand) -> Any:
    if not isinstance(x, QArray):
        return struct("Scales")()
    axes = zip(x.scale.shape, x.scale.strides, strict=True)
    strides = (0, *(stride // x.scale.itemsize if size > 1 else 0 for size, stride in axes))
    return struct("Scales")(address(x.scale), *strides[-3:], x.format.block[0] or x.shape[-2])
