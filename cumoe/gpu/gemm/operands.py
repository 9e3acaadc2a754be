"""The two sides of the GEMM: which pairs it multiplies, and how it is told of them."""

from typing import Any, NamedTuple

from ...base.dtypes import E2M1, E4M3, E5M2, E8M0, FLOATS, HALVES, INT8, UINT4, DType
from ...formats import ELEMENTS, SCALES, Format
from ...interop.core.dlpack import Array
from ...interop.core.spans import address
from ...packing.nibbles import TILE_ROWS
from ...packing.scales import LEAST_GROUP, Scaling, scaling_of
from ...qarray import Operand, Packed, QArray, storage
from ...runtime.architecture import Gpu
from ...runtime.sources import struct
from ...runtime.tensor_map import TensorMap
from .config import SUBTILE_ROWS, WHOLE_ROW, Gemm, Operands

_FP8 = (E4M3, E5M2)
_MOST_INT8_COLUMNS = 2**17 - 1
"""Longer sums may overflow 32 bits."""


def check_pair(call: str, names: str, a: Format | DType, w: Format | DType) -> None:
    """Check that there is a kernel for activations stored as `a` and weights stored as `w`."""
    takes_a = isinstance(a, Format) or a in HALVES
    takes_w = (w.block[1] or 0) % LEAST_GROUP == 0 if isinstance(w, Format) else w in HALVES
    if not (takes_a and takes_w):
        raise TypeError(
            f"{call}: {names} are {a} and {w}, which the GPU does not multiply. It takes "
            "activations in bfloat16, float16 or any Format, by weights in bfloat16, float16 or a "
            f"Format of {', '.join(ELEMENTS)} whose blocks are whole rows or a multiple of "
            f"{LEAST_GROUP} columns"
        )


def codes(x: Operand) -> Array:
    """Rows of codes or values. Eight rows of interleaved 4-bit codes count as one."""
    if not isinstance(x, QArray):
        return x
    *leading, tiles, size = x.data.shape
    return x.data.reshape((*leading, tiles * size)) if isinstance(x, Packed) else x.data


def is_plain(q: QArray) -> bool:
    """Whether its values are just `code * scale`."""
    return all(x is None for x in (q.zero, q.outer_scale, q.group_index, q.order))


class Tokens(NamedTuple):
    """The side of a GEMM that changes from call to call.

    Attributes:
        rows: An aligned matrix, with float32 scales if it has any.
        factors: `float32`, what each of those rows is still to be multiplied by.
        k: If not 0, the GEMM's row `r` is `rows[slots[r] // k]`.
        slots: Each row's slot.
        slot_weights: `float32`, what the row of each slot is multiplied by.
        quantized_to: A format that a GEMV quantizes the 16-bit `rows` to as it loads them.
    """

    rows: Operand
    factors: Array | None = None
    k: int = 0
    slots: Array | None = None
    slot_weights: Array | None = None
    quantized_to: Format | None = None

    def params(self) -> Any:
        data = codes(self.rows)
        return struct("Tokens")(
            data=data,
            stride=data.strides[0],
            scales=_scales(self.rows.scale if isinstance(self.rows, QArray) else None),
            slots=self.slots,
            slot_weights=self.slot_weights,
            slots_per_token=self.k,
            factors=self.factors,
        )


def weight_types(w: Operand) -> Operands:
    """The weights' side of `Operands`, for packed weights."""
    if not isinstance(w, QArray):
        return Operands(w.dtype)
    element, scaling = w.format.code.dtype, scaling_of(w)
    if scaling == Scaling.NONE:
        return Operands(element, factors=True)
    return Operands(
        element,
        scaling,
        w.scale.dtype if w.format.scale == "float32" else SCALES[w.format.scale],
        min(w.format.block[1] or WHOLE_ROW, WHOLE_ROW),
        None if w.zero is None else w.zero.dtype,
        w.outer_scale is not None,
    )


class Weights:
    """One GEMM's packed weights `[E, N, K]` and their biases, `[E, N]`: gate and up, or one.

    Attributes:
        shape: N and K.
        rows: Of all matrices together.
        order: The order that the tokens' columns must be put in.
    """

    def __init__(self, *matrices: tuple[Operand, Array | None]) -> None:
        self.matrices, first = matrices, matrices[0][0]
        self.types, self.shape = weight_types(first), (first.shape[-2], first.shape[-1])
        self.rows = len(matrices) * self.shape[0]
        self.order = first.order if isinstance(first, QArray) else None

    def params(self) -> tuple[Any, ...]:
        """The kernel's two `Weights`, which are the same if there is one matrix."""
        return tuple(_matrix(*self.matrices[i]) for i in (0, -1))

    def maps(self, box_bytes: int, fetched: int) -> list[Any]:
        rows = TILE_ROWS if self.types.weight_bits == 4 else 1
        box = rows * box_bytes, SUBTILE_ROWS // rows
        return [_weight_map(codes(self.matrices[i][0]), box, fetched) for i in (0, -1)]

    def head_start(self) -> Any:
        """The `HeadStart` of the last matrices: zeros, if they have gaps."""
        data = codes(self.matrices[-1][0])
        if not (first := data[0]).flags.c_contiguous:
            return struct("HeadStart")()
        return struct("HeadStart")(data, data.strides[0], first.size * first.itemsize)

    def half_type(self, preferred: DType) -> DType:
        """The 16-bit type of tokens that these weights are multiplied by."""
        return self.types.weight if self.types.weight in HALVES else preferred

    def takes(self, format: Format | None, gpu: Gpu, widens: bool) -> bool:
        """Whether tokens in `format` reach the tensor cores as they are. Others are dequantized.

        A tile that `widens` their codes to 16 bits makes them suit any weights.
        """
        if format is None or format.scale == "e4m3" or self.order is not None:
            return False
        if format.block[0] not in (1, None) or format.block[1] not in (128, None):
            return False
        token, w = format.code.dtype, self.types
        if widens:
            return format.bits == 8
        if w.zero is not None or (token in _FP8 and not gpu.fp8):
            return False
        if w.weight == E2M1:
            return bool(token == E4M3 and w.scale == E8M0 and w.group == 32)
        partners = {INT8: (INT8,), E4M3: (*_FP8, UINT4), E5M2: _FP8}.get(token, ())
        return w.weight in partners and w.group >= 128

    def gemm(self, format: Format | None, half: DType, gpu: Gpu) -> Gemm:
        """As gemm.cu multiplies tokens in `format`, which become `half` unless it takes them."""
        tokens = format if format and self.takes(format, gpu, widens=False) else half
        return Gemm(self.by(tokens), self.rows, self.shape[1])

    def by(self, tokens: Format | DType, quantized_to: Format | None = None) -> Operands:
        """With tokens of a 16-bit type, or of a format that these weights take.

        A GEMV can also take 16-bit tokens, and quantize them to such a format, `quantized_to`.
        """
        format = tokens if isinstance(tokens, Format) else quantized_to
        by_group = format and (format.block[1] is not None or self.shape[1] > _MOST_INT8_COLUMNS)
        return self.types._replace(
            token=tokens.code.dtype if isinstance(tokens, Format) else tokens,
            token_groups=bool(by_group),
            quantized_to=None if quantized_to is None else quantized_to.code.dtype,
        )


def _matrix(w: Operand, bias: Array | None) -> Any:
    data = codes(w)
    params = struct("Weights")(data, *(0, *data.strides)[-3:-1])
    if bias is not None:
        params.bias = bias, *(0, *bias.strides)[-2:], FLOATS.index(bias.dtype)
    if isinstance(format := storage(w), Format):
        scales = _scales(w.scale, format.block[0] or w.shape[-2])
        if scaling_of(w) == Scaling.NONE:
            params.factors = scales
        else:
            params.scales, params.zeros = scales, _scales(w.zero)
            params.factors = _scales(w.outer_scale)
    return params


def _weight_map(data: Array, box: tuple[int, int], fetched: int) -> Any:
    experts, features, columns = (1, *data.shape)[-3:]
    strides = data.strides[-2], data.strides[0]
    sizes = columns * data.itemsize, features, experts
    return TensorMap(address(data), sizes, strides, box, fetched)


def _scales(x: Array | None, block_rows: int = 1) -> Any:
    if x is None:
        return struct("Scales")()
    axes = zip(x.shape, x.strides, strict=True)
    strides = (0, 0, 0, *(stride // x.itemsize if size > 1 else 0 for size, stride in axes))
    return struct("Scales")(x, *strides[-3:], block_rows)
