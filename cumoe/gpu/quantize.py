"""`quantize` and `dequantize`."""

from enum import IntEnum

import cupy
import numpy as np
from numpy.typing import DTypeLike

from .. import packing
from ..base.dtypes import FP32, INT32, DType
from ..formats import Format
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import QArray
from ..runtime.compile import Kernel, cuda_kernel
from ..runtime.launch import launch
from ..runtime.sources import struct
from .rowwise import segments
from .rowwise.passes import Passes, codec_constants


class ActOrder(IntEnum):
    """Which part of a `QArray`, if any, says where its columns belong."""

    NONE = 0
    GROUP_INDEX = 1
    ORDER = 2


def quantize(
    x: Array,
    format: Format,
    *,
    scale: Array | float | None = None,
    outer_scale: Array | float | None = None,
    groups: Groups | None = None,
    out: QArray | None = None,
) -> QArray:
    """See `cumoe.quantize`."""
    return Passes(x, groups).quantize(format, scale, outer_scale, out)


def dequantize_kernel(
    format: Format,
    scale: DType,
    out: DType,
    *,
    zero: DType | None = None,
    outer: DType = FP32,
    act_order: ActOrder = ActOrder.NONE,
    aligned: bool = True,
) -> Kernel:
    return cuda_kernel(
        "rowwise/dequantize.cu",
        "dequantize",
        **codec_constants(format),
        held_scale=scale,
        zero=FP32 if zero is None else zero,
        outer=outer,
        out=out,
        has_zeros=zero is not None,
        act_order=int(act_order),
        width=segments.block_width(format),
        aligned=aligned,
    )


def dequantize(
    q: QArray, dtype: DTypeLike = FP32, *, groups: Groups | None = None, out: Array | None = None
) -> Array:
    """See `cumoe.dequantize`. The dead rows of `groups` are skipped; `out` may have padded rows."""
    q, blocks = q.unpacked(), segments.block_count(q.shape)
    out = cupy.empty(q.shape, np.dtype(dtype)) if out is None else out
    params = struct("DequantizeParams")(segments.extent(q.shape))
    held: list[Array] = []  # copies among these must outlive the launch

    def hold(x: Array) -> Array:
        held.append(segments.stacked(x))
        return held[-1]

    params.codes = segments.matrices(hold(segments.readable(q.data)))
    params.out = segments.matrices(segments.stacked(out))
    params.scales = segments.blocks(hold(q.scale), q.format.block[0])
    params.groups = segments.row_groups(groups, held)
    if q.zero is not None:
        params.zeros = segments.blocks(hold(q.zero), q.format.block[0])
    if q.outer_scale is not None:
        params.outer = segments.matrices(hold(cupy.broadcast_to(q.outer_scale, (*q.shape[:-1], 1))))
    act_order = ActOrder.NONE
    for kind, columns in ((ActOrder.GROUP_INDEX, q.group_index), (ActOrder.ORDER, q.order)):
        if columns is not None:
            act_order = kind
            params.columns = segments.matrices(
                hold(packing.contiguous(columns, INT32)[..., None, :])
            )
            params.columns.row_stride = 0

    kernel = dequantize_kernel(
        q.format,
        q.scale.dtype,
        out.dtype,
        zero=None if q.zero is None else q.zero.dtype,
        outer=FP32 if q.outer_scale is None else q.outer_scale.dtype,
        act_order=act_order,
        aligned=segments.is_aligned(q.shape[-1], params.codes, params.out, params.columns),
    )
    launch(kernel, blocks, segments.THREADS, params)
    return out
