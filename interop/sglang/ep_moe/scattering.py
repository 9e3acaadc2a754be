"""Tokens copied to their experts' rows, in the compact, padded and masked layouts."""

from collections.abc import Sequence
from typing import Any

from .... import FP8_TENSOR, Format, dispatch, plan, quantize
from ....base.dtypes import E4M3, FLOATS, FP32, INDICES, INT32
from ....base.limits import ceil_div
from ....layouts import checks
from ...core.dlpack import Array, namespace
from ...dropin.arguments import FP8, any_array, flat_rows, numbers, rows_to_fill
from ...dropin.calls import stand_in
from ...dropin.quantizing import result_shape
from ...dropin.rows import row_numbers, scatter, slot_rows
from .launch import Kernel

__all__ = [
    "deepep_permute_triton_kernel",
    "ep_scatter",
    "fill_gateup_input_triton_kernel",
    "moe_ep_deepgemm_preprocess",
    "pre_reorder_for_cutlass_moe",
]

_TOKENS = (*FLOATS, *FP8)
_SCALES = (*FLOATS, INT32)


@Kernel
def deepep_permute_triton_kernel(
    input_ptr: Array,
    gateup_input_ptr: Array,
    src2dst_ptr: Array,
    topk_ids_ptr: Array | None,
    a1_scales_ptr: Array | None,
    topk: int,
    hidden_size: int,
    BLOCK_SIZE: int | None = None,
    *,
    programs: int | None = None,
) -> None:
    """Cast each token into the rows of its slots that are not negative. Nothing is scaled.

    From `[T, H]` into `[R, H]`. `src2dst` and the ids are `[T, k]`.
    """
    x, out = _ends("input", input_ptr, gateup_input_ptr, _TOKENS, hidden_size, programs)
    scatter(_cast(x, out), slot_rows(src2dst_ptr, src2dst_ptr, topk, len(x), len(out)), out)


@stand_in
def pre_reorder_for_cutlass_moe(
    input: Array,
    gateup_input: Array,
    src2dst: Array,
    topk_ids: Array,
    a1_scales: Array | None,
    num_local_experts: int,
    topk: int,
    num_tokens: int,
    hidden_size: int,
) -> None:
    """Cast `input / a1_scales` into the rows of the slots whose id is not `num_local_experts`.

    From `[T, H]` into `[R, H]`. `src2dst` and the ids are `[T, k]`.
    """
    skip = checks.integer("num_local_experts", num_local_experts, 1)
    tokens = checks.integer("num_tokens", num_tokens, 0)
    x, out = _ends("input", input, gateup_input, _TOKENS, hidden_size, tokens)
    rows = slot_rows(src2dst, topk_ids, topk, tokens, len(out), skip)
    scale = None if a1_scales is None else numbers("a1_scales", a1_scales, x)
    scatter(_cast(x, out, scale), rows, out)


@Kernel
def fill_gateup_input_triton_kernel(
    input_ptr: Array,
    scale_ptr: Array,
    gateup_input_ptr: Array,
    gateup_input_scale_ptr: Array,
    src2dst_ptr: Array,
    topk_ids_ptr: Array,
    topk: int,
    hidden_size: int,
    scale_size: int,
    BLOCK_SIZE: int | None = None,
    *,
    programs: int | None = None,
) -> None:
    """Copy each token and its scales to the rows of its slots whose id is not negative.

    From `[T, H]` and `[T, C]` into `[R, H]` and `[R, C]`. `src2dst` and the ids are `[T, k]`.
    """
    x, out = _ends("input", input_ptr, gateup_input_ptr, _TOKENS, hidden_size, programs)
    scale, out_scale = _ends(
        "scale", scale_ptr, gateup_input_scale_ptr, _SCALES, scale_size, len(x)
    )
    checks.array("gateup_input_scale", out_scale, (scale.dtype,), R=len(out), C=None)
    rows = slot_rows(src2dst_ptr, topk_ids_ptr, topk, len(x), len(out))
    scatter(_cast(x, out), rows, out)
    scatter(scale, rows, out_scale)


@stand_in
def moe_ep_deepgemm_preprocess(
    topk_ids: Array,
    num_local_experts: int,
    hidden_states: Array,
    top_k: int,
    block_shape: Sequence[int] | None,
    output_dtype: Any = E4M3,
) -> tuple[Array, int, Array, Array, Array]:
    """Tokens quantized to FP8 in groups, in the masked layout `[E, m_max, H]`.

    Returns each expert's rows, their mean rounded up, each slot's row, the codes and the scales.
    """
    experts = checks.integer("num_local_experts", num_local_experts, 1)
    checks.dtype(output_dtype, (E4M3,))
    block = (128, 128) if block_shape is None else block_shape
    if not isinstance(block, Sequence) or len(block) != 2:
        raise ValueError(f"block_shape is {block!r}, but must be two sizes or None")
    group = checks.integer("block_shape[1]", block[1], 1)
    checks.array("hidden_states", hidden_states, T=None, H=None)
    tokens, hidden = result_shape("hidden_states", hidden_states, group, gated=False)
    checks.array("topk_ids", topk_ids, INDICES, T=tokens, k=top_k)

    m_max = (tokens // 256 + 1) * 256
    order = plan(topk_ids, experts, capacity=m_max)
    q = dispatch(quantize(hidden_states, Format("e4m3", (1, group))), order)
    return (
        order.groups.counts,
        ceil_div(topk_ids.size, experts),
        order.rows.ravel(),
        q.data.reshape(experts, m_max, hidden).view(E4M3),
        q.scale.reshape(experts, m_max, hidden // group),
    )


@stand_in
def ep_scatter(
    recv_x: Array,
    recv_x_scale: Array,
    recv_topk: Array,
    num_recv_tokens_per_expert: Array,
    expert_start_loc: Array,
    output_tensor: Array,
    output_tensor_scale: Array,
    m_indices: Array,
    output_index: Array,
    scale_ue8m0: bool = False,
) -> None:
    """Copy tokens and their scales into segments of the given sizes, in the order of their slots.

    From `[T, H]` and `[T, C]` into `[R, H]` and `[R, C]`. `m_indices`, `[R]`, gets each row's
    expert; `output_index`, `[T, k]`, each slot's row; and `expert_start_loc`, `[E]`, the end of
    each expert's real rows.
    """
    sizes = num_recv_tokens_per_expert
    tokens, hidden = any_array("recv_x", recv_x, T=None, H=None).shape
    width = ceil_div(hidden // 128, 4 if checks.flag("scale_ue8m0", scale_ue8m0) else 1)
    checks.array("recv_x_scale", recv_x_scale, _SCALES, T=tokens, C=width)
    k = checks.array("recv_topk", recv_topk, INDICES, T=tokens, k=None).shape[1]
    experts = len(checks.array("num_recv_tokens_per_expert", sizes, INDICES, E=None))
    checks.array("expert_start_loc", expert_start_loc, INDICES, E=experts)
    count = len(checks.array("m_indices", m_indices, INDICES, R=None))
    types = FP8 if recv_x.dtype in FP8 else (recv_x.dtype,)
    checks.array("output_tensor", output_tensor, types, R=count, H=hidden)
    types = (recv_x_scale.dtype,)
    checks.array("output_tensor_scale", output_tensor_scale, types, R=count, C=width)
    checks.array("output_index", output_index, INDICES, T=tokens, k=k)

    xp, compact = namespace(recv_x), plan(recv_topk, experts)
    ends = xp.cumsum(sizes)
    shifts = (ends - sizes - compact.groups.starts)[recv_topk.clip(0, experts - 1)]
    rows = row_numbers(compact.rows + shifts, count, compact.rows >= 0)
    scatter(recv_x, rows, output_tensor)
    scatter(recv_x_scale, rows, output_tensor_scale)
    xp.copyto(output_index, rows, where=rows >= 0)
    owners = xp.searchsorted(ends, xp.arange(count), side="right")
    xp.copyto(m_indices, owners, where=owners < experts)
    expert_start_loc[...] = ends - sizes + compact.groups.counts


def _ends(
    name: str, x: Any, out: Any, dtypes: Any, width: Any, tokens: int | None
) -> tuple[Array, Array]:
    """The rows to copy from, and those to copy to."""
    width = checks.integer(f"the width of {name}", width, 1)
    rows = flat_rows(name, x, dtypes, width, tokens)
    return rows, rows_to_fill(f"the buffer for {name}", out, dtypes, width)


def _cast(x: Array, like: Array, scale: Array | None = None) -> Array:
    """`x / scale` in the type of `like`. FP8 saturates."""
    if scale is None and (x.dtype == like.dtype or (x.dtype in FP8 and like.dtype in FP8)):
        return x
    checks.array("to be cast or scaled, input", x)
    if like.dtype in FP8:
        return quantize(x, FP8_TENSOR, scale=1.0 if scale is None else scale).data
    wide = x.astype(FP32)
    return (wide if scale is None else wide * (1 / scale)).astype(like.dtype)
