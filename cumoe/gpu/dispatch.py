"""`dispatch`."""

import math
from collections.abc import Sequence

from ..base.limits import ceil_div
from ..interop.core.dlpack import Array
from ..runtime.builder import launch
from ..runtime.compile import cuda_kernel
from ..runtime.sources import struct
from .rowwise.copy import contiguous, unit_stride
from .rowwise.strips import alignment

_WARPS = 8
LANE_WORDS = 4


def dispatch(
    pairs: Sequence[tuple[Array, Array]], rows: Array, sources: Array | None = None
) -> None:
    """See `cumoe.reference.dispatch`. Up to four pairs take one launch."""
    pairs = [(unit_stride(x), out) for x, out in pairs if x.size and out.size]
    rows = contiguous(rows)
    params = struct("DispatchParams")(rows=rows, sources=sources, tokens=len(rows), k=rows.shape[1])
    for index, (x, out) in enumerate(pairs):
        row_bytes = x.shape[1] * x.itemsize
        word_bytes = math.gcd(alignment(x, out), row_bytes)
        strips = ceil_div(row_bytes, 32 * LANE_WORDS * word_bytes)
        params.pairs[index] = x, out, x.strides[0], row_bytes, word_bytes, strips
        params.strips, params.out_rows = params.strips + strips, len(out)
    kernel = cuda_kernel("permute/dispatch.cu", lane_words=LANE_WORDS)
    launch(kernel, ceil_div(len(rows) * params.strips, _WARPS), 32 * _WARPS, params)
