"""The weights and `quant_scales` of each mode of `cutlass_fused_moe`.

A mode is named by the `Format` of its weights, which is None for 16-bit floats.
"""

from collections.abc import Sequence
from typing import Any

from ...base.dtypes import FLOATS, INT32, INT64, UINT8
from ...formats import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, MXFP4, NVFP4, Format, scale_shape
from ...layouts.fields import as_bytes
from ...qarray import Operand, QArray
from ..core.dlpack import Array
from ..dropin import checks
from ..dropin.arguments import FP8, each, numbers
from ..dropin.cache import converted
from ..dropin.weights import from_swizzled, halves, scaled

Mode = Format | None
Matrices = tuple[Operand | None, Operand, Operand]
"""Gate, if there is one, up and down."""

ACT_FORMATS: dict[Mode, Format] = {FP8_TENSOR: FP8_TENSOR, NVFP4: NVFP4, FP8_BLOCK: FP8_GROUP}
_CODES = {None: FLOATS, FP8_TENSOR: FP8, FP8_BLOCK: FP8, NVFP4: (INT64, UINT8), MXFP4: (UINT8,)}
_MODES = {
    (0, False, False): None,
    (4, False, False): FP8_TENSOR,
    (6, False, False): NVFP4,
    (2, True, False): FP8_BLOCK,
    (2, False, True): MXFP4,
}
_FC1, _FC2 = "fc1_expert_weights", "fc2_expert_weights"


def choose_mode(scales: int, is_block_fp8: bool, is_mxfp4: bool) -> Mode:
    """The mode with this many `quant_scales` and these flags."""
    if (scales, is_block_fp8, is_mxfp4) not in _MODES:
        raise ValueError(
            f"quant_scales has {scales} entries, with use_deepseek_fp8_block_scale="
            f"{is_block_fp8} and use_w4_group_scaling={is_mxfp4}. It takes 2 with one of those "
            "flags, and with neither 0 for 16-bit weights, 4 for FP8 or 6 for NVFP4"
        )
    return _MODES[scales, is_block_fp8, is_mxfp4]


def read_weights(
    mode: Mode, fc1: Array, fc2: Array, scales: Sequence[Array], gated: bool
) -> tuple[Matrices, tuple[Array, ...]]:
    """The experts' matrices, and any static scales of the two GEMMs' inputs, each `[1]` or `[E]`.

    Only what the GEMM cannot read in place is `converted`. All else is read on every call.
    """
    said = f"in {mode}" if mode else "with no quant_scales"
    first = checks.array(f"{said}, {_FC1}", fc1, _CODES[mode], E=None, N=None, K=None)
    second = checks.array(f"{said}, {_FC2}", fc2, _CODES[mode], E=len(first), N=None, K=None)

    def entry(i: int, count: int = len(first)) -> Array:
        return numbers(f"quant_scales[{i}]", scales[i], first, count)

    def by_expert(x: Array) -> Array:
        return each("a scale", x, first, len(first))[:, None, None]

    # Upstream gives the scale of each product, from which that of its input must be taken out.
    if mode == FP8_TENSOR:
        static = entry(3, 1), 1 / entry(1)
        own = by_expert(entry(0) / static[0]), by_expert(entry(2) / static[1])
        return _matrices(mode, gated, (first, second, *own)), static
    if mode == NVFP4:
        tensors = fc1, fc2, scales[1], scales[4]
        gate, up, down = converted(_matrices, mode=mode, gated=gated, tensors=tensors)
        static = 1 / entry(0), 1 / entry(3)
        own = by_expert(entry(2) / static[0]), by_expert(entry(5) / static[1])
        gate = None if gate is None else scaled(gate, own[0])
        return (gate, scaled(up, own[0]), scaled(down, own[1])), static
    # Where the up rows end within a block, the scales of the gate rows need another layout.
    if mode == MXFP4 or (mode == FP8_BLOCK and second.shape[2] % 128):
        return converted(_matrices, mode=mode, gated=gated, tensors=(fc1, fc2, *scales)), ()
    return _matrices(mode, gated, (first, second, *scales)), ()


def _matrices(mode: Mode, gated: bool, tensors: tuple[Array, ...]) -> Matrices:
    """From both GEMMs' weights, then any scales. The up rows come before the gate rows."""
    w1, w2, *scales = tensors
    if mode is not None:
        w1, w2 = _quantized(mode, _FC1, w1, scales[0]), _quantized(mode, _FC2, w2, scales[1])
    if not gated:
        checks.shape(f"in elements, {_FC1}", w1, E=len(w2), I=w2.shape[2], H=w2.shape[1])
        return None, w1, w2
    up, gate = halves(_FC1, w1, w2)
    return gate, up, w2


def _quantized(format: Format, name: str, codes: Array, scale: Any) -> QArray:
    name, codes = f"the scale of {name}", as_bytes(codes) if codes.dtype == INT64 else codes
    if format == NVFP4:
        return QArray(codes, from_swizzled(name, scale, codes), NVFP4)
    if format != MXFP4:
        checks.part(name, scale, scale_shape(format, codes.shape))
        return QArray(codes, checks.view(name, scale), format)
    exponents = as_bytes(checks.array(name, scale, (INT32, UINT8)))
    if exponents.shape != (shape := scale_shape(MXFP4, (*codes.shape[:2], 2 * codes.shape[2]))):
        raise ValueError(
            f"in bytes, {name} is {list(exponents.shape)}, but must be {list(shape)}; "
            "prepare it with cumoe's interleave_moe_scales_for_sm90_mixed_gemm"
        )
    return QArray(codes, exponents, MXFP4)
