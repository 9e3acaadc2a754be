"""FlashInfer's Colonels: both GEMMs of a block-FP8 layer in one kernel, which adds to the output.

Its own sort needs headers that are not in the wheel, so the tables come from `glue`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.flashinfer_layout import up_first
from benchmarks.peers.flashinfer_loader import fused_moe
from benchmarks.problems import Moe, Run, Weight, empty, per_weight

SWIGLU = 0
FIELDS = "variant", "block_m", "block_n", "warp_n", "stages", "red_store"
PLAIN, PERSISTENT = "w8a8", "w8a8_persistent"

# By the most rows that an expert gets on average: the best of 22 on an H200. A tile spans
# `block_n * warp_n` rows of weights.
TACTICS = {
    2: [(PLAIN, 8, 32, 8, 5, False), (PLAIN, 8, 64, 4, 2, False), (PLAIN, 8, 64, 4, 3, False)],
    8: [(PLAIN, 16, 64, 4, 2, False), (PERSISTENT, 16, 64, 8, 3, False)],
    24: [(PERSISTENT, 32, 32, 8, 5, False), (PERSISTENT, 32, 64, 8, 2, False)],
    64: [(PLAIN, 48, 32, 8, 4, False), (PERSISTENT, 48, 64, 8, 2, False)],
    1 << 31: [
        (PERSISTENT, 64, 64, 8, 2, False),
        (PERSISTENT, 96, 64, 8, 2, True),
        (PERSISTENT, 96, 32, 8, 3, True),
    ],
}


def candidates(p: Moe) -> list[dict[str, Any]]:
    """The tactics for this many rows whose tile fits in the first GEMM's width."""
    tactics = next(each for rows, each in TACTICS.items() if p.routes <= rows * p.local_experts)
    found = (dict(zip(FIELDS, tactic, strict=True)) for tactic in tactics)
    return [each for each in found if each["block_n"] * each["warp_n"] <= p.w13.shape[1]]


@per_weight
def _prepared(w13: Weight, w2: Weight) -> dict[str, Any]:
    (experts, hidden, inner), w1 = w2.shape, up_first(w13)
    return fused_moe("api").ColonelsFp8BlockConfig.prepare_weights(
        w1.data, w2.data, num_local_experts=experts, hidden_size=hidden, intermediate_size=inner,
        w1_scale=w1.scale, w2_scale=w2.scale,
    )  # fmt: skip


def moe(p: Moe, **fields: Any) -> Run:
    """The input's scales are given by rows, as the kernel reads them, which spares a transpose."""
    w, tactic = _prepared(p.w13, p.w2), fused_moe("api").ColonelsTactic(**fields)
    sort = glue.sort if p.tokens >= 1024 else glue.align  # the faster of the two

    def run() -> Tensor:
        weights, ids = glue.route(p)
        route_of_row, expert_of_tile, total, *_ = sort(p, ids, tactic.block_m)
        out = empty(*p.x.shape)
        if not fused_moe("backends.colonels.runtime").launch(
            tactic, SWIGLU, p.x, w["w1"], w["w2"], (route_of_row, expert_of_tile, total[:1]),
            weights, out, x_scale=p.x_scale, w1_scale=w["w1_scale"], w2_scale=w["w2_scale"],
        ):  # fmt: skip
            raise ValueError(f"Colonels cannot launch {tactic} for this shape")
        return out

    return run
