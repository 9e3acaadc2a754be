"""Live rows, and results that leave dead rows alone."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from ..groups import Groups
from ..interop.core.dlpack import Array


def ranges(groups: Groups) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with its rows."""
    for expert in np.flatnonzero(groups.counts > 0).tolist():
        start = int(groups.starts[expert])
        yield expert, slice(max(start, 0), max(start + int(groups.counts[expert]), 0))


def live_rows(groups: Groups | None, rows: int) -> Array:
    """A mask `[rows, 1]`. With no groups, every row is live."""
    live = np.full((rows, 1), groups is None)
    for _, own in ranges(groups) if groups is not None else ():
        live[own] = True
    return live


def result(values: Array, dtype: DTypeLike, out: Array | None, live: Array = True) -> Array:
    """The live part of `values`, in `out` or else in an array of zeros."""
    out = np.zeros(values.shape, dtype) if out is None else out
    np.copyto(out, values.astype(out.dtype), where=live)
    return out
