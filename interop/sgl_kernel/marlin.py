"""The GEMM on Marlin's layouts."""

from enum import StrEnum, auto
from typing import Any

from ... import layouts
from ...base import checks
from ...base.dtypes import FLOATS, HALVES
from ...layouts.fields import WORDS
from ...qarray import Operand
from ...verbs import matmul
from ..core.dlpack import Array
from ..dropin.arguments import optional
from ..dropin.cache import converted
from ..dropin.weights import marlin_weights, packed


class scalar_types(StrEnum):
    """The types of Marlin's codes. sgl-kernel's own objects print as these names, and serve too."""

    uint4 = auto()
    uint4b8 = auto()
    uint8b128 = auto()
    float8_e4m3fn = auto()
    float4_e2m1f = auto()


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

    The sum is always taken in float32 and in a fixed order, and needs no `workspace`.
    """
    call = "gptq_marlin_gemm"
    checks.array(call, "a", a, HALVES, M=size_m, K=size_k)
    checks.choice(call, "b_q_type", kind := str(b_q_type), list(scalar_types))
    w = converted(
        call,
        _weights,
        kind=kind,
        qweight=b_q_weight,
        scales=b_scales,
        global_scale=optional(global_scale),
        zeros=optional(b_zeros),
        g_idx=optional(g_idx),
        perm=optional(perm),
        is_k_full=checks.flag(call, "is_k_full", is_k_full),
        is_zp_float=checks.flag(call, "is_zp_float", is_zp_float),
    )
    checks.shape(call, "unpacked, b_q_weight", w, N=size_n, K=size_k)
    return matmul(a, w, out=c)


def _weights(
    call: str,
    kind: str,
    qweight: Array,
    scales: Array,
    global_scale: Array | None,
    zeros: Array | None,
    g_idx: Array | None,
    perm: Array | None,
    is_k_full: bool,
    is_zp_float: bool,
) -> Operand:
    for name, part, owner in (
        ("b_zeros", zeros, scalar_types.uint4),
        ("global_scale", global_scale, scalar_types.float4_e2m1f),
    ):
        if (part is not None) != (kind == owner):
            verdict = "needs" if part is None else "takes no"
            raise ValueError(f"{call}: b_q_type is {kind}, which {verdict} {name}")
    if zeros is not None:
        dtypes = FLOATS if is_zp_float else WORDS
        checks.array(call, f"with is_zp_float={is_zp_float}, b_zeros", zeros, dtypes)
    if kind.startswith("uint"):
        bits = 8 if kind == scalar_types.uint8b128 else 4
        return packed(marlin_weights(call, qweight, scales, zeros, g_idx, perm, bits, is_k_full))
    if g_idx is not None or perm is not None:
        raise ValueError(f"{call}: b_q_type is {kind}, which takes no g_idx or perm")
    if kind == scalar_types.float8_e4m3fn:
        return layouts.from_marlin_fp8(qweight, scales).packed()
    return layouts.from_marlin_nvfp4(qweight, scales, global_scale).packed()
