"""The GEMM on Marlin's layouts."""

from enum import StrEnum, auto
from typing import Any

from ... import matmul
from ...base.dtypes import FLOATS, HALVES
from ...layouts import checks
from ...layouts.fields import WORDS
from ..core.dlpack import Array
from ..dropin.arguments import optional
from ..dropin.cache import converted
from ..dropin.calls import scoped
from ..dropin.marlin import check_parts, from_marlin, with_global_scale

__all__ = ["gptq_marlin_gemm", "scalar_types"]


class scalar_types(StrEnum):
    """The types of Marlin's codes. sgl-kernel's own objects print as these names, and serve too."""

    uint4 = auto()
    uint4b8 = auto()
    uint8b128 = auto()
    float8_e4m3fn = auto()
    float4_e2m1f = auto()


@scoped
def gptq_marlin_gemm(
    a: Array,
    c: Array | None,
    b_q_weight: Array,
    b_scales: Array,
    global_scale: Array | None,
    b_zeros: Array | None,
    g_idx: Array | None,
    perm: Array | None,
    workspace: Array | None,
    b_q_type: Any,
    size_m: int,
    size_n: int,
    size_k: int,
    is_k_full: bool = True,
    use_atomic_add: bool = False,
    use_fp32_reduce: bool = False,
    is_zp_float: bool = False,
) -> Array:
    """`a`, `[M, K]`, times Marlin's weights, into `c` if it is given.

    The sum is always taken in float32 and in a fixed order, and needs no `workspace`. `g_idx`
    itself tells whether `is_k_full`.
    """
    zeros, global_scale = optional(b_zeros), optional(global_scale)
    a = checks.array("a", a, HALVES, M=size_m, K=size_k)
    checks.choice("b_q_type", kind := str(b_q_type), list(scalar_types))
    check_parts("b_q_type", kind, b_zeros=zeros, global_scale=global_scale)
    dtypes = FLOATS if checks.flag("is_zp_float", is_zp_float) else WORDS
    if zeros is not None:
        checks.array(f"with is_zp_float={is_zp_float}, b_zeros", zeros, dtypes)
    w = converted(from_marlin, kind, b_q_weight, b_scales, zeros, optional(g_idx), optional(perm))
    checks.shape("unpacked, b_q_weight", w, N=size_n, K=size_k)
    return matmul(a, with_global_scale(w, "global_scale", global_scale), out=c)
