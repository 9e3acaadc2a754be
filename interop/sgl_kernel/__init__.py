"""`sgl_kernel.gemm`, on cumoe's verbs. See docs/upstream.md."""

from ..dropin.cache import refresh
from .dense import (
    bmm_fp8,
    dsv3_fused_a_gemm,
    dsv3_router_gemm,
    fp8_blockwise_scaled_mm,
    fp8_scaled_mm,
    int8_scaled_mm,
)
from .gptq import awq_dequantize, gptq_gemm, gptq_shuffle
from .marlin import gptq_marlin_gemm, scalar_types
from .nvfp4 import (
    cutlass_scaled_fp4_mm,
    scaled_fp4_experts_quant,
    scaled_fp4_grouped_quant,
    scaled_fp4_quant,
    silu_and_mul_scaled_fp4_grouped_quant,
)
from .qserve import qserve_w4a8_per_chn_gemm, qserve_w4a8_per_group_gemm
from .quantizers import (
    sgl_per_tensor_quant_fp8,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_group_quant_fp8,
    sgl_per_token_group_quant_int8,
    sgl_per_token_quant_fp8,
)
from .shuffling import shuffle_rows

__all__ = [
    "awq_dequantize",
    "bmm_fp8",
    "cutlass_scaled_fp4_mm",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "fp8_blockwise_scaled_mm",
    "fp8_scaled_mm",
    "gptq_gemm",
    "gptq_marlin_gemm",
    "gptq_shuffle",
    "int8_scaled_mm",
    "qserve_w4a8_per_chn_gemm",
    "qserve_w4a8_per_group_gemm",
    "refresh",
    "scalar_types",
    "scaled_fp4_experts_quant",
    "scaled_fp4_grouped_quant",
    "scaled_fp4_quant",
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
    "shuffle_rows",
    "silu_and_mul_scaled_fp4_grouped_quant",
]
