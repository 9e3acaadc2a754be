"""Checks that need an array's values, made where the array is, so that no host waits for a GPU.

A stamp is a few numbers that a rank sends along with its rows. Ranks that run the same layer, on
the same tokens if those are replicated, have the same stamp. A graph captures the comparison, so
it is also made in a replay, of which the hosts know nothing.
"""

from functools import cache
from typing import Any

import numpy as np

from ..interop.core import dlpack
from ..interop.core.dlpack import Array


def layer_key(number: int, hidden: int) -> Array:
    """`uint32 [H]`: odd random numbers, which every rank draws alike for the same layer."""
    return np.random.default_rng(number).integers(2**32, size=hidden, dtype=np.uint32) | 1


def checksums(x: Array, key: Array, token_ids: Array | None = None) -> Array:
    """`uint32 [T]`: a hash of the key, and of each token's bits and any id.

    Integer sums need no set order.
    """
    words = x.view(f"u{x.itemsize}")
    if x.itemsize == 4:  # or the sign would reach only the top bit of a product
        words = words ^ (words >> 16)
    sums = (words * key).sum(1, dtype=np.uint32) + key[:1]
    return sums if token_ids is None else sums + token_ids.astype(np.uint32) * key[-1:]


def require_equal(a: Array, b: Array, message: str) -> None:
    """Raise unless the arrays are equal. On a GPU the next wait for it raises, after `message`."""
    if not isinstance(a, np.ndarray):
        _assertion(message)(a, b)
    elif (a != b).any():
        raise ValueError(message)


@cache
def _assertion(message: str) -> Any:
    body = f'equal = a == b; assert(equal && "{message}")'
    return dlpack.import_cupy().ElementwiseKernel("T a, T b", "bool equal", body, "require_equal")
