"""DeepGEMM's FP8 block-scale GEMMs, inside the MoE pipeline that SGLang builds around them."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from benchmarks.formats import FP8
from benchmarks.peers import glue
from benchmarks.peers.sglang_loader import ops
from benchmarks.problems import Gemm, Moe, Run, Weight, empty, per_weight

import deep_gemm  # isort: skip  (needs torch's libraries loaded first)


def masked(p: Moe, gemms_only: bool = False) -> Run:
    """The decode layout: every expert has room for all tokens."""
    deep_gemm.set_pdl(True)
    experts, hidden, inner = p.w2.shape
    capacity, expected = (p.tokens // 256 + 1) * 256, cdiv(p.expected_rows, experts)
    x = empty(experts, capacity, hidden, dtype=FP8)
    scale = empty(experts, hidden // 128, capacity, dtype=torch.float32)
    gate_up, y = empty(experts, capacity, 2 * inner), empty(experts, capacity, hidden)
    gemm = deep_gemm.fp8_m_grouped_gemm_nt_masked

    def first_half() -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, Tensor]]:
        weights, ids = glue.route(p)
        counts, rows = glue.count(p, ids, capacity)
        glue.scatter(p, rows, x, scale, column_major=capacity)
        gemm((x, scale.mT), (p.w13.data, p.w13.scale), gate_up, counts, expected)
        act = glue.swiglu_fp8(
            gate_up, masked_m=counts, expected_m=expected, column_major_scales=True
        )
        return weights, counts, rows, act

    def layer() -> Tensor:
        weights, counts, rows, act = first_half()
        gemm(act, (p.w2.data, p.w2.scale), y, counts, expected)
        return glue.gather(p, y, rows, weights)

    if not gemms_only:
        return layer
    _, counts, _, act = first_half()

    def gemms() -> Tensor:
        gemm((x, scale.mT), (p.w13.data, p.w13.scale), gate_up, counts, expected)
        gemm(act, (p.w2.data, p.w2.scale), y, counts, expected)
        return y

    return gemms


def contiguous(p: Moe, tile: int = 128, exact: bool = False, gemms_only: bool = False) -> Run:
    """The prefill layout: experts back to back, each padded to `tile` rows.

    The buffers hold the worst routing unless `exact`, which sizes them for this routing, as a
    server can when the host has been told the counts (DeepEP's normal mode).
    """
    deep_gemm.set_pdl(True)
    experts, hidden, inner = p.w2.shape
    used = min(p.routes, experts)
    tiles = sum(cdiv(n, tile) for n in p.counts) if exact else used + (p.routes - used) // tile
    size = tiles * tile
    x, scale = empty(size, hidden, dtype=FP8), empty(hidden // 128, size, dtype=torch.float32).T
    gate_up, y = empty(size, 2 * inner), empty(size, hidden)
    expert_of_row, starts = empty(size, dtype=torch.int32), empty(experts, dtype=torch.int32)
    rows = empty(p.tokens, p.router.top_k, dtype=torch.int32)

    def gemm(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor | None], out: Tensor) -> None:
        deep_gemm.set_mk_alignment_for_contiguous_layout(tile)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, expert_of_row)

    def first_half() -> tuple[Tensor, tuple[Tensor, Tensor]]:
        weights, ids = glue.route(p)
        counts, _ = glue.count(p, ids, 1)
        padded = ops("moe.triton_pad_expert_counts").pad_expert_counts(counts, tile, size)
        ops("moe.ep_moe_kernels").ep_scatter(
            p.x, p.x_scale, ids, padded, counts, starts, x, scale, expert_of_row, rows,
            expert_alignment=tile, expert_start=p.first_expert,
        )  # fmt: skip
        gemm((x, scale), (p.w13.data, p.w13.scale), gate_up)
        return weights, glue.swiglu_fp8(gate_up, column_major_scales=True)

    def layer() -> Tensor:
        weights, act = first_half()
        gemm(act, (p.w2.data, p.w2.scale), y)
        return glue.gather(p, y, rows, weights)

    if not gemms_only:
        return layer
    _, act = first_half()

    def gemms() -> Tensor:
        gemm((x, scale), (p.w13.data, p.w13.scale), gate_up)
        gemm(act, (p.w2.data, p.w2.scale), y)
        return y

    return gemms


@per_weight
def _mega_weights(w13: Weight, w2: Weight) -> tuple[Any, Any]:
    return deep_gemm.transform_weights_for_mega_moe_sm90((w13.data, w13.scale), (w2.data, w2.scale))


def mega(p: Moe) -> Run:
    """The one-kernel "mega MoE" as a single rank, where plain memory can be its shared buffer.

    The input is put in that buffer beforehand, as the quantizer before it would do.
    """
    assert p.x_scale is not None
    deep_gemm.set_pdl(True)
    (experts, hidden, inner), top_k = p.w2.shape, p.router.top_k
    step = deep_gemm._C.get_token_alignment_for_mega_moe()
    capacity = cdiv(p.tokens, step) * step
    size, slice_buffer = deep_gemm._C.get_symm_buffer_size_for_sm90_mega_moe(
        1, experts, capacity, top_k, hidden, inner, True, "swiglu"
    )
    buffer = empty(size, dtype=torch.int8).zero_()
    x, x_scale, local_ids, route_weights = (
        torch.from_dlpack(t)[: p.tokens] for t in slice_buffer(buffer)[:4]
    )
    x.view(FP8).copy_(p.x)
    x_scale.copy_(p.x_scale)
    world = SimpleNamespace(
        buffer=buffer, handle=SimpleNamespace(buffer_ptrs=[buffer.data_ptr()]),
        group=SimpleNamespace(rank=lambda: 0), num_max_tokens_per_rank=capacity,
        num_experts=experts, num_topk=top_k,
    )  # fmt: skip
    to_local = torch.arange(p.router.experts, device=buffer.device) - p.first_expert
    to_local[(to_local < 0) | (to_local >= experts)] = -1
    (w13, w2), out = _mega_weights(p.w13, p.w2), empty(p.tokens, hidden)

    def run() -> Tensor:
        weights, ids = glue.route(p)
        torch.index_select(to_local, 0, ids.flatten(), out=local_ids.view(-1))
        route_weights.copy_(weights)
        deep_gemm.fp8_mega_moe(out, w13, w2, world)
        return out

    return run


def gemm(p: Gemm, compiled_dims: str = "nk") -> Run:
    """The dense GEMM, with its input scales transposed beforehand."""
    assert p.w.scale is not None
    deep_gemm.set_pdl(True)
    a = p.x, deep_gemm.get_mn_major_tma_aligned_tensor(p.x_scale)
    b, out = (p.w.data[0], p.w.scale[0]), empty(len(p.x), p.w.shape[1])

    def run() -> Tensor:
        deep_gemm.fp8_gemm_nt(a, b, out, compiled_dims=compiled_dims)
        return out

    return run
