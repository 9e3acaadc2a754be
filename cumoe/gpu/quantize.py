"""`quantize` and `dequantize`."""

from ..activations import IDENTITY
from ..base.dtypes import FP32, INT32
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Packed, QArray, Static, WrongLayout
from ..runtime.builder import launch
from ..runtime.compile import cuda_kernel
from ..runtime.sources import struct
from .rowwise import strips
from .rowwise.copy import contiguous, readable, row_groups, stacked
from .rowwise.passes import Passes, codec_constants


def quantize(x: Array, out: QArray, static: Static = None, groups: Groups | None = None) -> QArray:
    """See `cumoe.quantize`."""
    return Passes(None, x, IDENTITY, groups).quantize(out, static)


def dequantize(q: QArray, out: Array, groups: Groups | None = None) -> Array:
    """See `cumoe.dequantize`. The dead rows of `groups` are skipped; `out` may have padded rows."""
    if isinstance(q, Packed):
        raise WrongLayout("q", Packed.unpacked)
    params = struct("DequantizeParams")(strips.extent(q.shape))
    params.codes = strips.matrices(readable(q.data))
    params.out = strips.matrices(stacked(out))
    params.scales = strips.blocks(stacked(q.scale), q.format.block[0])
    params.groups = row_groups(groups)
    if q.zero is not None:
        params.zeros = strips.blocks(stacked(q.zero), q.format.block[0])
    if q.outer_scale is not None:
        params.outer = strips.matrices(stacked(q.outer_scale.broadcast_to((*q.shape[:-1], 1))))
    act_order = "none"
    for kind, columns in ("group_index", q.group_index), ("order", q.order):
        if columns is not None:
            one_row = contiguous(columns, INT32).reshape((*q.shape[:-2], 1, q.shape[-1]))
            act_order, params.columns = kind, strips.matrices(stacked(one_row))
            params.columns.row_stride = 0

    kernel = cuda_kernel(
        "rowwise/dequantize.cu",
        **codec_constants(q.format),
        held_scale=q.scale.dtype,
        zero=FP32 if q.zero is None else q.zero.dtype,
        outer=FP32 if q.outer_scale is None else q.outer_scale.dtype,
        out=out.dtype,
        has_zeros=q.zero is not None,
        act_order=act_order,
        width=strips.block_width(q.format),
        aligned=strips.is_aligned(q.shape[-1], params.codes, params.out, params.columns),
    )
    launch(kernel, strips.cta_count(q.shape), strips.THREADS, params)
    return out
