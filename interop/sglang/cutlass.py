"""The runners over FlashInfer's `cutlass_fused_moe`."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.dtypes import BF16
from ...layouts import checks
from ...layouts.fields import pad
from ...verbs.boundary import verb
from ..core.dlpack import Array, is_array
from ..core.scopes import scope
from ..dropin.arguments import times_factor
from ..dropin.cache import converted
from ..flashinfer import ActivationType, cutlass_fused_moe
from .runners import RANKS, CombineInput, read_config, read_info, read_tokens

__all__ = [
    "FlashInferCutlassMoeQuantInfo",
    "FlashInferCutlassMxfp4MoeQuantInfo",
    "fused_experts_flashinfer_to_flashinfer_cutlass",
    "fused_experts_none_to_flashinfer_cutlass",
    "fused_experts_none_to_flashinfer_mxfp4",
]

_ACTIVATIONS = {
    ("silu", True): ActivationType.Swiglu,
    ("gelu", True): ActivationType.Geglu,
    ("relu2", False): ActivationType.Relu2,
    ("identity", False): ActivationType.Identity,
}
_SCALE_COUNTS = {"bf16": 0, "fp8": 4, "fp4": 6}
_SWIGLU_SETTINGS = {
    "gemm1_alpha": "swiglu_alpha",
    "gemm1_beta": "swiglu_beta",
    "gemm1_clamp_limit": "swiglu_limit",
    "swiglu_limit": "swiglu_limit",
}
"""What `runner_config` may say of SwiGLU, and the field of `quant_info` that says it too."""


@dataclass
class FlashInferCutlassMoeQuantInfo:
    """Weights for `cutlass_fused_moe` in the `quant_type` "bf16", "fp8" or "fp4".

    Unpacked, they are `[E, 2I, H]`, or `[E, I, H]` with no gate, and `[E, H, I]`.
    """

    quant_type: str
    w13_weight: Array
    w2_weight: Array
    quant_scales: list[Array] | None = None
    output_dtype: Any = None
    moe_tp_size: int = 1
    moe_tp_rank: int = 0
    moe_ep_size: int = 1
    moe_ep_rank: int = 0
    apply_routed_scaling_factor: bool = True
    swiglu_alpha: Array | None = None
    swiglu_beta: Array | None = None
    swiglu_limit: Array | None = None


@dataclass
class FlashInferCutlassMxfp4MoeQuantInfo:
    """MXFP4 weights for `cutlass_fused_moe`, from cumoe's own `interleave_moe_*` functions.

    Unpacked, they are `[E, 2I, H]` and `[E, H, I]`. The biases are `[E, 2I]` and `[E, H]`.
    """

    w13_weight: Array
    w2_weight: Array
    w13_weight_scale: Array
    w2_weight_scale: Array
    w13_bias: Array | None = None
    w2_bias: Array | None = None
    swiglu_alpha: Array | None = None
    swiglu_beta: Array | None = None
    swiglu_limit: Array | None = None
    moe_tp_size: int = 1
    moe_tp_rank: int = 0
    moe_ep_size: int = 1
    moe_ep_rank: int = 0
    padded_hidden: int | None = None
    use_swiglu_step: bool = False


@checks.named
def fused_experts_none_to_flashinfer_cutlass(
    dispatch_output: Any, quant_info: FlashInferCutlassMoeQuantInfo, runner_config: Any
) -> CombineInput:
    """`cutlass_fused_moe`, `[T, H]`, from SGLang's records, into any `dispatch_output.moe_output`.

    With "fp4" the routed factor is in the router's weights already, and is not applied again.
    """
    info = read_info(quant_info, FlashInferCutlassMoeQuantInfo)
    config = read_config(runner_config, _ACTIVATIONS, *_SWIGLU_SETTINGS)
    extras = "hidden_states_scale", "moe_output", "output_dtype"
    tokens, routing = read_tokens(dispatch_output, *extras)
    checks.choice("quant_type", info.quant_type, _SCALE_COUNTS)
    if (count := len(info.quant_scales or ())) != (wanted := _SCALE_COUNTS[info.quant_type]):
        raise ValueError(f"{info.quant_type!r} takes {wanted} quant_scales, not {count}")
    x, weights = tokens.hidden_states, routing.topk_weights
    dtype = _agreed("output_dtype", info, "dispatch_output", tokens)
    if dtype is None:
        dtype = BF16 if info.quant_type == "fp4" else checks.array("hidden_states", x).dtype
    if info.quant_type != "fp4" and info.apply_routed_scaling_factor:
        weights = _times_factor(weights, config.routed_scaling_factor)
    options = {"input_sf": tokens.hidden_states_scale, "output": tokens.moe_output}
    options["activation_type"] = _ACTIVATIONS[config.activation, config.is_gated]
    inputs = x, routing.topk_ids, weights
    return CombineInput(_run(quant_info, config, inputs, dtype, info.quant_scales, **options))


fused_experts_flashinfer_to_flashinfer_cutlass = fused_experts_none_to_flashinfer_cutlass


@checks.named
def fused_experts_none_to_flashinfer_mxfp4(
    dispatch_output: Any, quant_info: FlashInferCutlassMxfp4MoeQuantInfo, runner_config: Any
) -> CombineInput:
    """SwiGLU experts on MXFP4 weights: `[T, H]`, in BF16. The routed factor is as for "fp4"."""
    info = read_info(quant_info, FlashInferCutlassMxfp4MoeQuantInfo)
    config = read_config(runner_config, [("silu", True)], *_SWIGLU_SETTINGS)
    tokens, routing = read_tokens(dispatch_output)
    x = tokens.hidden_states
    hidden = padded = checks.array("hidden_states", x, T=None, H=None).shape[1]
    if info.padded_hidden is not None:
        padded = checks.integer("padded_hidden", info.padded_hidden, hidden)
    is_step = checks.flag("use_swiglu_step", info.use_swiglu_step)
    kind = ActivationType.SwigluStep if is_step else ActivationType.Swiglu
    inputs = x if padded == hidden else _resized(x, padded), routing.topk_ids, routing.topk_weights
    scales, biases = [info.w13_weight_scale, info.w2_weight_scale], (info.w13_bias, info.w2_bias)
    options = {"activation_type": kind, "use_w4_group_scaling": True}
    y = _run(quant_info, config, inputs, BF16, scales, *biases, **options)
    return CombineInput(y if padded == hidden else _resized(y, hidden))


def _run(quant_info: Any, config: Any, inputs: Any, *rest: Any, **keywords: Any) -> Array:
    """`cutlass_fused_moe` on the record's weights, with the ranks and SwiGLU of either record.

    `inputs` are the arguments that come before the weights, and `rest` those that follow them.
    """
    for name in RANKS:
        if (n := _agreed(name, quant_info, "runner_config", config)) is not None:
            keywords[name.removeprefix("moe_")] = n
    for setting, field in _SWIGLU_SETTINGS.items():
        keywords[field] = values = getattr(quant_info, field, None)
        if (number := getattr(config, setting)) is not None:
            with scope(values) if is_array(values) else nullcontext():
                converted(_check_equal, setting, number, values)
    arguments = *inputs, quant_info.w13_weight, quant_info.w2_weight, *rest
    return cutlass_fused_moe(*arguments, **keywords)[0]


def _agreed(field: str, quant_info: Any, name: str, other: Any) -> Any:
    """A field that `quant_info` has in some releases of SGLang, and another record in others."""
    own, theirs = getattr(quant_info, field, None), getattr(other, field)
    if own is not None and theirs is not None and own != theirs:
        raise ValueError(f"{field} is {own} in quant_info, but {theirs} in {name}")
    return theirs if own is None else own


def _check_equal(setting: str, number: float, values: Array | None) -> None:
    """To BF16's precision. This waits for the device, so it is `converted`."""
    tolerance = 2.0**-8 * abs(checks.number(setting, number))
    if values is None or np.any(abs(values - number) > tolerance):
        raise ValueError(
            f"runner_config.{setting} is {number}, but must be None unless "
            f"quant_info.{_SWIGLU_SETTINGS[setting]} has that value for every expert"
        )


_times_factor = verb(times_factor)


@verb
def _resized(x: Array, width: int) -> Array:
    """A copy of `x` whose rows are cut, or filled with zeros, to this width."""
    return pad(x[:, :width], len(x), width)
