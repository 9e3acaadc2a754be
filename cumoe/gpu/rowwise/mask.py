"""Keeping the tokens that no expert takes out of a scale that all tokens share."""

from ...base.dtypes import DType
from ...interop.core.dlpack import Array
from ...runtime.builder import launch
from ...runtime.compile import Kernel, cuda_kernel
from ...runtime.sources import struct
from ..ids import Ids, id_constants
from . import strips
from .copy import unit_stride


def mask_kernel(ids: DType, expert_map: DType | None, aligned: bool) -> Kernel:
    constants = id_constants(ids, expert_map)
    return cuda_kernel("rowwise/mask_rows.cu", "mask_rows", **constants, aligned=aligned)


def mask_rows(x: Array, ids: Ids, out: Array) -> Array:
    """Fill `out` with the 16-bit `x`, but with zeros for each token that has no local expert."""
    source, target = strips.matrices(unit_stride(x)), strips.matrices(out)
    params = struct("MaskParams")(strips.extent(x.shape), source, target, ids.params())
    kernel = mask_kernel(*ids.types, strips.is_aligned(x.shape[1], source, target))
    launch(kernel, strips.cta_count(x.shape), strips.THREADS, params)
    return out
