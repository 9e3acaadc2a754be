"""Humming's dense and MoE GEMMs for quantized weights, and its quantizer."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from humming import ops
from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from benchmarks.formats import pack_nibbles
from benchmarks.peers import glue, sglang_loader
from benchmarks.problems import (
    DEVICE,
    HIDDEN_PEAK,
    INPUT_PEAK,
    Gemm,
    Moe,
    Quantize,
    Run,
    Weight,
    empty,
    per_weight,
)

# Humming's descriptions of our formats: of weights, and of activations.
WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8_tensor": {"dtype": "float8e4m3", "scale_type": "tensor", "scale_dtype": "float32"},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "int8_row": {"dtype": "uint8"},
    "int4": {"dtype": "uint4", "group_size": 128},
    "int4_32": {"dtype": "uint4", "group_size": 32},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {
        "dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}  # fmt: skip
INPUTS: dict[str | None, dict[str, Any]] = {
    None: {},
    "fp8_tensor": {"dtype": "float8e4m3", "quant_mode": "static_tensor"},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_group": {"dtype": "float8e4m3", "group_size": 128},
    "fp8_ue8m0": {"dtype": "float8e4m3", "group_size": 128},  # its scales stay any float32
    "int8_row": {"dtype": "int8"},
    "int8_group": {"dtype": "int8", "group_size": 128},
}
SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.0f + __expf(-a)) * b",
}


@per_weight
def _layer(
    w: Weight, dense: bool, act_format: str | None, input_scale: float | None = None
) -> HummingLayer:
    """The weights, repacked as Humming reads them."""
    experts, n, k = w.shape
    schema = WEIGHTS[w.format] | {"has_zero_point": w.zero is not None}
    with torch.device(DEVICE):
        layer = HummingLayer(
            n, k, schema, dict(INPUTS[act_format]), pad_n_to_multiple=256, pad_k_to_multiple=128,
            num_experts=None if dense else experts, torch_dtype=torch.bfloat16,
        )  # fmt: skip
    # Its integer codes are unsigned, and its zeros are packed along N.
    codes = w.data.view(torch.uint8) ^ 0x80 if w.data.dtype == torch.int8 else w.data
    parts = {"weight": codes.view(torch.int32), "weight_scale": w.scale}
    if w.outer_scale is not None:
        parts["weight_scale_2"] = w.outer_scale
    if w.zero is not None:
        parts["zero_point"] = pack_nibbles(w.zero.mT).contiguous().view(torch.int32).mT
    if input_scale is not None:
        parts["input_scale"] = torch.tensor([input_scale])
    for name, part in parts.items():
        parameter = getattr(layer, name)
        parameter.data.copy_(part.reshape(parameter.shape))
    layer.transform()
    return layer


def _layers(p: Moe) -> tuple[HummingLayer, HummingLayer]:
    return (
        _layer(p.w13, False, p.act_format, p.static_scale(INPUT_PEAK)),
        _layer(p.w2, False, p.act_format, p.static_scale(HIDDEN_PEAK)),
    )


def _tuned(layer: HummingLayer, layout: str, rows: int, m_major: bool = False) -> partial[Tensor]:
    """The layer with the one config that Humming picks for `rows`, so only that is compiled."""
    compute: dict[str, Any] = {"gemm_type": layout, "use_m_major_input_scale": m_major}
    config = get_heuristics_config(layer.humming_config, shape_m=rows, **compute)
    return partial(layer, compute_config=compute, tuning_config=config, valid_shape_m=rows)


def _activate(layer: HummingLayer, gate_up: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    if layer.humming_config.a_dtype.num_bits == 16:
        return glue.swiglu(gate_up), None
    static_scale = getattr(layer, "input_scale", None)
    act, group_scale, token_scale = may_process_input(
        layer.humming_config, gate_up, token_scales=static_scale, **SWIGLU, **options
    )
    return act, token_scale if group_scale is None else group_scale


def indexed(p: Moe) -> Run:
    """The GEMMs gather their own rows."""
    layers = _layers(p)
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
    layers = _layers(p)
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
    layer = _layer(p.w, True, p.act_format)
    return partial(_tuned(layer, "dense", len(p.x), m_major), p.x, input_scale=scale)


def quantize(p: Quantize) -> Run:
    dtype, group = INPUTS[p.format]["dtype"], INPUTS[p.format].get("group_size")

    def run() -> tuple[Tensor, Tensor]:
        codes, group_scale, token_scale = ops.process_input(
            p.x, quant_mode="dynamic_group" if group else "dynamic_token", quant_dtype=dtype,
            quant_group_size=group, group_scale_dtype="float32",
        )  # fmt: skip
        return codes, group_scale if group else token_scale

    return run
