"""Live rows, and results that leave dead rows alone."""

from collections.abc import Iterator

import numpy as np

from ..base.dtypes import DType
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


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """A new result. Its dead rows will be zeros."""
    return np.zeros(shape, dtype)


def store(values: Array, out: Array, live: Array = True) -> Array:
    """Put the live part of `values` in `out`, and return that."""
    np.copyto(out, values.astype(out.dtype), where=live)
    return out


def as_matrix(x: Array) -> Array:
    """`[..., K]` as `[R, K]`."""
    return x.reshape(-1, x.shape[-1])
