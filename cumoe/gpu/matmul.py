"""`matmul`."""

import math
from dataclasses import replace
from functools import partial

import cupy
from numpy.typing import DTypeLike

from .. import packing
from ..base.dtypes import BF16, FP32, UINT8, DType
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, packed, storage
from ..runtime import device
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import address, launch, resident_clusters
from ..runtime.recorder import empty
from ..runtime.sources import struct
from .gemm import config as tiles
from .gemm.launch import Work, current_gpu, gemm
from .gemm.operands import Weights, check_pair, is_plain, tokens_of
from .quantize import dequantize
from .rowwise import segments
from .rowwise.reorder import reorder
from .scratch import Scratch


def matmul(
    a: Operand,
    w: Operand,
    groups: Groups | None = None,
    *,
    bias: Array | None = None,
    dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """See `cumoe.matmul`."""
    check_pair("matmul", "a and w", storage(a), storage(w))
    default = BF16 if isinstance(a, QArray) else a.dtype
    if out is None:
        out = empty((*a.shape[:-1], w.shape[-2]), dtype or default)
    if not out.size:
        return out

    rows, experts, gpu = math.prod(a.shape[:-1]), math.prod(w.shape[:-2]), current_gpu()
    weights = Weights(((packed(w), None if bias is None else packing.contiguous(bias, FP32)),))
    most_rows = rows // experts if groups is None else rows
    half = weights.half_type(default)
    thin = tiles.thin_rows(most_rows, batch_invariant, gpu, (weights.types, a.shape[-1]))
    widens = thin > 0 and not batch_invariant
    if isinstance(a, QArray) and not (is_plain(a) and weights.takes(a.format, gpu, widens)):
        a = dequantize(a, half, groups=groups)
    suits_any_tile = not isinstance(a, QArray) or weights.takes(a.format, gpu, widens=False)
    a = as_rows(a, half)
    if weights.order is not None:
        a = reorder(a, weights.order, groups, out=packing.empty_aligned(a.shape, half))

    operands = weights.by(storage(a))
    problem = tiles.Problem(experts, rows, most_rows, (operands,), thin, batch_invariant)
    tile, batch = tiles.choose_tile(problem, gpu), (experts, most_rows, *weights.shape)
    if gpu.hopper and batch_invariant and w.ndim == 2:
        tile = tiles.invariant_team(operands, rows, weights.shape, gpu) or tile
    elif gpu.hopper and not batch_invariant and groups is None and suits_any_tile:
        clusters = partial(resident_clusters, tile_list_kernel(), device.current())
        tile = tiles.teamed_tile(operands, batch, gpu, clusters) or tile
    listed = groups is not None or not (tile.thin or tile.team > 1)  # a batch needs only counters
    Work(measure := Scratch(), gpu, tile, rows, experts)
    scratch = Scratch(empty(measure.size, UINT8))
    work = Work(scratch, gpu, tile, rows, experts)
    if groups is None:
        schedule = work.schedules[0]
        schedule.experts, schedule.rows, schedule.early = experts, most_rows, listed
    if tile.team > 1:
        work.blocks = tile.team * tile.jobs(experts, most_rows, weights.shape[0])
    if listed:
        _build_tile_list(work, groups)
    output = struct("Output")(address(out), stride=weights.shape[0])
    gemm(work, 0, operands, tokens_of(a), weights, output, out.dtype)
    del scratch  # it had to outlive the launches
    return out


def as_rows(a: Operand, half: DType) -> Operand:
    """`a` as one aligned matrix, of `half` unless it is quantized. No copy is kept."""
    if not isinstance(a, QArray):
        return packing.aligned(a.astype(half, copy=False).reshape(-1, a.shape[-1]))
    data, scale, format = a.data, packing.float32(a.scale), a.format
    if a.ndim == 3:
        steps = scale.shape[-1]
        scale = cupy.broadcast_to(scale, (*a.shape[:-1], steps)).reshape(-1, steps)
        data, format = data.reshape(-1, a.shape[-1]), replace(format, block=(1, format.block[1]))
    data = packing.aligned(data)
    return a if data is a.data and scale is a.scale else QArray(data, scale, format)


def tile_list_kernel() -> CudaKernel:
    return cuda_kernel("gemm/tile_list.cu", "tile_list")


def _build_tile_list(work: Work, groups: Groups | None) -> None:
    held: list[Array] = []
    params = struct("ListParams")(work.tile_list, segments.row_groups(groups, held), work.rows)
    launch(tile_list_kernel(), 1, 256, params)
