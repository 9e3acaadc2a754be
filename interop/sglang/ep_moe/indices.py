"""The sort of slots by expert, and the kernels that derive indices from one."""

from typing import Any

from .... import Plan, plan
from ....base.dtypes import INDICES, INT32, INT64
from ....base.limits import MAX_EXPERTS
from ....layouts import checks
from ...core.dlpack import Array, is_array, namespace
from ...dropin.arguments import flat_rows, rows_to_fill
from ...dropin.calls import stand_in
from .launch import Kernel

__all__ = [
    "compute_masked_m_triton_kernel",
    "compute_seg_indptr_triton_kernel",
    "compute_src2dst_triton_kernel",
    "cutlass_w4_run_moe_ep_preproess",
    "deepep_compute_src2dst_triton_kernel",
    "deepep_run_moe_deep_preprocess",
    "deepgemm_compute_src2dst_triton_kernel",
]


@stand_in
def deepep_run_moe_deep_preprocess(topk_ids: Array, num_experts: int) -> tuple[Array, Array, Array]:
    """The sorted ids that are not negative, each slot's row, and each expert's first row.

    From `[T, k]`, those are `[R]`, `[T * k]` and `[E + 1]`. A skipped slot's row is negative. The
    length of the first result waits for the device.
    """
    num_experts = checks.integer("num_experts", num_experts, 1, MAX_EXPERTS - 2)
    order = _sorted(topk_ids, num_experts)
    starts = order.groups.starts[1:].astype(INT64)
    skipped = int(starts[0])
    ids = topk_ids.ravel()[order.slots[skipped:]]
    return ids, order.rows.ravel().astype(INT64) - skipped, starts - skipped


@stand_in
def cutlass_w4_run_moe_ep_preproess(topk_ids: Array) -> Array:
    """Each slot's place in the stable sort of the ids: `int32 [T * k]`."""
    return _sorted(topk_ids, MAX_EXPERTS - 2).rows.ravel()


@Kernel
def compute_src2dst_triton_kernel(
    reorder_ids: Array, src2dst: Array, num_toks: int, BLOCK_SIZE: int | None = None
) -> None:
    """`src2dst[reorder_ids[r]] = r`. Both are `[T * k]`."""
    slots, out = _sort_and_inverse(reorder_ids, src2dst, num_toks)
    out[slots] = namespace(out).arange(len(slots), dtype=out.dtype)


@Kernel
def deepep_compute_src2dst_triton_kernel(
    reorder_ids: Array,
    src2dst: Array,
    num_toks: int,
    num_minus_one: Array | int,
    BLOCK_SIZE: int | None = None,
) -> None:
    """`src2dst[reorder_ids[r]] = r - num_minus_one`. Both arrays are `[T * k]`."""
    slots, out = _sort_and_inverse(reorder_ids, src2dst, num_toks)
    if is_array(num_minus_one):
        skipped = _first("num_minus_one", num_minus_one, 1)
    else:
        skipped = checks.integer("num_minus_one", num_minus_one, 0)
    out[slots] = (namespace(out).arange(len(slots)) - skipped).astype(out.dtype)


@Kernel
def deepgemm_compute_src2dst_triton_kernel(
    topk_ids: Array,
    reorder_ids: Array,
    seg_indptr: Array,
    src2dst: Array,
    m_max: int,
    num_toks: int,
    BLOCK_SIZE: int | None = None,
) -> None:
    """Each slot's row where every expert has `m_max` rows, or -1 for a negative id.

    The ids, `reorder_ids` and `src2dst` are `[T * k]`, and `seg_indptr` is `[E + 1]`.
    """
    slots, out = _sort_and_inverse(reorder_ids, src2dst, num_toks)
    xp, m_max = namespace(out), checks.integer("m_max", m_max, 1)
    experts = _first("topk_ids", topk_ids, len(slots))[slots].astype(INT64)
    starts = _first("seg_indptr", seg_indptr)[xp.maximum(experts, 0)]
    rows = experts * m_max + xp.arange(len(slots)) - starts
    out[slots] = xp.where(experts >= 0, rows, -1).astype(out.dtype)


@Kernel
def compute_seg_indptr_triton_kernel(
    reorder_topk_ids: Array, seg_indptr: Array, num_toks: int, *, programs: int | None = None
) -> None:
    """`seg_indptr[e]` is the number of sorted ids under `e`: `[E + 1]`, from `[T * k]`."""
    count = checks.integer("num_toks", num_toks, 0)
    ids = _first("reorder_topk_ids", reorder_topk_ids, count)
    out = rows_to_fill("seg_indptr", seg_indptr, INDICES, 1, programs)[:, 0]
    xp = namespace(out)
    out[...] = xp.searchsorted(ids, xp.arange(len(out), dtype=ids.dtype))


@Kernel
def compute_masked_m_triton_kernel(
    seg_indptr: Array, masked_m: Array, *, programs: int | None = None
) -> None:
    """`masked_m[e] = seg_indptr[e + 1] - seg_indptr[e]`: `[E]`, from `[E + 1]`."""
    out = rows_to_fill("masked_m", masked_m, INDICES, 1, programs)[:, 0]
    starts = _first("seg_indptr", seg_indptr, len(out) + 1)
    out[...] = starts[1:] - starts[:-1]


def _sorted(topk_ids: Any, num_experts: int) -> Plan:
    """A plan that skips nothing: negative ids make a first group, and ids too large a last."""
    ids = flat_rows("topk_ids", topk_ids, INDICES, 1)
    return plan((ids.clip(-1, num_experts) + 1).astype(INT32, copy=False), num_experts + 2)


def _sort_and_inverse(reorder_ids: Any, src2dst: Any, num_toks: Any) -> tuple[Any, Any]:
    count = checks.integer("num_toks", num_toks, 0)
    slots = _first("reorder_ids", reorder_ids, count)
    return slots, rows_to_fill("src2dst", src2dst, INDICES, 1, count)[:, 0]


def _first(name: str, x: Any, count: int | None = None) -> Array:
    """The first `count` indices in an array of any shape, or else all."""
    return flat_rows(name, x, INDICES, 1, count)[:, 0]
