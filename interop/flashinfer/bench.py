"""FlashInfer-Bench's `moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048`."""

from functools import partial

from ... import FP8_BLOCK, FP8_GROUP, QArray, moe, route
from ...base.limits import ceil_div
from ...layouts import checks
from ..core.dlpack import Array
from ..dropin.arguments import FP8
from ..dropin.calls import scoped
from .modes import read_experts

__all__ = ["run"]

_route = partial(route, k=8, score="sigmoid", n_groups=8, top_groups=4)
"""DeepSeek-V3's rule."""


@scoped
def run(
    routing_logits: Array,
    routing_bias: Array,
    hidden_states: Array,
    hidden_states_scale: Array,
    gemm1_weights: Array,
    gemm1_weights_scale: Array,
    gemm2_weights: Array,
    gemm2_weights_scale: Array,
    local_expert_offset: int,
    routed_scaling_factor: float,
) -> Array:
    """DeepSeek-V3's routing, then the local experts in block FP8: `bfloat16 [T, H]`.

    `hidden_states_scale` is `[H / 128, T]`, and the up rows of `gemm1_weights` come first.
    """
    scales = gemm1_weights_scale, gemm2_weights_scale
    experts, _ = read_experts(FP8_BLOCK, (gemm1_weights, gemm2_weights), scales)
    hidden = experts.up.shape[2]
    logits = checks.array("routing_logits", routing_logits, T=None, E=None)
    codes = checks.array("hidden_states", hidden_states, FP8, T=len(logits), H=hidden)
    groups = ceil_div(hidden, 128)
    scale = checks.array("hidden_states_scale", hidden_states_scale, groups=groups, T=len(logits))
    choice = _route(logits, bias=routing_bias, scale=routed_scaling_factor)
    x = QArray(codes, scale.T, FP8_GROUP)
    return moe(x, experts, *choice, expert_offset=local_expert_offset)
