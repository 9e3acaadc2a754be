"""Rounding a layer's hidden values to FP16, whose range they may pass."""

from ...base.limits import ceil_div
from ...runtime.compile import Kernel, cuda_kernel
from ...runtime.launch import launch
from ...runtime.sources import struct
from ..scratch import Matrix

_WARP_COLUMNS = 256
_MAX_WARPS = 32


def narrow_kernel() -> Kernel:
    return cuda_kernel("rowwise/narrow_rows.cu", "narrow_rows")


def narrow_rows(x: Matrix, out: Matrix, factors: int, slots: int = 0, live: int = 0) -> None:
    """Fill each FP16 row of `out` with a float32 row of `x`, divided by a factor of its own.

    Args:
        factors: The address of `float32 [R]`, to fill with each slot's factor.
        slots: That of `int32 [R]`, each row's slot. By default a row is its own.
        live: That of the number of rows in use. By default all are.
    """
    params = struct("NarrowParams")(
        x.data, out.data, factors, slots, live, x.stride, out.stride, x.width
    )
    launch(narrow_kernel(), x.rows, 32 * min(ceil_div(x.width, _WARP_COLUMNS), _MAX_WARPS), params)
