"""FlashInfer's Colonels, for BF16 and block FP8: both GEMMs in one kernel that adds to the output.

Its own sort needs headers that are not in the wheel, so the tables come from `glue`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.flashinfer_layout import up_first
from benchmarks.peers.flashinfer_loader import fused_moe
from benchmarks.peers.flashinfer_tactics import for_rows
from benchmarks.problems import Moe, Run, Weight, empty, per_weight

SWIGLU = 0

PLAIN, PERSISTENT, GEMV = "", "_persistent", "_gemv"  # the last takes no tables, but ids
VARIANTS = {"bf16": "bf16", "fp8_block": "w8a8"}
FIELDS = "variant", "block_m", "block_n", "warp_n", "stages", "red_store"
GEMV_FIELDS = "variant", "block_n", "warp_n", "z_split"

# By the most rows that an expert gets on average: the best on an H200.
TACTICS: dict[str, dict[int, list[tuple[Any, ...]]]] = {
    "bf16": {
        1: [(GEMV, 64, 4, 1), (GEMV, 64, 4, 2), (PLAIN, 8, 32, 8, 5, False)],
        8: [(PLAIN, 16, 64, 4, 3, False)],
        1 << 31: [(PERSISTENT, 80, 64, 8, 2, False), (PERSISTENT, 96, 64, 8, 2, False)],
    },
    "fp8_block": {
        2: [(PLAIN, 8, 32, 8, 5, False), (PLAIN, 8, 64, 4, 2, False), (PLAIN, 8, 64, 4, 3, False)],
        8: [(PLAIN, 16, 64, 4, 2, False), (PERSISTENT, 16, 64, 8, 3, False)],
        24: [(PERSISTENT, 32, 32, 8, 5, False), (PERSISTENT, 32, 64, 8, 2, False)],
        64: [(PLAIN, 48, 32, 8, 4, False), (PERSISTENT, 48, 64, 8, 2, False)],
        1 << 31: [
            (PERSISTENT, 64, 64, 8, 2, False),
            (PERSISTENT, 96, 64, 8, 2, True),
            (PERSISTENT, 96, 32, 8, 3, True),
        ],
    },
}


def _fields(format: str, kind: str, *values: Any) -> dict[str, Any]:
    names = GEMV_FIELDS if kind == GEMV else FIELDS
    return dict(zip(names, (VARIANTS[format] + kind, *values), strict=True))


def candidates(p: Moe) -> list[dict[str, Any]]:
    """The tactics for this many rows that take the layer's widths."""
    tactic = fused_moe("api").ColonelsTactic
    found = (_fields(p.w2.format, *each) for each in for_rows(p, TACTICS[p.w2.format]))
    return [each for each in found if tactic(**each).supports_shape(*p.w2.shape[1:], gated=True)]


@per_weight
def _prepared(w13: Weight, w2: Weight) -> dict[str, Any]:
    (experts, hidden, inner), w1 = w2.shape, up_first(w13)
    return fused_moe("backends.colonels.prepare").prepare_weights(
        w1.data, w2.data, num_local_experts=experts, hidden_size=hidden, intermediate_size=inner,
        fp8=w2.scale is not None, w1_scale=w1.scale, w2_scale=w2.scale,
    )  # fmt: skip


def moe(p: Moe, **fields: Any) -> Run:
    """The input's scales are given by rows, as the kernel reads them, which spares a transpose."""
    w, tactic = _prepared(p.w13, p.w2), fused_moe("api").ColonelsTactic(**fields)
    scales = {"x_scale": p.x_scale, "w1_scale": w.get("w1_scale"), "w2_scale": w.get("w2_scale")}
    unread, gemv = empty(1, dtype=torch.int32), tactic.variant.endswith(GEMV)

    def run() -> Tensor:
        weights, ids = glue.route(p)
        tables = (ids, unread, unread) if gemv else glue.tables(p, ids, tactic.block_m)
        out, launch = empty(*p.x.shape), fused_moe("backends.colonels.runtime").launch
        if not launch(tactic, SWIGLU, p.x, w["w1"], w["w2"], tables, weights, out, **scales):
            raise ValueError(f"Colonels cannot launch {tactic} for this shape")
        return out

    return run
