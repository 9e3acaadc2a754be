"""The addresses that an array covers."""

import numpy as np

from . import dlpack
from .dlpack import Array
from .placeholder import Placeholder


def address(x: Array | None) -> int:
    """That of the first element of a NumPy or CuPy array, or of a `Placeholder`. 0 for None."""
    if x is None or isinstance(x, Placeholder):
        return x.address if x is not None else 0
    return int(x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr)


def span(x: Array) -> range:
    """From the lowest byte of a tensor to its highest, with any gaps between."""
    if dlpack.framework(x) == "torch":  # a view would take ten times as long
        first = x.data_ptr()
        return range(first, first + dlpack.reach(x.shape, x.stride()) * x.itemsize)
    x = dlpack.view(x)
    first = address(x)
    if not x.size:
        return range(first, first)
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return range(first + below, first + sum(reaches) - below + x.itemsize)


def overlap(a: range, b: range) -> bool:
    """Unlike `cupy.may_share_memory`, this sees through two separate views of one tensor."""
    return max(a.start, b.start) < min(a.stop, b.stop)
