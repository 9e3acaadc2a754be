"""How the GEMM wants its weights: aligned rows, tiled nibbles, and scales by column."""

from .rows import (
    ALIGNMENT,
    aligned,
    contiguous,
    empty_aligned,
    float32,
    has_aligned_rows,
    pack_codes,
    take_columns,
    unpack_codes,
)

__all__ = [
    "ALIGNMENT",
    "aligned",
    "contiguous",
    "empty_aligned",
    "float32",
    "has_aligned_rows",
    "pack_codes",
    "take_columns",
    "unpack_codes",
]
