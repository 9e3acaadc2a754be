"""Which ranks each token goes to."""

from ..base.dtypes import INT32
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array
from ..interop.core.spans import address
from ..runtime.builder import empty, launch
from ..runtime.compile import cuda_kernel
from ..runtime.sources import struct

_WARPS = 8


def destinations(ids: Array, holds: Array, width: int) -> Array:
    """See `cumoe.reference.destinations`. Both arrays are contiguous."""
    (tokens, k), ranks = ids.shape, holds.shape[1]
    out = empty((tokens, width), INT32)
    params = struct("DestinationsParams")(
        address(ids), address(holds), address(out), tokens, k, ranks, width
    )
    kernel = cuda_kernel("permute/destinations.cu", "destinations")
    launch(kernel, ceil_div(tokens, _WARPS), 32 * _WARPS, params)
    return out
