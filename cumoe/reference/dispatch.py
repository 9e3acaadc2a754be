"""`dispatch`."""

from collections.abc import Sequence

import numpy as np

from ..interop.core.dlpack import Array


def dispatch(
    pairs: Sequence[tuple[Array, Array]], rows: Array, sources: Array | None = None
) -> None:
    """`out[rows[t, j]] = x[t]` for each pair `(x, out)` of matrices. `out` is contiguous.

    Args:
        rows: `int32 [T, k]`. A row of -1 is skipped.
        sources: Contiguous `int32 [T]`, to copy `x[sources[t]]` in place of `x[t]`.
    """
    tokens = np.nonzero(live := rows >= 0)[0]
    for x, out in pairs:
        out[rows[live]] = x[tokens if sources is None else sources[tokens]]


def copy(x: Array, out: Array) -> Array:
    """Fill `out` with `x`, and return it."""
    out[...] = x
    return out
