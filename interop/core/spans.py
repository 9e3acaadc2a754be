"""The addresses that an array covers."""

import numpy as np

from .dlpack import Array


def span(x: Array) -> range:
    """From the lowest byte of a NumPy or CuPy array to its highest, with any gaps between."""
    first = x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr
    if not x.size:
        return range(first, first)
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    return range(first + below, first + sum(reaches) - below + x.itemsize)


def overlap(a: range, b: range) -> bool:
    """Unlike `cupy.may_share_memory`, this sees through two separate views of one tensor."""
    return max(a.start, b.start) < min(a.stop, b.stop)
