"""FlashInfer-Bench's `moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048`."""

from ...base import checks
from ...base.limits import ceil_div
from ...experts import Experts
from ...formats import FP8_GROUP
from ...qarray import QArray
from ...verbs import moe, route
from ..core.dlpack import Array
from ..dropin.arguments import FP8, verb_within
from ..dropin.cache import converted
from .activations import ActivationType
from .modes import block_fp8, network_of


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
    network = converted(
        "run",
        network_of,
        mode=block_fp8,
        fc1=gemm1_weights,
        fc2=gemm2_weights,
        quant_scales=(gemm1_weights_scale, gemm2_weights_scale),
        activation_type=ActivationType.Swiglu,
    )
    return _run(
        routing_logits,
        routing_bias,
        hidden_states,
        hidden_states_scale,
        network.experts,
        local_expert_offset,
        routed_scaling_factor,
    )


@verb_within("run")
def _run(
    logits: Array,
    bias: Array,
    codes: Array,
    scale: Array,
    experts: Experts,
    offset: int,
    factor: float,
) -> Array:
    hidden = experts.up.shape[2]
    tokens = len(checks.array("run", "routing_logits", logits, T=None, E=None))
    checks.array("run", "hidden_states", codes, FP8, T=tokens, H=hidden)
    checks.array("run", "hidden_states_scale", scale, groups=ceil_div(hidden, 128), T=tokens)
    choice = route(logits, 8, score="sigmoid", bias=bias, n_groups=8, top_groups=4, scale=factor)
    return moe(QArray(codes, scale.T, FP8_GROUP), experts, *choice, expert_offset=offset)
