"""cumoe's rows: its public API, called with torch tensors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

import cumoe
from benchmarks.problems import (
    HIDDEN_PEAK,
    INPUT_PEAK,
    Gemm,
    Moe,
    Quantize,
    Run,
    Weight,
    per_weight,
)


def _preset(name: str | None) -> cumoe.Format | None:
    return None if name is None else getattr(cumoe, name.upper())


def _input(p: Moe | Gemm) -> Tensor | cumoe.QArray:
    return p.x if p.x_scale is None else cumoe.QArray(p.x, p.x_scale, _preset(p.act_format))


def _weight(w: Weight) -> Tensor | cumoe.QArray:
    if w.scale is None:
        return w.data
    extras = {name: getattr(w, name) for name in ("zero", "outer_scale", "group_index")}
    return cumoe.QArray(w.data, w.scale, _preset(w.format), **extras)


@per_weight
def _experts(
    gate_up: Weight,
    down: Weight,
    act_format: str | None,
    input_scale: float | None,
    hidden_scale: float | None,
) -> cumoe.Experts:
    w13, inner = _weight(gate_up), down.shape[2]
    return cumoe.Experts(
        w13[:, :inner],
        w13[:, inner:],
        _weight(down),
        act_format=_preset(act_format),
        input_scale=input_scale,
        hidden_scale=hidden_scale,
    )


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


def moe(p: Moe, architecture: int | None = None) -> Run:
    """The whole layer, from logits to output. `architecture` forces an older GPU's main loop."""

    def limits() -> AbstractContextManager[object]:
        return nullcontext() if architecture is None else cumoe.limited_to(architecture)

    x, scales = _input(p), (p.static_scale(INPUT_PEAK), p.static_scale(HIDDEN_PEAK))
    with limits():
        experts = _experts(p.w13, p.w2, p.act_format, *scales)

    def run() -> Tensor:
        with limits():
            ids, weights = _route(p)
            return cumoe.moe(x, experts, ids, weights, expert_offset=p.first_expert)

    return run


def routing(p: Moe) -> Run:
    """The router alone."""
    return lambda: _route(p)[1]


def gemm(p: Gemm) -> Run:
    a, w = _input(p), _weight(p.w)[0].packed()
    return lambda: cumoe.matmul(a, w)


def quantize(p: Quantize) -> Run:
    def run() -> tuple[Tensor, ...]:
        q = cumoe.quantize(p.x, _preset(p.format))
        return (q.data, q.scale) if q.outer_scale is None else (q.data, q.scale, q.outer_scale)

    return run
