"""Putting the columns of tokens in the order of act-order weights."""

from ...base.limits import ceil_div
from ...groups import Groups
from ...interop.core.dlpack import Array
from ...runtime import device
from ...runtime.builder import launch
from ...runtime.compile import cuda_kernel
from ...runtime.sources import struct
from . import strips
from .copy import contiguous, row_groups, unit_stride

_MAX_WARPS = 32
_LEAST_PART = 4
"""The strips of a part: one for each of an SM's schedulers."""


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
    if not out.size or not a.size:
        return out
    a, order, slots = unit_stride(a), unit_stride(order), contiguous(slots)
    order_stride = order.strides[0] if experts > 1 else 0

    # Few rows are shared out in parts, since one SM's shared memory would be the limit.
    row_strips = ceil_div(columns, strips.STRIP_COLUMNS)
    wanted_parts = max(device.multiprocessors(device.current()) // rows, 1)
    part_strips = min(max(ceil_div(row_strips, wanted_parts), _LEAST_PART), _MAX_WARPS)
    parts = ceil_div(row_strips, part_strips)
    staged = row_strips <= _MAX_WARPS

    params = struct("ReorderParams")(
        a=strips.matrices(a),
        order=struct("Matrices")(order, order_stride, 0, order.itemsize),
        out=strips.matrices(out),
        slots=slots,
        k=strips.divisor(k),
        parts=strips.divisor(parts),
        expert_rows=strips.divisor(rows // experts),
        columns=columns,
        part_strips=part_strips,
        groups=row_groups(groups),
    )
    aligned = strips.is_aligned(columns, params.a, params.order, params.out)
    kernel = cuda_kernel("rowwise/reorder.cu", staged=staged, aligned=aligned)
    warps = row_strips if staged else part_strips
    shared = staged * row_strips * strips.STRIP_COLUMNS * a.itemsize
    launch(kernel, strips.countable(rows * parts, out.shape), 32 * warps, params, shared=shared)
    return out
