"""Marlin's W4A16 dense and MoE GEMMs, as SGLang compiles and calls them."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import gettempdir
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.peers import glue
from benchmarks.peers.sglang_loader import ops, sglang_root
from benchmarks.problems import Gemm, Moe, Run, Weight, empty, per_weight

# Marlin names a weight type by its fields packed in one integer: exponent bits, mantissa bits
# << 8, signed << 16, bias << 17, finite only << 49, NaN encoding << 50.
TYPES = {
    **dict.fromkeys(("int4", "int4_32"), SimpleNamespace(id=4 << 8 | 8 << 17 | 1 << 50)),
    "mxfp4": SimpleNamespace(id=2 | 1 << 8 | 1 << 16 | 1 << 49),
}


class Repacked(NamedTuple):
    data: Tensor
    scale: Tensor
    group_index: Tensor | None  # sorted, under act-order
    order: Tensor | None  # the columns in that order


@per_weight
def _repack(w: Weight, parts: int = 1, pad_n: int = 0, pad_k: int = 0) -> Repacked:
    """Weights and scales in Marlin's order; for MXFP4, K and each part of N padded with zeros."""
    assert w.scale is not None and w.zero is None
    data, scale = w.data, w.scale
    if w.format == "mxfp4":
        data, scale = (
            pad(
                t.view(torch.uint8).unflatten(1, (parts, -1)), (0, pad_k // step, 0, pad_n)
            ).flatten(1, 2)
            for t, step in ((data, 2), (scale, 32))
        )
    experts, n, k = len(data), data.shape[1], data.shape[2] * 2
    group_index, order = None, None
    if w.group_index is not None:
        group_index, order = (t.int() for t in w.group_index.sort(stable=True))
    repack = ops("quantization.gptq_marlin_repack").gptq_marlin_repack
    orders = [empty(0, dtype=torch.int32)] * experts if order is None else order
    packed = [
        repack(matrix.view(torch.int32).T.contiguous(), columns, k, n, 4)
        for matrix, columns in zip(data, orders, strict=True)
    ]
    scale = scale.mT.reshape(-1, 8, 8).mT
    if w.format == "mxfp4":
        scale = scale.reshape(-1, 2, 2).mT
    scale = scale.reshape(experts, -1, n).view(w.scale.dtype)
    return Repacked(torch.stack(packed), scale, group_index, order)


@cache
def _locks() -> Tensor:
    processors = torch.cuda.get_device_properties().multi_processor_count
    return empty(4 * processors, dtype=torch.int32).zero_()


def moe(p: Moe) -> Run:
    """H is padded to 256 and I to 128, as in SGLang; padding the input is not timed."""
    experts, hidden, inner = p.w2.shape
    pad_h, pad_i = -hidden % 256, -inner % 128
    w13, w2, locks = _repack(p.w13, 2, pad_i, pad_h), _repack(p.w2, 1, pad_h, pad_i), _locks()
    p = replace(p, x=pad(p.x, (0, pad_h))) if pad_h else p
    tile = next((t for t in (8, 16, 32, 48) if p.routes / experts < 0.9 * t), 64)

    def run() -> Tensor:
        weights, ids = glue.route(p)
        *tables, live = glue.align(p, ids, tile)

        def gemm(a: Tensor, w: Repacked, n: int, down: bool) -> Tensor:
            return ops("moe.moe_wna16_marlin").moe_wna16_marlin_gemm(
                a, empty(p.routes, n), w.data, None, w.scale, None, None, w.group_index, w.order,
                locks, *tables, weights,
                moe_block_size=tile, top_k=1 if down else p.router.top_k, mul_topk_weights=down,
                is_ep=False, b_q_type=TYPES[p.w2.format], size_m=len(a), size_n=n,
                size_k=a.shape[1], use_atomic_add=p.w2.format != "mxfp4", use_fp32_reduce=True,
                expert_ids_are_sorted=True, has_inactive_prefix_count=True,
            )  # fmt: skip

        act = glue.swiglu(gemm(p.x, w13, 2 * (inner + pad_i), down=False))
        return glue.add_routes(p, gemm(act, w2, hidden + pad_h, down=True), live)[:, :hidden]

    return run


def decode(p: Moe) -> Run:
    """`moe` from a quicker build, which has only tiles of 8 rows, for groups of 32 and 128."""
    wanted = "M_BLOCK_SIZE_8 && (GROUP_BLOCKS == 2 || GROUP_BLOCKS == 8)"
    _trimmed("moe.moe_wna16_marlin", "marlin_moe/moe_wna16_marlin.cuh", wanted)
    return moe(p)


@cache
def _trimmed(name: str, header: str, wanted: str) -> Any:
    """One of SGLang's modules, which this process then builds with only the `wanted` kernels.

    Those are unchanged. With the kernels of every format and tile, a build takes minutes.
    """
    module, source = ops(name), sglang_root() / "kernels/jit/csrc/gemm" / header
    copy = Path(gettempdir()) / f"trimmed_{source.name}"  # its path is part of the cache's key
    choice = "kernel = Marlin<"
    copy.write_text(source.read_text().replace(choice, f"if constexpr ({wanted}) {choice}"))
    load = module.load_jit
    changes = {"cuda_files": [str(copy)], "extra_include_paths": [str(source.parent)]}
    module.load_jit = lambda *args, **options: load(*args, **options | changes)
    return module


def gemm(p: Gemm) -> Run:
    (_, n, k), w = p.w.shape, _repack(p.w)
    wanted = "W_TYPE.id() == host::kU4B8.id() && GROUP_BLOCKS == 8"  # INT4 in groups of 128
    return partial(
        _trimmed("gemm.gptq_marlin", "marlin/gptq_marlin.cuh", wanted).gptq_marlin_gemm,
        p.x, None, w.data[0], w.scale[0], None, None, None, None, _locks(), TYPES[p.w.format],
        len(p.x), n, k, use_fp32_reduce=True,
    )  # fmt: skip
