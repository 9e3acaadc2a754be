"""SGLang's `ep_moe.kernels`, on cumoe's verbs. See docs/upstream.md."""

from .activation import (
    silu_and_mul_masked_post_per_tensor_quant_fwd,
    silu_and_mul_masked_post_quant_fwd,
    silu_mul_static_tensorwise_quant_for_cutlass_moe,
)
from .gathering import (
    deepep_post_reorder_triton_kernel,
    ep_gather,
    post_reorder_for_cutlass_moe,
    post_reorder_triton_kernel,
    zero_experts_compute_triton,
)
from .indices import (
    compute_masked_m_triton_kernel,
    compute_seg_indptr_triton_kernel,
    compute_src2dst_triton_kernel,
    cutlass_w4_run_moe_ep_preproess,
    deepep_compute_src2dst_triton_kernel,
    deepep_run_moe_deep_preprocess,
    deepgemm_compute_src2dst_triton_kernel,
)
from .scattering import (
    deepep_permute_triton_kernel,
    ep_scatter,
    fill_gateup_input_triton_kernel,
    moe_ep_deepgemm_preprocess,
    pre_reorder_for_cutlass_moe,
)
from .sizes import (
    compute_problem_sizes_w4a8,
    deepep_ll_get_cutlass_w4a8_moe_mm_data,
    get_tma_aligned_size,
    tma_align_input_scale,
)

__all__ = [
    "compute_masked_m_triton_kernel",
    "compute_problem_sizes_w4a8",
    "compute_seg_indptr_triton_kernel",
    "compute_src2dst_triton_kernel",
    "cutlass_w4_run_moe_ep_preproess",
    "deepep_compute_src2dst_triton_kernel",
    "deepep_ll_get_cutlass_w4a8_moe_mm_data",
    "deepep_permute_triton_kernel",
    "deepep_post_reorder_triton_kernel",
    "deepep_run_moe_deep_preprocess",
    "deepgemm_compute_src2dst_triton_kernel",
    "ep_gather",
    "ep_scatter",
    "fill_gateup_input_triton_kernel",
    "get_tma_aligned_size",
    "moe_ep_deepgemm_preprocess",
    "post_reorder_for_cutlass_moe",
    "post_reorder_triton_kernel",
    "pre_reorder_for_cutlass_moe",
    "silu_and_mul_masked_post_per_tensor_quant_fwd",
    "silu_and_mul_masked_post_quant_fwd",
    "silu_mul_static_tensorwise_quant_for_cutlass_moe",
    "tma_align_input_scale",
    "zero_experts_compute_triton",
]
