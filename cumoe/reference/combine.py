"""`combine`, with the further terms that end a layer."""

import numpy as np

from ..base.dtypes import FP32
from ..interop.core.dlpack import Array
from ..qarray import Operand
from .quantize import as_float32
from .rows import store

Addend = tuple[Array, Array | None]
"""`[T, H]`, and its contiguous `float32 [T, 1]` weights or None for ones."""


def combine(
    y: Array,
    rows: Array | None,
    weights: Array | None,
    out: Array,
    addend: Addend | None = None,
    identity: tuple[Operand, Array, Array, range] | None = None,
) -> Array:
    """Fill `out[t]` with the sum of `weights[t, j] * y[rows[t, j]]`, in float32 and in that order.

    Args:
        rows: `int32 [T, k]`. A row of -1 is skipped, and its weight is not used. With None,
            each slot has the row of its own number.
        weights: `[T, k]`, or None for ones.
        addend: What joins the sum last, such as a shared expert's output.
        identity: `(x, ids, identity_weights, id_range)`. A slot whose id is in the range adds
            `identity_weights[t, j] * x[t]`. These have a `k` of their own.
    """
    if rows is None:
        rows = np.arange(len(y)).reshape(len(out), len(y) // max(len(out), 1))
    total = np.zeros(out.shape, FP32)
    weights = np.ones(rows.shape, FP32) if weights is None else weights.astype(FP32)
    for own, weight in zip(rows.T, weights.T, strict=True):
        live = own >= 0
        total[live] += weight[live, None] * y[own[live]].astype(FP32)
    if identity is not None:
        x, ids, weights, id_range = identity
        for own, weight in zip(ids.T, weights.astype(FP32).T, strict=True):
            live = (own >= id_range.start) & (own < id_range.stop)
            total[live] += weight[live, None] * as_float32(x)[live]
    if addend is not None:
        total += addend[0].astype(FP32) * (1 if addend[1] is None else addend[1])
    return store(total, out)
