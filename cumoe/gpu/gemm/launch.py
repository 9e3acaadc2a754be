"""The settings and launches of gemm.cu and gemv.cu, for `matmul` and for the fused layer."""

from typing import Any, NamedTuple

from ...activations import IDENTITY, Activation
from ...base.dtypes import E4M3, FP32, INT32, UINT8, DType
from ...interop.core.dlpack import Array
from ...interop.core.spans import address
from ...qarray import Operand, QArray, storage
from ...runtime import device
from ...runtime.architecture import Gpu
from ...runtime.builder import buffer, launch
from ...runtime.compile import CudaKernel, cuda_kernel
from ...runtime.sources import Setting, struct
from ...runtime.tensor_map import TensorMap
from ..ids import Ids, id_constants
from ..rowwise.passes import activation_params
from ..rowwise.strips import row_stride
from ..workspace import integers
from . import config
from .config import SUBTILE_ROWS, GemvPipeline, Operands, Tile
from .operands import Tokens, Weights, codes

_GEMM_THREADS = 384


class Epilogue(NamedTuple):
    """Where a GEMM's rows come from, and what becomes of its sums: see `MatmulConfig`."""

    result: DType
    activation: str = "identity"
    gated: bool = False
    gather: bool = False
    weighted: bool = False
    biased: bool = False
    token_factors: bool = False
    power_scales: bool = False


class Planless(NamedTuple):
    """For the two GEMMs of a layer that has no plan.

    Attributes:
        rows: Where the first leaves each slot's row.
        loading: A word for each CTA: see kernels_cu/gemv/prefetch_delay.cuh.
    """

    ids: Ids
    rows: Array
    loading: Array


class Schedule:
    """The scratch through which `gemms` GEMMs over the same rows, one after another, find tiles.

    Attributes:
        tile_list: The `TileList` that a kernel must build before the first of them.
        params: The kernel's `Schedule` for each.
        ctas: The size of their grid.
        planless: What a GEMV reads in place of that list, if anything.
        last_shared: The shared memory of the latest launch of a GEMV.
    """

    def __init__(self, gpu: Gpu, tile: Tile, rows: int, experts: int, gemms: int = 1) -> None:
        self.gpu, self.tile, self.rows = gpu, tile, rows
        self.planless: Planless | None = None
        self.last_shared = 0
        self.ctas = device.multiprocessors(device.current()) // tile.multicast * tile.multicast
        counted = tile.draws_tickets
        capacity, counters = tile.most_row_blocks(rows, experts), counted * (1 + self.ctas)
        l2_groups, row_blocks = integers(capacity, 4), integers(1)
        first = address(integers(gemms, counters))
        partials = buffer((counted * self.ctas, tile.rows, 2 * SUBTILE_ROWS), FP32)
        self.tile_list = struct("TileList")(
            l2_groups, row_blocks, first, gemms * counters, tile.rows, capacity
        )
        splits = 1 if tile.invariant else tile.max_splits
        self.params = [
            struct("Schedule")(
                l2_groups, row_blocks, first + 4 * i * counters, partials, splits, i > 0, capacity
            )
            for i in range(gemms)
        ]


def gemm(
    schedule: Schedule,
    index: int,
    tokens: Tokens,
    weights: Weights,
    out: Operand,
    activation: Activation = IDENTITY,
    power_scales: bool = False,
) -> None:
    """Launch GEMM `index` of `schedule`. `out` is a matrix of floats, or one in `FP8_GROUP`.

    With `power_scales`, it rounds any scale that it makes up to a power of two.
    """
    tile, gpu, (features, columns) = schedule.tile, schedule.gpu, weights.shape
    operands, data = weights.by(storage(tokens.rows), tokens.rounded), codes(out)
    output = struct("Output")(data, stride=row_stride(data))
    if isinstance(out, QArray):
        output.scales, output.scale_stride = out.scale, row_stride(out.scale)
    epilogue = Epilogue(
        result=E4M3 if isinstance(out, QArray) else out.dtype,
        activation=activation.kind,
        gated=len(weights.matrices) == 2,
        gather=tokens.k > 0,
        weighted=tokens.slot_weights is not None,
        token_factors=tokens.factors is not None,
        biased=any(bias is not None for _, bias in weights.matrices),
        power_scales=power_scales and (isinstance(out, QArray) or tokens.rounded is not None),
    )
    params = struct("GemmParams")(
        tokens.params(),
        weights.params(),
        features,
        columns,
        activation_params(activation),
        output,
        schedule.params[index],
    )
    if tile.is_gemv:
        _gemv(schedule, index, operands, epilogue, params)
        return

    fetched = config.fetched_bytes(tile, operands)
    maps = (TensorMap * 3)(*weights.maps(operands.weight_bytes, fetched) if gpu.hopper else ())
    if gpu.hopper and not epilogue.gather:
        sizes = columns * operands.token.itemsize, schedule.rows, 1
        maps[2] = TensorMap(
            params.tokens.data, sizes, (params.tokens.stride,) * 2, (128, tile.box_rows), 256
        )
    kernel = gemm_kernel(operands, epilogue, tile, gpu)
    shared = config.pipeline(tile, operands, gpu).shared_bytes
    cluster = tile.multicast * tile.cluster_k
    launch(kernel, schedule.ctas, _GEMM_THREADS, maps, params, shared=shared, cluster=cluster)


def _gemv(
    schedule: Schedule, index: int, operands: Operands, epilogue: Epilogue, params: Any
) -> None:
    """No SM may get two CTAs of one launch, so each takes over half of its shared memory.

    The second GEMM of a layer with no plan takes less, to start beside the first. So does an
    invariant cluster split-K, which may have more CTAs than there are SMs.
    """
    planless, tile, gpu = schedule.planless, schedule.tile, schedule.gpu
    pipeline = config.gemv_pipeline(tile, operands, params.columns, gpu)
    more = struct("GemvParams")(tile.rows)
    if planless is not None:
        more.ids, more.rows = planless.ids.params(), None if index else planless.rows
        more.loading = planless.loading
    shared = config.gemv_shared_bytes(tile, operands, params.columns, gpu)
    beside = planless and index > 0 and schedule.last_shared + shared < gpu.shared_bytes - 1024
    if not (beside or (tile.invariant and tile.cluster_k > 1)):
        shared = max(shared, gpu.shared_bytes // 2)
    schedule.last_shared = shared
    ids = planless and planless.ids.types
    kernel = gemv_kernel(operands, epilogue, tile, gpu, pipeline, ids)
    threads = 32 * pipeline.warps
    launch(kernel, schedule.ctas, threads, params, more, shared=shared, cluster=tile.cluster_k)


def _matmul_config(operands: Operands, epilogue: Epilogue, gpu: Gpu) -> dict[str, Setting]:
    """The fields of `MatmulConfig`, but for `planless`."""
    return epilogue._asdict() | {
        "token": operands.token,
        "weight": operands.weight,
        "token_groups": operands.token_groups,
        "scaling": int(operands.scaling),
        "scale": operands.scale,
        "group": operands.group,
        "has_zeros": operands.zero is not None,
        "zero": UINT8 if operands.zero is None else operands.zero,
        "has_factors": operands.factors,
        "promoted": operands.promoted(gpu),
        "hopper": gpu.hopper,
    }


def gemm_kernel(operands: Operands, epilogue: Epilogue, tile: Tile, gpu: Gpu) -> CudaKernel:
    return cuda_kernel(
        "gemm/gemm.cu",
        **_matmul_config(operands, epilogue, gpu),
        planless=False,
        rows=tile.rows,
        unswapped=tile.rows == SUBTILE_ROWS and not operands.decoded,
        multicast=tile.multicast,
        cluster_k=tile.cluster_k,
        box_rows=tile.box_rows,
        **config.pipeline(tile, operands, gpu)._asdict(),
    )


def gemv_kernel(
    operands: Operands,
    epilogue: Epilogue,
    tile: Tile,
    gpu: Gpu,
    pipeline: GemvPipeline,
    ids: tuple[DType, DType | None] | None = None,
) -> CudaKernel:
    """`ids` has the types of the ids and of the expert map, if it reads those and no list."""
    return cuda_kernel(
        "gemv/gemv.cu",
        **_matmul_config(operands, epilogue, gpu),
        **id_constants(*ids or (INT32, None)),
        planless=ids is not None,
        rounded=operands.multiplied,
        invariant=tile.invariant,
        cluster_k=tile.cluster_k,
        **pipeline._asdict(),
    )
