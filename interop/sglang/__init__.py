"""SGLang's MoE kernels and runners, on cumoe's verbs. See docs/upstream.md."""

from ..dropin.cache import refresh
from . import ep_moe
from .cutlass import (
    FlashInferCutlassMoeQuantInfo,
    FlashInferCutlassMxfp4MoeQuantInfo,
    fused_experts_flashinfer_to_flashinfer_cutlass,
    fused_experts_none_to_flashinfer_cutlass,
    fused_experts_none_to_flashinfer_mxfp4,
)
from .ep_moe import *  # noqa: F403
from .marlin import (
    MarlinMoeQuantInfo,
    MarlinRunnerInput,
    MarlinRunnerOutput,
    fused_experts_none_to_marlin,
    fused_marlin_moe,
)

__all__ = [
    "FlashInferCutlassMoeQuantInfo",
    "FlashInferCutlassMxfp4MoeQuantInfo",
    "MarlinMoeQuantInfo",
    "MarlinRunnerInput",
    "MarlinRunnerOutput",
    "fused_experts_flashinfer_to_flashinfer_cutlass",
    "fused_experts_none_to_flashinfer_cutlass",
    "fused_experts_none_to_flashinfer_mxfp4",
    "fused_experts_none_to_marlin",
    "fused_marlin_moe",
    "refresh",
]
__all__ += ep_moe.__all__
