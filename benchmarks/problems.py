"""The problems that are timed: plain tensors, a float32 reference and the least work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, wraps
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from benchmarks import formats, skews
from benchmarks.formats import FORMATS, Quantized
from benchmarks.router import Router

Output = Tensor | tuple[Tensor, ...]
Run = Callable[[], Output]
T = TypeVar("T")

DEVICE = "cuda"

# What calibration would find as the largest input of each GEMM of a layer, rounded up.
INPUT_PEAK, HIDDEN_PEAK = 8.0, 32.0

DRAW_VALUES = 1 << 25  # drawn at once: an expert at a time would leave the GPU waiting for Python


class Problem(Protocol):
    """If a run of it is several calls, it has their number as `calls`, and a time is of one."""

    def error(self, out: Output) -> float:
        """How far an output is from the right one."""

    def work(self) -> dict[str, int]:
        """The least `bytes` and `flops` that it takes, and any counts that describe it."""


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE)


def tensors(out: Output) -> tuple[Tensor, ...]:
    return out if isinstance(out, tuple) else (out,)


def relative_error(out: Tensor, reference: Tensor) -> float:
    return float((out.float() - reference).norm() / reference.norm())


@dataclass(frozen=True, eq=False)
class Weight:
    """A stack of [N, K] matrices, one for each expert, with the fields of `Quantized`."""

    format: str  # "bf16", or one of `FORMATS`
    data: Tensor
    scale: Tensor | None
    outer_scale: Tensor | None
    zero: Tensor | None
    group_index: Tensor | None
    derived: dict[Hashable, Any] = field(default_factory=dict)  # see `per_weight`

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, n, k = self.data.shape
        return experts, n, k * (2 if self.data.dtype == torch.uint8 else 1)

    @property
    def expert_bytes(self) -> int:
        return sum(part.nbytes for part in self._matrix(0) if part is not None)

    def dequantize(self, expert: int) -> Tensor:
        return formats.dequantize(self._matrix(expert), self.format)

    def copy(self) -> Weight:
        stacks = (getattr(self, name) for name in Quantized._fields)
        return Weight(self.format, *(None if stack is None else stack.clone() for stack in stacks))

    def _matrix(self, expert: int) -> Quantized:
        stacks = (getattr(self, name) for name in Quantized._fields)
        return Quantized._make(None if stack is None else stack[expert] for stack in stacks)


def per_weight(function: Callable[..., T]) -> Callable[..., T]:
    """Cache `function(weight, *args)` in the weight, so that a repacked copy is freed with it."""

    @wraps(function)
    def cached(w: Weight, *args: Hashable) -> T:
        if (key := (function, *args)) not in w.derived:
            w.derived[key] = function(w, *args)
        return w.derived[key]

    return cached


@lru_cache(maxsize=2)
def random_weight(format: str, experts: int, n: int, k: int, **options: bool) -> Weight:
    """The same in every process."""
    torch.manual_seed(n + 3 * k)
    return draw_weight(format, experts, n, k, **options)


def draw_weight(
    format: str, experts: int, n: int, k: int, zeros: bool = False, act_order: bool = False
) -> Weight:
    """Normal weights of variance 1/K, rounded to `format`."""

    def stack(count: int) -> list[Tensor | None]:
        w = randn(count * n, k).mul_(k**-0.5)
        q = Quantized(w.bfloat16()) if format == "bf16" else formats.quantize(w, format, zeros)
        q = formats.shuffle_columns(q) if act_order else q
        return [None if part is None else part.view(count, -1, *part.shape[1:]) for part in q]

    # Experts can be quantized as one tall matrix, unless each has a scale or an order of its own.
    one_by_one = act_order or (format != "bf16" and FORMATS[format].passes == 2)
    step = 1 if one_by_one else max(1, DRAW_VALUES // (n * k))
    parts = zip(*(stack(min(step, experts - i)) for i in range(0, experts, step)), strict=True)
    return Weight(format, *(None if part[0] is None else torch.cat(part) for part in parts))


def random_input(format: str | None, m: int, k: int) -> tuple[Tensor, Tensor | None]:
    """Normal activations: codes and scales in `format`, or BF16."""
    torch.manual_seed(m)
    x = randn(m, k)
    q = Quantized(x.bfloat16()) if format is None else formats.quantize(x, format)
    return q.data, q.scale


def local_ids(ids: Tensor, local: range) -> Tensor:
    """Global expert ids as a rank sees them: -1 for another rank's."""
    return (ids - local.start).where((ids >= local.start) & (ids < local.stop), -1)


def random_logits(
    tokens: int, router: Router, local: range, skew: str | None = None
) -> tuple[Tensor, Tensor | None]:
    """Logits and bias, redrawn until no token is near a tie and the rank has its share, +-2%.

    The logits are normal, unless `skew` names a function of `skews`.
    """

    def draw(count: int) -> Tensor:
        logits = randn(count, router.experts)
        return logits if skew is None else getattr(skews, skew)(logits, local, router.top_k)

    share = router.even_share(tokens, len(local))
    spread = 0.01 if skew is None else 0  # a bias would move the loads that a skew sets
    while True:
        bias = spread * randn(router.experts) if router.groups > 1 else None
        logits = draw(tokens)
        while (tied := router.route(logits, bias)[2] < 1e-5).any():
            logits[tied] = draw(int(tied.sum()))
        rows = int((local_ids(router.route(logits, bias)[1], local) >= 0).sum())
        if abs(rows - share) <= 0.02 * share:
            return logits, bias


@dataclass(frozen=True, eq=False)
class Moe:
    """One rank's share of a SwiGLU MoE layer, from router logits to a BF16 [T, H] output."""

    x: Tensor  # [T, H]
    x_scale: Tensor | None  # None unless `x` is in `act_format` already
    logits: Tensor  # float32 [T, router.experts]
    bias: Tensor | None
    w13: Weight  # [local experts, 2I, H], gate rows first
    w2: Weight  # [local experts, H, I]
    router: Router
    first_expert: int
    act_format: str | None  # what each GEMM's input is rounded to; the reference leaves it
    chosen: tuple[Tensor, Tensor] | None = None  # weights and ids, if a peer has routed already

    def static_scale(self, peak: float) -> float | None:
        """A GEMM's input scale, where checkpoints fix it: per-tensor FP8's, or NVFP4's outer."""
        largest = {"fp8_tensor": 448, "nvfp4": 448 * 6}
        return peak / largest[self.act_format] if self.act_format in largest else None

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
        return self.router.even_share(self.tokens, self.local_experts)

    @cached_property
    def local_ids(self) -> Tensor:
        """[T, top_k] local expert ids, -1 for another rank's."""
        local = range(self.first_expert, self.first_expert + self.local_experts)
        return local_ids(self.router.route(self.logits, self.bias)[1], local)

    @cached_property
    def counts(self) -> list[int]:
        return (
            (self.local_ids.flatten() + 1).bincount(minlength=self.local_experts + 1)[1:].tolist()
        )

    @cached_property
    def reference(self) -> Tensor:
        weights = self.router.route(self.logits, self.bias)[0].view(-1, 1)
        x = formats.dequantize(Quantized(self.x, self.x_scale), self.act_format)
        out = torch.zeros_like(x)
        remote = self.routes - sum(self.counts)  # their id, -1, sorts first
        by_expert = self.local_ids.flatten().argsort()[remote:].split(self.counts)
        for expert in (e for e, count in enumerate(self.counts) if count):
            token = by_expert[expert] // self.router.top_k
            gate, up = (x[token] @ self.w13.dequantize(expert).T).chunk(2, -1)
            y = (torch.nn.functional.silu(gate) * up) @ self.w2.dequantize(expert).T
            out.index_add_(0, token, y * weights[by_expert[expert]])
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
    tokens: int,
    format: str,
    router: Router,
    hidden: int,
    inner: int,
    local: range | None = None,
    act_format: str | None = None,
    quantized_input: bool = False,
    skew: str | None = None,
    local_by_tokens: Mapping[int, range] | None = None,
    **weight_options: bool,
) -> Moe:
    """The rank holds the experts `local`, by default all, unless `local_by_tokens` has others."""
    local = (local_by_tokens or {}).get(tokens) or local or range(router.experts)
    w13 = random_weight(format, len(local), 2 * inner, hidden, **weight_options)
    w2 = random_weight(format, len(local), hidden, inner, **weight_options)
    x, x_scale = random_input(act_format if quantized_input else None, tokens, hidden)
    logits, bias = random_logits(tokens, router, local, skew)
    return Moe(x, x_scale, logits, bias, w13, w2, router, local.start, act_format)


@dataclass(frozen=True, eq=False)
class Gemm:
    """x @ w.T with a BF16 output; `w` is a stack of one."""

    x: Tensor
    x_scale: Tensor | None
    w: Weight
    act_format: str | None  # that of `x`

    @cached_property
    def reference(self) -> Tensor:
        x = formats.dequantize(Quantized(self.x, self.x_scale), self.act_format)
        return x @ self.w.dequantize(0).T

    def error(self, out: Output) -> float:
        assert isinstance(out, Tensor)
        return relative_error(out, self.reference)

    def work(self) -> dict[str, int]:
        m, (_, n, k) = len(self.x), self.w.shape
        return {"bytes": self.w.expert_bytes + self.x.nbytes + 2 * m * n, "flops": 2 * m * n * k}


def random_gemm(m: int, format: str, n: int, k: int, act_format: str | None = None) -> Gemm:
    w = random_weight(format, 1, n, k)
    return Gemm(*random_input(act_format, m, k), w, act_format)


@dataclass(frozen=True, eq=False)
class Quantize:
    """BF16 to the first fields of `Quantized`, with dynamic scales. The error is a round trip's."""

    x: Tensor
    format: str

    def error(self, out: Output) -> float:
        return relative_error(formats.dequantize(Quantized(*out), self.format), self.x.float())

    def work(self) -> dict[str, int]:
        format, count = FORMATS[self.format], self.x.numel()
        rows, columns = format.block_shape(*self.x.shape)
        scale_bytes = 1 if format.scale.itemsize == 1 else 4  # float scales come out in float32
        written = count * format.bits // 8 + count // (rows * columns) * scale_bytes
        return {"bytes": format.passes * self.x.nbytes + written, "flops": 0}


def random_quantize(m: int, format: str, k: int) -> Quantize:
    return Quantize(random_input(None, m, k)[0], format)
