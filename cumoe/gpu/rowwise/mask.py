"""Keeping the tokens that no expert takes out of a scale that all tokens share."""

from ...base.dtypes import DType
from ...interop.core.dlpack import Array
from ...runtime.builder import launch
from ...runtime.compile import Kernel, cuda_kernel
from ...runtime.sources import struct
from ..ids import Ids, id_constants
from . import segments
from .copy import unit_stride


def mask_kernel(ids: DType, expert_map: DType | None, aligned: bool) -> Kernel:
    constants = id_constants(ids, expert_map)
    return cuda_kernel("rowwise/mask_rows.cu", "mask_rows", **constants, aligned=aligned)


def mask_rows(x: Array, ids: Ids, out: Array) -> Array:
    """Fill `out` with the 16-bit `x`, but with zeros for each token that has no local expert."""
    source, target = segments.matrices(unit_stride(x)), segments.matrices(out)
    params = struct("MaskParams")(segments.extent(x.shape), source, target, ids.params())
    kernel = mask_kernel(*ids.types, segments.is_aligned(x.shape[1], source, target))
    launch(kernel, segments.block_count(x.shape), segments.THREADS, params)
    return out
