"""`cutlass_fused_moe`."""

from collections.abc import Sequence
from typing import Any

from ... import FP8_TENSOR, NVFP4, combine, moe
from ...base.dtypes import FP32, INDICES, UINT8
from ...base.limits import ceil_div
from ...layouts import checks
from ...qarray import Operand, QArray
from ..core.dlpack import Array, bits, namespace
from ..core.spans import overlap, span
from ..dropin.arguments import FP8, any_array, flat_rows
from ..dropin.calls import scoped
from ..dropin.weights import from_swizzled
from .activations import ActivationType
from .modes import Mode, choose_mode, read_experts
from .stepwise import expert_rows

__all__ = ["cutlass_fused_moe"]


@scoped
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
            raise ValueError(f"cumoe does not support {name}")
    for name, rank, size in (("tp", tp_rank, tp_size), ("ep", ep_rank, ep_size)):
        ranks = checks.integer(f"{name}_size", size, 1)
        checks.integer(f"{name}_rank", rank, 0, ranks - 1)
    if not isinstance(quant_scales, list | tuple | None):
        raise TypeError("quant_scales must be a list of tensors, or None")
    scales = tuple(quant_scales or ())
    is_block_fp8 = checks.flag("use_deepseek_fp8_block_scale", use_deepseek_fp8_block_scale)
    is_mxfp4 = checks.flag("use_w4_group_scaling", use_w4_group_scaling)
    is_swizzled = checks.flag("swizzled_input_sf", swizzled_input_sf)
    mode = choose_mode(len(scales), is_block_fp8, is_mxfp4)
    experts, static = read_experts(
        mode,
        (fc1_expert_weights, fc2_expert_weights),
        scales,
        (activation_type, swiglu_alpha, swiglu_beta, swiglu_limit),
        (fc1_expert_biases, fc2_expert_biases if tp_rank == 0 else None),
    )
    input = any_array("input", input, T=None, H=None)
    if output is not None and overlap(span(checks.array("output", output)), span(input)):
        raise ValueError("output overlaps input; give it memory of its own")
    x = _tokens(input, input_sf, is_swizzled, mode, static)
    checks.shape("in elements, input", x, T=None, H=experts.up.shape[2])
    ids = checks.array("token_selected_experts", token_selected_experts, INDICES, T=len(x), k=None)
    if token_final_scales is None:
        token_final_scales = namespace(ids).ones(ids.shape, FP32)
    weights = checks.array("token_final_scales", token_final_scales, T=len(x), k=ids.shape[1])

    offset, dtype = ep_rank * len(experts), checks.dtype(output_dtype)
    if static and experts.input_scale is None:
        y, order = expert_rows(x, experts, static, ids, offset)
        return [combine(y, order, weights, dtype=dtype, out=output)]
    return [moe(x, experts, ids, weights, expert_offset=offset, dtype=dtype, out=output)]


def _tokens(x: Array, sf: Any, is_swizzled: bool, mode: Mode, static: tuple[Array, ...]) -> Operand:
    """The input, with its scales if the caller has quantized it."""
    if sf is None and mode == FP8_TENSOR and x.dtype in FP8:
        return QArray(x, static[0][:, None], FP8_TENSOR)
    if sf is None:
        return checks.array("input", x)
    if mode != NVFP4:
        raise ValueError("input_sf is for NVFP4, which has 6 quant_scales")
    checks.array("input", x, (UINT8,))
    if is_swizzled:
        scale = from_swizzled("input_sf", sf, x)
    else:
        scale = bits(flat_rows("input_sf", sf, FP8, ceil_div(x.shape[1], 8), len(x)))
    return QArray(x, scale, NVFP4, outer_scale=static[0][:1, None])
