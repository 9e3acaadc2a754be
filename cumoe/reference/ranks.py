"""Which ranks each token goes to, and the sum of what they send back."""

import numpy as np

from ..base.dtypes import FP32, INT32
from ..interop.core.dlpack import Array
from .moe import add_identity
from .rows import result


def destinations(ids: Array, holds: Array, width: int) -> Array:
    """`int32 [T, width]`: the ranks that hold one of a token's experts, ascending, and then -1.

    Args:
        ids: `int32 [T, k]`, each from 0 to `E - 1`.
        holds: `bool [E, ranks]`.
        width: The most ranks that one token can have.
    """
    held = holds[ids].any(1)
    first = np.argsort(~held, stable=True)[:, :width]
    return np.where(np.take_along_axis(held, first, 1), first, -1).astype(INT32)


def sum_ranks(
    y: Array,
    rows: Array,
    out: Array,
    *,
    addend: Array | None = None,
    identity: tuple[Array, Array, Array, range] | None = None,
) -> Array:
    """Fill `out[t]` with the sum of `y[rows[t, j]]`, in float32 and in that order.

    Args:
        rows: `int32 [T, width]`, by ascending rank. A row of -1 is skipped.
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
