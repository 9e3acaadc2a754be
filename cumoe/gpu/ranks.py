"""Which ranks each token goes to, and the sum of what they send back."""

import cupy

from ..base.dtypes import INT32
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from .combine import combine_rows

_WARPS = 8


def destinations(ids: Array, holds: Array, width: int) -> Array:
    """See `cumoe.reference.destinations`. Both arrays are contiguous."""
    (tokens, k), ranks = ids.shape, holds.shape[1]
    out = cupy.empty((tokens, width), INT32)
    params = struct("DestinationsParams")(
        address(ids), address(holds), address(out), tokens, k, ranks, width
    )
    launch(destinations_kernel(), ceil_div(tokens, _WARPS), 32 * _WARPS, params)
    return out


def destinations_kernel() -> CudaKernel:
    return cuda_kernel("permute/destinations.cu", "destinations")


def sum_ranks(
    y: Array,
    rows: Array,
    out: Array,
    *,
    addend: Array | None = None,
    identity: tuple[Array, Array, Array, range] | None = None,
) -> Array:
    """See `cumoe.reference.sum_ranks`."""
    return combine_rows(y, rows, None, out, addend=addend, identity=identity)
