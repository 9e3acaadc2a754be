"""The steps around the GEMMs, shared by all MoE peers: SGLang's kernels and one of our own."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers.sglang_loader import ops
from benchmarks.problems import Moe, Quantize, Run, empty


def route(p: Moe, shared: int = 0) -> tuple[Tensor, Tensor]:
    """Weights and global expert ids, from SGLang's fused router. It can append shared experts."""
    return p.chosen or ops("moe.moe_fused_gate").moe_fused_gate(
        p.logits,
        p.bias,
        p.router.top_k + shared,
        num_fused_shared_experts=shared,
        scoring_func="softmax" if p.bias is None else "sigmoid",
        routed_scaling_factor=p.router.scale,
        apply_routed_scaling_factor_on_output=p.router.scale != 1,
        num_expert_group=p.router.groups,
        topk_group=p.router.keep_groups,
    )


def count(p: Moe, ids: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Rows of each local expert, and each route's `expert * capacity + rank` (-1 if remote)."""
    dispatch = ops("moe.ep_moe_kernels").fused_moe_dispatch_index
    return dispatch(ids, p.local_experts, capacity, p.first_expert)


@triton.jit(do_not_specialize=["routes", "capacity", "tile"])
def _place_kernel(
    counts, slots, route_of_row, expert_of_tile, offsets, total, routes, capacity, tile,
    EXPERTS: tl.constexpr, EXPERT_LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Program i turns its block of slots into rows, and pads and labels expert i's tiles."""
    pid, lane, experts = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, EXPERT_LANES)
    padded = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, other=0), tile) * tile
    starts = tl.cumsum(padded, 0) - padded

    route = pid * BLOCK + lane
    slot = tl.load(slots + route, route < routes, other=-1)
    row = tl.gather(starts, tl.maximum(slot, 0) // capacity, 0) + slot % capacity
    tl.store(slots + route, row, slot >= 0)
    tl.store(route_of_row + row, route, slot >= 0)

    if pid < EXPERTS:
        start = tl.sum(tl.where(experts < pid, padded, 0))
        end = tl.sum(tl.where(experts <= pid, padded, 0))
        padding = start + tl.load(counts + pid) + lane
        tl.store(route_of_row + padding, routes, padding < end)
        for first in range(start // tile, end // tile, BLOCK):
            tl.store(expert_of_tile + first + lane, pid, first + lane < end // tile)
        tl.store(offsets + pid, start)
        if pid == EXPERTS - 1:
            tl.store(offsets + EXPERTS, end)
            tl.store(total, end)


class Layout(NamedTuple):
    """Routes sorted by expert, each expert's rows padded to a whole number of tiles."""

    route_of_row: Tensor
    expert_of_tile: Tensor
    total: Tensor  # [1]: rows in use, padding included
    row_of_route: Tensor  # [T, top_k], -1 if remote
    offsets: Tensor  # [local experts + 1]


def _capacity(p: Moe, tile: int) -> int:
    rows = min(p.routes * tile, p.routes + (p.local_experts + 1) * (tile - 1))
    return triton.cdiv(rows, tile) * tile


def sort(p: Moe, ids: Tensor, tile: int = 1) -> Layout:
    """Sort the local routes and drop the remote ones, which SGLang's JIT align kernel keeps."""
    counts, slots = count(p, ids, p.tokens)
    rows, experts = _capacity(p, tile), p.local_experts
    route_of_row, expert_of_tile, offsets, total = (
        empty(size, dtype=torch.int32) for size in (rows, rows // tile, experts + 1, 1)
    )
    _place_kernel[(max(experts, triton.cdiv(p.routes, 256)),)](
        counts, slots, route_of_row, expert_of_tile, offsets, total, p.routes, p.tokens, tile,
        EXPERTS=experts, EXPERT_LANES=triton.next_power_of_2(experts), BLOCK=256,
    )  # fmt: skip
    return Layout(route_of_row, expert_of_tile, total, slots.view_as(ids), offsets)


def align(p: Moe, ids: Tensor, tile: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three tables an indexed GEMM reads, and a [T, top_k] tensor that is -1 if remote.

    With all experts local these come from SGLang, whose total has a second word for Marlin.
    """
    if p.local_experts < p.router.experts:
        layout = sort(p, ids, tile)
        return layout.route_of_row, layout.expert_of_tile, layout.total, layout.row_of_route
    if p.tokens == 1:
        single = ops("moe.moe_align_single_token").moe_align_single_token
        route_of_row, expert_of_tile, total = single(ids, tile, return_inactive_prefix_count=True)
        return route_of_row, expert_of_tile, total, ids
    rows, buckets = _capacity(p, tile), p.local_experts + 1
    route_of_row, expert_of_tile, total, scratch = (
        empty(size, dtype=torch.int32) for size in (rows, rows // tile, 2, buckets + 1)
    )
    ops("moe.moe_align").moe_align_block_size(
        ids, buckets, tile, route_of_row, expert_of_tile, total, scratch, True,
        write_inactive_prefix_count=True,
    )  # fmt: skip
    return route_of_row, expert_of_tile, total, ids


def tables(p: Moe, ids: Tensor, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first three of `Layout`, from the faster of the two sorts."""
    route_of_row, expert_of_tile, total, *_ = (sort if p.tokens >= 1024 else align)(p, ids, tile)
    return route_of_row, expert_of_tile, total[:1]


def scatter(
    p: Moe, row_of_route: Tensor, x: Tensor, scale: Tensor | None, column_major: int = 0
) -> None:
    """Copy tokens, and their scales if any, to their rows of `x` and `scale`.

    `column_major` is the rows for each expert if `scale` is [experts, groups, rows].
    """
    groups = 0 if p.x_scale is None else p.x_scale.shape[1]
    ops("moe.ep_moe_kernels").fill_gateup_input_triton_kernel[(p.tokens,)](
        p.x, p.x_scale, x, scale, row_of_route, row_of_route, p.router.top_k, p.x.shape[1],
        groups, column_major, groups, 1,
        BLOCK_SIZE=min(4096, triton.next_power_of_2(p.x.shape[1])),
        IS_FP8=scale is not None, SCALE_MN_MAJOR=column_major > 0,
    )  # fmt: skip


def swiglu(gate_up: Tensor) -> Tensor:
    return ops("activation.activation").silu_and_mul(gate_up)


def fp8(x: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Codes, and a float32 scale for each 128 of them."""
    return ops("quantization.per_token_group_quant").per_token_group_quant(x, **options)


def swiglu_fp8(gate_up: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    return fp8(gate_up, fuse_silu_and_mul=True, **options)


def gather(p: Moe, y: Tensor, row_of_route: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows of `y`."""
    out = empty(*p.x.shape)
    post_reorder = ops("moe.ep_moe_kernels").post_reorder_deepgemm
    post_reorder(y, out, row_of_route, row_of_route, weights, p.router.top_k, *p.x.shape, 1.0)
    return out


def add_routes(p: Moe, y: Tensor, live: Tensor) -> Tensor:
    """Each token's sum of its already weighted rows of `y` [T * top_k, H]."""
    kernels, y = ops("moe.moe_topk_sum"), y.view(p.tokens, p.router.top_k, -1)
    if p.local_experts < p.router.experts:
        return kernels.moe_topk_sum_masked(y, live, empty(*p.x.shape))
    return kernels.moe_topk_sum(y, empty(*p.x.shape))


@cache
def second_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def routing(p: Moe) -> Run:
    """The router alone."""
    return lambda: route(p)[0]


def quantize(p: Quantize) -> Run:
    """The quantizer alone."""
    return lambda: fp8(p.x)
