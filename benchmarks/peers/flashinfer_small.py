"""FlashInfer's specialized block-FP8 kernels for small batches on Hopper. They take BF16 tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.flashinfer_layout import up_first
from benchmarks.peers.flashinfer_loader import fused_moe
from benchmarks.problems import Moe, Run, per_weight

_up_first = per_weight(up_first)


def moe(p: Moe) -> Run:
    w1, dispatch = _up_first(p.w13), fused_moe("smallt_sm90")._moe_smallt_sm90_dispatch

    def run() -> Tensor:
        weights, ids = glue.route(p)
        scales = [w1.scale, p.w2.scale]
        out = dispatch(p.x, ids, weights, w1.data, p.w2.data, torch.bfloat16, scales, None, {})
        if out is None:
            raise ValueError("FlashInfer declined the call; its log says why")
        return out

    return run
