"""`matmul`."""

import numpy as np
from numpy.typing import DTypeLike

from ..base.dtypes import BF16, FP32
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray
from .quantize import as_float32
from .rows import live_rows, ranges, result


def matmul(
    a: Operand,
    w: Operand,
    groups: Groups | None = None,
    *,
    bias: Array | None = None,
    dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """See `cumoe.matmul`."""
    if dtype is None:
        dtype = BF16 if isinstance(a, QArray) else a.dtype
    a, multiply = as_float32(a), _row_by_row if batch_invariant else np.matmul
    bias = np.zeros(w.shape[:-1], FP32) if bias is None else bias.astype(FP32)
    if groups is None:
        bias = bias[:, None] if w.ndim == 3 else bias
        return result(multiply(a, as_float32(w).mT) + bias, dtype, out)
    y = np.zeros((len(a), w.shape[1]), FP32)
    for expert, rows in ranges(groups):
        y[rows] = multiply(a[rows], as_float32(w[expert]).T) + bias[expert]
    return result(y, dtype, out, live_rows(groups, len(a)))


def _row_by_row(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS sums in an order that depends on the number of rows and on strides."""
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b.mT).mT
    return (a[..., None, :] @ b[..., None, :, :])[..., 0, :]
