"""`plan`, alone and as the first launch of a fused layer."""

from functools import lru_cache
from typing import Any, NamedTuple

import cupy

from ..base.dtypes import BF16, FP32, INT32, DType
from ..base.limits import ceil_div, round_up
from ..groups import Groups, Plan, row_bound
from ..interop.core.dlpack import Array
from ..runtime.compile import Kernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from .ids import FEW_SLOTS, Ids, id_constants
from .rowwise import segments
from .scratch import Matrix

MAX_SORTERS = 64
"""Each sorting block reads every id, so more of them would be bound by the bandwidth of L2."""

MAX_COUNTERS = 27 * 1024
"""108 KB of shared memory, so that an SM holds two blocks."""

HEAD_START_BLOCKS = 64
"""Each fetches 128 KB. An H100 reads those 8 MB in the time that a short plan takes."""

USUAL_THREADS = 256
"""While there are sorters to spare. A larger block takes longer to add up its counters."""

MAX_THREADS = 1024

MAX_QUANTIZING_THREADS = 512
"""An SM holds two such blocks, so one loads while the other stores."""


class Split(NamedTuple):
    """The threads of a block, then the members of `PlanSplit` in kernels_cu/permute/plan.cu."""

    threads: int
    sorters: int
    rankers: int
    run: int
    pitch: int


@lru_cache(4096)
def divide(slots: int, rows: int, num_experts: int, max_threads: int) -> Split:
    """Share out the sort of `slots` slots into `rows` rows. Few slots take few threads."""
    work = max(slots, rows // 16, 1)
    wanted = max(min(work, USUAL_THREADS), ceil_div(work, MAX_SORTERS), num_experts, 128)
    threads = min(round_up(wanted, 32), max_threads)
    rankers = min(threads // 32, MAX_COUNTERS // (num_experts + 1) - 3, ceil_div(max(slots, 1), 32))
    sorters = min(ceil_div(work, threads), MAX_SORTERS)
    run = round_up(ceil_div(slots, sorters * rankers), 32)
    return Split(threads, sorters, rankers, run, (rankers + 2) | 1)


def plan_kernel(
    ids: DType,
    expert_map: DType | None,
    layer: bool = False,
    quantized: DType | None = None,
    aligned: bool = True,
) -> Kernel:
    """`quantized` is the type of the input that a layer quantizes, if it does."""
    return cuda_kernel(
        "permute/plan.cu",
        "plan",
        **id_constants(ids, expert_map),
        layer=layer,
        quantizes=quantized is not None,
        input=BF16 if quantized is None else quantized,
        aligned=aligned,
    )


def few_kernel(ids: DType, expert_map: DType | None) -> Kernel:
    return cuda_kernel("permute/plan_few.cu", "plan_few", **id_constants(ids, expert_map))


def plan(
    ids: Array,
    num_experts: int,
    *,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    align: int = 1,
    capacity: int | None = None,
) -> Plan:
    """See `cumoe.plan`."""
    row_count = row_bound(ids.size, num_experts, align, capacity)
    rows, slots = cupy.empty(ids.shape, INT32), cupy.empty(row_count, INT32)
    starts, counts, overflow = (cupy.empty(num_experts, INT32) for _ in range(3))
    local = Ids(ids, num_experts, expert_offset, expert_map)
    layout = align, capacity or 0, row_count, *map(address, (starts, counts, overflow))
    outputs = address(rows), address(slots), layout
    if ids.size <= FEW_SLOTS:
        params = struct("FewParams")(local.params(), *outputs)
        launch(few_kernel(*local.types), num_experts + 1, segments.THREADS, params)
    else:
        split = divide(ids.size, row_count, num_experts, MAX_THREADS)
        params = struct("PlanParams")(local.params(), split[1:], *outputs)
        _launch(plan_kernel(*local.types), split, params)
    return Plan(Groups(starts, counts, row_count), rows, slots, overflow)


def plan_layer(
    ids: Ids,
    *,
    rows: int,
    slots: int,
    groups: tuple[int, int],
    tile_list: Any,
    quantize: tuple[Array, Matrix] | None = None,
    head_start: Any = None,
) -> None:
    """The compact plan of a fused layer, its tile list and its quantized input, in one launch.

    Args:
        rows: The address of `int32 [T * k]`, for each slot's row or -1.
        slots: The address of `int32 [T * k]`, for each live row's slot.
        groups: Those of two `int32 [E + 1]`, for the starts and counts of each expert, then of all.
        tile_list: The `TileList` to build.
        quantize: An array `[T, H]`, and a matrix in `FP8_GROUP` to fill from it.
        head_start: The `HeadStart` of the weights that the next kernel reads.
    """
    max_threads = MAX_THREADS if quantize is None else MAX_QUANTIZING_THREADS
    split = divide(ids.data.size, ids.data.size, ids.experts, max_threads)
    params = struct("PlanParams")(ids.params(), split[1:], rows, slots, tiles=tile_list)
    params.layout.starts, params.layout.counts = groups
    if head_start is not None:
        params.head_start, params.fetchers = head_start, HEAD_START_BLOCKS
    if quantize is None:
        _launch(plan_kernel(*ids.types, True), split, params)
        return
    x, out = segments.readable(quantize[0]), quantize[1]
    params.input = struct("PlanInput")(
        segments.extent(x.shape),
        segments.matrices(x),
        (out.data, 0, out.stride, 1),
        (out.scales, 0, out.groups * FP32.itemsize, FP32.itemsize),
    )
    aligned = segments.is_aligned(x.shape[1], params.input.x, params.input.codes)
    kernel = plan_kernel(*ids.types, True, x.dtype, aligned)
    _launch(kernel, split, params, segments.block_count(x.shape, split.threads))


def _launch(kernel: Kernel, split: Split, params: Any, quantizers: int = 0) -> None:
    shared = (params.ids.experts + 1) * split.pitch * INT32.itemsize
    blocks = split.sorters + params.fetchers + quantizers
    launch(kernel, blocks, split.threads, params, shared=shared)
