"""The problems that are timed: plain tensors, a float32 reference and the least work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import torch
from torch import Tensor

from benchmarks.router import Router

Format = Literal["bf16", "fp8_block", "fp8_row"]
Output = Tensor | tuple[Tensor, Tensor]
Run = Callable[[], Output]

DEVICE = "cuda"
FP8 = torch.float8_e4m3fn


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE)


def tensors(out: Output) -> tuple[Tensor, ...]:
    return out if isinstance(out, tuple) else (out,)


def relative_error(out: Tensor, reference: Tensor) -> float:
    return float((out.float() - reference).norm() / reference.norm())


def quantize_fp8(x: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    """E4M3 values and one float32 scale for each `rows` x `cols` block of a matrix."""
    blocks = x.view(x.shape[0] // rows, rows, -1, cols)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(FP8).view(x.shape), scale[:, 0, :, 0].contiguous()


def apply_scale(values: Tensor, scale: Tensor | None) -> Tensor:
    """A float32 matrix from values and block scales; the shapes give the block size."""
    if scale is None:
        return values.float()
    rows, cols = scale.shape
    blocks = values.float().view(rows, values.shape[0] // rows, cols, -1)
    return (blocks * scale.float()[:, None, :, None]).view(values.shape)


@dataclass(frozen=True, eq=False)
class Weight:
    """A stack of [N, K] matrices, one for each expert, with their scales if quantized."""

    format: Format
    data: Tensor
    scale: Tensor | None

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, k = self.data.shape
        return experts, n, k

    @property
    def expert_bytes(self) -> int:
        return self.data[0].nbytes + (0 if self.scale is None else self.scale[0].nbytes)

    def dequantize(self, expert: int) -> Tensor:
        return apply_scale(self.data[expert], None if self.scale is None else self.scale[expert])


def _random_matrix(format: Format, n: int, k: int) -> tuple[Tensor, Tensor | None]:
    w = randn(n, k) * k**-0.5
    if format == "bf16":
        return w.bfloat16(), None
    if format == "fp8_block":
        return quantize_fp8(w, 128, 128)
    return quantize_fp8(w, 1, k)


@lru_cache(maxsize=2)
def random_weight(format: Format, experts: int, n: int, k: int) -> Weight:
    """Normal weights of variance 1/K, rounded to `format`."""
    torch.manual_seed(n + 3 * k)
    data, scales = zip(*(_random_matrix(format, n, k) for _ in range(experts)), strict=True)
    return Weight(format, torch.stack(data), None if scales[0] is None else torch.stack(scales))


def random_input(format: Format, m: int, k: int) -> tuple[Tensor, Tensor | None]:
    """Normal activations: FP8 with scales beside FP8 weights, otherwise BF16."""
    torch.manual_seed(m)
    if format in ("fp8_block", "fp8_row"):
        return quantize_fp8(randn(m, k), 1, 128 if format == "fp8_block" else k)
    return randn(m, k).bfloat16(), None


@dataclass(frozen=True, eq=False)
class Moe:
    """One rank's share of a SwiGLU MoE layer, from router logits to a BF16 [T, H] output."""

    x: Tensor  # [T, H]
    x_scale: Tensor | None
    logits: Tensor  # float32 [T, router.experts]
    bias: Tensor | None
    w13: Weight  # [local experts, 2I, H], gate rows first
    w2: Weight  # [local experts, H, I]
    router: Router
    first_expert: int = 0

    @property
    def tokens(self) -> int:
        return len(self.x)

    @property
    def routes(self) -> int:
        return self.tokens * self.router.top_k

    @property
    def local_experts(self) -> int:
        return self.w2.shape[0]

    @property
    def expected_rows(self) -> int:
        """Local rows under even routing: all that a peer may know when it picks its tiles."""
        return -(-self.routes * self.local_experts // self.router.experts)

    @cached_property
    def local_ids(self) -> Tensor:
        """[T, top_k] local expert ids, -1 for another rank's."""
        ids = self.router.route(self.logits, self.bias)[1] - self.first_expert
        return ids.where((ids >= 0) & (ids < self.local_experts), -1)

    @cached_property
    def counts(self) -> list[int]:
        return (
            (self.local_ids.flatten() + 1).bincount(minlength=self.local_experts + 1)[1:].tolist()
        )

    @cached_property
    def reference(self) -> Tensor:
        weights = self.router.route(self.logits, self.bias)[0]
        x = apply_scale(self.x, self.x_scale)
        out = torch.zeros_like(x)
        for expert in (e for e, count in enumerate(self.counts) if count):
            token, slot = torch.where(self.local_ids == expert)
            gate, up = (x[token] @ self.w13.dequantize(expert).T).chunk(2, -1)
            y = (torch.nn.functional.silu(gate) * up) @ self.w2.dequantize(expert).T
            out.index_add_(0, token, y * weights[token, slot, None])
        return out

    def error(self, out: Output) -> float:
        assert isinstance(out, Tensor)
        return relative_error(out, self.reference)

    def work(self) -> dict[str, int]:
        _, hidden, inner = self.w2.shape
        active, rows = sum(count > 0 for count in self.counts), sum(self.counts)
        token_bytes = self.x[0].nbytes + (0 if self.x_scale is None else self.x_scale[0].nbytes)
        moved = active * (self.w13.expert_bytes + self.w2.expert_bytes)
        moved += int((self.local_ids >= 0).any(1).sum()) * token_bytes
        moved += self.logits.nbytes + self.tokens * hidden * 2
        return {
            "active_experts": active,
            "local_rows": rows,
            "bytes": moved,
            "flops": 6 * rows * hidden * inner,
        }


def random_moe(
    tokens: int, format: Format, router: Router, hidden: int, inner: int, local: range | None = None
) -> Moe:
    """Normal logits, redrawn until no token is near a tie and the rank has its share, +-2%."""
    local = local or range(router.experts)
    w13 = random_weight(format, len(local), 2 * inner, hidden)
    w2 = random_weight(format, len(local), hidden, inner)
    x, x_scale = random_input(format, tokens, hidden)
    while True:
        bias = 0.01 * randn(router.experts) if router.groups > 1 else None
        logits = randn(tokens, router.experts)
        while (tied := router.route(logits, bias)[2] < 1e-5).any():
            logits[tied] = randn(int(tied.sum()), router.experts)
        moe = Moe(x, x_scale, logits, bias, w13, w2, router, local.start)
        if abs(sum(moe.counts) - moe.expected_rows) <= 0.02 * moe.expected_rows:
            return moe


@dataclass(frozen=True, eq=False)
class Gemm:
    """x @ w.T with a BF16 output; `w` is a stack of one."""

    x: Tensor
    x_scale: Tensor | None
    w: Weight

    @cached_property
    def reference(self) -> Tensor:
        return apply_scale(self.x, self.x_scale) @ self.w.dequantize(0).T

    def error(self, out: Output) -> float:
        assert isinstance(out, Tensor)
        return relative_error(out, self.reference)

    def work(self) -> dict[str, int]:
        m, (_, n, k) = len(self.x), self.w.shape
        return {"bytes": self.w.expert_bytes + self.x.nbytes + 2 * m * n, "flops": 2 * m * n * k}


def random_gemm(m: int, format: Format, n: int, k: int) -> Gemm:
    w = random_weight(format, 1, n, k)
    return Gemm(*random_input(format, m, k), w)


@dataclass(frozen=True, eq=False)
class Quantize:
    """BF16 to E4M3 with a float32 scale for each 128 values; the error is the round trip's."""

    x: Tensor

    def error(self, out: Output) -> float:
        values, scale = out
        return relative_error(apply_scale(values, scale), self.x.float())

    def work(self) -> dict[str, int]:
        return {"bytes": self.x.numel() * 3 + self.x.numel() // 128 * 4, "flops": 0}


def random_quantize(m: int, k: int) -> Quantize:
    return Quantize(random_input("bf16", m, k)[0])


Problem = Moe | Gemm | Quantize
