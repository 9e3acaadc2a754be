"""`fused_marlin_moe`, and its runner."""

from dataclasses import dataclass, replace
from typing import Any

from ... import Experts, moe
from ...base.dtypes import E8M0, HALVES
from ...layouts import checks
from ...layouts.marlin import by_channel
from ..core.dlpack import Array
from ..dropin.arguments import any_array, optional, store, times_factor
from ..dropin.cache import converted
from ..dropin.calls import scoped
from ..dropin.marlin import BITS, check_parts, from_marlin, with_global_scale
from ..dropin.weights import experts_of
from .runners import CombineInput, read_config, read_info, read_tokens

__all__ = [
    "MarlinMoeQuantInfo",
    "MarlinRunnerInput",
    "MarlinRunnerOutput",
    "fused_experts_none_to_marlin",
    "fused_marlin_moe",
]

_TYPES = {
    0x4_0000_0000_0400: "uint4",
    0x4_0000_0010_0400: "uint4b8",
    0x4_0000_0000_0800: "uint8",
    0x4_0000_0100_0800: "uint8b128",
    0x2_0000_0001_0102: "float4_e2m1f",
    0xA_0000_0001_0304: "float8_e4m3fn",
}
"""The types of codes, by the `id` of sgl-kernel's `ScalarType`."""


@dataclass
class MarlinMoeQuantInfo:
    """The weights of `fused_marlin_moe`: Marlin's packing of `[E, 2I, H]` and `[E, H, I]`."""

    w13_qweight: Array
    w2_qweight: Array
    w13_scales: Array
    w2_scales: Array
    w13_g_idx_sort_indices: Array | None
    w2_g_idx_sort_indices: Array | None
    weight_bits: int
    w13_g_idx: Array | None = None
    w2_g_idx: Array | None = None
    is_k_full: bool = True
    w13_qzeros: Array | None = None
    w2_qzeros: Array | None = None
    expert_map: Array | None = None
    global_num_experts: int = -1
    w13_global_scale: Array | None = None
    w2_global_scale: Array | None = None
    w13_bias: Array | None = None
    w2_bias: Array | None = None
    quant_type_id: int | None = None


@dataclass
class MarlinRunnerInput:
    """Tokens, `[T, H]`, their weights and ids, `[T, k]`, and their logits, `[T, E]`."""

    hidden_states: Array
    topk_weights: Array
    topk_ids: Array
    router_logits: Array


@dataclass
class MarlinRunnerOutput:
    """The layer's output, `[T, H]`."""

    hidden_states: Array


@scoped
def fused_marlin_moe(
    hidden_states: Array,
    w1: Array,
    w2: Array,
    w1_scale: Array,
    w2_scale: Array,
    gating_output: Array | None,
    topk_weights: Array,
    topk_ids: Array,
    global_num_experts: int = -1,
    expert_map: Array | None = None,
    g_idx1: Array | None = None,
    g_idx2: Array | None = None,
    sort_indices1: Array | None = None,
    sort_indices2: Array | None = None,
    w1_zeros: Array | None = None,
    w2_zeros: Array | None = None,
    workspace: Array | None = None,
    num_bits: int = 8,
    is_k_full: bool = True,
    inplace: bool = False,
    routed_scaling_factor: float | None = None,
    *,
    w1_global_scale: Array | None = None,
    w2_global_scale: Array | None = None,
    w1_bias: Array | None = None,
    w2_bias: Array | None = None,
    quant_type_id: int | None = None,
) -> Array:
    """SwiGLU experts on Marlin's weights, whose gate rows come first: `[T, H]`.

    Ids are local already, so `expert_map` is not read, and -1 is always skipped. `g_idx` tells
    whether `is_k_full`. The biases, `[E, 2I]` and `[E, H]`, are in Marlin's order. Global scales,
    `[E]`, make the codes NVFP4's.
    """
    for name, scale in (("w1_scale", w1_scale), ("w2_scale", w2_scale)):
        if any_array(name, scale).dtype == E8M0:
            raise ValueError(f"{name} is E8M0, but cumoe does not read Marlin's MXFP4 or MXFP8")
    w1_zeros, w2_zeros = optional(w1_zeros), optional(w2_zeros)
    kind = _code_type(quant_type_id, num_bits, w1_zeros, w1_global_scale)
    said = "the type of the codes" if quant_type_id is None else "quant_type_id"
    check_parts(said, kind, w1_zeros=w1_zeros, w1_global_scale=w1_global_scale)
    check_parts(said, kind, w2_zeros=w2_zeros, w2_global_scale=w2_global_scale)
    first = w1, w1_scale, w1_zeros, optional(g_idx1), optional(sort_indices1)
    second = w2, w2_scale, w2_zeros, optional(g_idx2), optional(sort_indices2)
    experts = converted(_experts, kind, first, second)
    count, hidden, inner = experts.down.shape
    parts: dict[str, Any] = {}  # which are read on every call
    if w1_global_scale is not None:
        parts["gate"] = with_global_scale(experts.gate, "w1_global_scale", w1_global_scale)
        parts["up"] = with_global_scale(experts.up, "w1_global_scale", w1_global_scale)
        parts["down"] = with_global_scale(experts.down, "w2_global_scale", w2_global_scale)
    if w1_bias is not None:
        bias = _bias("w1_bias", w1_bias, count, 2 * inner)
        parts["gate_bias"], parts["up_bias"] = bias[:, :inner], bias[:, inner:]
    if w2_bias is not None:
        parts["down_bias"] = _bias("w2_bias", w2_bias, count, hidden)
    experts = replace(experts, **parts) if parts else experts
    x = checks.array("hidden_states", hidden_states, HALVES, T=None, H=hidden)
    if gating_output is not None:
        checks.array("gating_output", gating_output, T=len(x), E=None)
    y = moe(x, experts, topk_ids, times_factor(topk_weights, routed_scaling_factor))
    if not checks.flag("inplace", inplace):
        return y
    store(x, y)
    return hidden_states


@checks.named
def fused_experts_none_to_marlin(
    dispatch_output: Any, quant_info: MarlinMoeQuantInfo, runner_config: Any
) -> CombineInput:
    """`fused_marlin_moe`, from SGLang's records: `[T, H]` to a new `[T, H]`."""
    info = read_info(quant_info, MarlinMoeQuantInfo)
    config = read_config(runner_config, [("silu", True)])
    tokens, routing = read_tokens(dispatch_output)
    output = fused_marlin_moe(
        tokens.hidden_states,
        info.w13_qweight,
        info.w2_qweight,
        info.w13_scales,
        info.w2_scales,
        routing.router_logits,
        routing.topk_weights,
        routing.topk_ids,
        g_idx1=info.w13_g_idx,
        g_idx2=info.w2_g_idx,
        sort_indices1=info.w13_g_idx_sort_indices,
        sort_indices2=info.w2_g_idx_sort_indices,
        w1_zeros=info.w13_qzeros,
        w2_zeros=info.w2_qzeros,
        num_bits=info.weight_bits,
        routed_scaling_factor=config.routed_scaling_factor,
        w1_global_scale=info.w13_global_scale,
        w2_global_scale=info.w2_global_scale,
        w1_bias=info.w13_bias,
        w2_bias=info.w2_bias,
        quant_type_id=info.quant_type_id,
    )
    return CombineInput(output)


def _code_type(type_id: Any, num_bits: Any, zeros: Array | None, global_scale: Array | None) -> str:
    """The type that `type_id` names, or else the one that has these parts."""
    bits = checks.bits(num_bits, (4, 8))
    if type_id is None and global_scale is not None and bits == 4:
        return "float4_e2m1f"
    if type_id is None:
        return f"uint{bits}b{2 ** (bits - 1)}" if zeros is None else f"uint{bits}"
    known = {id: kind for id, kind in _TYPES.items() if BITS[kind] == bits}
    if checks.integer("quant_type_id", type_id, 0, 2**63) not in known:
        raise ValueError(
            f"quant_type_id is {type_id}, but with {bits} bits must be that of "
            f"{checks.one_of(known.values())}"
        )
    return known[type_id]


def _experts(kind: str, w1: Any, w2: Any) -> Experts:
    w13, down = from_marlin(kind, *w1), from_marlin(kind, *w2)
    checks.shape("unpacked, w2", down, E=None, H=None, I=None)
    count, hidden, inner = down.shape
    checks.shape("unpacked, w1", w13, E=count, **{"2I": 2 * inner}, H=hidden)
    return experts_of(w13[:, :inner], w13[:, inner:], down)


def _bias(name: str, stored: Array, count: int, width: int) -> Array:
    """`[E, N]`, from the order that Marlin also gives a row of scales."""
    return by_channel(checks.array(name, stored, E=count, N=width)[:, None])[..., 0]
