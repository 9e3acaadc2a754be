"""`matmul`."""

import numpy as np

from ..base.dtypes import FP32
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand
from .quantize import as_float32
from .rows import empty, live_rows, ranges, store


def matmul(
    a: Operand, w: Operand, groups: Groups | None, bias: Array | None, invariant: bool, out: Array
) -> Array:
    """See `cumoe.matmul`."""
    a, multiply = as_float32(a), _row_by_row if invariant else np.matmul
    bias = np.zeros(w.shape[:-1], FP32) if bias is None else bias.astype(FP32)
    if groups is None:
        bias = bias[:, None] if w.ndim == 3 else bias
        return store(multiply(a, as_float32(w).mT) + bias, out)
    y = np.zeros((len(a), w.shape[1]), FP32)
    for expert, rows in ranges(groups):
        y[rows] = multiply(a[rows], as_float32(w[expert]).T) + bias[expert]
    return store(y, out, live_rows(groups, len(a)))


def logits(
    x: Array, weight: Array, bias: Array | None, parts: tuple[Array, ...], invariant: bool
) -> Array:
    """A router's `x @ weight.T + bias`, in float32. `parts` are a GPU's: see `Router`."""
    return matmul(x, weight, None, bias, invariant, empty((len(x), len(weight)), FP32))


def _row_by_row(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS sums in an order that depends on the number of rows and on strides."""
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b.mT).mT
    return (a[..., None, :] @ b[..., None, :, :])[..., 0, :]
