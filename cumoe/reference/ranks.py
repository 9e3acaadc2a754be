"""Which ranks each token goes to, and the sum of what they send back."""

import numpy as np

from ..formats import FP32, INT32
from ..interop.dlpack import Array
from .layer import add_identity
from .rows import result


def destinations(ids: Array, holds: Array) -> Array:
    """`int32 [T, ranks]`: `r` where rank `r` holds one of a token's experts, and otherwise -1.

    Args:
        ids: `int32 [T, k]`, each from 0 to `E - 1`.
        holds: `bool [E, ranks]`.
    """
    return np.where(holds[ids].any(1), np.arange(holds.shape[1]), -1).astype(INT32)


def sum_ranks(
    y: Array,
    rows: Array,
    out: Array,
    *,
    addend: Array | None = None,
    identity: tuple[Array, Array, Array, range] | None = None,
) -> Array:
    """Fill `out[t]` with the sum of `y[rows[t, r]]`, in float32 and in rank order.

    Args:
        rows: `int32 [T, ranks]`. A row of -1 is skipped.
        addend: `[T, H]`, which joins the sum.
        identity: `(x, ids, weights, id_range)`, for the identity experts.
    """
    total = np.zeros(out.shape, FP32)
    for own in rows.T:
        total[own >= 0] += y[own[own >= 0]].astype(FP32)
    if identity is not None:
        add_identity(total, *identity)
    if addend is not None:
        total += addend.astype(FP32)
    return result(total, out.dtype, out)
