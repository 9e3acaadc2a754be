"""The steps around a layer's GEMMs as problems of their own, in the masked layout."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from benchmarks import formats
from benchmarks.formats import Quantized
from benchmarks.problems import (
    Output,
    empty,
    local_ids,
    randn,
    random_input,
    random_logits,
    relative_error,
)
from benchmarks.router import Router

FORMAT = "fp8_group"
BYTES_A_VALUE = 1 + 4 / 128  # in that format


@dataclass(frozen=True, eq=False)
class Step:
    """A rank's routing, where local expert `e` has the `capacity` rows from `e * capacity` on."""

    tokens: int
    router: Router
    local: range
    hidden: int
    inner: int

    @property
    def capacity(self) -> int:
        """Room for every token, rounded up as SGLang does."""
        return (self.tokens // 256 + 1) * 256

    @cached_property
    def routing(self) -> tuple[Tensor, Tensor]:
        """[T, top_k] weights, and global expert ids in int32."""
        torch.manual_seed(self.tokens)
        weights, ids, _ = self.router.route(*random_logits(self.tokens, self.router, self.local))
        return weights.contiguous(), ids.int().contiguous()

    @cached_property
    def rows(self) -> Tensor:
        """[T, top_k]: each slot's row under a stable sort, or -1 for another rank's."""
        experts = local_ids(self.routing[1], self.local).flatten().long()
        members = torch.nn.functional.one_hot(experts + 1, len(self.local) + 1)
        rank = (members.cumsum(0) * members).sum(1) - 1
        return (experts * self.capacity + rank).where(experts >= 0, -1).int().view(self.tokens, -1)

    @cached_property
    def live(self) -> Tensor:
        """The rows in use, in slot order."""
        return self.rows[self.rows >= 0].long()

    @cached_property
    def counts(self) -> Tensor:
        return (self.live // self.capacity).bincount(minlength=len(self.local)).int()

    def _random_rows(self, columns: int) -> Tensor:
        """BF16 rows: normal where they are in use, and NaN elsewhere."""
        rows = empty(len(self.local) * self.capacity, columns).fill_(torch.nan)
        rows[self.live] = randn(len(self.live), columns).bfloat16()
        return rows

    def _dequantize_live(self, out: Output) -> Tensor:
        codes, scale = out
        live = Quantized(codes.view(torch.uint8)[self.live], scale[self.live])
        return formats.dequantize(live, FORMAT)

    def _work(self, moved: float) -> dict[str, int]:
        return {"local_rows": len(self.live), "bytes": int(moved), "flops": 0}


class Plan(Step):
    """From ids to each expert's count and each slot's row. An expert's rows may be in any order."""

    def error(self, out: Output) -> float:
        """The share that is wrong: of the counts, the slots' experts, or the rows in use."""
        counts, rows, want = out[0], out[1].flatten(), self.rows.flatten()
        wrong = (
            counts != self.counts,
            rows // self.capacity != want // self.capacity,
            rows.sort().values != want.sort().values,
        )
        return max(float(each.float().mean()) for each in wrong)

    def work(self) -> dict[str, int]:
        return self._work(2 * self.rows.nbytes + self.counts.nbytes)


class Dispatch(Step):
    """FP8 tokens and their scales, copied to their rows."""

    @cached_property
    def x(self) -> Quantized:
        return Quantized(*random_input(FORMAT, self.tokens, self.hidden))

    def error(self, out: Output) -> float:
        token = torch.where(self.rows >= 0)[0]
        return relative_error(self._dequantize_live(out), formats.dequantize(self.x, FORMAT)[token])

    def work(self) -> dict[str, int]:
        read = int((self.rows >= 0).any(1).sum())
        return self._work((read + len(self.live)) * self.hidden * BYTES_A_VALUE)


class Activate(Step):
    """SwiGLU of BF16 rows, gate first, rounded to FP8. The reference does not round."""

    @cached_property
    def gate_up(self) -> Tensor:
        return self._random_rows(2 * self.inner)

    def error(self, out: Output) -> float:
        gate, up = self.gate_up[self.live].float().chunk(2, -1)
        return relative_error(self._dequantize_live(out), torch.nn.functional.silu(gate) * up)

    def work(self) -> dict[str, int]:
        return self._work(len(self.live) * self.inner * (4 + BYTES_A_VALUE))


class Combine(Step):
    """Each token's weighted sum of its BF16 rows."""

    @cached_property
    def y(self) -> Tensor:
        return self._random_rows(self.hidden)

    def error(self, out: Output) -> float:
        assert isinstance(out, Tensor)
        token, slot = torch.where(self.rows >= 0)
        terms = self.y[self.live].float() * self.routing[0][token, slot, None]
        reference = terms.new_zeros(self.tokens, self.hidden).index_add_(0, token, terms)
        return relative_error(out, reference)

    def work(self) -> dict[str, int]:
        return self._work((len(self.live) + self.tokens) * self.hidden * 2)
