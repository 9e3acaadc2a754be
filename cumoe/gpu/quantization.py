"""`quantize` and `dequantize`."""

import cupy
import numpy as np
from numpy.typing import DTypeLike

from ..formats import FP32, DType, Format
from ..groups import Groups
from ..interop.dlpack import Array
from ..qarray import QArray
from ..runtime.compile import Kernel, cuda_kernel
from ..runtime.launch import launch
from ..runtime.sources import struct
from . import segments
from .passes import Passes


def quantize(
    x: Array,
    format: Format,
    *,
    scale: Array | float | None = None,
    groups: Groups | None = None,
    out: QArray | None = None,
) -> QArray:
    """See `cumoe.quantize`."""
    return Passes(x, groups).quantize(format, scale, out)


def dequantize_kernel(scale: DType, out: DType, run: int, aligned: bool) -> Kernel:
    return cuda_kernel(
        "dequantize.cu", "dequantize", Scale=scale, Out=out, RUN=run, ALIGNED=aligned
    )


def dequantize(q: QArray, dtype: DTypeLike = FP32, *, out: Array | None = None) -> Array:
    """See `cumoe.dequantize`."""
    blocks = segments.block_count(q.shape)
    out = cupy.empty(q.shape, np.dtype(dtype)) if out is None else out
    codes, scale = segments.readable(q.data), segments.stacked(q.scale)
    params = struct("DequantizeParams")(
        segments.extent(q.shape),
        segments.matrices(codes),
        segments.matrices(segments.stacked(out)),
        segments.block_scales(scale, q.format, q.shape),
    )
    aligned = segments.is_aligned(q.shape[-1], params.codes, params.out)
    kernel = dequantize_kernel(scale.dtype, out.dtype, segments.scale_run(q.format), aligned)
    launch(kernel, blocks, segments.THREADS, params)
    return out
