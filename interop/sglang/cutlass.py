"""The runners over FlashInfer's `cutlass_fused_moe`."""

from dataclasses import dataclass
from typing import Any

from ...base import checks
from ...base.dtypes import BF16
from ...layouts.fields import pad
from ...verbs.boundary import verb
from ..core.dlpack import Array
from ..flashinfer import ActivationType, cutlass_fused_moe
from .runners import (
    CombineInput,
    activation_key,
    check_config,
    check_record,
    ranks_of,
    routing_of,
    times_factor,
)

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
"""What `runner_config` may say of SwiGLU, and the field of the MXFP4 record that says it too."""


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


def fused_experts_none_to_flashinfer_cutlass(
    dispatch_output: Any, quant_info: FlashInferCutlassMoeQuantInfo, runner_config: Any
) -> CombineInput:
    """`cutlass_fused_moe`, `[T, H]`, from SGLang's records. "fp4" applies no routed factor."""
    call = "fused_experts_none_to_flashinfer_cutlass"
    return _run(call, dispatch_output, quant_info, runner_config, None)


def fused_experts_flashinfer_to_flashinfer_cutlass(
    dispatch_output: Any, quant_info: FlashInferCutlassMoeQuantInfo, runner_config: Any
) -> CombineInput:
    """`fused_experts_none_to_flashinfer_cutlass`, into `dispatch_output.moe_output`, `[T, H]`."""
    call = "fused_experts_flashinfer_to_flashinfer_cutlass"
    return _run(call, dispatch_output, quant_info, runner_config, dispatch_output.moe_output)


def fused_experts_none_to_flashinfer_mxfp4(
    dispatch_output: Any, quant_info: FlashInferCutlassMxfp4MoeQuantInfo, runner_config: Any
) -> CombineInput:
    """SwiGLU experts on MXFP4 weights: `[T, H]`, in BF16. The routed factor is not applied."""
    call, info = "fused_experts_none_to_flashinfer_mxfp4", quant_info
    check_record(call, info, FlashInferCutlassMxfp4MoeQuantInfo)
    settled = (name for name, field in _SWIGLU_SETTINGS.items() if getattr(info, field) is not None)
    check_config(call, runner_config, tuple(settled))
    activation_key(call, runner_config, [("silu", True)])
    x, routing = dispatch_output.hidden_states, routing_of(dispatch_output)
    hidden = padded = checks.array(call, "hidden_states", x, T=None, H=None).shape[1]
    if info.padded_hidden is not None:
        padded = checks.integer(call, "padded_hidden", info.padded_hidden, hidden)
    [y] = cutlass_fused_moe(
        x if padded == hidden else _resized(x, padded),
        routing.topk_ids,
        routing.topk_weights,
        info.w13_weight,
        info.w2_weight,
        BF16,
        [info.w13_weight_scale, info.w2_weight_scale],
        info.w13_bias,
        info.w2_bias,
        swiglu_alpha=info.swiglu_alpha,
        swiglu_beta=info.swiglu_beta,
        swiglu_limit=info.swiglu_limit,
        use_w4_group_scaling=True,
        **ranks_of(call, info, runner_config),
    )
    return CombineInput(y if padded == hidden else _resized(y, hidden))


def _run(
    call: str,
    dispatch_output: Any,
    info: FlashInferCutlassMoeQuantInfo,
    runner_config: Any,
    output: Array | None,
) -> CombineInput:
    check_record(call, info, FlashInferCutlassMoeQuantInfo)
    check_config(call, runner_config)
    checks.choice(call, "quant_type", info.quant_type, _SCALE_COUNTS)
    if (count := len(info.quant_scales or ())) != (wanted := _SCALE_COUNTS[info.quant_type]):
        raise ValueError(f"{call}: {info.quant_type!r} takes {wanted} quant_scales, not {count}")
    x, routing = dispatch_output.hidden_states, routing_of(dispatch_output)
    weights, dtype = routing.topk_weights, BF16
    if info.quant_type != "fp4":
        dtype = checks.array(call, "hidden_states", x).dtype
        if info.apply_routed_scaling_factor:
            weights = times_factor(call, weights, runner_config.routed_scaling_factor)
    [y] = cutlass_fused_moe(
        x,
        routing.topk_ids,
        weights,
        info.w13_weight,
        info.w2_weight,
        dtype if info.output_dtype is None else info.output_dtype,
        info.quant_scales,
        input_sf=getattr(dispatch_output, "hidden_states_scale", None),
        output=output,
        activation_type=_ACTIVATIONS[activation_key(call, runner_config, _ACTIVATIONS)],
        **ranks_of(call, info, runner_config),
    )
    return CombineInput(y)


@verb
def _resized(x: Array, width: int) -> Array:
    """A copy of `x` whose rows are cut, or filled with zeros, to this width."""
    return pad(x[:, :width], len(x), width)
