"""`cutlass_fused_moe`."""

from collections.abc import Sequence
from typing import Any

from ...base import checks
from ...base.dtypes import FP32, INDICES, UINT8, DType
from ...formats import FP8_TENSOR, NVFP4, scale_shape
from ...qarray import Operand, QArray
from ...verbs import moe
from ..core.dlpack import Array, is_array, namespace
from ..dropin.arguments import FP8, bits, flat_rows, verb_within
from ..dropin.cache import converted
from ..dropin.weights import unswizzled
from .activations import ActivationType
from .modes import Network, choose_mode, network_of
from .stepwise import moe_by_steps

_CALL = "cutlass_fused_moe"


def cutlass_fused_moe(
    input: Array,
    token_selected_experts: Array,
    token_final_scales: Array | None,
    fc1_expert_weights: Array,
    fc2_expert_weights: Array,
    output_dtype: Any,
    quant_scales: Sequence[Array] | None,
    fc1_expert_biases: Array | None = None,
    fc2_expert_biases: Array | None = None,
    input_sf: Array | None = None,
    swiglu_alpha: Array | None = None,
    swiglu_beta: Array | None = None,
    swiglu_limit: Array | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Array | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool = True,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Array | None = None,
) -> list[Array]:
    """This rank's share of the layer, `[T, H]`, as the one item of a list.

    Ids are global, and this rank has the experts from `ep_rank * E` on. Up rows come before gate
    rows. Only `tp_rank` 0 adds the second bias. docs/upstream.md gives each mode's `quant_scales`.
    """
    for name, is_set in {
        "a cluster": (cluster_size, cluster_rank) != (1, 0),
        "use_mxfp8_act_scaling": use_mxfp8_act_scaling,
        "min_latency_mode": min_latency_mode,
        "use_packed_weights": use_packed_weights,
        "use_wfp4afp8_humming": use_wfp4afp8_humming,
    }.items():
        if is_set:
            raise ValueError(f"{_CALL}: cumoe does not support {name}")
    for name, rank, size in (("tp", tp_rank, tp_size), ("ep", ep_rank, ep_size)):
        ranks = checks.integer(_CALL, f"{name}_size", size, 1)
        checks.integer(_CALL, f"{name}_rank", rank, 0, ranks - 1)
    if not isinstance(quant_scales, list | tuple | None):
        raise TypeError(f"{_CALL}: quant_scales must be a list of tensors, or None")
    scales = tuple(quant_scales or ())
    is_block_fp8 = checks.flag(_CALL, "use_deepseek_fp8_block_scale", use_deepseek_fp8_block_scale)
    is_mxfp4 = checks.flag(_CALL, "use_w4_group_scaling", use_w4_group_scaling)
    network = converted(
        _CALL,
        network_of,
        mode=choose_mode(_CALL, len(scales), is_block_fp8, is_mxfp4),
        fc1=fc1_expert_weights,
        fc2=fc2_expert_weights,
        quant_scales=scales,
        activation_type=activation_type,
        swiglu=(swiglu_alpha, swiglu_beta, swiglu_limit),
        fc1_bias=fc1_expert_biases,
        fc2_bias=fc2_expert_biases if tp_rank == 0 else None,
    )
    y = _fused_moe(
        input,
        token_selected_experts,
        token_final_scales,
        tuple(network),
        input_sf,
        checks.flag(_CALL, "swizzled_input_sf", swizzled_input_sf),
        ep_rank * len(network.experts),
        checks.dtype(_CALL, output_dtype),
        output,
    )
    return [y]


@verb_within(_CALL)
def _fused_moe(
    input: Array,
    token_selected_experts: Array,
    token_final_scales: Array | None,
    expert_weights: tuple[Any, ...],
    input_sf: Array | None,
    is_swizzled: bool,
    offset: int,
    dtype: DType,
    out: Array | None,
) -> Array:
    network, ids, weights = Network(*expert_weights), token_selected_experts, token_final_scales
    x, experts = _tokens(input, input_sf, is_swizzled, network), network.experts
    checks.shape(_CALL, "in elements, input", x, T=None, H=experts.up.shape[2])
    checks.array(_CALL, "token_selected_experts", ids, INDICES, T=len(x), k=None)
    weights = namespace(ids).ones(ids.shape, FP32) if weights is None else weights
    checks.array(_CALL, "token_final_scales", weights, T=len(x), k=ids.shape[1])
    if network.input_scale is not None and experts.input_scale is None:
        return moe_by_steps(x, network, ids, weights, offset, dtype, out)
    return moe(x, experts, ids, weights, expert_offset=offset, dtype=dtype, out=out)


def _tokens(input: Any, input_sf: Any, is_swizzled: bool, network: Network) -> Operand:
    """The input, with its scales if the caller has quantized it."""
    format, static = network.experts.act_format, network.input_scale
    if input_sf is None:
        if static is None or format != FP8_TENSOR or not is_array(input) or input.itemsize > 1:
            return checks.array(_CALL, "input", input)
        checks.array(_CALL, "input", input, FP8, T=None, H=None)
        return QArray(input, static[:, None], format)
    if static is None or format != NVFP4:
        raise ValueError(f"{_CALL}: input_sf is for NVFP4, which has 6 quant_scales")
    tokens, width = checks.array(_CALL, "input", input, (UINT8,), T=None, bytes=None).shape
    shape = scale_shape(NVFP4, (tokens, 2 * width))
    if is_swizzled:
        scale = unswizzled(_CALL, "input_sf", input_sf, shape)
    else:
        scale = bits(flat_rows(_CALL, "input_sf", input_sf, FP8, shape[1], tokens))
    return QArray(input, scale, NVFP4, outer_scale=static[:1, None])
