"""Sorting the ids: `plan`, alone or as a fused layer's first launch, and `destinations` by rank."""

from typing import Any

from ..base.dtypes import BF16, INT32, DType
from ..base.limits import ceil_div, round_up
from ..groups import Groups, Plan
from ..interop.core.dlpack import Array
from ..qarray import QArray
from ..runtime.architecture import Gpu
from ..runtime.builder import current_gpu, empty, launch
from ..runtime.compile import Kernel, cuda_kernel
from ..runtime.sources import struct
from .ids import FEW_SLOTS, Ids, id_constants
from .rowwise import strips
from .rowwise.copy import readable
from .rowwise.strips import MAX_THREADS

MAX_SORTERS = 64
"""Each sorting CTA reads every id, so more of them would be bound by the bandwidth of L2."""

MAX_COUNTERS = 27 * 1024
"""108 KB of shared memory, so that an SM holds two CTAs."""

_STATIC_SHARED_BYTES = 1024
"""Room for what the kernel declares beside its counters."""

HEAD_START_CTAS = 64
"""Each fetches 128 KB. An H100 reads those 8 MB in the time that a short plan takes."""

USUAL_THREADS = 256
"""While there are sorters to spare. A larger CTA takes longer to add up its counters."""

MAX_QUANTIZING_THREADS = 512
"""An SM holds two such CTAs, so one loads while the other stores."""


def divide(slots: int, rows: int, num_experts: int, max_threads: int, gpu: Gpu) -> tuple[int, Any]:
    """The threads of a CTA, and the `PlanSplit`, of the sort of `slots` slots into `rows` rows."""
    work = max(slots, rows // 16, 1)
    wanted = max(min(work, USUAL_THREADS), ceil_div(work, MAX_SORTERS), num_experts, 128)
    threads = min(round_up(wanted, 32), max_threads)
    counters = min(MAX_COUNTERS, (gpu.shared_bytes - _STATIC_SHARED_BYTES) // INT32.itemsize)
    rankers = min(threads // 32, counters // (num_experts + 1) - 3, ceil_div(max(slots, 1), 32))
    sorters = min(ceil_div(work, threads), MAX_SORTERS)
    ranker_slots = round_up(ceil_div(slots, sorters * rankers), 32)
    return threads, struct("PlanSplit")(sorters, rankers, ranker_slots, (rankers + 2) | 1)


def plan_kernel(
    ids: DType,
    expert_map: DType | None,
    layer: bool = False,
    quantized: DType | None = None,
    aligned: bool = True,
    powers: bool = False,
) -> Kernel:
    """`quantized` is the type of the input that a layer quantizes, if it does."""
    return cuda_kernel(
        "permute/plan.cu",
        **id_constants(ids, expert_map),
        layer=layer,
        quantizes=quantized is not None,
        input=BF16 if quantized is None else quantized,
        aligned=aligned,
        powers=powers,
    )


def plan(
    ids: Array,
    out: Plan,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    align: int = 1,
    capacity: int | None = None,
) -> Plan:
    """See `cumoe.plan`."""
    num_experts, row_count = len(out.groups), len(out.slots)
    local = Ids(ids, ids.shape, num_experts, expert_offset, expert_map)
    layout = align, capacity or 0, row_count, out.groups.starts, out.groups.counts, out.overflow
    if ids.size <= FEW_SLOTS:
        params = struct("FewParams")(local.params(), out.rows, out.slots, layout)
        kernel = cuda_kernel("permute/plan_few.cu", **id_constants(*local.types))
        launch(kernel, num_experts + 1, strips.THREADS, params)
    else:
        threads, split = divide(ids.size, row_count, num_experts, MAX_THREADS, current_gpu())
        params = struct("PlanParams")(local.params(), split, out.rows, out.slots, layout)
        _launch(plan_kernel(*local.types), threads, params)
    return out


def plan_layer(
    ids: Ids,
    rows: Array,
    slots: Array,
    groups: Groups,
    tile_list: Any,
    quantize: tuple[Array, QArray, bool] | None,
    head_start: Any,
) -> None:
    """The compact plan of a fused layer, its tile list and its quantized input, in one launch.

    Args:
        rows, slots: To fill as a `Plan` has them, but for the slots of dead rows.
        groups: To fill with each expert's rows. The entry after their last gets all live rows.
        tile_list: The `TileList` to build.
        quantize: An array `[T, H]`, a matrix in `FP8_GROUP` to fill from it, and whether its scales
            are to be powers of two.
        head_start: The `HeadStart` of the weights that the next kernel reads.
    """
    max_threads = MAX_THREADS if quantize is None else MAX_QUANTIZING_THREADS
    threads, split = divide(rows.size, rows.size, ids.experts, max_threads, current_gpu())
    params = struct("PlanParams")(ids.params(), split, rows, slots, tiles=tile_list)
    params.layout.starts, params.layout.counts = groups.starts, groups.counts
    if head_start is not None:
        params.head_start, params.fetchers = head_start, HEAD_START_CTAS
    if quantize is None:
        _launch(plan_kernel(*ids.types, True), threads, params)
        return
    x, out = readable(quantize[0]), quantize[1]
    params.input = struct("PlanInput")(
        strips.extent(x.shape),
        strips.matrices(x),
        strips.matrices(out.data),
        strips.matrices(out.scale),
    )
    aligned = strips.is_aligned(x.shape[1], params.input.x, params.input.codes)
    kernel = plan_kernel(*ids.types, True, x.dtype, aligned, quantize[2])
    _launch(kernel, threads, params, strips.cta_count(x.shape, threads))


def _launch(kernel: Kernel, threads: int, params: Any, quantizers: int = 0) -> None:
    shared = (params.ids.experts + 1) * params.split.pitch * INT32.itemsize
    ctas = params.split.sorters + params.fetchers + quantizers
    launch(kernel, ctas, threads, params, shared=shared)


_DESTINATION_WARPS = 8


def destinations(ids: Array, holds: Array, width: int) -> Array:
    """See `cumoe.reference.plan.destinations`. Both arrays are contiguous."""
    (tokens, k), ranks = ids.shape, holds.shape[1]
    out = empty((tokens, width), INT32)
    params = struct("DestinationsParams")(ids, holds, out, tokens, k, ranks, width)
    kernel = cuda_kernel("permute/destinations.cu")
    launch(kernel, ceil_div(tokens, _DESTINATION_WARPS), 32 * _DESTINATION_WARPS, params)
    return out
