"""Putting the columns of tokens in the order of act-order weights."""

from ... import packing
from ...base.dtypes import HALVES, INT32
from ...base.limits import ceil_div
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...runtime import device
from ...runtime.compile import Kernel, cuda_kernel
from ...runtime.launch import address, launch
from ...runtime.sources import struct
from ..strides import unit_stride
from . import segments

_MAX_WARPS = 32
_LEAST_PART = 4
"""The segments of a part: one for each of an SM's schedulers."""


def reorder_kernel(staged: bool, aligned: bool) -> Kernel:
    return cuda_kernel("rowwise/reorder.cu", "reorder", staged=staged, aligned=aligned)


def reorder(
    a: Array,
    order: Array,
    groups: Groups | None = None,
    *,
    slots: Array | None = None,
    k: int = 1,
    out: Array,
) -> Array:
    """Fill `out[r, j]` with `a[r, order[e, j]]` for each live row `r` of expert `e`.

    Args:
        a: `[T, K]`, in BF16 or FP16.
        order: `int32 [E, K]`, or `[K]` for all rows alike.
        groups: Each expert's rows of `out`. By default they are E equal runs.
        slots: `int32 [R]`. Row `r` then comes from row `slots[r] // k`, or is dead if that is -1.
        k: The slots of a token.
        out: `[R, K]` in the type of `a`. There may be gaps between its rows.
    """
    rows, columns = out.shape
    experts = len(order) if order.ndim == 2 else 1
    if a.dtype not in HALVES or out.dtype != a.dtype or order.dtype != INT32:
        raise TypeError(
            f"reorder: a, order and out are {a.dtype}, {order.dtype} and {out.dtype}; a and out "
            "must both be bfloat16 or float16, and order int32"
        )
    if not out.size or not a.size:
        return out
    if groups is None and rows % experts:
        raise ValueError(f"reorder: {rows} rows are not {experts} equal runs; pass groups")

    held = [unit_stride(a), unit_stride(order)]  # copies among these must outlive the launch
    slots = None if slots is None else packing.contiguous(slots)
    order_stride = held[1].strides[0] if experts > 1 else 0

    # Few rows are shared out in parts, since one SM's shared memory would be the limit.
    row_segments = ceil_div(columns, segments.SEGMENT_COLUMNS)
    wanted_parts = max(device.multiprocessors(device.current()) // rows, 1)
    part_segments = min(max(ceil_div(row_segments, wanted_parts), _LEAST_PART), _MAX_WARPS)
    parts = ceil_div(row_segments, part_segments)
    staged = row_segments <= _MAX_WARPS

    params = struct("ReorderParams")(
        a=segments.matrices(held[0]),
        order=struct("Matrices")(address(held[1]), order_stride, 0, order.itemsize),
        out=segments.matrices(out),
        slots=address(slots),
        k=segments.divisor(k),
        parts=segments.divisor(parts),
        expert_rows=segments.divisor(rows // experts),
        columns=columns,
        part_segments=part_segments,
        groups=segments.row_groups(groups, held),
    )
    kernel = reorder_kernel(
        staged, segments.is_aligned(columns, params.a, params.order, params.out)
    )
    warps = row_segments if staged else part_segments
    shared = staged * row_segments * segments.SEGMENT_COLUMNS * a.itemsize
    launch(kernel, segments.countable(rows * parts, out.shape), 32 * warps, params, shared=shared)
    return out
