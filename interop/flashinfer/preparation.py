"""What callers apply to MXFP4 weights at load time. cumoe reads the checkpoint's own layout."""

from ...base.dtypes import E8M0, UINT8
from ...layouts import checks
from ..core.dlpack import Array, bits
from ..dropin.calls import stand_in

__all__ = [
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
]


@stand_in
def interleave_moe_weights_for_sm90_mixed_gemm(weight: Array, quant_type: str = "fp4") -> Array:
    """MXFP4 codes, `[E, N, K / 2]`, as `cutlass_fused_moe` takes them: a contiguous copy."""
    checks.choice("quant_type", quant_type, ("fp4",))
    return checks.array("weight", weight, (UINT8,), E=None, N=None, bytes=None).copy()


@stand_in
def interleave_moe_scales_for_sm90_mixed_gemm(scales: Array, group_size: int = 32) -> Array:
    """E8M0 scales, `[E, N, K / 32]`, as `cutlass_fused_moe` takes them: a contiguous copy."""
    if group_size != 32:
        raise ValueError(f"group_size is {group_size!r}, but MXFP4 has groups of 32")
    checks.array("scales", scales, (UINT8, E8M0), E=None, N=None, groups=None)
    return bits(scales).copy().view(scales.dtype)
