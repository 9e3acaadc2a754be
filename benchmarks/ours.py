"""cumoe's rows: its public API, called with torch tensors."""

from __future__ import annotations

import random
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

import cumoe
from benchmarks import steps
from benchmarks.layers import Layer, Stack
from benchmarks.problems import (
    HIDDEN_PEAK,
    INPUT_PEAK,
    Gemm,
    Moe,
    Output,
    Quantize,
    Run,
    Weight,
    per_weight,
    randn,
)
from benchmarks.suites.base import FORMATS
from cumoe.base.values import view


def _format(name: str | None) -> cumoe.Format | None:
    return None if name is None else FORMATS[name]


def _input(p: Moe | Gemm) -> Tensor | cumoe.QArray:
    return p.x if p.x_scale is None else cumoe.QArray(p.x, p.x_scale, _format(p.act_format))


def _weight(w: Weight) -> Tensor | cumoe.QArray:
    if w.scale is None:
        return w.data
    extras = {name: getattr(w, name) for name in ("zero", "outer_scale", "group_index")}
    return cumoe.QArray(w.data, w.scale, _format(w.format), **extras)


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
        act_format=_format(act_format),
        input_scale=input_scale,
        hidden_scale=hidden_scale,
    )


def _layer(p: Moe) -> cumoe.Experts:
    scales = p.static_scale(INPUT_PEAK), p.static_scale(HIDDEN_PEAK)
    return _experts(p.w13, p.w2, p.act_format, *scales)


def _rule(p: Moe) -> dict[str, Any]:
    return {
        "score": "softmax" if p.bias is None else "sigmoid",
        "bias": p.bias,
        "n_groups": p.router.groups,
        "top_groups": p.router.keep_groups,
        "scale": p.router.scale,
    }


def _route(p: Moe) -> tuple[Tensor, Tensor]:
    return cumoe.route(p.logits, p.router.top_k, **_rule(p))


def _packed(w: Tensor | cumoe.QArray) -> Tensor | cumoe.QArray:
    return w.packed() if isinstance(w, cumoe.QArray) else w


@per_weight
def _packed_experts(gate_up: Weight, down: Weight, act_format: str | None) -> cumoe.Experts:
    w13, inner = _weight(gate_up), down.shape[2]
    weights = w13[:, :inner], w13[:, inner:], _weight(down)
    return cumoe.Experts(*map(_packed, weights), act_format=_format(act_format))


def _whole(p: Layer) -> cumoe.MoE:
    routed, shared = p.routed, p.shared
    return cumoe.MoE(
        cumoe.Router(p.router_weight, routed.router.top_k, **_rule(routed)),
        _packed_experts(routed.w13, routed.w2, routed.act_format),
        shared=shared and _packed_experts(shared.w13, shared.w2, shared.act_format),
        shared_gate=shared and shared.gate,
    )


def layer(p: Layer) -> Run:
    return p.run(_whole(p))


def layer_without_shared(p: Layer) -> Run:
    return layer(replace(p, shared=None))


def stack(p: Stack) -> Run:
    """One layer sees every batch size first, so that no compiling is timed."""
    layers, (tokens,) = [_whole(p.copy()) for _ in range(p.calls)], p.layer.inputs
    batches, rng = [tokens[:count] for count in range(1, len(tokens) + 1)], random.Random(0)
    for x in batches:
        layers[0](x)

    def run() -> Tensor:
        x = rng.choice(batches)
        for each in layers:
            out = each(x)
        return out

    return run


def moe(p: Moe, architecture: int | None = None, batch_invariant: bool = False) -> Run:
    """The whole layer, from logits to output. `architecture` forces an older GPU's main loop."""

    def limits() -> AbstractContextManager[object]:
        return nullcontext() if architecture is None else cumoe.limited_to(architecture)

    x = _input(p)
    with limits():
        experts = _layer(p)

    def run() -> Tensor:
        with limits():
            ids, weights = _route(p)
            return cumoe.moe(
                x,
                experts,
                ids,
                weights,
                expert_offset=p.first_expert,
                batch_invariant=batch_invariant,
            )

    return run


def moe_from_tokens(p: Moe, batch_invariant: bool = False) -> Run:
    """The router's GEMM, then the layer. That still routes by the logits that its reference has."""
    x, w = (randn(rows, p.x.shape[1]).bfloat16() for rows in (p.tokens, p.router.experts))
    layer = moe(p, batch_invariant=batch_invariant)

    def run() -> Output:
        cumoe.matmul(x, w, dtype=np.float32, batch_invariant=batch_invariant)
        return layer()

    return run


def routed_moe(p: Moe, native: bool) -> Run:
    """`moe` alone, after the router. If `native`, it gets the same memory as CuPy arrays."""
    arguments = _input(p), _layer(p), *_route(p)
    given = map(view, arguments) if native else arguments
    return partial(cumoe.moe, *given, expert_offset=p.first_expert)


def routing(p: Moe) -> Run:
    """The router alone."""
    return lambda: _route(p)[1]


def gemm(p: Gemm) -> Run:
    return partial(cumoe.matmul, _input(p), _packed(_weight(p.w)[0]))


def _parts(q: cumoe.QArray) -> tuple[Tensor, ...]:
    return (q.data, q.scale) if q.outer_scale is None else (q.data, q.scale, q.outer_scale)


def quantize(p: Quantize) -> Run:
    return lambda: _parts(cumoe.quantize(p.x, _format(p.format)))


def _plan(p: steps.Step) -> cumoe.Plan:
    return cumoe.plan(p.routing[1], len(p.local), expert_offset=p.local.start, capacity=p.capacity)


def plan(p: steps.Plan) -> Run:
    def run() -> tuple[Tensor, Tensor]:
        order = _plan(p)
        return order.groups.counts, order.rows

    return run


def dispatch(p: steps.Dispatch) -> Run:
    x, order = cumoe.QArray(p.x.data, p.x.scale, _format(steps.FORMAT)), _plan(p)
    return lambda: _parts(cumoe.dispatch(x, order))


def activate(p: steps.Activate) -> Run:
    (gate, up), groups, format = p.gate_up.chunk(2, -1), _plan(p).groups, _format(steps.FORMAT)
    return lambda: _parts(cumoe.activate(gate, up, cumoe.SWIGLU, groups=groups, format=format))


def combine(p: steps.Combine) -> Run:
    return partial(cumoe.combine, p.y, _plan(p), p.routing[0])
