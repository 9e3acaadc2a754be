"""FlashInfer's CUTLASS MoE, for MXFP4 weights. It rounds each GEMM's input to FP8 by rows."""

from __future__ import annotations

from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.flashinfer_layout import padded_mxfp4, padded_tokens, up_first
from benchmarks.peers.flashinfer_loader import fused_moe, module
from benchmarks.problems import Moe, Run, Weight, empty, per_weight

SWIGLU, FP4_BY_FP8 = 3, 2  # its numbers for the activation and the weights' layout
CODE_SCALE = 64  # undoes the shift with which it turns 4-bit codes into FP8

# It knows a tactic only by its place in this list. A tile is weight rows x tokens x K.
TILES = [
    *product((64, 128), (16, 32, 64, 128), (128, 256, 512)),
    *product((128,), (256,), (128, 256)),
    *product((256,), (128,), (128, 256)),
    (256, 256, 128),
]
CLUSTERS, ONE_WARPGROUP = ("1x1", "2x1", "1x2", "2x2"), ("prefill", "rolling")
TACTICS = [
    *(f"{m}x{n}x{k} {cluster}" for (m, n, k), cluster in product(TILES, CLUSTERS)),
    *(f"128x{n}x128 {schedule}" for n, schedule in product((8, 16, 32, 40, 64), ONE_WARPGROUP)),
]

# For the first and the second GEMM, by the most rows that an expert gets on average.
PAIRS = {
    8: [("64x16x512 1x1", "128x8x128 rolling"), ("128x16x512 1x1", "128x16x512 1x1")],
    32: [("128x32x512 1x1", "128x32x128 rolling"), ("128x64x256 1x1", "128x64x256 1x1")],
    1 << 31: [
        ("128x128x128 1x1", "128x128x128 1x1"),
        ("128x128x256 1x1", "128x128x256 1x1"),
        ("128x256x128 1x1", "128x256x128 1x1"),
        ("128x256x128 2x1", "128x256x128 2x1"),
        ("256x128x128 1x2", "128x256x128 1x1"),
        ("256x128x256 1x1", "256x128x256 1x1"),
    ],
}


def candidates(p: Moe) -> list[dict[str, Any]]:
    """The pairs for this many rows whose tiles divide the padded weights."""

    def fits(tactic: str, n: int, k: int) -> bool:
        rows, _, columns = map(int, tactic.split()[0].split("x"))
        return n % rows == k % columns == 0

    hidden, inner = (width + -width % 128 for width in p.w2.shape[1:])
    pairs = next(each for rows, each in PAIRS.items() if p.expected_rows <= rows * p.local_experts)
    return [
        {"up": up, "down": down}
        for up, down in pairs
        if fits(up, 2 * inner, hidden) and fits(down, hidden, inner)
    ]


@cache
def _library() -> Any:
    return module("jit.fused_moe").gen_cutlass_fused_moe_sm90_module().build_and_load()


@cache
def _runner() -> Any:
    """For BF16 tokens and output, and 4-bit codes with group scales, multiplied in FP8."""
    flags = False, True, False, False, True, True
    runner = _library().init(torch.bfloat16, torch.uint8, torch.bfloat16, *flags)
    assert runner.get_gemm1_tactic_count() == runner.get_gemm2_tactic_count() == len(TACTICS)
    return runner


@per_weight
def _prepared(w: Weight, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, group scales and each expert's scale. Its converter takes 30 bytes a weight."""
    prepare = fused_moe("prepare")
    codes, scale = padded_mxfp4(up_first(w) if parts == 2 else w, parts)
    step = max(1, (1 << 24) // codes[0].numel())
    converted = (
        prepare.preprocess_moe_weights_for_sm90_mixed_gemm_humming(*some, interleave=False)
        for some in zip(codes.split(step), scale.split(step), strict=True)
    )
    plain, scale, expert_scale = map(torch.cat, zip(*converted, strict=True))
    codes = torch.empty_like(plain)
    _library().interleave_moe_weights_for_sm90_mixed_gemm(plain, codes, FP4_BY_FP8)
    scale = prepare.interleave_moe_scales_for_sm90_mixed_gemm(scale).view(torch.int32)
    return codes, scale, expert_scale * CODE_SCALE


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def moe(p: Moe, up: str, down: str) -> Run:
    (w1, *scales1), (w2, *scales2) = _prepared(p.w13, 2), _prepared(p.w2, 1)
    x, runner = padded_tokens(p.x), _runner()
    scales = [*scales1, _one(x.device), *scales2]
    tactics = [TACTICS.index(up), len(TACTICS) + TACTICS.index(down)]
    # The size and the rank of tensor parallelism, and then of expert parallelism.
    ranks = 1, 0, p.router.experts // p.local_experts, p.first_expert // p.local_experts
    sizes = *x.shape, 2 * w2.shape[2], p.router.experts, p.router.top_k
    workspace_bytes = runner.get_workspace_size(*sizes, *ranks, False, SWIGLU)

    def run() -> Tensor:
        weights, ids = glue.route(p)
        out, workspace = empty(*x.shape), empty(workspace_bytes, dtype=torch.uint8)
        runner.run_moe(
            out, x, ids, weights, w1, None, w2, None, scales,
            *[None] * 7, True,  # no input scales, and no parameters of the activation
            *ranks, 1, 0, False, False,  # no clusters of GPUs, all-to-all or low-latency mode
            tactics, True, SWIGLU, workspace, -1,  # with programmatic dependent launch
        )  # fmt: skip
        return out[:, : p.x.shape[1]]

    return run
