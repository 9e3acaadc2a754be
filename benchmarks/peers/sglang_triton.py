"""SGLang's Triton fused_moe kernel, for BF16 and FP8 block-scale weights."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import Any

import triton.language as tl
from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.sglang_loader import ops, sglang_root
from benchmarks.problems import Moe, Run, Weight, empty, per_weight

Config = dict[str, int]

# SGLang's tuned tables by format and I, and the number of experts each was tuned for. It has no
# H100 tables for DeepSeek-V3's ranks, so the nearest H200 tables stand in.
H200_FP8 = "device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128]"
TABLES = {
    "bf16": {768: ("triton_3_7_1/E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3", 128)},
    "fp8_block": {
        256: (f"triton_3_5_1/E=257,N=256,{H200_FP8}", 257),
        512: (f"triton_3_6_0/E=513,N=512,{H200_FP8}", 513),
        2048: (f"triton_3_8_0/E=36,N=2048,{H200_FP8}", 36),
    },
}

# For `mma.sync`: M, N, K, warps and stages. All fit an A100's shared memory.
SMALL_TILES = [(16, 64, 128, 4, 4), (16, 128, 64, 4, 4), (16, 128, 128, 4, 3), (16, 256, 128, 8, 3)]
LARGE_TILES = [
    (128, 128, 64, 4, 3), (128, 128, 32, 4, 4), (128, 128, 64, 8, 3), (128, 256, 64, 8, 3),
    (128, 256, 32, 8, 5), (64, 256, 64, 4, 3),
]  # fmt: skip


def _tuned(table: str, tokens: float) -> Config:
    folder = sglang_root() / "srt/layers/moe/moe_runner/triton_utils/configs"
    configs = json.loads((folder / f"{table}.json").read_text())
    return {"USE_TMA": False} | configs[min(configs, key=lambda key: abs(int(key) - tokens))]


def candidates(p: Moe) -> list[dict[str, Any]]:
    """The tuned configs for equal, half and twice the rows an expert, and a few neighbours."""
    tables = TABLES[p.w13.format]
    table, table_experts = tables[min(tables, key=lambda inner: abs(inner - p.w2.shape[2]))]
    tokens = p.tokens * table_experts / p.router.experts
    found: list[dict[str, Any]] = []
    for factor in (1, 0.5, 2):
        up, down = _tuned(table, tokens * factor), _tuned(table + "_down", tokens * factor)
        down["BLOCK_SIZE_M"] = up["BLOCK_SIZE_M"]
        pairs = [(up, down)]
        if factor == 1:
            pairs += [(up | {"USE_TMA": tma}, down | {"USE_TMA": tma}) for tma in (False, True)]
        if factor == 1 and p.w13.format == "fp8_block" and up["BLOCK_SIZE_M"] == 64:
            wide = up | {"BLOCK_SIZE_M": 128, "num_warps": 8}
            pairs += [(wide | {"num_stages": stages},) * 2 for stages in (3, 5)]
        for pair in pairs:
            if (options := dict(zip(("up", "down"), pair, strict=True))) not in found:
                found.append(options)
    return found


def likeliest(p: Moe) -> list[dict[str, Any]]:
    """For a shape that has a table of its own: that table's config, and the same with all TMA."""
    first = candidates(p)[0]
    with_tma = {gemm: config | {"USE_TMA": True} for gemm, config in first.items()}
    return [first] if first == with_tma else [first, with_tma]


def mma_sync_candidates(p: Moe) -> list[dict[str, Any]]:
    """None uses TMA, which an A100 lacks."""
    names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages"
    configs = (
        dict(zip(names, tile, strict=True)) | {"GROUP_SIZE_M": 1, "USE_TMA": False}
        for tile in (SMALL_TILES if p.routes <= 16 * p.local_experts else LARGE_TILES)
    )
    return [{"up": config, "down": config} for config in configs]


def mma_sync(p: Moe, up: Config, down: Config) -> Run:
    """`moe` without `wgmma`, as is all that this process compiles from now on.

    Triton reads the variable as it compiles. It is in the key of the cache on disk, but not in that
    of the cache in memory.
    """
    os.environ["DISABLE_MMA_V3"] = "1"
    return moe(p, up, down)


@per_weight
def _interleaved(w13: Weight) -> Tensor:
    return w13.data.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def moe(p: Moe, up: Config, down: Config) -> Run:
    """BF16 applies SwiGLU in the first GEMM's epilogue; FP8 in the kernel that requantizes."""
    fp8, (_, hidden, inner) = p.w13.format == "fp8_block", p.w2.shape
    w13 = p.w13.data if fp8 else _interleaved(p.w13)
    up, down = dict(up), dict(down)
    up_tma, down_tma = up.pop("USE_TMA"), down.pop("USE_TMA")

    def run() -> Tensor:
        weights, ids = glue.route(p)
        route_of_row, expert_of_tile, total, live = glue.align(p, ids, up["BLOCK_SIZE_M"])
        gemm = partial(
            ops("moe.fused_moe_triton_kernels").invoke_fused_moe_kernel,
            bias=None, B_zp=None, topk_weights=weights, topk_ids=ids,
            sorted_token_ids=route_of_row, expert_ids=expert_of_tile, num_tokens_post_padded=total,
            compute_type=tl.bfloat16, use_fp8_w8a8=fp8, use_int8_w8a8=False, use_int8_w8a16=False,
            use_int4_w4a16=False, per_channel_quant=False, block_shape=[128, 128] if fp8 else None,
        )  # fmt: skip
        act = empty(len(route_of_row) if down_tma else p.routes, 2 * inner if fp8 else inner)
        gemm(
            p.x, w13, C=act, A_scale=p.x_scale, B_scale=p.w13.scale, mul_routed_weight=False,
            top_k=p.router.top_k, config=up, b_use_tma=up_tma, c_sorted=down_tma,
            fuse_swiglu=not fp8,
        )  # fmt: skip
        scale = None
        if fp8 and down_tma:  # rows are sorted, so only the first `total` need the activation
            act, scale = glue.swiglu_fp8(act[None], masked_m=total[:1], expected_m=p.expected_rows)
            act, scale = act[0], scale[0]
        elif fp8:
            act, scale = glue.swiglu_fp8(act)
        y = empty(p.routes, hidden)
        gemm(
            act, p.w2.data, C=y, A_scale=scale, B_scale=p.w2.scale, mul_routed_weight=True,
            top_k=1, config=down, a_use_tma=down_tma, b_use_tma=down_tma,
        )  # fmt: skip
        return glue.add_routes(p, y, live)

    return run
