"""`matmul`, and the router's GEMM."""

import math
from dataclasses import replace

from ..base.dtypes import BF16, E8M0, FP16, FP32, HALVES, DType
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..packing.rows import padded
from ..qarray import Operand, Packed, QArray, WrongLayout, is_packed, laid_out, storage
from ..runtime import device
from ..runtime.builder import current_gpu, empty, launch
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import resident_clusters
from ..runtime.sources import struct
from .combine import combine
from .gemm import choice
from .gemm.launch import gemm
from .gemm.operands import Tokens, Weights, check_pair, is_plain
from .gemm.product import Product
from .gemm.schedule import Dependency, Schedule
from .quantize import dequantize
from .rowwise.copy import aligned, as_matrix, contiguous, row_groups
from .rowwise.narrow import narrow_rows
from .rowwise.reorder import reorder


def matmul(
    a: Operand, w: Operand, groups: Groups | None, bias: Array | None, invariant: bool, out: Array
) -> Array:
    """See `cumoe.matmul`."""
    check_pair("matmul", "a and w", storage(a), storage(w))
    if not out.size:
        return out
    if isinstance(a, Packed):
        raise WrongLayout("a", Packed.unpacked)
    if isinstance(w, QArray) and not is_packed(w):
        raise WrongLayout("w", laid_out)

    rows, experts, gpu = math.prod(a.shape[:-1]), math.prod(w.shape[:-2]), current_gpu()
    weights = Weights((w if isinstance(w, QArray) else aligned(w), bias))
    most_rows = rows // experts if groups is None else rows
    half = weights.half_type(BF16 if isinstance(a, QArray) else a.dtype)
    format = a.format if isinstance(a, QArray) and is_plain(a) else None
    is_taken = weights.takes(format, gpu, widens=False)
    problem = choice.Problem(
        experts,
        rows,
        most_rows,
        (weights.gemm(format, half, gpu),),
        invariant,
        is_batched=groups is None,
        is_dense=w.ndim == 2,
        favours_gemv=not is_taken and weights.takes(format, gpu, widens=True),
    )
    tile = choice.choose_tile(problem, gpu, clusters_at_once)

    if isinstance(a, QArray) and not weights.takes(format, gpu, tile.widens):
        a = dequantize(a, empty(a.shape, BF16), groups)
    tokens = as_tokens(a, half)
    if weights.order is not None:
        sorted_rows = padded(tokens.rows.shape, half, empty)
        tokens = Tokens(reorder(tokens.rows, weights.order, groups, out=sorted_rows))

    schedule, dependency = Schedule(tile, rows), Dependency.ON_ALL
    if groups is None:
        schedule.as_batched(experts, weights.shape[0])
    if groups is not None or tile.draws_tickets:  # With no groups, it clears the counters.
        tile_list = schedule.with_list(experts).tile_list
        launch(
            tile_list_kernel(), 1, 256, struct("ListParams")(tile_list, row_groups(groups), rows)
        )
        dependency = Dependency.ON_TOKENS if groups is None else dependency
    gemm(schedule, Product(tokens, weights, as_matrix(out)), dependency)
    return out


def logits(
    x: Array, weight: Array, bias: Array | None, parts: tuple[Array, ...], invariant: bool
) -> Array:
    """See `cumoe.reference.matmul.logits`. The products with a high and a low part are added."""
    out = empty((len(x), len(weight)), FP32)
    if not parts:
        return matmul(x, weight, None, bias, invariant, out)
    products = empty((2 * len(x), len(weight)), FP32)
    side_by_side = products.reshape((len(x), 2 * len(weight)))
    matmul(x, parts[HALVES.index(x.dtype)], None, None, invariant, side_by_side)
    addend = None if bias is None else (bias.broadcast_to(out.shape), None)
    return combine(products, None, None, out, addend)


def as_tokens(a: Operand, half: DType, live: Groups | None = None) -> Tokens:
    """`a` as one matrix that the GEMM can load, of `half` unless it is quantized.

    FP16 has a short range, so rows that are converted to it are scaled to fit. Only the first
    group of `live` rows need be.
    """
    if not isinstance(a, QArray):
        if half == FP16 and a.dtype != FP16:
            return Tokens(*narrow_rows(as_matrix(a), live))
        return Tokens(aligned(as_matrix(a), half))
    format = replace(a.format, scale="float32")
    scale = a.scale if a.format == format else replace(a.scale, dtype=E8M0)
    if a.ndim == 3:
        scale = as_matrix(scale.broadcast_to((*a.shape[:-1], scale.shape[-1])))
        format = replace(format, block=(1, format.block[1]))
    scale = scale if scale.dtype == FP32 else contiguous(scale, FP32)
    return Tokens(QArray(aligned(as_matrix(a.data)), scale, format))


def clusters_at_once(size: int) -> int:
    """How many clusters of a size the current GPU runs at once. Any kernel will do to ask."""
    return resident_clusters(tile_list_kernel(), device.current(), size)


def tile_list_kernel() -> CudaKernel:
    return cuda_kernel("gemm/tile_list.cu")
