"""Which ranks each token goes to."""

import numpy as np

from ..base.dtypes import INT32
from ..interop.core.dlpack import Array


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
