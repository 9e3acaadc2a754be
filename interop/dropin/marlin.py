"""Marlin's weights of any type, for the dense GEMM and the fused layer."""

import math
from typing import Any

from ... import dequantize, layouts
from ...base.dtypes import BF16, FP16, FP32, HALVES
from ...layouts import checks
from ...layouts.fields import WORDS
from ...qarray import Operand
from ..core.dlpack import Array, namespace
from .arguments import numbers
from .weights import by_column, has_equal_groups, scaled

BITS = {"uint4": 4, "uint4b8": 4, "float4_e2m1f": 4, "uint8": 8, "uint8b128": 8, "float8_e4m3fn": 8}
"""The types of codes, by sgl-kernel's names, and their widths."""

_GLOBAL_UNIT = {FP16: 2.0**7, BF16: 2.0**119}
"""How a global scale of 1 is stored in each type."""


def check_parts(said: str, kind: str, **parts: Array | None) -> None:
    """Check that zero points and a global scale, in that order, are given just where needed."""
    needs = kind in ("uint4", "uint8"), kind == "float4_e2m1f"
    for (name, part), is_needed in zip(parts.items(), needs, strict=True):
        if (part is not None) != is_needed:
            verdict = "needs" if is_needed else "takes no"
            raise ValueError(f"{said} is {kind}, which {verdict} {name}")


def from_marlin(kind: str, qweight: Any, scales: Any, zeros: Any, g_idx: Any, perm: Any) -> Operand:
    """`[..., N, K]`, but for any global scale. Weights with ragged groups become 16-bit floats."""
    *leading, tiles, _ = checks.matrices("the Marlin weight", qweight, WORDS)
    if kind.startswith("float") and (g_idx is not None or perm is not None):
        raise ValueError(f"codes of {kind} take no g_idx or perm")
    if (g_idx is None) != (perm is None):
        raise ValueError("act-order needs both g_idx and the indices that sorted it")
    if kind == "float8_e4m3fn":
        return layouts.from_marlin_fp8(qweight, scales)
    if kind == "float4_e2m1f":
        ones = namespace(qweight).full(math.prod(leading), _GLOBAL_UNIT[FP16], FP16)
        return layouts.from_marlin_nvfp4(qweight, scales, ones)
    is_ragged = g_idx is not None and not has_equal_groups(g_idx, (*leading, 16 * tiles), scales)
    if is_ragged:
        scales, zeros = (None if x is None else by_column(x, g_idx) for x in (scales, zeros))
    q = layouts.from_marlin(qweight, scales, zeros, perm, bits=BITS[kind])
    return dequantize(q, q.scale.dtype) if is_ragged else q


def with_global_scale(w: Operand, name: str, stored: Array | None) -> Operand:
    """NVFP4 weights times their global scales, which are read on every call."""
    if stored is None:
        return w
    stored = checks.array(name, stored, HALVES)
    factors = stored.astype(FP32) * (1 / _GLOBAL_UNIT[stored.dtype])
    return scaled(w, numbers(name, factors, factors, math.prod(w.shape[:-2])))
