"""Which ranks each token goes to, and the sum of what they send back."""

import cupy

from ..formats import INT32, ceil_div
from ..interop.dlpack import Array
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from .combination import combine_rows

_THREADS = 256


def destinations(ids: Array, holds: Array) -> Array:
    """See `cumoe.reference.destinations`. Both arrays are contiguous."""
    (tokens, k), ranks = ids.shape, holds.shape[1]
    out = cupy.empty((tokens, ranks), INT32)
    params = struct("DestinationsParams")(
        ids=address(ids), holds=address(holds), out=address(out), tokens=tokens, k=k, ranks=ranks
    )
    launch(destinations_kernel(), ceil_div(out.size, _THREADS), _THREADS, params)
    return out


def destinations_kernel() -> CudaKernel:
    return cuda_kernel("destinations.cu", "destinations")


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
