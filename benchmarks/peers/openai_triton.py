"""OpenAI's triton_kernels (`matmul_ogs`), from vLLM's wheel, for BF16 and MXFP4 weights."""

from __future__ import annotations

import sys
from dataclasses import replace
from importlib.metadata import distribution
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.peers import glue
from benchmarks.problems import Moe, Run, Weight, empty, per_weight
from benchmarks.router import Router

# The package imports itself by its top-level name.
sys.path.insert(0, str(distribution("vllm").locate_file("vllm/third_party")))

from triton_kernels import matmul_ogs as ogs
from triton_kernels import routing, tensor
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.tensor_details import layout

Config = dict[str, Any]

# By format and tokens: the tile height and each GEMM's arguments to `_flags`. These are the best
# of about 20 configs for each GEMM, on an H100 at Qwen3-30B's and GPT-OSS's shapes, and a few
# neighbours.
TUNED: dict[str, dict[int, list[tuple[int, Config, Config]]]] = {
    "bf16": {
        1: [
            (16, {"n": 128, "k": 128, "warps": 4, "stages": 4},
                 {"n": 64, "k": 128, "warps": 4, "stages": 3}),
            (16, {"n": 128, "k": 64, "warps": 4, "stages": 8},
                 {"n": 128, "k": 128, "warps": 4, "stages": 4}),
        ],
        64: [
            (16, {"n": 256, "k": 128, "warps": 8, "stages": 3},
                 {"n": 128, "k": 128, "warps": 4, "stages": 2}),
            (16, {"n": 64, "k": 256, "warps": 4, "stages": 3},
                 {"n": 256, "k": 128, "warps": 8, "stages": 3}),
        ],
        1024: [
            (128, {"n": 128, "k": 64, "warps": 4, "stages": 3},
                  {"n": 256, "k": 64, "warps": 8, "stages": 4}),
            (64, {"n": 128, "k": 64, "warps": 4, "stages": 3},
                 {"n": 128, "k": 64, "warps": 4, "stages": 4, "group": 1}),
        ],
        8192: [
            (128, {"n": 256, "k": 64, "warps": 8, "stages": 4, "persistent": True},
                  {"n": 256, "k": 64, "warps": 8, "stages": 4, "subtile": 2, "persistent": True}),
            (128, {"n": 256, "k": 64, "warps": 8, "stages": 4, "subtile": 2, "persistent": True},
                  {"n": 256, "k": 64, "warps": 8, "stages": 4, "subtile": 4, "persistent": True}),
        ],
    },
    "mxfp4": {
        1: [
            (16, {"n": 128, "k": 256, "warps": 4, "stages": 4},
                 {"n": 128, "k": 128, "warps": 4, "stages": 4}),
            (16, {"n": 256, "k": 128, "warps": 8, "stages": 4},
                 {"n": 128, "k": 128, "warps": 4, "stages": 6}),
        ],
        64: [
            (16, {"n": 128, "k": 128, "warps": 4, "stages": 4},
                 {"n": 128, "k": 128, "warps": 4, "stages": 3, "group": 1}),
            (16, {"n": 128, "k": 128, "warps": 4, "stages": 6},
                 {"n": 256, "k": 128, "warps": 8, "stages": 4}),
        ],
        1024: [
            (64, {"n": 256, "k": 64, "warps": 4, "stages": 4},
                 {"n": 256, "k": 64, "warps": 4, "stages": 4}),
            (128, {"n": 128, "k": 128, "warps": 4, "stages": 3},
                  {"n": 128, "k": 128, "warps": 4, "stages": 3}),
            (64, {"n": 256, "k": 128, "warps": 4, "stages": 3},
                 {"n": 256, "k": 128, "warps": 4, "stages": 3}),
        ],
        8192: [
            (128, {"n": 128, "k": 128, "warps": 4, "stages": 3},
                  {"n": 128, "k": 128, "warps": 4, "stages": 3}),
            (128, {"n": 128, "k": 128, "warps": 4, "stages": 3, "group": 4},
                  {"n": 128, "k": 128, "warps": 4, "stages": 3, "group": 4}),
            (128, {"n": 128, "k": 128, "warps": 4, "stages": 3, "group": 16},
                  {"n": 128, "k": 128, "warps": 4, "stages": 3, "group": 16}),
        ],
    },
}  # fmt: skip
TUNED_ROUTERS = {"bf16": Router(128, 8), "mxfp4": Router(32, 4)}


@triton.jit
def _swiglu(gate_up):
    """Plain SwiGLU on interleaved columns; the package's own is GPT-OSS's variant."""
    gate, up = gate_up.reshape(gate_up.shape[0], gate_up.shape[1] // 2, 2).split()
    return gate * tl.sigmoid(gate) * up


SWIGLU = ogs.FusedActivation(ogs.FnSpecs("plain_swiglu", _swiglu, ()), (), 2)


@per_weight
def _repack(w: Weight, parts: int, warps: int | None) -> tuple[Any, ogs.PrecisionConfig]:
    """[E, K, N] weights with the parts of N interleaved; MXFP4 is swizzled for `warps` warps."""

    def interleave(t: Tensor) -> Tensor:
        return t.unflatten(1, (parts, -1)).transpose(1, 2).flatten(1, 2).contiguous()

    if w.scale is None:
        return interleave(w.data).mT, ogs.PrecisionConfig()
    values = tensor.wrap_torch_tensor(interleave(w.data).mT, tensor.FP4)
    values = tensor.convert_layout(values, layout.HopperMXValueLayout, mx_axis=1)
    # The kernel reads scales without a mask, so they must fill its last tile (up to 256 x 256).
    _, n, groups = w.scale.shape
    scale = pad(interleave(w.scale.view(torch.uint8)), (0, -groups % 8, 0, -n % 256))
    scale = tensor.convert_layout(
        tensor.wrap_torch_tensor(scale.mT), layout.HopperMXScaleLayout, mx_axis=1, num_warps=warps
    )
    return values, ogs.PrecisionConfig(weight_scale=scale)


def stock(p: Moe) -> Run:
    """The package's own router, heuristics and combine; for MXFP4, with vLLM's Hopper settings."""
    mxfp4 = p.w13.format == "mxfp4"
    warps = 8 if mxfp4 else None
    (w13, up), (w2, down) = _repack(p.w13, 2, warps), _repack(p.w2, 1, warps)

    def run() -> Tensor:
        data, gather, scatter = routing.routing(p.logits, p.router.top_k)
        opt_flags.update_opt_flags_constraints({"split_k": 1} if mxfp4 else {})
        try:
            act = ogs.matmul_ogs(p.x, w13, None, data, gather, None, up, fused_activation=SWIGLU)
            return ogs.matmul_ogs(act, w2, None, data, None, scatter, down, gammas=data.gate_scal)
        finally:
            opt_flags.reset_opt_flags_constraints()

    return run


@triton.jit(do_not_specialize=["routes", "capacity", "max_tiles", "tile"])
def _tables_kernel(
    ids, weights, counts, row_of_route, route_of_row, weight_of_row, offsets, tiles, tile_total,
    routes, capacity, max_tiles, tile,
    COUNTED: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Program i lists expert i's tiles, and places block i of the slots that `glue.count` gave.

    If not COUNTED, all routes fit one block, and it counts and places expert i's routes itself.
    """
    pid, lane, experts = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, EXPERTS)
    if COUNTED:
        route = pid * BLOCK + lane
        mine = route < routes
        sizes, slot = tl.load(counts + experts), tl.load(row_of_route + route, mine, other=0)
        row = tl.gather(tl.cumsum(sizes, 0) - sizes, slot // capacity, 0) + slot % capacity
    else:
        route = lane
        expert = tl.load(ids + route, route < routes, other=EXPERTS)
        sizes, mine = tl.histogram(expert, EXPERTS, route < routes), expert == pid
        row = tl.sum((expert < pid).to(tl.int32)) + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(row_of_route + route, row, mine)
    tl.store(route_of_row + row, route, mine)
    tl.store(weight_of_row + row, tl.load(weights + route, route < routes), mine)

    if pid < EXPERTS:
        if not COUNTED:
            tl.store(counts + experts, sizes, experts == pid)
        tl.store(offsets + pid, tl.sum(tl.where(experts < pid, sizes, 0)))
        start = tl.sum(tl.where(experts < pid, tl.cdiv(sizes, tile), 0))
        end = tl.sum(tl.where(experts <= pid, tl.cdiv(sizes, tile), 0))
        last = pid == EXPERTS - 1  # also marks the tiles left over as idle
        stop = tl.where(last, max_tiles, end)
        for first in range(start, stop, BLOCK):
            at = first + lane
            tl.store(tiles + at, tl.where(at < end, (at - start) << 16 | pid, -1), at < stop)
        tl.store(tile_total, end, last)


def _tables(
    p: Moe, ids: Tensor, weights: Tensor, tile: int
) -> tuple[routing.RoutingData, Tensor, Tensor]:
    """What `matmul_ogs` reads for one tile height, each row's route, and each route's row."""
    experts, counted = p.local_experts, p.routes > 512
    assert experts == p.router.experts, "remote routes are not handled"
    data = routing.RoutingData(empty(p.routes, dtype=torch.float32), None, experts, p.router.top_k)
    counts, row_of_route, route_of_row, offsets, tiles, tile_total = (
        empty(size, dtype=torch.int32)
        for size in (experts, p.routes, p.routes, experts, data.n_blocks(p.routes, tile), 1)
    )
    if counted:
        counts, row_of_route = glue.count(p, ids, p.tokens)
    block = 256 if counted else max(32, triton.next_power_of_2(p.routes))
    _tables_kernel[(max(experts, triton.cdiv(p.routes, block)),)](
        ids, weights, counts, row_of_route, route_of_row, data.gate_scal, offsets, tiles,
        tile_total, p.routes, p.tokens, len(tiles), tile,
        COUNTED=counted, EXPERTS=experts, BLOCK=block, num_warps=1 if block == 32 else 4,
    )  # fmt: skip
    data.expt_hist = counts
    data.expt_data = routing.ExptData(counts, offsets, {tile: tile_total}, {tile: tiles})
    return data, route_of_row, row_of_route


def _flags(
    tile: int, n: int, k: int, warps: int, stages: int,
    group: int = 8, persistent: bool = False, subtile: int = 1,
) -> opt_flags.OptFlags:  # fmt: skip
    return opt_flags.OptFlags(
        block_m=tile, block_n=n, block_k=k, num_warps=warps, num_stages=stages, group_m=group,
        xcd_swizzle=1, w_cache_modifier=None, split_k=1, is_persistent=persistent,
        fused_scatter=False, idle_sms=0, epilogue_subtile=subtile, arch=None,
        target_kernel_kwargs={},
    )  # fmt: skip


def _matmul(flags: opt_flags.OptFlags, x: Tensor, w: Any, *routes: Any, **options: Any) -> Tensor:
    with patch.object(opt_flags, "_opt_flags", flags):  # `set_opt_flags` works only once
        return ogs.matmul_ogs(x, w[0], None, *routes, precision_config=w[1], **options)


def _nearest(p: Moe) -> list[list[tuple[int, Config, Config]]]:
    """The tiles tuned for as many rows an expert, or for the next fewer and more."""
    table, tuned_for = TUNED[p.w13.format], TUNED_ROUTERS[p.w13.format]
    tokens = p.routes * tuned_for.experts / (p.router.experts * tuned_for.top_k)
    below = max((size for size in table if size <= tokens), default=min(table))
    above = min((size for size in table if size >= tokens), default=max(table))
    return [table[size] for size in sorted({below, above})]


def candidates(p: Moe) -> list[dict[str, Any]]:
    return [
        {"tile": tile, "up": up, "down": down, "combine": combine}
        for tiles in _nearest(p)
        for tile, up, down in tiles
        for combine in ("gather", "sum", "own")
    ]


def likeliest(p: Moe) -> list[dict[str, Any]]:
    """The first tiles of each size, with the combine that is the fastest on GPT-OSS-20B."""
    return [
        {"tile": tile, "up": up, "down": down, "combine": "sum" if tile == 16 else "gather"}
        for (tile, up, down), *_ in _nearest(p)
    ]


def tuned(p: Moe, tile: int, up: Config, down: Config, combine: str) -> Run:
    """The other peers' router, and tiles chosen by us.

    `combine` is "gather" or "sum" for one of the other peers' two ways, or "own" for the package's.
    """
    mxfp4 = p.w13.format == "mxfp4"
    w13 = _repack(p.w13, 2, up["warps"] if mxfp4 else None)
    w2 = _repack(p.w2, 1, down["warps"] if mxfp4 else None)
    up_flags = _flags(tile, **up)
    down_flags = replace(_flags(tile, **down), fused_scatter=combine == "sum")

    def run() -> Tensor:
        weights, ids = glue.route(p)
        data, route_of_row, row_of_route = _tables(p, ids, weights, tile)
        gather = routing.GatherIndx(route_of_row, row_of_route)
        act = _matmul(up_flags, p.x, w13, data, gather, fused_activation=SWIGLU)
        if combine == "gather":
            y = _matmul(down_flags, act, w2, data)
            return glue.gather(p, y, row_of_route.view_as(ids), weights)
        if combine == "sum":
            data = replace(data, n_expts_act=1)  # the GEMM then writes each route's own row
        scatter = routing.ScatterIndx(row_of_route, route_of_row)
        y = _matmul(down_flags, act, w2, data, None, scatter, gammas=data.gate_scal)
        return glue.add_routes(p, y, ids) if combine == "sum" else y

    return run
