"""`matmul`."""

import math
from dataclasses import replace

import cupy
from numpy.typing import DTypeLike

from .. import packing, tiles
from ..formats import BF16, FP32, UINT8, DType
from ..groups import Groups
from ..interop.dlpack import Array
from ..qarray import Operand, QArray, packed, storage
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from .gemm import Work, gemm
from .operands import check_pair, element, tokens_of, weights_of
from .scratch import Scratch


def matmul(
    a: Operand,
    w: Operand,
    groups: Groups | None = None,
    *,
    bias: Array | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """See `cumoe.matmul`."""
    check_pair("matmul", "a and w", storage(a), storage(w))
    if out is None:
        dtype = dtype or (BF16 if isinstance(a, QArray) else a.dtype)
        out = cupy.empty((*a.shape[:-1], w.shape[-2]), dtype)
    if not out.size:
        return out

    rows, experts = math.prod(a.shape[:-1]), math.prod(w.shape[:-2])
    a, w = as_rows(a, element(w)), packed(w)
    bias = None if bias is None else packing.contiguous(bias, FP32)
    weights = weights_of((w, bias))
    most_rows = rows // experts if groups is None else rows
    problem = tiles.Problem(experts, rows, most_rows, weights.row_scales)
    tile = tiles.choose_tile(problem)

    Work(measure := Scratch(), tile, rows, experts, gemms=1)
    memory = cupy.empty(measure.size, UINT8)
    work = Work(Scratch(address(memory)), tile, rows, experts, gemms=1)
    _build_tile_list(work, groups, experts)
    output = struct("Output")(address(out), stride=weights.features)
    gemm(work, 0, tokens_of(a), weights, output, out.dtype)
    return out


def as_rows(a: Operand, wanted: DType) -> Operand:
    """`a` as one packed matrix of `wanted` elements. A copy of activations is never kept."""
    if not isinstance(a, QArray):
        return packing.aligned(a.astype(wanted, copy=False).reshape(-1, a.shape[-1]))
    data, scale, format = a.data, packing.float32(a.scale), a.format
    if a.ndim == 3:
        steps = scale.shape[-1]
        scale = cupy.broadcast_to(scale, (*a.shape[:-1], steps)).reshape(-1, steps)
        data, format = data.reshape(-1, a.shape[-1]), replace(format, block=(1, format.block[1]))
    data = packing.aligned(data)
    return a if data is a.data and scale is a.scale else QArray(data, scale, format)


def tile_list_kernel() -> CudaKernel:
    return cuda_kernel("tile_list.cu", "tile_list")


def _build_tile_list(work: Work, groups: Groups | None, experts: int) -> None:
    ranges = (
        [] if groups is None else [packing.contiguous(x) for x in (groups.starts, groups.counts)]
    )
    params = struct("ListParams")(
        work.tile_list, *map(address, ranges), experts=experts, rows=work.rows
    )
    launch(tile_list_kernel(), 1, 256, params)
