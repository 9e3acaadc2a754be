"""A whole layer around any peer's routed experts: cuBLAS, and SGLang's router and quantizer.

A shared expert in the routed experts' format is one more of them. Any other is two dense GEMMs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.layers import Layer, Shared
from benchmarks.peers import glue
from benchmarks.peers.sglang_loader import ops
from benchmarks.problems import Moe, Run, Weight, per_weight


def _is_fused(p: Layer) -> bool:
    return p.shared is not None and p.shared.w2.format == p.routed.w2.format


@per_weight
def _appended(routed: Weight, shared: Weight) -> Weight:
    data, scale = torch.cat((routed.data, shared.data)), torch.cat((routed.scale, shared.scale))
    return replace(routed, data=data, scale=scale, derived={})


def experts(p: Layer) -> Moe:
    """What the peer's own kernels are given."""
    routed, router = p.routed, p.routed.router
    if p.shared is None or not _is_fused(p):
        return routed
    return replace(
        routed,
        w13=_appended(routed.w13, p.shared.w13),
        w2=_appended(routed.w2, p.shared.w2),
        router=replace(router, experts=router.experts + 1, top_k=router.top_k + 1),
    )


def forms(p: Layer) -> list[dict[str, Any]]:
    """The ways to run the shared expert."""
    if p.shared is None or _is_fused(p):
        return [{}]
    fp8 = p.shared.w2.format == "fp8_block"
    return [
        {"second_stream": second_stream, "shared_in_fp8": in_fp8}
        for in_fp8 in ((False, True) if fp8 else (False,))
        for second_stream in (False, True)
    ]


def _route(p: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and ids, the last of which are those of a fused shared expert."""
    scored = replace(p.routed, logits=torch.mm(x, p.router_weight.T, out_dtype=torch.float32))
    if p.shared is None or not _is_fused(p):
        return glue.route(scored)
    if p.shared.gate is None:
        return glue.route(scored, shared=1)
    weights, ids = glue.route(scored)
    ids, weights = ops("moe.fused_moe_triton_kernels").fused_append_shared_experts_with_weights(
        ids, weights, None, 1, N=scored.router.experts, fuse_gate=True, hidden_states=x,
        gate_weight=p.shared.gate,
    )  # fmt: skip
    return weights, ids


@per_weight
def _in_bf16(w: Weight) -> Tensor:
    """`[K, N]`. Dequantizing doubles FP8's bytes, but spares a few tokens the quantizers."""
    return w.dequantize(0).bfloat16().T


def _shared_in_fp8(shared: Shared, x: Tensor, scale: Tensor) -> Tensor:
    """cuBLAS takes block scales only for rows in fours, so the last token may be repeated."""

    def gemm(a: Tensor, a_scale: Tensor, w: Weight) -> Tensor:
        return torch._scaled_mm(a, w.data[0].T, a_scale, w.scale[0].T, out_dtype=torch.bfloat16)

    tokens = len(x)
    if tokens % 4:
        x, scale = (torch.cat((a, *[a[-1:]] * (-tokens % 4))) for a in (x, scale))
    gate_up = gemm(x, scale.T.contiguous().T, shared.w13)
    return gemm(*glue.swiglu_fp8(gate_up, column_major_scales=True), shared.w2)[:tokens]


def _add_shared(out: Tensor, y: Tensor, x: Tensor, gate: Tensor | None) -> Tensor:
    if gate is None:
        return out.add_(y)
    ops("elementwise.elementwise").fused_gate_sigmoid_mul_add(x, gate[0], y, out)
    return out


def layer(
    p: Layer,
    peer: Callable[..., Run],
    second_stream: bool = False,
    shared_in_fp8: bool = False,
    takes_bf16: bool = False,
    **options: Any,
) -> Run:
    """`peer` is called anew for each input, which launches nothing once it has its weights.

    If it `takes_bf16`, it gets the tokens as they are, whatever the layer's activation format.
    """
    given, dense = experts(p), None if _is_fused(p) else p.shared

    def quantize(x: Tensor) -> tuple[Tensor, Tensor | None]:
        wanted = shared_in_fp8 or (given.act_format is not None and not takes_bf16)
        return glue.fp8(x) if wanted else (x, None)

    def routed(x: Tensor, quantized: tuple[Tensor, Tensor | None]) -> Tensor:
        codes, scale = (x, None) if takes_bf16 else quantized
        return peer(replace(given, x=codes, x_scale=scale, chosen=_route(p, x)), **options)()

    def shared_hidden(x: Tensor) -> Tensor:
        return glue.swiglu(x @ _in_bf16(dense.w13))

    def shared(x: Tensor, quantized: tuple[Tensor, Tensor | None]) -> Tensor:
        if shared_in_fp8:
            return _shared_in_fp8(dense, *quantized)
        return shared_hidden(x) @ _in_bf16(dense.w2)

    def in_series(x: Tensor) -> Tensor:
        out = routed(x, quantized := quantize(x))
        if dense is None:
            return out
        if dense.gate is None and not shared_in_fp8:  # the GEMM can add to the output itself
            return out.addmm_(shared_hidden(x), _in_bf16(dense.w2))
        return _add_shared(out, shared(x, quantized), x, dense.gate)

    def side_by_side(x: Tensor) -> Tensor:
        # Each stream waits for the other in every call, so neither reuses memory too early.
        main, side, quantized = torch.cuda.current_stream(), glue.second_stream(), quantize(x)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = shared(x, quantized)
        out = routed(x, quantized)
        main.wait_stream(side)
        return _add_shared(out, y, x, dense.gate)

    return p.run(side_by_side if second_stream else in_series)
