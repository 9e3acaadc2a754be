"""The suites beyond the four models: other routings, shapes and sizes, and parts.

Each has only the peers that can be the fastest, and suites on the same layer share their workers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from benchmarks.lazy import lazy
from benchmarks.suites.base import Options, Row, Suite, dense_suite, moe_suite, shape_of, together
from benchmarks.suites.rows import (
    DEEPGEMM_CONTIGUOUS,
    DEEPGEMM_MASKED,
    HUMMING_GROUPED,
    HUMMING_INDEXED,
    MARLIN_INT4,
    OUR_GEMM,
    OUR_MOE,
    SGLANG,
    SGLANG_MOE,
    TRITON_KERNELS_TUNED,
)
from benchmarks.suites.tuned import DEEPSEEK_RANK, DEEPSEEK_V3

SMALL, LARGE = range(1024), range(512, 1 << 31)
ON_RANK, ON_GRANITE, ON_PARTS = (f"{name}: {{row}}" for name in ("rank", "Granite", "parts"))

GRANITE: dict[str, Any] = {"format": "bf16", **shape_of("granite-1b")}
GRANITE_ROWS = together(ON_GRANITE, OUR_MOE, SGLANG_MOE, TRITON_KERNELS_TUNED)
LARGE_GROUPED = replace(HUMMING_GROUPED, sizes=LARGE)
RANK_ROWS = together(ON_RANK, OUR_MOE, SGLANG_MOE, HUMMING_INDEXED, LARGE_GROUPED, DEEPGEMM_MASKED)


def brief(*suites: Suite, **fields: Any) -> list[Suite]:
    return [replace(suite, brief=True, **fields) for suite in suites]


SKEWED = brief(
    moe_suite("skewed/deepseek-real", (64, 901, 4096), 3, RANK_ROWS,
              skew="real", **DEEPSEEK_RANK),
    moe_suite("skewed/deepseek-one-expert", (64, 901, 4096), 3, RANK_ROWS,
              skew="one_expert", **DEEPSEEK_RANK),
    moe_suite("skewed/granite-real", (64, 4096), 0.5, GRANITE_ROWS, skew="real", **GRANITE),
    moe_suite("skewed/granite-same-experts", (64, 4096), 0.5, GRANITE_ROWS,
              skew="same_experts", **GRANITE),
)  # fmt: skip

SHAPES = brief(
    moe_suite(
        "shapes/deepseek-v3-tp8-fp8", (1, 64, 4096), 3.5,
        [OUR_MOE, SGLANG_MOE, HUMMING_INDEXED, LARGE_GROUPED,
         replace(DEEPGEMM_CONTIGUOUS, sizes=LARGE)],
        **DEEPSEEK_V3 | {"inner": 256},
    ),
    moe_suite(
        "shapes/qwen3-235b-int4", (1, 64, 4096), 3,
        [OUR_MOE, *together("{suite}: Humming", HUMMING_INDEXED, HUMMING_GROUPED),
         replace(MARLIN_INT4, sizes=range(2))],
        format="int4", **shape_of("qwen3-235b"),
    ),
    moe_suite("shapes/granite-1b-bf16", (1, 64, 4096), 0.5, GRANITE_ROWS, **GRANITE),
)  # fmt: skip

# FlashInfer-Bench's moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048: for each of its
# token counts, the first of the rank's 32 experts.
WORKLOADS = {
    1: 32, 7: 192, 14: 0, 15: 32, 16: 224, 32: 32, 52: 160, 53: 32, 54: 128, 55: 128, 56: 64,
    57: 96, 58: 64, 59: 160, 62: 96, 80: 96, 901: 96, 11948: 128, 14107: 32,
}  # fmt: skip

FLASHINFER_BENCH = brief(
    moe_suite(
        "flashinfer-bench", tuple(WORKLOADS), 3,
        [
            *together(ON_RANK, OUR_MOE, replace(HUMMING_INDEXED, sizes=SMALL),
                      replace(DEEPGEMM_MASKED, sizes=LARGE)),
            replace(SGLANG_MOE, sizes=SMALL),  # a worker of its own, for its many configs
        ],
        local_by_tokens={size: range(first, first + 32) for size, first in WORKLOADS.items()},
        **DEEPSEEK_RANK,
    ),
    figure="geometric mean",
)  # fmt: skip

SKINNY_ROWS = together(ON_PARTS, OUR_GEMM, Row("cuBLAS", "peers.pytorch.bf16_gemm"))
SKINNY = brief(
    *(
        dense_suite(f"skinny-bf16/N={n}", (1, 2, 4, 8, 16), SKINNY_ROWS, format="bf16", n=n, k=7168)
        for n in (256, 384, 2112)
    )
)


def step(name: str, tolerance: float, variants: Sequence[Options] = ({},)) -> Suite:
    """One step of the DeepSeek-V3 rank."""
    ours = Row("cumoe", f"ours.{name}")
    peer = Row("SGLang ep_moe", f"peers.sglang_ep.{name}", SGLANG, variants)
    shape = {key: DEEPSEEK_RANK[key] for key in ("router", "local", "hidden", "inner")}
    problem = lazy(f"steps.{name.capitalize()}", **shape)
    rows = together(ON_PARTS, ours, peer)
    return Suite(f"steps/{name}", problem, (1, 64, 4096), None, tolerance, 2.5, rows)


STEPS = brief(
    step("plan", 0),
    step("dispatch", 0, [{"block": block} for block in (1024, 4096, 8192)]),
    step("activate", 0.03),
    step("combine", 0.005, [{"kernel": kernel} for kernel in ("post_reorder", "ep_gather")]),
)

HOST_TIME = brief(
    *(
        moe_suite(
            f"host-time/{name}", (1,), 3,
            [Row("cumoe", "ours.routed_moe", variants=[{"native": native}], process=ON_RANK)],
            **DEEPSEEK_RANK,
        )
        for name, native in (("cupy", True), ("torch", False))
    ),
    on_host="median",
)  # fmt: skip

# It takes most of the card, so it comes last, when the other workers have given it back.
TENFOLD = replace(
    moe_suite("tenfold", (14107, 141070), 28, [OUR_MOE], **DEEPSEEK_RANK), figure="growth"
)

SUITES = [*SKEWED, *SHAPES, *FLASHINFER_BENCH, *SKINNY, *STEPS, *HOST_TIME, TENFOLD]
