"""Each token's weighted sum of its experts' rows, in float32."""

from typing import Any

from ....base.dtypes import FLOATS, INDICES
from ....layouts import checks
from ...core.dlpack import Array, bits, namespace
from ...dropin.arguments import flat_rows, rows_to_fill, times_factor
from ...dropin.calls import stand_in
from ...dropin.rows import row_numbers, slot_rows, weighted_sum
from .launch import Kernel

__all__ = [
    "deepep_post_reorder_triton_kernel",
    "ep_gather",
    "post_reorder_for_cutlass_moe",
    "post_reorder_triton_kernel",
    "zero_experts_compute_triton",
]


@Kernel
def deepep_post_reorder_triton_kernel(
    down_output_ptr: Array,
    output_ptr: Array,
    src2dst_ptr: Array,
    topk_ids_ptr: Array | None,
    topk_weights_ptr: Array,
    topk: int,
    hidden_size: int,
    BLOCK_SIZE: int | None = None,
    *,
    programs: int | None = None,
) -> None:
    """The sum over the slots whose row is not negative.

    From rows `[R, H]` into `[T, H]`. `src2dst`, the ids and the weights are `[T, k]`.
    """
    y, out = _ends(down_output_ptr, output_ptr, hidden_size, programs)
    rows = slot_rows(src2dst_ptr, src2dst_ptr, topk, len(out), len(y))
    weighted_sum(y, rows, topk_weights_ptr, out)


@Kernel
def post_reorder_triton_kernel(
    down_output_ptr: Array,
    output_ptr: Array,
    src2dst_ptr: Array,
    topk_ids_ptr: Array,
    topk_weights_ptr: Array,
    topk: int,
    hidden_size: int,
    BLOCK_SIZE: int | None = None,
    *,
    programs: int | None = None,
) -> None:
    """The sum over the slots whose id is not negative. Expert 0 counts.

    From rows `[R, H]` into `[T, H]`. `src2dst`, the ids and the weights are `[T, k]`.
    """
    y, out = _ends(down_output_ptr, output_ptr, hidden_size, programs)
    rows = slot_rows(src2dst_ptr, topk_ids_ptr, topk, len(out), len(y))
    weighted_sum(y, rows, topk_weights_ptr, out)


@stand_in
def post_reorder_for_cutlass_moe(
    down_output: Array,
    output: Array,
    src2dst: Array,
    topk_ids: Array,
    topk_weights: Array,
    num_local_experts: int,
    topk: int,
    num_tokens: int,
    hidden_size: int,
    routed_scaling_factor: float,
) -> None:
    """The sum over the slots whose id is not `num_local_experts`, times the factor.

    From rows `[R, H]` into `[T, H]`. `src2dst`, the ids and the weights are `[T, k]`.
    """
    skip = checks.integer("num_local_experts", num_local_experts, 1)
    tokens = checks.integer("num_tokens", num_tokens, 0)
    y, out = _ends(down_output, output, hidden_size, tokens)
    rows = slot_rows(src2dst, topk_ids, topk, tokens, len(y), skip)
    weighted_sum(y, rows, times_factor(topk_weights, routed_scaling_factor), out)


@stand_in
def ep_gather(
    input_tensor: Array,
    recv_topk_ids: Array,
    recv_topk_weight: Array,
    input_index: Array,
    output_tensor: Array,
) -> None:
    """The sum over the slots whose id is not negative, for each row of `output_tensor`.

    From rows `[R, H]` into `[T, H]`. The ids, the weights and `input_index` are `[T, k]`.
    """
    count, hidden = checks.array("input_tensor", input_tensor, R=None, H=None).shape
    tokens = len(checks.array("output_tensor", output_tensor, T=None, H=hidden))
    k = checks.array("recv_topk_ids", recv_topk_ids, INDICES, T=None, k=None).shape[1]
    rows = slot_rows(input_index, recv_topk_ids, k, tokens, count)
    weighted_sum(input_tensor, rows, recv_topk_weight, output_tensor)


@stand_in
def zero_experts_compute_triton(
    expert_indices: Array,
    expert_scales: Array,
    num_experts: int,
    zero_expert_type: str,
    hidden_states: Array,
) -> Array:
    """Each token times its weights for the ids from `num_experts` on, `[T, H]`.

    In place, those ids become -1 and their weights 0.
    """
    x = hidden_states
    checks.choice("zero_expert_type", zero_expert_type, ("identity",))
    tokens = len(checks.array("hidden_states", x, T=None, H=None))
    k = checks.array("expert_indices", expert_indices, INDICES, T=tokens, k=None).shape[1]
    checks.array("expert_scales", expert_scales, T=tokens, k=k)
    is_identity = expert_indices >= checks.integer("num_experts", num_experts, 0)

    xp = namespace(x)
    out = xp.empty(x.shape, x.dtype)
    rows = row_numbers(xp.arange(tokens)[:, None], tokens, is_identity)
    weighted_sum(x, rows, expert_scales, out)
    expert_indices[...] = xp.where(is_identity, -1, expert_indices)
    bits(expert_scales)[...] *= ~is_identity
    return out


def _ends(
    down_output: Any, output: Any, hidden_size: Any, tokens: int | None
) -> tuple[Array, Array]:
    """The experts' rows, and those of the tokens."""
    hidden = checks.integer("hidden_size", hidden_size, 1)
    y = flat_rows("down_output", down_output, FLOATS, hidden)
    return y, rows_to_fill("output", output, FLOATS, hidden, tokens)
