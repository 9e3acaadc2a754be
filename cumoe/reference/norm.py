"""The norms within a layer."""

import numpy as np

from ..base.dtypes import FP32
from ..interop.core.dlpack import Array
from ..norm import RMSNorm
from .rows import store


def normalize(x: Array, norm: RMSNorm, out: Array) -> Array:
    """Fill `out`, which may be `x`, with the norm of each row of `x`."""
    return normalize_output(x, norm, 0, out)


@np.errstate(all="ignore")
def normalize_output(x: Array, norm: RMSNorm, expert: int, out: Array) -> Array:
    """The same for the outputs of one expert, which may have a weight of its own."""
    x, weight = x.astype(FP32, order="C"), np.float32(1)  # so that sums run in one order
    if norm.weight is not None:
        own = norm.weight[expert] if norm.weight.ndim == 2 else norm.weight
        weight = own.astype(FP32) + norm.offset
    measured = x * weight if norm.weight_first else x
    return store(x * weight / np.sqrt((measured**2).mean(1, keepdims=True) + norm.eps), out)
