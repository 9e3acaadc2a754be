"""The order in which the GEMM reads 4-bit codes.

Codes `[..., N, K]` become bytes `[..., ceil(N / 8), ceil(K / 32), 128]`, padded with zeros. A tile
of 8 rows by 32 columns is what one `ldmatrix` hands out, and a band of 8 rows lies in one piece.
Word `t` of a row in a tile has what thread `t` of four gives the tensor core: the pairs of columns
`t`, `t + 8`, `t + 4` and `t + 12`. Their even columns are in its low half, and their odd ones in
its high half, so that one mask picks out a pair.

The `state_dict` of a torch module holds codes in this order, so a change to it needs a migration.
"""

import math

from ..base.dtypes import UINT8
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array, namespace

TILE_ROWS, TILE_COLUMNS, TILE_BYTES = 8, 32, 128

_BATCH_BYTES = 2**26
"""Matrices are converted about this much at a time, to keep the temporaries small."""


def tiled_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    *leading, rows, columns = shape
    return *leading, ceil_div(rows, TILE_ROWS), ceil_div(columns, TILE_COLUMNS), TILE_BYTES


def tile(data: Array) -> Array:
    """From `[..., N, K / 2]`, with the even column in the low nibble."""
    xp, (*leading, rows, width) = namespace(data), data.shape
    *_, bands, tiles, _ = shape = tiled_shape((*leading, rows, 2 * width))
    tiled = xp.empty(shape, UINT8)
    for batch in _batches(shape):
        padded = part = data[batch]
        if (rows, width) != (bands * TILE_ROWS, tiles * 16):
            padded = xp.zeros((*part.shape[:-2], bands * TILE_ROWS, tiles * 16), UINT8)
            padded[..., :rows, :width] = part
        pairs = padded.reshape(-1, TILE_ROWS, tiles, 4, 4).transpose(0, 2, 1, 4, 3)
        tiled[batch].reshape(pairs.shape)[...] = pairs
        _swap_nibbles(tiled[batch])
    return tiled


def untile(tiled: Array, rows: int, columns: int) -> Array:
    """The inverse of `tile`."""
    *leading, bands, tiles, _ = tiled.shape
    data = namespace(tiled).empty((*leading, rows, columns // 2), UINT8)
    for batch in _batches(tiled.shape):
        _swap_nibbles(part := tiled[batch].copy(order="C"))
        pairs = part.reshape(-1, tiles, TILE_ROWS, 4, 4).transpose(0, 2, 1, 4, 3)
        padded = pairs.reshape(*part.shape[:-3], bands * TILE_ROWS, tiles * 16)
        data[batch] = padded[..., :rows, : columns // 2]
    return data


def _batches(shape: tuple[int, ...]) -> list[slice]:
    if not math.prod(shape):
        return []
    if len(shape) == 3:
        return [slice(None)]
    count = max(_BATCH_BYTES // math.prod(shape[1:]), 1)
    return [slice(first, first + count) for first in range(0, shape[0], count)]


def _swap_nibbles(tiled: Array) -> None:
    """In each word, the high nibbles of bytes 0 and 1 change places with the low of 2 and 3."""
    words = tiled.view("uint32")
    changes = (words >> 4 ^ words >> 16) & 0x0F0F
    words ^= changes * 0x10010
