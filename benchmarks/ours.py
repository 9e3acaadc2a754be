"""cumoe's rows: its public API, called with torch tensors."""

from __future__ import annotations

from torch import Tensor

import cumoe
from benchmarks.problems import FP8, Gemm, Moe, Quantize, Run, Weight

# For each format of a problem: that of the weights, and that of the activations beside them.
FORMATS = {"bf16": (None, None), "fp8_block": (cumoe.FP8_BLOCK, cumoe.FP8_GROUP)}


def _wrap(data: Tensor, scale: Tensor | None, format: cumoe.Format | None) -> Tensor | cumoe.QArray:
    return data if format is None else cumoe.QArray(data, scale, format)


def _experts(gate_up: Weight, down: Weight) -> cumoe.Experts:
    weight_format, act_format = FORMATS[down.format]
    w13, w2 = (_wrap(w.data, w.scale, weight_format) for w in (gate_up, down))
    inner = down.shape[2]
    return cumoe.Experts(w13[:, :inner], w13[:, inner:], w2, act_format=act_format)


def _route(p: Moe) -> tuple[Tensor, Tensor]:
    return cumoe.route(
        p.logits,
        p.router.top_k,
        score="softmax" if p.bias is None else "sigmoid",
        bias=p.bias,
        n_groups=p.router.groups,
        top_groups=p.router.keep_groups,
        scale=p.router.scale,
    )


def moe(p: Moe) -> Run:
    """The whole layer, from logits to output."""
    _, act_format = FORMATS[p.w2.format]
    x, experts = _wrap(p.x, p.x_scale, act_format), _experts(p.w13, p.w2)

    def run() -> Tensor:
        ids, weights = _route(p)
        return cumoe.moe(x, experts, ids, weights, expert_offset=p.first_expert)

    return run


def routing(p: Moe) -> Run:
    """The router alone."""
    return lambda: _route(p)[1]


def gemm(p: Gemm) -> Run:
    weight_format, act_format = FORMATS[p.w.format]
    a = _wrap(p.x, p.x_scale, act_format)
    w = _wrap(p.w.data[0], None if p.w.scale is None else p.w.scale[0], weight_format)
    return lambda: cumoe.matmul(a, w)


def quantize(p: Quantize) -> Run:
    def run() -> tuple[Tensor, Tensor]:
        q = cumoe.quantize(p.x, cumoe.FP8_GROUP)
        return q.data.view(FP8), q.scale

    return run
