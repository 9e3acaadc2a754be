"""Keeps the tokens that no expert takes out of a scale that all tokens share."""

from ...interop.core.dlpack import Array
from ...runtime.builder import launch
from ...runtime.compile import cuda_kernel
from ...runtime.sources import struct
from ..ids import Ids, id_constants
from . import strips
from .copy import unit_stride


def mask_rows(x: Array, ids: Ids, out: Array) -> Array:
    """Fill `out` with the 16-bit `x`, but with zeros for each token that has no local expert."""
    source, target = strips.matrices(unit_stride(x)), strips.matrices(out)
    params = struct("MaskParams")(strips.extent(x.shape), source, target, ids.params())
    settings = id_constants(*ids.types) | {"aligned": strips.is_aligned(x.shape[1], source, target)}
    kernel = cuda_kernel("rowwise/mask_rows.cu", **settings)
    launch(kernel, strips.cta_count(x.shape), strips.THREADS, params)
    return out
