"""The layouts in which other GEMMs read scales."""

from typing import Any

import numpy as np

from ..base.dtypes import E4M3, E8M0, FLOATS, FP32, INT32, UINT8
from ..base.limits import ALIGNMENT, ceil_div, round_up
from ..interop.core.dlpack import Array
from ..packing.rows import contiguous
from . import checks
from .checks import named_verb
from .fields import WORDS, as_bytes, pad, rearrange

__all__ = [
    "from_packed_ue8m0",
    "from_swizzled",
    "from_tma_aligned",
    "to_packed_ue8m0",
    "to_swizzled",
    "to_tma_aligned",
]

_BYTES = (UINT8, E4M3, E8M0)
_TMA_TYPES = (*FLOATS, *WORDS, UINT8)


@named_verb
def to_tma_aligned(scale: Array) -> Array:
    """A copy of `scale`, `[..., M, C]`, stored by column, each padded with zeros to 16 bytes."""
    rows, columns = _check("scale", scale, _TMA_TYPES)
    stored = pad(scale.mT, columns, round_up(rows, ALIGNMENT // scale.itemsize))
    return stored.mT[..., :rows, :]


@named_verb
def from_tma_aligned(scale: Array) -> Array:
    """`scale`, `[..., M, C]`, stored by row. A `QArray` takes its scales with any strides."""
    _check("scale", scale, _TMA_TYPES)
    return contiguous(scale)


@named_verb
def to_packed_ue8m0(scale: Array) -> Array:
    """E8M0 scales, `[..., M, C]`, four to a word and TMA-aligned: `int32 [..., M, ceil(C / 4)]`.

    `scale` holds exponent bytes, or floats that are powers of two. Checking floats waits for a GPU.
    """
    rows, columns = _check("scale", scale, (UINT8, E8M0, *FLOATS))
    if scale.dtype in FLOATS:
        bits = contiguous(scale, FP32).view(np.uint32)
        if ((bits & 0x807FFFFF) != 0).any():
            raise ValueError(
                "scale holds values that are not powers of two, and rounding them "
                "would change what the codes mean; quantize to a Format with scale='e8m0'"
            )
        scale = (bits >> 23).astype(UINT8)
    return to_tma_aligned(pad(scale.view(UINT8), rows, round_up(columns, 4)).view(INT32))


@named_verb
def from_packed_ue8m0(packed: Array, columns: int) -> Array:
    """The exponent bytes, `uint8 [..., M, columns]`, of `int32 [..., M, ceil(columns / 4)]`."""
    _, words = _check("packed", packed, WORDS)
    columns = checks.integer("columns", columns, 0)
    if ceil_div(columns, 4) != words:
        raise ValueError(
            f"packed is {list(packed.shape)}, but {columns} columns take "
            f"{ceil_div(columns, 4)} words a row"
        )
    return contiguous(as_bytes(packed)[..., :columns])


@named_verb
def to_swizzled(scale: Array) -> Array:
    """8-bit scales, `[..., R, C]`, in tiles of 128 x 4: `uint8`, padded with zeros to whole tiles.

    The result keeps the padded shape, although its rows are no longer those of `scale`.
    """
    rows, columns = _check("scale", scale, _BYTES)
    padded = pad(scale.view(UINT8), round_up(rows, 128), round_up(columns, 4))
    tiles = rearrange(padded, "r128 r32 r1, c4 c1", "r128, c4 r1 r32 c1", r32=4, r1=32, c1=4)
    return tiles.reshape(padded.shape)


@named_verb
def from_swizzled(swizzled: Array, rows: int, columns: int) -> Array:
    """The scales, `uint8 [..., rows, columns]`, that `to_swizzled` was given."""
    shape = _check("swizzled", swizzled, _BYTES)
    rows = checks.integer("rows", rows, 0)
    columns = checks.integer("columns", columns, 0)
    if shape != (padded := (round_up(rows, 128), round_up(columns, 4))):
        raise ValueError(
            f"swizzled is {list(swizzled.shape)}, but {rows} x {columns} scales are padded "
            f"to {list(padded)}"
        )
    tiles = as_bytes(swizzled).reshape(*swizzled.shape[:-2], shape[0] // 128, 128 * shape[1])
    linear = rearrange(tiles, "r128, c4 r1 r32 c1", "r128 r32 r1, c4 c1", r32=4, r1=32, c1=4)
    return contiguous(linear[..., :rows, :columns])


def _check(name: str, value: Any, dtypes: tuple[Any, ...]) -> tuple[int, int]:
    """Check for matrices, which may be empty. Returns their rows and columns."""
    if checks.array(name, value, dtypes).ndim < 2:
        raise ValueError(f"{name} is {list(value.shape)}, but must be [..., rows, columns]")
    return value.shape[-2], value.shape[-1]
