"""Uneven routings. Each function bends normal [T, experts] logits, within a rank's experts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# The tokens that each expert got in layer 23 of ibm-granite/granite-3.1-1b-a400m-instruct, revision
# 0da7a48b0276d500ce5922fd2b33944091fc6c09, with 8 experts a token. transformers ran the model in
# float32 on the first 1024 tokens of the GNU General Public License, version 3.
GRANITE_LOADS = (
    16, 339, 535, 71, 88, 285, 470, 953, 503, 58, 542, 50, 414, 18, 36, 78,
    834, 148, 389, 379, 109, 214, 295, 255, 229, 46, 319, 213, 21, 83, 122, 80,
)  # fmt: skip


def real(logits: Tensor, local: range, top_k: int) -> Tensor:
    """The 32 local experts share their rows as Granite's do."""
    return _with_loads(logits, local, top_k, GRANITE_LOADS)


def same_experts(logits: Tensor, local: range, top_k: int) -> Tensor:
    """Every token prefers the first `top_k` local experts."""
    return _with_loads(logits, local, top_k, [1] * top_k + [0] * (len(local) - top_k))


def one_expert(logits: Tensor, local: range, top_k: int) -> Tensor:
    """Every token has the first local expert, and its other routes go to other ranks."""
    logits = logits / 10  # so that under a grouped router, the one expert carries its group
    logits[:, local.start : local.stop] -= 1
    logits[:, local.start] = 4
    return logits


def _with_loads(logits: Tensor, local: range, top_k: int, loads: Sequence[int]) -> Tensor:
    """Each token's local logits, moved so that the largest are those of `top_k` drawn experts.

    The experts lie along a line in proportion to `loads`, and are drawn at equal steps from a
    random start. No load is longer than a step, so they differ.
    """
    device, step = logits.device, sum(loads) // top_k
    start = torch.randint(step, (len(logits), 1), device=device)
    ends = torch.tensor(loads, device=device).cumsum(0)
    drawn = torch.bucketize(start + step * torch.arange(top_k, device=device), ends, right=True)
    mine = logits[:, local.start : local.stop]
    preference = torch.rand_like(mine) + torch.zeros_like(mine).scatter_(1, drawn, 2.0)
    mine.scatter_(1, preference.argsort(1), mine.sort(1).values)
    return logits
