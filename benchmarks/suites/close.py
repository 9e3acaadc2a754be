"""The routed layers and sizes at which a peer has been ahead of cumoe, beside the likely peers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmarks.router import Router
from benchmarks.suites.base import Row, Suite, moe_suite, shape_of, together
from benchmarks.suites.rows import (
    COLONELS,
    CUTLASS,
    FLASHINFER_BF16,
    FROST,
    HUMMING_INDEXED,
    OUR_MOE,
    SGLANG_MOE,
    TRITON_KERNELS_TUNED,
)

FP8: dict[str, Any] = {"format": "fp8_block", "act_format": "fp8_group", "quantized_input": True}
W4A8: dict[str, Any] = {"format": "mxfp4", "act_format": "fp8_row"}
QWEN3_NEXT, GPT_OSS = shape_of("qwen3-next-fp8"), shape_of("gpt-oss-20b")

WITH_COLONELS, WITH_FROST, WITH_CUTLASS = together("close: FlashInfer", COLONELS, FROST, CUTLASS)
BF16_PEERS = together("close: {row}, bf16", *FLASHINFER_BF16)


def case(name: str, sizes: Sequence[int], peers: Sequence[Row], **problem: Any) -> Suite:
    """cumoe's cases share a worker for each format of weights."""
    ours = replace(OUR_MOE, process=f"close: cumoe, {problem['format']}")
    return replace(moe_suite(f"close/{name}", sizes, 4, [ours, *peers], **problem), brief=True)


SUITES = [
    case("qwen3-next-tp4-fp8", (8, 64, 1024, 8192), [WITH_COLONELS],
         **FP8, **QWEN3_NEXT | {"inner": 128}),
    case("qwen3-next-fp8", (4,),
         [replace(SGLANG_MOE, variants="peers.sglang_triton.likeliest"), WITH_COLONELS, WITH_FROST],
         **FP8, **QWEN3_NEXT),
    case("deepseek-v3-tp8", (1024,), [WITH_COLONELS], **FP8, **shape_of("deepseek-v3-tp8")),
    case("granite-1b-bf16", (1,), BF16_PEERS, format="bf16", **shape_of("granite-1b")),
    case("qwen3-30b-bf16", (1,), BF16_PEERS, format="bf16", **shape_of("qwen3-30b")),
    case("deepseek-v4-flash-ep8-w4a8", (4096, 16384), [WITH_CUTLASS],
         **W4A8, router=Router(256, 6), hidden=4096, inner=2048, local=range(32)),
    case("gpt-oss-20b-w4a8", (64, 8192),
         [replace(HUMMING_INDEXED, sizes=range(512)), WITH_CUTLASS],
         **W4A8, **GPT_OSS),
    case("gpt-oss-20b-w4a16", (64,), [TRITON_KERNELS_TUNED, WITH_CUTLASS],
         format="mxfp4", **GPT_OSS),
]  # fmt: skip
