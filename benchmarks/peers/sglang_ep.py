"""SGLang's `ep_moe` kernels one at a time: those of its masked pipeline, all in Triton."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.formats import FP8
from benchmarks.peers.sglang_loader import ops
from benchmarks.problems import Run, empty
from benchmarks.steps import Activate, Combine, Dispatch, Plan, Step


def _kernels() -> Any:
    return ops("moe.ep_moe_kernels")


def _fp8_rows(p: Step, columns: int) -> tuple[Tensor, Tensor]:
    rows = len(p.local) * p.capacity
    return empty(rows, columns, dtype=FP8), empty(rows, columns // 128, dtype=torch.float32)


def plan(p: Plan) -> Run:
    """Atomics hand out the rows, so their order within an expert varies."""
    index = _kernels().fused_moe_dispatch_index
    return partial(index, p.routing[1], len(p.local), p.capacity, p.local.start)


def dispatch(p: Dispatch, block: int) -> Run:
    """SGLang's own `block` is 1024 values."""
    x, rows, (codes, scale) = p.x, p.rows, _fp8_rows(p, p.hidden)
    fill, groups = _kernels().fill_gateup_input_triton_kernel[(p.tokens,)], scale.shape[1]

    def run() -> tuple[Tensor, Tensor]:
        fill(
            x.data, x.scale, codes, scale, rows, rows, p.router.top_k, p.hidden, groups, p.capacity,
            groups, 1, BLOCK_SIZE=block,
        )  # fmt: skip
        return codes, scale

    return run


def activate(p: Activate) -> Run:
    out, counts = _fp8_rows(p, p.inner), p.counts
    by_expert = [rows.view(len(p.local), p.capacity, -1) for rows in (p.gate_up, *out)]

    def run() -> tuple[Tensor, Tensor]:
        _kernels().silu_and_mul_masked_post_quant_fwd(*by_expert, 128, counts)
        return out

    return run


def combine(p: Combine, kernel: str) -> Run:
    """`kernel` is "post_reorder", the masked pipeline's, or "ep_gather", the contiguous one's."""
    y, rows, weights, out = p.y, p.rows, p.routing[0], empty(p.tokens, p.hidden)

    def run() -> Tensor:  # both read ids only for their sign, so the rows can stand in
        if kernel == "ep_gather":
            _kernels().ep_gather(y, rows, weights, rows, out)
        else:
            shape = p.router.top_k, p.tokens, p.hidden
            _kernels().post_reorder_deepgemm(y, out, rows, rows, weights, *shape, 1.0)
        return out

    return run
