"""The card's read bandwidth and cuBLAS rates, timed like any row. The floors come from them."""

from __future__ import annotations

from functools import partial

import torch

from benchmarks.problems import Run, empty, random_gemm
from benchmarks.timing import Replay, reader

READ_BYTES = 4 << 30
READ_BLOCKS = (4096, 16384)
N = 8192  # every side of the GEMMs


def _gemm(rate: str) -> Run:
    if rate == "bf16":
        p = random_gemm(N, "bf16", N, N)
        return partial(torch.mm, p.x, p.w.data[0].T)
    p = random_gemm(N, "fp8_row", N, N, "fp8_row")
    one = torch.ones((), device=p.x.device)
    return partial(
        torch._scaled_mm, p.x, p.w.data[0].T, one, one, out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )  # fmt: skip


def prepare(name: str) -> None:
    """Compile the readers, or load cuBLAS."""
    for run in [reader(1 << 20, b) for b in READ_BLOCKS] if name == "read" else [_gemm(name)]:
        run()


def measure(name: str, sustained: bool) -> dict[str, float]:
    """For "read", the bandwidth and the cost of the timer itself; else a rate: "bf16" or "fp8"."""
    if name == "read":
        read_us = min(Replay(reader(READ_BYTES, block)).burst() for block in READ_BLOCKS)
        tiny_us = Replay(empty(1).zero_).burst()
        return {"read_gb_s": READ_BYTES / read_us / 1e3, "one_tiny_kernel_us": tiny_us}
    replay = Replay(_gemm(name))
    found = {f"{name}_burst_tflops": 2 * N**3 / replay.burst() / 1e6}
    if sustained:
        found[f"{name}_sustained_tflops"] = 2 * N**3 / replay.sustained() / 1e6
    return found
