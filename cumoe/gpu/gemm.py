"""Launching kernels_cu/gemm.cu, for `matmul` and for the fused layer."""

from functools import cache
from typing import Any

from ..activations import IDENTITY, KINDS, Activation
from ..formats import E4M3, DType
from ..runtime import device
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import launch
from ..runtime.sources import struct
from ..runtime.tensor_map import TensorMap, tensor_map
from ..tiles import HALF_ROWS, Tile
from .activation import activation_params
from .operands import Weights
from .scratch import Scratch

_THREADS = 384
_BAND_BYTES = 16


class Work:
    """The scratch through which `gemms` GEMMs over the same rows, one after another, find work.

    Attributes:
        tile_list: The `TileList` that a kernel must build before the first of them.
        schedules: The `Schedule` of each.
    """

    def __init__(
        self, scratch: Scratch, tile: Tile, rows: int, experts: int, gemms: int, split: bool = True
    ) -> None:
        self.tile, self.rows = tile, rows
        self.blocks = device.multiprocessors(device.current()) // tile.cluster * tile.cluster
        capacity, counters = tile.most_pieces(rows, experts), 1 + self.blocks
        bands, pieces = scratch.take(capacity * _BAND_BYTES), scratch.take(4)
        first = scratch.take(4 * gemms * counters)
        partials = scratch.take(4 * self.blocks * tile.rows * 2 * HALF_ROWS)
        self.tile_list = struct("TileList")(
            bands, pieces, first, gemms * counters, tile.rows, capacity
        )
        splits = tile.max_splits if split else 1
        self.schedules = [
            struct("Schedule")(bands, pieces, first + 4 * i * counters, partials, splits, i > 0)
            for i in range(gemms)
        ]


@cache
def gemm_kernel(
    tile: Tile,
    element: DType,
    result: DType,
    *,
    activation: str = "identity",
    gated: bool = False,
    gather: bool = False,
    weighted: bool = False,
    biased: bool = False,
    row_scales: bool = False,
) -> CudaKernel:
    return cuda_kernel(
        "gemm.cu",
        "gemm",
        Element=element,
        Result=result,
        ROWS=tile.rows,
        STAGES=tile.stages,
        CLUSTER=tile.cluster,
        RESIDENT=tile.resident,
        BOX_ROWS=tile.box_rows,
        SHARED_BYTES=tile.shared_bytes(element == E4M3),
        ACTIVATION=KINDS.index(activation),
        GATED=gated,
        GATHER=gather,
        WEIGHTED=weighted,
        BIASED=biased,
        ROW_SCALES=row_scales,
    )


def gemm(
    work: Work,
    index: int,
    tokens: Any,
    weights: Weights,
    out: Any,
    result: DType,
    activation: Activation = IDENTITY,
) -> None:
    """Launch GEMM `index` of `work`, from a `Tokens` to an `Output` of type `result`."""
    tile, gather = work.tile, bool(tokens.slots)
    kernel = gemm_kernel(
        tile,
        weights.element,
        result,
        activation=activation.kind,
        gated=weights.gated,
        gather=gather,
        weighted=bool(tokens.slot_weights),
        biased=weights.biased,
        row_scales=weights.row_scales,
    )
    maps = (TensorMap * 3)(*weights.maps)
    if not gather:
        sizes = tokens.row_bytes, work.rows, 1
        maps[2] = tensor_map(tokens.data, sizes, (tokens.stride, tokens.stride), tile.box_rows)
    params = struct("GemmParams")(
        tokens,
        weights.halves,
        weights.features,
        activation_params(activation),
        out,
        work.schedules[index],
    )
    shared = tile.shared_bytes(weights.element == E4M3)
    launch(kernel, work.blocks, _THREADS, maps, params, shared=shared)
