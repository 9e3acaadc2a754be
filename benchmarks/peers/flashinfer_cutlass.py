"""FlashInfer's CUTLASS MoE. It takes BF16 tokens, and rounds any input of a GEMM to FP8 itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.formats import FP8
from benchmarks.peers import flashinfer_tactics as tactics
from benchmarks.peers import glue
from benchmarks.peers.flashinfer_layout import (
    int4_by_threads,
    padded_mxfp4,
    padded_tokens,
    up_first,
)
from benchmarks.peers.flashinfer_loader import fused_moe, module
from benchmarks.problems import Moe, Run, Weight, empty, per_weight

SWIGLU, FP4_BY_BF16, FP4_BY_FP8 = 3, 1, 2  # its numbers for the activation and the weights' layouts
CODE_SCALE = 64  # undoes the shift with which it turns 4-bit codes into FP8
FLAGS = "block_scales", "group_scales", "mxfp8", "int4", "fused", "by_fp8"  # as it takes them

Prepared = tuple[Tensor, Tensor, list[Tensor]]  # the weights of each GEMM, and all their scales

# For the first and the second GEMM, by the most rows that an expert gets on average: the best on
# an H200.
PAIRS = {
    "bf16": {
        8: [("32x128x64 4 stages",) * 2, ("32x128x64 4 stages", "128x16x64 1x1 swapped fused")],
        1 << 31: [("128x256x64 1x2", "128x256x64 1x2 fused")],
    },
    "int4": {
        8: [("16x128x64 4 stages",) * 2, ("16x256x64 4 stages",) * 2],
        32: [("64x128x64 4 stages",) * 2],
        1 << 31: [("128x128x64 3 stages",) * 2],
    },
    "mxfp4": {8: [("128x16x128 1x1",) * 2], 1 << 31: [("128x64x128 1x1",) * 2]},
    "mxfp4 by fp8": {
        8: [("64x16x512 1x1", "128x8x128 rolling"), ("128x16x128 rolling",) * 2],
        32: [("128x32x512 1x1", "128x32x128 rolling")],
        1 << 31: [("128x128x128 1x1",) * 2, ("128x256x128 2x1",) * 2],
    },
}


@cache
def _library() -> Any:
    library = module("jit.fused_moe").gen_cutlass_fused_moe_sm90_module().build_and_load()
    headers = module("jit.env").FLASHINFER_CSRC_DIR / "nv_internal/tensorrt_llm"
    library.set_deepgemm_jit_include_dirs([str(headers)])  # block FP8 compiles for each shape
    return library


def _as_they_are(w13: Weight, w2: Weight) -> Prepared:
    return w13.data, w2.data, [w.scale for w in (w13, w2) if w.scale is not None]


def _int4(w13: Weight, w2: Weight) -> Prepared:
    """The six scales that are left empty are for FP8 tokens and zero points."""
    scales = [w13.scale.mT.contiguous(), w2.scale.mT.contiguous(), *[empty(0)] * 6]
    return int4_by_threads(w13.data), int4_by_threads(w2.data), scales


def _interleaved(plain: Tensor, scale: Tensor, layout: int) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(plain)
    _library().interleave_moe_weights_for_sm90_mixed_gemm(plain, codes, layout)
    scale = fused_moe("prepare").interleave_moe_scales_for_sm90_mixed_gemm(scale)
    return codes, scale.view(torch.int32)


def _mxfp4(w13: Weight, w2: Weight) -> Prepared:
    up, up_scale = _interleaved(*padded_mxfp4(w13, 2), FP4_BY_BF16)
    down, down_scale = _interleaved(*padded_mxfp4(w2, 1), FP4_BY_BF16)
    return up, down, [up_scale, down_scale]


def _mxfp4_by_fp8(w13: Weight, w2: Weight) -> Prepared:
    def converted(codes: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        """Codes, group scales and each expert's scale. Its converter takes 30 bytes a weight."""
        convert = fused_moe("prepare").preprocess_moe_weights_for_sm90_mixed_gemm_humming
        step = max(1, (1 << 24) // codes[0].numel())
        pieces = zip(codes.split(step), scale.split(step), strict=True)
        parts = zip(*(convert(*piece, interleave=False) for piece in pieces), strict=True)
        codes, scale, expert_scale = map(torch.cat, parts)
        return *_interleaved(codes, scale, FP4_BY_FP8), expert_scale * CODE_SCALE

    up, *up_scales = converted(*padded_mxfp4(w13, 2))
    down, *down_scales = converted(*padded_mxfp4(w2, 1))
    return up, down, [*up_scales, torch.ones((), device=up.device), *down_scales]


class Format(NamedTuple):
    dtype: torch.dtype
    flags: set[str]
    prepare: Callable[[Weight, Weight], Prepared]
    up_tactics: Sequence[str] = ()
    down_tactics: Sequence[str] = ()


FORMATS = {
    "bf16": Format(torch.bfloat16, {"fused"}, _as_they_are, tactics.BF16_UP, tactics.BF16_DOWN),
    "fp8_block by fp8": Format(FP8, {"block_scales"}, _as_they_are),
    "int4": Format(torch.uint8, {"int4"}, _int4, tactics.INT4, tactics.INT4),
    "mxfp4": Format(torch.uint8, {"group_scales"}, _mxfp4, tactics.MXFP4, tactics.MXFP4),
    "mxfp4 by fp8": Format(
        torch.uint8, {"group_scales", "by_fp8"}, _mxfp4_by_fp8,
        tactics.MXFP4_BY_FP8, tactics.MXFP4_BY_FP8,
    ),
}  # fmt: skip


def _format_name(p: Moe) -> str:
    return p.w2.format if p.act_format is None else f"{p.w2.format} by fp8"


def candidates(p: Moe) -> list[dict[str, Any]]:
    """The pairs for this many rows whose tiles divide the padded weights. Block FP8 has none."""

    def fits(tactic: str, n: int, k: int) -> bool:
        """Where a tile's M counts tokens, it is at most 128, and so divides `n` anyway."""
        rows, _, columns = map(int, tactic.split()[0].split("x"))
        return n % rows == k % columns == 0

    if (name := _format_name(p)) not in PAIRS:
        return [{}]
    hidden, inner = (width + -width % 128 for width in p.w2.shape[1:])
    return [
        {"up": up, "down": down}
        for up, down in tactics.for_rows(p, PAIRS[name])
        if fits(up, 2 * inner, hidden) and fits(down, hidden, inner)
    ]


@cache
def _runner(name: str) -> Any:
    """For BF16 tokens and output."""
    format = FORMATS[name]
    flags = (flag in format.flags for flag in FLAGS)
    runner = _library().init(torch.bfloat16, format.dtype, torch.bfloat16, *flags)
    if name in PAIRS:
        assert runner.get_gemm1_tactic_count() == len(format.up_tactics)
        assert runner.get_gemm2_tactic_count() == len(format.down_tactics)
    return runner


@per_weight
def _prepared(w13: Weight, w2: Weight, name: str) -> Prepared:
    return FORMATS[name].prepare(up_first(w13), w2)


def moe(p: Moe, up: str | None = None, down: str | None = None) -> Run:
    name, x = _format_name(p), padded_tokens(p.x)
    (w1, w2, scales), runner = _prepared(p.w13, p.w2, name), _runner(name)
    ups, downs = FORMATS[name].up_tactics, FORMATS[name].down_tactics
    places = [ups.index(up), len(ups) + downs.index(down)] if up and down else None
    # The size and the rank of tensor parallelism, and then of expert parallelism.
    ranks = 1, 0, p.router.experts // p.local_experts, p.first_expert // p.local_experts
    sizes = *x.shape, w1.shape[1] // 2, p.router.experts, p.router.top_k
    workspace_bytes = runner.get_workspace_size(*sizes, *ranks, False, SWIGLU)

    def run() -> Tensor:
        weights, ids = glue.route(p)
        out, workspace = empty(*x.shape), empty(workspace_bytes, dtype=torch.uint8)
        runner.run_moe(
            out, x, ids, weights, w1, None, w2, None, scales,
            *[None] * 7, True,  # no input scales, and no parameters of the activation
            *ranks, 1, 0, False, False,  # no clusters of GPUs, all-to-all or low-latency mode
            places, True, SWIGLU, workspace, -1,  # with programmatic dependent launch
        )  # fmt: skip
        return out[:, : p.x.shape[1]]

    return run
