"""The settings and launches of gemv.cu."""

from typing import Any, NamedTuple

from ...base.dtypes import INT32, DType
from ...base.limits import ceil_div, round_up
from ...runtime import device
from ...runtime.architecture import Gpu
from ...runtime.builder import launch, launch_count, notes
from ...runtime.compile import CudaKernel, cuda_kernel
from ...runtime.sources import Setting, struct
from ..ids import FEW_SLOTS, id_constants
from . import config
from .choice import guest_beside
from .config import Gemm, GemvPipeline, Operands, Tile
from .product import Epilogue, Product, matmul_config
from .schedule import Dependency, Schedule


class _Part(NamedTuple):
    """A product as a launch runs it, with the `GemmParams` and the shared memory that it needs."""

    operands: Operands
    epilogue: Epilogue
    tile: Tile
    pipeline: GemvPipeline
    params: Any
    shared_bytes: int


def _part(product: Product, params: Any, tile: Tile, gpu: Gpu, guest_warps: int = 0) -> _Part:
    operands, epilogue, k = product.operands, product.epilogue, params.columns
    pipeline = config.gemv_pipeline(tile, operands, k, gpu, epilogue.biased, guest_warps)
    needed = config.gemv_shared_bytes(tile, operands, k, pipeline)
    return _Part(operands, epilogue, tile, pipeline, params, needed)


def gemv(schedule: Schedule, product: Product, params: Any) -> None:
    """Launch it, and leave a note of that for `add_guest`."""
    own = _part(product, params, schedule.tile, schedule.gpu)
    notes()["gemv"] = launch_count(), schedule, own
    _launch(launch_count(), schedule, own)


def add_guest(product: Product, rows: int, beside: bool) -> bool:
    """Add a dense product to the latest GEMV, if that has room for it. Returns whether it had.

    Args:
        beside: Whether it gets CTAs of its own, beside those of a dense product such as a router's.
            The tokens must then have been written before that. If not, the GEMV must be a planless
            layer's second, and they must have been written before its first.
    """
    if "gemv" not in notes():
        return False
    index, schedule, main = notes()["gemv"]
    waits = main.params.schedule.experts and main.params.schedule.dependency == Dependency.ON_ALL
    if not (waits if beside else schedule.planless) or main.tile.rows != rows:
        return False
    dependency = Dependency.ON_ALL if beside else Dependency.ON_NOTHING
    params = product.params(struct("Schedule")(dependency=dependency, experts=1, rows=rows))
    gpu, panels = schedule.gpu, main.tile.jobs(1, rows, product.weights.rows)
    if beside:
        gemm = Gemm(product.operands, product.weights.rows, params.columns)
        sms = device.multiprocessors(device.current())
        tile, ctas = guest_beside(gemm, main.tile, schedule.ctas, sms)
        guest = _part(product, params, tile, gpu, main.pipeline.warps)
    else:
        guest, ctas = _part(product, params, Tile(rows), gpu, config.GUEST_WARPS), schedule.ctas
    needed = max(main.shared_bytes, guest.shared_bytes) + config.RESERVED_BYTES
    if needed > gpu.shared_bytes // 2 or panels > ctas * guest.pipeline.max_panels:
        return False
    del notes()["gemv"]
    _launch(index, schedule, main, guest, ctas if beside else 0)
    return True


def _launch(
    index: int, schedule: Schedule, own: _Part, guest: _Part | None = None, guest_ctas: int = 0
) -> None:
    """Make it launch number `index`. A guest has so many CTAs of its own, or else shares them."""
    planless, tile, gpu = schedule.planless, own.tile, schedule.gpu
    starts = sum(1 << slot for slot in range(0, FEW_SLOTS, tile.rows))
    source = struct("GemvParams")(schedule.ctas, guest_ctas, tile.rows, starts)
    if planless is not None:
        source.ids = planless.ids.params()
        source.rows, source.loading = planless.rows, planless.loading

    # No SM may get two CTAs of one launch, so each takes over half of its shared memory. Those that
    # are to run beside another kernel take less: a planless layer's second, one that waits for
    # nothing, and a router's with any guest. So does an invariant cluster split-K, which has many
    # waves.
    shared = max(own.shared_bytes, guest.shared_bytes if guest else 0)
    is_first = planless is not None and own.epilogue.gather
    both = schedule.first_bytes + shared + config.RESERVED_BYTES
    follows = planless is not None and not is_first and both < gpu.shared_bytes
    is_small = tile.cluster_k > 1 and (tile.invariant or shared < gpu.shared_bytes // 3)
    is_free = own.params.schedule.dependency == Dependency.ON_NOTHING
    if not (follows or is_small or is_free or guest_ctas):
        shared = max(shared, gpu.shared_bytes // 2)
    if is_first:
        schedule.first_bytes = shared

    ids = planless and planless.ids.types
    rounds = ceil_div(schedule.rows, FEW_SLOTS) if planless else 1

    def settings(part: _Part, *of_ids: Any) -> dict[str, Setting]:
        return gemv_settings(part.operands, part.epilogue, part.tile, gpu, part.pipeline, *of_ids)

    launch(
        gemv_kernel(settings(own, ids, rounds), guest and settings(guest)),
        schedule.ctas + round_up(guest_ctas, tile.cluster_k),
        32 * own.pipeline.warps,
        own.params,
        source,
        (guest or own).params,
        shared=shared,
        cluster=tile.cluster_k,
        index=index,
    )


def gemv_settings(
    operands: Operands,
    epilogue: Epilogue,
    tile: Tile,
    gpu: Gpu,
    pipeline: GemvPipeline,
    ids: tuple[DType, DType | None] | None = None,
    id_rounds: int = 1,
) -> dict[str, Setting]:
    """A `GemvConfig`. `ids` has the types of the ids and of the expert map, if it is planless."""
    return {
        **matmul_config(operands, epilogue, gpu),
        **id_constants(*ids or (INT32, None)),
        "id_rounds": id_rounds,
        "is_guest": False,
        "planless": ids is not None,
        "token_code": operands.multiplied,
        "invariant": tile.invariant,
        "cluster_k": tile.cluster_k,
        **pipeline._asdict(),
    }


def gemv_kernel(
    settings: dict[str, Setting], guest: dict[str, Setting] | None = None
) -> CudaKernel:
    more = {} if guest is None else {"guest": tuple((guest | {"is_guest": True}).items())}
    return cuda_kernel("gemv/gemv.cu", **settings, **more)
