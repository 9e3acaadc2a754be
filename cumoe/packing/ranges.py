"""The values that the GEMM's decoders take. Reading them waits for the GPU."""

import math

from ..base.dtypes import FLOATS, FP16, FP32
from ..interop.core.dlpack import namespace
from .scales import QArray, Scaling, scaling_of

_LARGE_EXPONENT = 42
"""The BF16 decoder multiplies a scale by 2^85: see kernels_cu/gemm/decoders.cuh."""

_FP16_OVERFLOW = 65520
"""The least value that FP16 rounds to infinity."""


def check_ranges(q: QArray) -> None:
    """Raise if the GEMM would misread these weights, which are laid out for it.

    A scale that is NaN or infinite passes, since what it gives is right.
    """
    if q.order is not None:
        xp = namespace(q.order)
        if (xp.sort(q.order) != xp.arange(q.shape[-1])).any():
            raise ValueError(f"QArray: order must name each of the {q.shape[-1]} columns once")
    if scaling_of(q) == Scaling.NONE or q.format.scale == "e4m3":
        return  # No decoder applies the first kind of scale, and the second cannot be so large.
    if q.scale.dtype == FP16:
        _check_fp16_scales(q)
    elif _reaches(q, 2.0**_LARGE_EXPONENT):
        raise ValueError(
            f"QArray: these weights in {q.format} have a scale of 2^{_LARGE_EXPONENT} or more, "
            "which the GPU cannot decode. If that is meant, move a factor to outer_scale"
        )


def _check_fp16_scales(q: QArray) -> None:
    """For FP16 tokens, integers with such scales and whole zero points are scaled in FP16."""
    if q.format.code.zero is None or (q.zero is not None and q.zero.dtype in FLOATS):
        return
    farthest = 2**q.format.bits / (2 if q.zero is None else 1)  # a code from its zero point
    if _reaches(q, least := _FP16_OVERFLOW / farthest):
        raise ValueError(
            f"QArray: these weights in {q.format} have an FP16 scale of {least:.0f} or more, so "
            "a code may pass FP16's range. If that is meant, convert the scales to float32"
        )


def _reaches(q: QArray, least: float) -> bool:
    """Whether any scale is finite, and at least so large in magnitude."""
    if q.format.scale == "e8m0":
        return bool(((q.scale >= 127 + int(math.log2(least))) & (q.scale < 255)).any())
    sizes = abs(q.scale.astype(FP32, copy=False))
    return bool(((sizes >= least) & (sizes < math.inf)).any())
