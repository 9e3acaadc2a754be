"""Reading the rows of an array where they lie, whatever their stride and alignment."""

import math

from .. import packing
from ..interop.core.dlpack import Array


def unit_stride(x: Array) -> Array:
    """`x` if the elements of a row are neighbours, or else a contiguous copy."""
    return x if x.strides[-1] == x.itemsize else packing.contiguous(x)


def alignment(*arrays: Array | None) -> int:
    """The widest access, in bytes, for which every row of these arrays starts aligned."""
    found = packing.ALIGNMENT
    for x in arrays:
        if x is not None:
            found = math.gcd(found, x.data.ptr, *x.strides[:-1])
    return found


def row_stride(x: Array | None) -> int:
    """The elements from one row of a matrix to the next; 0 for None."""
    return 0 if x is None else int(x.strides[0] // x.itemsize)
