"""The choice of FlashInfer's tactics by size, and names for those of its CUTLASS MoE.

That knows a tactic only by its place in a list. A name starts with its tile, M x N x K. With 4-bit
floats, or if "swapped", M is rows of weights.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import product
from typing import TypeVar

from benchmarks.problems import Moe

T = TypeVar("T")

CLUSTERS = "1x1", "2x1", "1x2", "2x2"


def for_rows(p: Moe, table: Mapping[int, T]) -> T:
    """The first entry whose key is at least the rows that an expert gets on average."""
    return next(each for rows, each in table.items() if p.expected_rows <= rows * p.local_experts)


def _names(tiles: Iterable[tuple[int, ...]], *choices: Iterable[str]) -> list[str]:
    tile_names = ("x".join(map(str, tile)) for tile in tiles)
    return [" ".join(words) for words in product(tile_names, *choices)]


def _mma_sync(*tiles: tuple[int, int]) -> list[str]:
    return _names(((*tile, 64) for tile in tiles), ("2", "3", "4"), ("stages",))


def _bf16(*forms: str) -> list[str]:
    narrow = _names(product((128,), (16, 32, 64), (64,)), CLUSTERS[:2])
    wide = _names(((128, 128, 64), (128, 256, 64), (256, 128, 64)), CLUSTERS)
    wgmma = [f"{name} {form}".strip() for form in forms for name in narrow + wide]
    return wgmma + _mma_sync((32, 128), (64, 128), (128, 128))


BF16_UP = _bf16("", "swapped")
BF16_DOWN = _bf16("", "fused", "swapped", "swapped fused")  # a fused one adds to the output itself
INT4 = [*_mma_sync((16, 128), (16, 256), (32, 128), (64, 128), (128, 128)), "16x128x64 FMA"]
MXFP4 = _names(
    [
        *product((64, 128), (16, 32, 64, 128), (128, 256, 512)),
        *product((128,), (256,), (128, 256)),
        *product((256,), (128,), (128, 256)),
        (256, 256, 128),
    ],
    CLUSTERS,
)
MXFP4_BY_FP8 = MXFP4 + _names(product((128,), (8, 16, 32, 40, 64), (128,)), ("prefill", "rolling"))
