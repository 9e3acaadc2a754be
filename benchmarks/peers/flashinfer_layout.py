"""Weights and tokens as FlashInfer's MoE kernels take them."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.formats import pack_nibbles, unpack_nibbles
from benchmarks.problems import Weight

MULTIPLE = 128  # of H and I. Only GPT-OSS's widths are not


def up_first(w13: Weight) -> Weight:
    """With the rows of up before those of gate."""

    def swapped(t: Tensor) -> Tensor:
        return t.view(torch.uint8).roll(t.shape[1] // 2, 1).view(t.dtype)

    scale = None if w13.scale is None else swapped(w13.scale)
    return Weight(w13.format, swapped(w13.data), scale, None, None, None)


def padded_mxfp4(w: Weight, parts: int) -> tuple[Tensor, Tensor]:
    """Codes and scales as bytes, with K and each part of N padded with zeros."""
    _, n, k = w.shape

    def padded(t: Tensor, values: int) -> Tensor:
        padding = 0, -k % MULTIPLE // values, 0, -(n // parts) % MULTIPLE
        return pad(t.view(torch.uint8).unflatten(1, (parts, -1)), padding).flatten(1, 2)

    return padded(w.data, 2), padded(w.scale, 32)


def int4_by_threads(data: Tensor) -> Tensor:
    """Codes in the order of its `mma.sync` kernels, for which the wheel has no converter.

    Four rows take turns by 64 columns. Of each 32, a thread's eight are together, even ones first.
    """
    codes = unpack_nibbles(data).view(-1, 4, data.shape[-1] // 32, 2, 4, 4, 2)
    return pack_nibbles(codes.permute(0, 2, 1, 3, 5, 6, 4).flatten()).view_as(data)


def padded_tokens(x: Tensor) -> Tensor:
    """Any padded copy is kept, so that it is not timed: a server would pad the whole model."""
    return _padded_copy(x) if x.shape[1] % MULTIPLE else x


@lru_cache(maxsize=16)  # the inputs of a whole layer's run
def _padded_copy(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % MULTIPLE))
