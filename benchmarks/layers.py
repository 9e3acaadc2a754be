"""Whole layers as problems: from hidden states to output, with the router's GEMM and shared expert.

A run is several calls, each on other tokens, so the timer's own cost and a warm L2 drop out.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.problems import (
    Moe,
    Output,
    Run,
    Weight,
    draw_weight,
    per_weight,
    randn,
    random_weight,
    relative_error,
)
from benchmarks.router import Router

TIE = 2e-5  # scores closer than this might swap, when a GEMM sums in another order


class Shared(NamedTuple):
    """The expert that every token goes through. Its weights are stacks of one."""

    w13: Weight
    w2: Weight
    act_format: str | None
    gate: Tensor | None  # [1, H]


@dataclass(frozen=True, eq=False)
class Layer:
    """A run calls the layer on each of `inputs`, and returns the last output."""

    inputs: tuple[Tensor, ...]  # BF16 [T, H]
    router_weight: Tensor  # BF16 [E, H]
    routed: Moe  # the routed experts, with the last input and its logits
    shared: Shared | None

    @property
    def calls(self) -> int:
        return len(self.inputs)

    def run(self, call: Callable[[Tensor], Tensor]) -> Run:
        """The run of a layer that `call` computes."""

        def run() -> Tensor:
            for x in self.inputs[:-1]:
                call(x)
            return call(self.inputs[-1])

        return run

    @cached_property
    def reference(self) -> Tensor:
        if (shared := self.shared) is None:
            return self.routed.reference
        x = self.inputs[-1].float()
        gate, up = (x @ shared.w13.dequantize(0).T).chunk(2, -1)
        y = (torch.nn.functional.silu(gate) * up) @ shared.w2.dequantize(0).T
        weight = 1 if shared.gate is None else (x @ shared.gate.float().T).sigmoid()
        return self.routed.reference + weight * y

    def error(self, out: Output) -> float:
        assert isinstance(out, Tensor)
        return relative_error(out, self.reference)

    def work(self) -> dict[str, int]:
        """Of the mean call, and the shared expert's part of that.

        `bf16_flops` are in 16 bits whatever the routed experts' rate.
        """
        routed, shared, weight = self.routed, self.shared, self.router_weight.float()
        ids = (routed.router.route(x.float() @ weight.T, routed.bias)[1] for x in self.inputs)
        active = statistics.mean(len(each.unique()) for each in ids)
        _, hidden, inner = routed.w2.shape
        moved = active * (routed.w13.expert_bytes + routed.w2.expert_bytes)
        moved += self.router_weight.nbytes + 2 * routed.x.nbytes
        work = {
            "active_experts": round(active),
            "bytes": round(moved),
            "flops": 6 * routed.routes * hidden * inner,
            "bf16_flops": 2 * routed.tokens * weight.numel(),
        }
        if shared is not None:
            key = "flops" if shared.act_format else "bf16_flops"
            own = {
                "bytes": shared.w13.expert_bytes + shared.w2.expert_bytes,
                key: 6 * routed.tokens * hidden * shared.w2.shape[2],
            }
            for name, amount in own.items():
                work |= {name: work[name] + amount, f"shared_{name}": amount}
        return work


@per_weight
def _other_weights(
    w2: Weight, sigmoid: bool, shared_format: str | None, act_format: str | None, gated: bool
) -> tuple[Tensor, Tensor | None, Shared | None]:
    """The router's weight and bias, and the shared expert, that go with these routed experts."""
    experts, hidden, inner = w2.shape
    torch.manual_seed(0)
    weight, gate = (randn(rows, hidden).mul_(hidden**-0.5).bfloat16() for rows in (experts, 1))
    bias = randn(experts) / 500 if sigmoid else None
    if shared_format is None:
        return weight, bias, None
    shared = Shared(
        draw_weight(shared_format, 1, 2 * inner, hidden),
        draw_weight(shared_format, 1, hidden, inner),
        None if shared_format == "bf16" else act_format,
        gate if gated else None,
    )
    return weight, bias, shared


def _random_tokens(count: int, router: Router, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Normal, and redrawn until none is near a tie."""
    x, weight = randn(count, weight.shape[1]).bfloat16(), weight.float()
    unchecked = torch.arange(count, device=x.device)
    while len(unchecked := unchecked[router.route(x[unchecked].float() @ weight.T, bias)[2] < TIE]):
        x[unchecked] = randn(len(unchecked), x.shape[1]).bfloat16()
    return x


def random_layer(
    tokens: int,
    format: str,
    act_format: str | None,
    router: Router,
    hidden: int,
    inner: int,
    sigmoid: bool,
    shared_format: str | None,
    gated: bool,
    calls: int | None = None,
) -> Layer:
    """By default there are as many calls as it takes to leave the first one's weights out of L2."""
    w13 = random_weight(format, router.experts, 2 * inner, hidden)
    w2 = random_weight(format, router.experts, hidden, inner)
    weight, bias, shared = _other_weights(w2, sigmoid, shared_format, act_format, gated)
    calls = calls or (16 if tokens <= 32 else 3)
    torch.manual_seed(tokens)
    inputs = _random_tokens(calls * tokens, router, weight, bias).split(tokens)
    logits = inputs[-1].float() @ weight.float().T
    routed = Moe(inputs[-1], None, logits, bias, w13, w2, router, 0, act_format)
    return Layer(inputs, weight, routed, shared)


@dataclass(frozen=True, eq=False)
class Stack:
    """A run gives the first tokens of `layer`, as many as it draws, to `calls` copies of it."""

    layer: Layer
    calls: int

    def error(self, out: Output) -> float:
        assert isinstance(out, Tensor)
        return relative_error(out, self.layer.reference[: len(out)])

    def work(self) -> dict[str, int]:
        return self.layer.work()

    def copy(self) -> Layer:
        """The layer, with its weights in other memory."""
        layer, routed, shared = self.layer, self.layer.routed, self.layer.shared
        return replace(
            layer,
            router_weight=layer.router_weight.clone(),
            routed=replace(routed, w13=routed.w13.copy(), w2=routed.w2.copy()),
            shared=shared and shared._replace(w13=shared.w13.copy(), w2=shared.w2.copy()),
        )


def random_stack(most_tokens: int, depth: int, **layer: Any) -> Stack:
    return Stack(random_layer(most_tokens, calls=1, **layer), depth)
