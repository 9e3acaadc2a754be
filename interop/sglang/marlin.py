"""`fused_marlin_moe`, and its runner."""

from dataclasses import dataclass
from typing import Any

from ...base import checks
from ...base.dtypes import HALVES
from ...experts import Experts
from ...verbs import moe
from ...verbs.boundary import verb
from ..core.dlpack import Array
from ..dropin.arguments import optional
from ..dropin.cache import converted
from ..dropin.weights import experts_of, marlin_weights
from .runners import (
    CombineInput,
    activation_key,
    check_config,
    check_record,
    routing_of,
    times_factor,
)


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
) -> Array:
    """SwiGLU experts on Marlin's weights, whose gate rows come first: `[T, H]`.

    Ids are local already, so `expert_map` is not read, and -1 is always skipped.
    """
    call = "fused_marlin_moe"
    experts = converted(
        call,
        _experts,
        first=(w1, w1_scale, *map(optional, (w1_zeros, g_idx1, sort_indices1))),
        second=(w2, w2_scale, *map(optional, (w2_zeros, g_idx2, sort_indices2))),
        num_bits=num_bits,
        is_k_full=checks.flag(call, "is_k_full", is_k_full),
    )
    x = checks.array(call, "hidden_states", hidden_states, HALVES, T=None, H=experts.up.shape[2])
    if gating_output is not None:
        checks.array(call, "gating_output", gating_output, T=len(x), E=None)
    inplace = checks.flag(call, "inplace", inplace)
    weights = times_factor(call, topk_weights, routed_scaling_factor)
    y = moe(hidden_states, experts, topk_ids, weights)
    if not inplace:
        return y
    _overwrite(hidden_states, y)
    return hidden_states


def fused_experts_none_to_marlin(
    dispatch_output: Any, quant_info: MarlinMoeQuantInfo, runner_config: Any
) -> CombineInput:
    """`fused_marlin_moe`, from SGLang's records: `[T, H]` to `[T, H]`."""
    call = "fused_experts_none_to_marlin"
    check_record(call, quant_info, MarlinMoeQuantInfo)
    check_config(call, runner_config)
    activation_key(call, runner_config, [("silu", True)])
    routing = routing_of(dispatch_output)
    output = fused_marlin_moe(
        dispatch_output.hidden_states,
        quant_info.w13_qweight,
        quant_info.w2_qweight,
        quant_info.w13_scales,
        quant_info.w2_scales,
        routing.router_logits,
        routing.topk_weights,
        routing.topk_ids,
        g_idx1=quant_info.w13_g_idx,
        g_idx2=quant_info.w2_g_idx,
        sort_indices1=quant_info.w13_g_idx_sort_indices,
        sort_indices2=quant_info.w2_g_idx_sort_indices,
        w1_zeros=quant_info.w13_qzeros,
        w2_zeros=quant_info.w2_qzeros,
        num_bits=quant_info.weight_bits,
        is_k_full=quant_info.is_k_full,
        inplace=runner_config.inplace,
        routed_scaling_factor=runner_config.routed_scaling_factor,
    )
    return CombineInput(output)


def _experts(
    call: str, first: tuple[Any, ...], second: tuple[Any, ...], num_bits: int, is_k_full: bool
) -> Experts:
    w1, w2 = (
        marlin_weights(call, qweight, scales, zeros, g_idx, perm, num_bits, is_k_full)
        for qweight, scales, zeros, g_idx, perm in (first, second)
    )
    checks.shape(call, "unpacked, w2", w2, E=None, H=None, I=None)
    count, hidden, inner = w2.shape
    checks.shape(call, "unpacked, w1", w1, E=count, **{"2I": 2 * inner}, H=hidden)
    return experts_of(w1[:, :inner], w1[:, inner:], w2)


@verb
def _overwrite(target: Array, source: Array) -> None:
    target[...] = source
