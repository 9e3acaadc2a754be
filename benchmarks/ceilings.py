"""The card's read bandwidth and cuBLAS rates, timed like any row. The floors come from them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.problems import Run, empty, random_gemm, random_weight
from benchmarks.timing import Replay, reader, warm_up

READ_BYTES = 4 << 30
READ_BLOCKS = (4096, 16384)
N = 8192  # every side of the GEMMs


def _gemms() -> dict[str, Run]:
    fp8, bf16 = random_gemm(N, "fp8_row", N, N), random_gemm(N, "bf16", N, N)
    one = torch.ones((), device=fp8.x.device)
    unscaled = partial(torch._scaled_mm, fp8.x, fp8.w.data[0].T, one, one, out_dtype=torch.bfloat16)
    return {
        "bf16": partial(torch.mm, bf16.x, bf16.w.data[0].T),
        "fp8": partial(unscaled, use_fast_accum=True),
        "fp8_promoted": partial(unscaled, use_fast_accum=False),
    }


def prepare() -> None:
    """Compile the readers and load cuBLAS, then give the memory back to the other workers."""
    warm_up()
    for block in READ_BLOCKS:
        reader(1 << 20, block)()
    for run in _gemms().values():
        run()
    del run
    random_weight.cache_clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def records() -> Iterator[dict[str, float]]:
    """Each ceiling as it is found, and the cost of the timer itself."""
    read_us = min(Replay(reader(READ_BYTES, block)).burst() for block in READ_BLOCKS)
    yield {"read_gb_s": READ_BYTES / read_us / 1e3}
    yield {"one_tiny_kernel_us": Replay(empty(1).zero_).burst()}
    for name, run in _gemms().items():
        replay = Replay(run)
        yield {
            f"{name}_burst_tflops": 2 * N**3 / replay.burst() / 1e6,
            f"{name}_sustained_tflops": 2 * N**3 / replay.sustained() / 1e6,
        }
