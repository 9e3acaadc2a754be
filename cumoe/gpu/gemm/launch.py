"""Launching kernels_cu/gemm/gemm.cu and gemv.cu, for `matmul` and for the fused layer."""

from typing import Any, NamedTuple

from ...activations import IDENTITY, Activation
from ...base.dtypes import DType
from ...runtime import device
from ...runtime.architecture import Gpu, within_limits
from ...runtime.launch import launch
from ...runtime.sources import struct
from ...runtime.tensor_map import TensorMap, tensor_map
from ..activate import activation_params
from ..ids import Ids
from ..scratch import Scratch
from . import config as tiles
from .config import HALF_ROWS, Operands, Tile
from .kernels import Epilogue, gemm_kernel, gemv_kernel
from .operands import Weights

_BAND_BYTES = 16
_GEMM_THREADS = 384


def current_gpu() -> Gpu:
    index = device.current()
    return within_limits(Gpu.of(device.architecture(index), device.shared_bytes(index)))


class Unplanned(NamedTuple):
    """For the two GEMMs of a layer that has no plan.

    Attributes:
        rows: The address at which the first leaves each slot's row.
        loading: That of a word for each block: see kernels_cu/gemv/relay.cuh.
    """

    ids: Ids
    rows: int
    loading: int


class Work:
    """The scratch through which `gemms` GEMMs over the same rows, one after another, find work.

    Attributes:
        tile_list: The `TileList` that a kernel must build before the first of them.
        schedules: The `Schedule` of each.
        unplanned: What a thin tile reads in place of that list, if anything.
        last_shared: The shared memory of the latest launch of a thin tile.
    """

    def __init__(
        self, scratch: Scratch, gpu: Gpu, tile: Tile, rows: int, experts: int, gemms: int = 1
    ) -> None:
        self.gpu, self.tile, self.rows = gpu, tile, rows
        self.unplanned: Unplanned | None = None
        self.last_shared = 0
        self.blocks = device.multiprocessors(device.current()) // tile.cluster * tile.cluster
        counted = not (tile.thin or tile.team > 1)
        capacity, counters = tile.most_pieces(rows, experts), counted * (1 + self.blocks)
        bands, pieces = scratch.take(capacity * _BAND_BYTES), scratch.take(4)
        first = scratch.take(4 * gemms * counters)
        partials = scratch.take(counted * 4 * self.blocks * tile.rows * 2 * HALF_ROWS)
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
    operands: Operands,
    tokens: Any,
    weights: Weights,
    out: Any,
    result: DType,
    activation: Activation = IDENTITY,
) -> None:
    """Launch GEMM `index` of `work`, from a `Tokens` to an `Output` of type `result`."""
    tile, gpu, (features, columns) = work.tile, work.gpu, weights.shape
    gated, gather = len(weights.matrices) == 2, tokens.slots_per_token > 0
    epilogue = Epilogue(
        result, activation.kind, gated, gather, bool(tokens.slot_weights), weights.biased
    )
    params = struct("GemmParams")(
        tokens,
        weights.halves,
        features,
        columns,
        activation_params(activation),
        out,
        work.schedules[index],
    )
    if tile.thin:
        _gemv(work, index, operands, epilogue, params)
        return

    fetched = tiles.fetched_bytes(tile, operands)
    maps = (TensorMap * 3)(*weights.maps(operands.weight_bytes, fetched) if gpu.hopper else ())
    if gpu.hopper and not gather:
        sizes = columns * operands.token.itemsize, work.rows, 1
        maps[2] = tensor_map(tokens.data, sizes, (tokens.stride,) * 2, (128, tile.box_rows))
    kernel = gemm_kernel(operands, epilogue, tile, gpu)
    shared = tiles.pipeline(tile, operands, gpu).shared_bytes
    cluster = tile.cluster * tile.team
    launch(kernel, work.blocks, _GEMM_THREADS, maps, params, shared=shared, cluster=cluster)


def _gemv(work: Work, index: int, operands: Operands, epilogue: Epilogue, params: Any) -> None:
    """No SM may get two blocks of one launch, so each takes over half of its shared memory.

    The second GEMM of a layer with no plan takes less, to start beside the first. So does an
    invariant team, which may have more blocks than there are SMs.
    """
    unplanned, tile, gpu = work.unplanned, work.tile, work.gpu
    pipeline = tiles.thin_pipeline(tile, operands, params.columns, gpu)
    pieces = struct("GemvParams")(tile.rows)
    if unplanned is not None:
        pieces.ids, pieces.rows = unplanned.ids.params(), 0 if index else unplanned.rows
        pieces.loading = unplanned.loading
    shared = pipeline.shared_bytes(tile, params.columns)
    beside = unplanned and index > 0 and work.last_shared + shared < gpu.shared_bytes - 1024
    if not (beside or (tile.invariant and tile.team > 1)):
        shared = max(shared, gpu.shared_bytes // 2)
    work.last_shared = shared
    ids = unplanned and unplanned.ids.types
    kernel = gemv_kernel(operands, epilogue, tile, gpu, pipeline, ids)
    threads, team = 32 * pipeline.warps, tile.team
    launch(kernel, work.blocks, threads, params, pieces, shared=shared, cluster=team)
