"""The weights and `quant_scales` of each mode of `cutlass_fused_moe`.

A mode is named by the `Format` of its weights, which is None for 16-bit floats.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import truediv
from typing import Any

from ... import Experts
from ...base.dtypes import FLOATS, FP32, INT32, INT64, UINT8
from ...formats import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, MXFP4, NVFP4, Format, scale_shape
from ...layouts import checks
from ...layouts.fields import as_bytes
from ...qarray import Operand, QArray
from ..core.dlpack import Array, namespace
from ..dropin.arguments import FP8, numbers
from ..dropin.cache import converted
from ..dropin.weights import experts_of, from_swizzled, scaled
from .activations import ActivationType, activation_of

Mode = Format | None

_ACT_FORMATS: dict[Mode, Format] = {FP8_TENSOR: FP8_TENSOR, NVFP4: NVFP4, FP8_BLOCK: FP8_GROUP}
_CODES = {None: FLOATS, FP8_TENSOR: FP8, FP8_BLOCK: FP8, NVFP4: (INT64, UINT8), MXFP4: (UINT8,)}
_BLOCK_SCALES: dict[Mode, tuple[int, int]] = {NVFP4: (1, 4), MXFP4: (0, 1), FP8_BLOCK: (0, 1)}
"""Where `quant_scales` has the block scales of the two GEMMs."""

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


def read_experts(
    mode: Mode,
    weights: tuple[Array, Array],
    quant_scales: Sequence[Array],
    activation: tuple[Any, ...] = (ActivationType.Swiglu,),
    biases: tuple[Array | None, Array | None] = (None, None),
) -> tuple[Experts, tuple[Array, ...]]:
    """The experts, and any static scales of the two GEMMs' inputs, each `[1]` or `[E]`.

    Args:
        activation: The arguments of `activation_of`.
    """
    blocks = tuple(quant_scales[i] for i in _BLOCK_SCALES.get(mode, ()))
    experts = converted(_experts, mode, weights, blocks, activation, biases)
    if mode not in (FP8_TENSOR, NVFP4):
        return experts, ()

    def entry(i: int, count: int = len(experts)) -> Array:
        return numbers(f"quant_scales[{i}]", quant_scales[i], experts.up.data, count)

    # Upstream gives the scale of each product, so that of its input is taken out, on every call.
    if mode == FP8_TENSOR:
        static, products = (entry(3, 1), 1 / entry(1)), (entry(0), entry(2))
    else:
        static, products = (1 / entry(0), 1 / entry(3)), (entry(2), entry(5))
    first, second = map(truediv, products, static)
    parts: dict[str, Any] = {"up": scaled(experts.up, first), "down": scaled(experts.down, second)}
    if experts.gate is not None:
        parts["gate"] = scaled(experts.gate, first)
    if len(static[0]) == len(static[1]) == 1:  # or else `moe` cannot take them
        parts["input_scale"], parts["hidden_scale"] = static
    return replace(experts, **parts), static


def _experts(mode: Mode, weights: Any, scales: Any, activation: Any, biases: Any) -> Experts:
    """Up rows come before gate rows, in the first weights and in their bias."""
    function, gated = activation_of(*activation)
    w1, w2 = map(partial(_operand, mode), (_FC1, _FC2), weights, scales or (None, None))
    count, hidden, inner = w2.shape
    rows = {"2I": 2 * inner} if gated else {"I": inner}
    checks.shape(f"in elements, {_FC1}", w1, E=count, **rows, H=hidden)
    options = {"activation": function, "act_format": _ACT_FORMATS.get(mode), "down_bias": biases[1]}
    if biases[0] is not None:
        bias = checks.array("fc1_expert_biases", biases[0], FLOATS, E=count, **rows)
        options |= {"up_bias": bias[:, :inner], "gate_bias": bias[:, inner:] if gated else None}
    return experts_of(w1[:, inner:] if gated else None, w1[:, :inner], w2, **options)


def _operand(mode: Mode, name: str, codes: Any, scale: Any) -> Operand:
    """One GEMM's weights, but for any scale of a whole matrix."""
    said = f"in {mode}" if mode else "with no quant_scales"
    checks.array(f"{said}, {name}", codes, _CODES[mode], E=None, N=None, K=None)
    name = f"the scale of {name}"
    if mode is None:
        return codes
    if mode == FP8_TENSOR:
        return QArray(codes, namespace(codes).ones((len(codes), 1, 1), FP32), mode)
    if mode == NVFP4:
        return QArray(as_bytes(codes), from_swizzled(name, scale, as_bytes(codes)), mode)
    if mode == FP8_BLOCK:
        checks.part(name, scale, scale_shape(mode, codes.shape))
        return QArray(codes, scale, mode)
    exponents = as_bytes(checks.array(name, scale, (INT32, UINT8)))
    if exponents.shape != (shape := scale_shape(MXFP4, (*codes.shape[:2], 2 * codes.shape[2]))):
        raise ValueError(
            f"in bytes, {name} is {list(exponents.shape)}, but must be {list(shape)}; "
            "prepare it with cumoe's interleave_moe_scales_for_sm90_mixed_gemm"
        )
    return QArray(codes, exponents, MXFP4)
