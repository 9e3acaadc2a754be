"""`combine`, with the further terms that end a layer."""

from ..base.dtypes import FP32, INT32
from ..base.limits import ALIGNMENT, ceil_div, round_up
from ..interop.core.dlpack import Array
from ..qarray import Operand
from ..reference.combine import Addend
from ..runtime.builder import launch
from ..runtime.compile import cuda_kernel
from ..runtime.sources import struct
from .rowwise.copy import contiguous, unit_stride
from .rowwise.strips import alignment, row_stride

_WARPS = 4
_NARROW_COLUMNS = 256

_WIDE_ELEMENTS = 2**21
"""Results of this size take wide strips: narrow ones would fill an H100 twice over."""


def strip_shape(elements: int, k: int, itemsize: int) -> tuple[int, int]:
    """The vectors that a lane takes of each row, and the rows that it loads at once."""
    if elements >= _WIDE_ELEMENTS:
        return 8 // itemsize, 2
    return 1, min(max(round_up(k, 4), 4), 32 // itemsize)


def combine(
    y: Array,
    rows: Array | None,
    weights: Array | None,
    out: Array,
    addend: Addend | None = None,
    identity: tuple[Operand, Array, Array, range] | None = None,
    early: bool = False,
) -> Array:
    """See `cumoe.reference.combine`.

    If `early`, `rows`, `weights` and the addend's weights are complete before the previous kernel
    lets this one start. They must then be contiguous already.
    """
    if not out.size:
        return out
    tokens, columns = out.shape
    x, ids, identity_weights, id_range = identity or (None, None, None, range(0))
    added, added_weights = addend or (None, None)
    y, added, x = map(unit_stride, (y, added, x))
    rows, ids, weights, identity_weights = map(contiguous, (rows, ids, weights, identity_weights))
    given = identity_weights if weights is None else weights
    k = len(y) // tokens if rows is None else rows.shape[1]
    vectors, in_flight = strip_shape(out.size, k, y.itemsize)
    kernel = cuda_kernel(
        "permute/combine.cu",
        y=y.dtype,
        out=out.dtype,
        weight=FP32 if given is None else given.dtype,
        addend=(y if added is None else added).dtype,
        x=(y if x is None else x).dtype,
        id=INT32 if ids is None else ids.dtype,
        has_addend=added is not None,
        has_identity=identity is not None,
        vectors=vectors,
        in_flight=in_flight,
        aligned=columns % 8 == 0 and alignment(y, out, added, x) == ALIGNMENT,
    )
    strips = ceil_div(columns, _NARROW_COLUMNS * vectors)
    params = struct("CombineParams")(
        y=y,
        rows=rows,
        weights=weights,
        out=out,
        addend=added,
        addend_weights=added_weights,
        x=x,
        ids=ids,
        identity_weights=identity_weights,
        y_stride=row_stride(y),
        addend_stride=row_stride(added),
        x_stride=row_stride(x),
        identity_start=id_range.start,
        identity_stop=id_range.stop,
        identity_k=0 if ids is None else ids.shape[1],
        tokens=tokens,
        k=k,
        columns=columns,
        y_rows=len(y),
        strips=strips,
        early=early,
    )
    launch(kernel, ceil_div(tokens * strips, _WARPS), 32 * _WARPS, params)
    return out
