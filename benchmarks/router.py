"""A model's routing rule. It uses tensor methods only, so a suite can name it without torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Router:
    """Top-k softmax or, with `groups` > 1, DeepSeek-V3's grouped sigmoid; both renormalized."""

    experts: int
    top_k: int
    groups: int = 1
    keep_groups: int = 1
    scale: float = 1.0

    def even_share(self, tokens: int, local_experts: int) -> int:
        """The rows that these experts get if all get the same."""
        return -(-tokens * self.top_k * local_experts // self.experts)

    def route(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Weights, expert ids, and each token's distance from a tie."""
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        choice = scores if bias is None else scores + bias
        margin = choice.new_ones(len(choice))
        if self.groups > 1:
            grouped = choice.view(len(logits), self.groups, -1)
            group_score = grouped.topk(2).values.sum(-1)
            best = group_score.topk(self.keep_groups + 1).values
            margin = best[:, -2] - best[:, -1]
            dropped = group_score < best[:, -2:-1]
            choice = grouped.masked_fill(dropped[..., None], -math.inf).flatten(1)
        best, ids = choice.topk(self.top_k + 1)
        weights = scores.gather(1, ids[:, :-1])
        weights = weights / weights.sum(-1, keepdim=True) * self.scale
        return weights, ids[:, :-1], margin.minimum(best[:, -2] - best[:, -1])
