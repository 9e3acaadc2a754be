"""Humming's dense and MoE GEMMs for FP8 block-scale weights, and its quantizer."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import torch
from humming import ops
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from benchmarks.peers import glue, sglang_loader
from benchmarks.problems import DEVICE, Gemm, Moe, Quantize, Run, Weight, empty

SCHEMAS: dict[str, dict[str, Any]] = {
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.0f + __expf(-a)) * b",
}


@lru_cache(maxsize=2)
def _layer(w: Weight, dense: bool) -> HummingLayer:
    """The weights, repacked as Humming reads them."""
    assert w.scale is not None
    experts, n, k = w.shape
    inputs = {"dtype": "float8e4m3", "group_size": 128}
    with torch.device(DEVICE):
        layer = HummingLayer(
            n, k, dict(SCHEMAS[w.format]), inputs, pad_n_to_multiple=256, pad_k_to_multiple=128,
            num_experts=None if dense else experts, torch_dtype=torch.bfloat16,
        )  # fmt: skip
    layer.weight.data = w.data.view(torch.int32).view_as(layer.weight).clone()
    layer.weight_scale.data = w.scale.view_as(layer.weight_scale).clone()
    layer.transform()
    return layer


def _tuned(layer: HummingLayer, layout: str, rows: int, m_major: bool = False) -> partial[Tensor]:
    """The layer with the one config that Humming picks for `rows`, so only that is compiled."""
    compute: dict[str, Any] = {"gemm_type": layout, "use_m_major_input_scale": m_major}
    config = get_heuristics_config(layer.humming_config, shape_m=rows, **compute)
    return partial(layer, compute_config=compute, tuning_config=config, valid_shape_m=rows)


def _activate(layer: HummingLayer, gate_up: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    act, group_scale, token_scale = may_process_input(
        layer.humming_config, gate_up, **SWIGLU, **options
    )
    return act, token_scale if group_scale is None else group_scale


def indexed(p: Moe) -> Run:
    """The GEMMs gather their own rows."""
    layers = _layer(p.w13, dense=False), _layer(p.w2, dense=False)
    up, down = (_tuned(layer, "indexed", p.expected_rows) for layer in layers)
    up_tile, down_tile = (gemm.keywords["tuning_config"]["block_shape"][0] for gemm in (up, down))

    def run() -> Tensor:
        weights, ids = glue.route(p)
        rows, experts, total, live = glue.align(p, ids, up_tile)
        gate_up = up(
            p.x, input_scale=p.x_scale, sorted_ids=rows, expert_ids=experts,
            num_tokens_padded=total[:1], top_k=p.router.top_k,
        )  # fmt: skip
        act, scale = _activate(layers[1], gate_up)
        if down_tile != up_tile:
            rows, experts, total, _ = glue.align(p, ids, down_tile)
        y = down(
            act, input_scale=scale, sorted_ids=rows, expert_ids=experts, num_tokens_padded=total[:1]
        )
        mul_sum = sglang_loader.ops("moe.moe_fused_mul_sum").moe_fused_mul_sum
        return mul_sum(y.view(*ids.shape, -1), weights, topk_ids=live)

    return run


def grouped(p: Moe, m_major: bool = False) -> Run:
    """Rows are copied into expert order first. `m_major` transposes FP8 input scales, for TMA."""
    layers = _layer(p.w13, dense=False), _layer(p.w2, dense=False)
    up, down = (_tuned(layer, "grouped_contiguous", p.expected_rows, m_major) for layer in layers)

    def run() -> Tensor:
        weights, ids = glue.route(p)
        layout = glue.sort(p, ids, tile=4 if m_major else 1)
        rows, scale = len(layout.route_of_row), None
        x = empty(rows, p.x.shape[1], dtype=p.x.dtype)
        if p.x_scale is not None:
            groups = p.x_scale.shape[1]
            scale = empty(*((groups, rows) if m_major else (rows, groups)), dtype=torch.float32)
        glue.scatter(p, layout.row_of_route, x, scale, column_major=rows if m_major else 0)
        gate_up = up(x, input_scale=scale, expert_layout=layout.offsets)
        act, scale = _activate(
            layers[1], gate_up, num_valid_tokens=layout.total, m_major_scale=m_major
        )
        y = down(act, input_scale=scale, expert_layout=layout.offsets)
        return glue.gather(p, y, layout.row_of_route, weights)

    return run


def gemm(p: Gemm, m_major: bool = False) -> Run:
    scale = p.x_scale
    if m_major and scale is not None:
        scale = torch.nn.functional.pad(scale.T, (0, -len(p.x) % 4)).contiguous()
    return partial(
        _tuned(_layer(p.w, dense=True), "dense", len(p.x), m_major), p.x, input_scale=scale
    )


def quantize(p: Quantize) -> Run:
    options = {"quant_mode": "dynamic_group", "quant_dtype": "float8e4m3", "quant_group_size": 128}
    return lambda: ops.process_input(p.x, group_scale_dtype="float32", **options)[:2]
