"""Launching kernels_cu/gemm/gemm.cu and gemv.cu, for `matmul` and for the fused layer."""

from typing import Any, NamedTuple

from ...activations import IDENTITY, Activation
from ...base.dtypes import E4M3, FP32
from ...interop.core.dlpack import Array
from ...interop.core.spans import address
from ...qarray import Operand, QArray, storage
from ...runtime import device
from ...runtime.architecture import Gpu
from ...runtime.builder import buffer, launch
from ...runtime.sources import struct
from ...runtime.tensor_map import TensorMap
from ..activate import activation_params
from ..ids import Ids
from ..rowwise.segments import row_stride
from ..workspace import integers
from . import config
from .config import HALF_ROWS, Operands, Tile
from .kernels import Epilogue, gemm_kernel, gemv_kernel
from .operands import Tokens, Weights, codes

_GEMM_THREADS = 384


class Unplanned(NamedTuple):
    """For the two GEMMs of a layer that has no plan.

    Attributes:
        rows: Where the first leaves each slot's row.
        loading: A word for each block: see kernels_cu/gemv/relay.cuh.
    """

    ids: Ids
    rows: Array
    loading: Array


class Work:
    """The scratch through which `gemms` GEMMs over the same rows, one after another, find work.

    Attributes:
        tile_list: The `TileList` that a kernel must build before the first of them.
        schedules: The `Schedule` of each.
        unplanned: What a thin tile reads in place of that list, if anything.
        last_shared: The shared memory of the latest launch of a thin tile.
    """

    def __init__(self, gpu: Gpu, tile: Tile, rows: int, experts: int, gemms: int = 1) -> None:
        self.gpu, self.tile, self.rows = gpu, tile, rows
        self.unplanned: Unplanned | None = None
        self.last_shared = 0
        self.blocks = device.multiprocessors(device.current()) // tile.cluster * tile.cluster
        counted = not (tile.thin or tile.team > 1)
        capacity, counters = tile.most_pieces(rows, experts), counted * (1 + self.blocks)
        bands, pieces = address(integers(capacity, 4)), address(integers(1))
        first = address(integers(gemms, counters))
        partials = address(buffer((counted * self.blocks, tile.rows, 2 * HALF_ROWS), FP32))
        self.tile_list = struct("TileList")(
            bands, pieces, first, gemms * counters, tile.rows, capacity
        )
        splits = 1 if tile.invariant else tile.max_splits
        self.schedules = [
            struct("Schedule")(
                bands, pieces, first + 4 * i * counters, partials, splits, i > 0, capacity
            )
            for i in range(gemms)
        ]


def gemm(
    work: Work,
    index: int,
    tokens: Tokens,
    weights: Weights,
    out: Operand,
    activation: Activation = IDENTITY,
    power_scales: bool = False,
) -> None:
    """Launch GEMM `index` of `work`. `out` is a matrix of floats, or one in `FP8_GROUP`.

    With `power_scales`, it rounds any scale that it makes up to a power of two.
    """
    tile, gpu, (features, columns) = work.tile, work.gpu, weights.shape
    operands, data = weights.by(storage(tokens.rows), tokens.rounded), codes(out)
    output = struct("Output")(address(data), stride=row_stride(data))
    if isinstance(out, QArray):
        output.scales, output.scale_stride = address(out.scale), row_stride(out.scale)
    epilogue = Epilogue(
        result=E4M3 if isinstance(out, QArray) else out.dtype,
        activation=activation.kind,
        gated=len(weights.matrices) == 2,
        gather=tokens.k > 0,
        weighted=tokens.slot_weights is not None,
        token_factors=tokens.factors is not None,
        biased=weights.biased,
        power_scales=power_scales and (isinstance(out, QArray) or tokens.rounded is not None),
    )
    params = struct("GemmParams")(
        tokens.params(),
        weights.params(),
        features,
        columns,
        activation_params(activation),
        output,
        work.schedules[index],
    )
    if tile.thin:
        _gemv(work, index, operands, epilogue, params)
        return

    fetched = config.fetched_bytes(tile, operands)
    maps = (TensorMap * 3)(*weights.maps(operands.weight_bytes, fetched) if gpu.hopper else ())
    if gpu.hopper and not epilogue.gather:
        sizes = columns * operands.token.itemsize, work.rows, 1
        maps[2] = TensorMap(
            params.tokens.data, sizes, (params.tokens.stride,) * 2, (128, tile.box_rows), 256
        )
    kernel = gemm_kernel(operands, epilogue, tile, gpu)
    shared = config.pipeline(tile, operands, gpu).shared_bytes
    cluster = tile.cluster * tile.team
    launch(kernel, work.blocks, _GEMM_THREADS, maps, params, shared=shared, cluster=cluster)


def _gemv(work: Work, index: int, operands: Operands, epilogue: Epilogue, params: Any) -> None:
    """No SM may get two blocks of one launch, so each takes over half of its shared memory.

    The second GEMM of a layer with no plan takes less, to start beside the first. So does an
    invariant team, which may have more blocks than there are SMs.
    """
    unplanned, tile, gpu = work.unplanned, work.tile, work.gpu
    pipeline = config.thin_pipeline(tile, operands, params.columns, gpu)
    pieces = struct("GemvParams")(tile.rows)
    if unplanned is not None:
        pieces.ids, pieces.rows = unplanned.ids.params(), 0 if index else address(unplanned.rows)
        pieces.loading = address(unplanned.loading)
    shared = pipeline.shared_bytes(tile, params.columns)
    beside = unplanned and index > 0 and work.last_shared + shared < gpu.shared_bytes - 1024
    if not (beside or (tile.invariant and tile.team > 1)):
        shared = max(shared, gpu.shared_bytes // 2)
    work.last_shared = shared
    ids = unplanned and unplanned.ids.types
    kernel = gemv_kernel(operands, epilogue, tile, gpu, pipeline, ids)
    threads, team = 32 * pipeline.warps, tile.team
    launch(kernel, work.blocks, threads, params, pieces, shared=shared, cluster=team)
