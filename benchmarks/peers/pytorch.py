"""What PyTorch ships: cuBLAS and CUTLASS GEMMs."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from benchmarks.peers import glue
from benchmarks.problems import Gemm, Moe, Run, empty


def moe(p: Moe) -> Run:
    """Two BF16 `torch._grouped_mm` calls, with the same fast glue as the other peers."""

    def run() -> Tensor:
        weights, ids = glue.route(p)
        layout = glue.sort(p, ids)
        x, ends = empty(p.routes, p.x.shape[1]), layout.offsets[1:]
        glue.scatter(p, layout.row_of_route, x, None)
        act = glue.swiglu(torch._grouped_mm(x, p.w13.data.mT, ends))
        return glue.gather(
            p, torch._grouped_mm(act, p.w2.data.mT, ends), layout.row_of_route, weights
        )

    return run


def bf16_gemm(p: Gemm) -> Run:
    """cuBLAS on weights that were dequantized beforehand."""
    return partial(torch.mm, p.x, p.w.dequantize(0).bfloat16().T)


def fp8_gemm(p: Gemm, fast_accum: bool = False) -> Run:
    """`torch._scaled_mm` with row or block scales. Block scales need M padded to four."""
    assert p.x_scale is not None and p.w.scale is not None
    m, x, scale = len(p.x), p.x, p.x_scale
    if p.w.format == "fp8_block":
        rows = torch.arange(m + -m % 4, device=x.device) % m
        x, scale = x[rows], scale[rows].T.contiguous().T
    w, w_scale = p.w.data[0].T, p.w.scale[0].T
    return lambda: torch._scaled_mm(
        x, w, scale, w_scale, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )[:m]
