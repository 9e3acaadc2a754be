"""`combine`, and the wider sum that ends `moe`."""

import cupy
from numpy.typing import DTypeLike

from .. import packing
from ..base.dtypes import FP32, INT32, DType
from ..base.limits import ceil_div
from ..groups import Plan
from ..interop.core.dlpack import Array
from ..runtime.compile import CudaKernel, cuda_kernel
from ..runtime.launch import address, launch
from ..runtime.sources import struct
from .strides import alignment, row_stride, unit_stride

_WARPS = 4
_NARROW_COLUMNS = 256

_WIDE_ELEMENTS = 2**21
"""Results of this size take wide spans: narrow ones would fill an H100 twice over."""


def combine(
    y: Array,
    plan: Plan,
    weights: Array,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """See `cumoe.combine`."""
    if out is None:
        out = cupy.empty((len(plan.rows), y.shape[1]), y.dtype if dtype is None else dtype)
    return combine_rows(y, packing.contiguous(plan.rows), packing.contiguous(weights, FP32), out)


def combine_rows(
    y: Array,
    rows: Array,
    weights: Array | None,
    out: Array,
    *,
    addend: Array | None = None,
    identity: tuple[Array, Array, Array, range] | None = None,
    early: bool = False,
) -> Array:
    """Fill `out[t]` with the sum of `weights[t, j] * y[rows[t, j]]`, and return `out`.

    Args:
        rows: Contiguous `int32 [T, k]`. A slot of -1 is skipped, and its weight is not used.
        weights: Contiguous `float32 [T, k]`, or None for ones.
        addend: `[T, H]`, which joins the sum with no weight.
        identity: `(x, ids, identity_weights, id_range)`. A slot whose id is in the range adds
            `identity_weights[t, j] * x[t]`. Its ids and weights are contiguous, with a `k` of
            their own.
        early: All inputs but `y` were complete before the previous kernel began.
    """
    if not out.size:
        return out
    tokens, columns = out.shape
    x, ids, identity_weights, id_range = identity or (None, None, None, range(0))
    y = unit_stride(y)
    addend = None if addend is None else unit_stride(addend)
    x = None if x is None else unit_stride(x)
    kernel = combine_kernel(
        y.dtype,
        out.dtype,
        addend=None if addend is None else addend.dtype,
        identity=None if x is None or ids is None else (x.dtype, ids.dtype),
        aligned=columns % 8 == 0 and alignment(y, out, addend, x) == packing.ALIGNMENT,
    )
    is_wide = out.size >= _WIDE_ELEMENTS
    spans = ceil_div(columns, _NARROW_COLUMNS * (_wide_vectors(y.dtype) if is_wide else 1))
    params = struct("CombineParams")(
        y=address(y),
        rows=address(rows),
        weights=address(weights),
        out=address(out),
        addend=address(addend),
        x=address(x),
        ids=address(ids),
        identity_weights=address(identity_weights),
        y_stride=row_stride(y),
        addend_stride=row_stride(addend),
        x_stride=row_stride(x),
        identity_start=id_range.start,
        identity_stop=id_range.stop,
        identity_k=0 if ids is None else ids.shape[1],
        tokens=tokens,
        k=rows.shape[1],
        columns=columns,
        y_rows=len(y),
        spans=spans,
        is_wide=is_wide,
        early=early,
    )
    launch(kernel, ceil_div(tokens * spans, _WARPS), 32 * _WARPS, params)
    return out


def combine_kernel(
    y: DType,
    out: DType,
    *,
    addend: DType | None = None,
    identity: tuple[DType, DType] | None = None,
    aligned: bool = True,
) -> CudaKernel:
    """The kernel for these types, at any number of tokens. `identity` has those of x and ids."""
    x, ids = identity or (y, INT32)
    return cuda_kernel(
        "permute/combine.cu",
        "combine",
        y=y,
        out=out,
        addend=y if addend is None else addend,
        x=x,
        id=ids,
        has_addend=addend is not None,
        has_identity=identity is not None,
        wide_vectors=_wide_vectors(y),
        aligned=aligned,
    )


def _wide_vectors(y: DType) -> int:
    """A lane of a wide span reads 64 bytes of each row, in vectors of eight elements."""
    return 8 // y.itemsize
