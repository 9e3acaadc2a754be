"""FlashInfer's CuTe-DSL MoE for Hopper, in BF16: two GEMMs, of which the second adds to the output.

Its own sort needs headers that are not in the wheel, so the tables come from `glue`.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers import glue
from benchmarks.peers.flashinfer_loader import fused_moe
from benchmarks.peers.flashinfer_tactics import for_rows
from benchmarks.problems import Moe, Run, Weight, empty, per_weight

UP = "sm90_contiguous_gather_grouped_gemm_act_fusion"  # a module, and its function
DOWN = "sm90_contiguous_grouped_gemm_finalize_fusion"

# By the most rows that an expert gets on average, the best on an H200: the rows of a tile, and its
# columns in each GEMM. Clusters and a swizzled order of tiles gained nothing.
FIELDS = "rows", "up_columns", "down_columns"
TACTICS = {8: [(64, 128, 64), (64, 128, 128)], 1 << 31: [(128, 192, 256), (128, 256, 256)]}


def candidates(p: Moe) -> list[dict[str, Any]]:
    return [dict(zip(FIELDS, tactic, strict=True)) for tactic in for_rows(p, TACTICS)]


@triton.jit(do_not_specialize=["routes"])
def _ends_kernel(route_of_row, total, end_of_tile, live_tiles, routes, ROWS: tl.constexpr):
    """Where the padding of each tile starts, and how many tiles are in use."""
    tile = tl.program_id(0)
    route = tl.load(route_of_row + tile * ROWS + tl.arange(0, ROWS))
    tl.store(end_of_tile + tile, tile * ROWS + tl.sum((route < routes).to(tl.int32)))
    tl.store(live_tiles, tl.load(total) // ROWS, tile == 0)


@per_weight
def _interleaved(w13: Weight) -> Tensor:
    return fused_moe(f"cute_dsl.{UP}").interleave_up_gate_sm90(w13.data)


def moe(p: Moe, rows: int, up_columns: int, down_columns: int) -> Run:
    """The output is zeroed on a second stream, as FlashInfer does it."""
    up, down = (getattr(fused_moe(f"cute_dsl.{name}"), name) for name in (UP, DOWN))
    w13, top_k = _interleaved(p.w13), p.router.top_k

    def run() -> Tensor:
        weights, ids = glue.route(p)
        route_of_row, expert_of_tile, total = glue.tables(p, ids, rows)
        ends, live = torch.empty_like(expert_of_tile), empty(1, dtype=torch.int32)
        _ends_kernel[(len(ends),)](route_of_row, total, ends, live, p.routes, ROWS=rows)
        tables, out = (expert_of_tile, ends, route_of_row, live), empty(*p.x.shape)
        main, side = torch.cuda.current_stream(), glue.second_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            out.zero_()
        hidden = up(
            p.x, w13, *tables, topk=top_k, permuted_m=len(route_of_row),
            tile_shape_mn=(rows, up_columns),
        )  # fmt: skip
        main.wait_stream(side)
        return down(
            hidden, p.w2.data, *tables, weights, out, topk=top_k, tile_shape_mn=(rows, down_columns)
        )

    return run
