"""Rounding rows to FP16, whose range they may pass."""

from ...base.dtypes import FP16, FP32
from ...base.limits import ceil_div
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...interop.core.spans import address
from ...runtime.builder import buffer, launch
from ...runtime.compile import cuda_kernel
from ...runtime.sources import struct
from . import strips
from .copy import padded

_WARP_COLUMNS = 256
_MAX_WARPS = 32


def narrow_rows(x: Array, live: Groups | None = None) -> tuple[Array, Array]:
    """Each row of `x` in FP16, divided by a factor of its own; and those factors, in float32.

    `live` has one group, of the leading rows that are in use. By default all are.
    """
    rows, columns = x.shape
    out, factors = padded(x.shape, FP16, buffer), buffer((rows,), FP32)
    count = address(None if live is None else live.counts)
    params = struct("NarrowParams")(
        strips.matrices(x), strips.matrices(out), address(factors), count, columns
    )
    warps = min(ceil_div(columns, _WARP_COLUMNS), _MAX_WARPS)
    kernel = cuda_kernel("rowwise/narrow_rows.cu", "narrow_rows", source=x.dtype)
    launch(kernel, rows, 32 * warps, params)
    return out, factors
