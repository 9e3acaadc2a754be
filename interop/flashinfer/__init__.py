"""FlashInfer's `cutlass_fused_moe` and its benchmark's `run`, on cumoe. See docs/upstream.md."""

from ..dropin.cache import refresh
from .activations import ActivationType
from .bench import run
from .fused_moe import cutlass_fused_moe
from .preparation import (
    interleave_moe_scales_for_sm90_mixed_gemm,
    interleave_moe_weights_for_sm90_mixed_gemm,
)

__all__ = [
    "ActivationType",
    "cutlass_fused_moe",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
    "refresh",
    "run",
]
