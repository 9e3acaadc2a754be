"""`quantize` and `activate` into the caller's buffers, whose matrices may be masked."""

import math
from typing import Any

from ... import SWIGLU, Groups, QArray, activate, quantize
from ...base.dtypes import INDICES, INT32, UINT8
from ...formats import Format, scale_dtype, scale_shape
from ...layouts import checks
from ..core.dlpack import Array, namespace
from .arguments import filling, store


def result_shape(name: str, x: Any, multiple: int, gated: bool) -> tuple[int, ...]:
    """Check for floats `[..., K]`, or `[..., 2K]` if gated. Returns `[..., K]`."""
    step = multiple * (1 + gated)
    if not checks.array(name, x).ndim or x.shape[-1] % step:
        raise ValueError(
            f"{name} is {list(x.shape)}, but its last axis must be a multiple of {step}"
        )
    return *x.shape[:-1], x.shape[-1] // (1 + gated)


def check_mask(name: str, mask: Any, input_name: str, x: Array) -> None:
    """Check for the number of live rows in each matrix of `x`."""
    checks.shape(f"with {name}, {input_name}", x, E=None, M=None, K=None)
    checks.array(name, mask, INDICES, E=len(x))


def masked_groups(mask: Array, rows: int) -> Groups:
    """The first `mask[e]` rows of each of the matrices, which have `rows` each."""
    starts = namespace(mask).arange(len(mask), dtype=INT32) * rows
    return Groups(starts, mask.clip(0, rows).astype(INT32))


def live_rows(mask: Array, rows: int) -> Array:
    """Whether each row is live: `[E, rows, 1]`."""
    return namespace(mask).arange(rows)[:, None] < mask[:, None, None]


def quantize_into(
    codes: Array,
    x: Array,
    format: Format,
    *,
    gated: bool = False,
    mask: Array | None = None,
    scale: Array | None = None,
) -> Array:
    """Fill `codes`, `[..., K]`, and return the scales of all its rows as one matrix.

    Args:
        x: `[..., K]`. If gated it is `[..., 2K]`, and `silu(gate) * up` is quantized.
        mask: The live rows of each matrix of `x`. Others have no codes written, and no valid scale.
        scale: A static scale, which broadcasts to the result.
    """
    shape = rows, width = math.prod(codes.shape[:-1]), codes.shape[-1]
    groups = None if mask is None else masked_groups(mask, x.shape[-2])
    x = x.reshape(rows, x.shape[-1])
    scales = namespace(x).empty(scale_shape(format, shape), scale_dtype(format))
    with filling(codes.view(UINT8)) as data:
        out = QArray(data.reshape(shape), scales, format)
        if gated:
            gate, up = x[:, :width], x[:, width:]
            activate(gate, up, SWIGLU, groups=groups, format=format, scale=scale, out=out)
        else:
            quantize(x, format, scale=scale, groups=groups, out=out)
    return scales


def store_scales(out: Array, scales: Array, mask: Array | None) -> None:
    """Copy `scales` to the live rows of `out`, which has as many elements and any strides."""
    scales = scales.reshape(out.shape)
    if mask is not None:
        scales = namespace(out).where(live_rows(mask, out.shape[-2]), scales, out)
    store(out, scales)
