"""Brings rows of any range into FP16, for a GEMM that multiplies that type."""

from ...base.dtypes import FP16, FP32
from ...base.limits import ceil_div, round_up
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...packing.rows import padded
from ...runtime.builder import buffer, launch
from ...runtime.compile import cuda_kernel
from ...runtime.sources import struct
from . import strips


def narrow_rows(x: Array, live: Groups | None = None) -> tuple[Array, Array]:
    """Each row of `x` in FP16, divided by a factor of its own; and those factors, in float32.

    `live` has one group, of the leading rows that are in use. By default all are.
    """
    rows, columns = x.shape
    out, factors = padded(x.shape, FP16, buffer), buffer((rows,), FP32)
    count = None if live is None else live.counts
    params = struct("NarrowParams")(
        strips.matrices(x), strips.matrices(out), factors, count, columns
    )
    threads = min(round_up(ceil_div(columns, 8), 32), strips.MAX_THREADS)  # eight columns each
    kernel = cuda_kernel("rowwise/narrow_rows.cu", source=x.dtype)
    launch(kernel, rows, threads, params)
    return out, factors
