"""Each token's weighted sum of its experts' rows, in float32."""

from typing import Any

from ....base import checks
from ....base.dtypes import FLOATS, FP32, INDICES
from ....verbs.boundary import verb
from ...core.dlpack import Array, namespace
from ...dropin.arguments import bits, flat_rows, writable
from ...dropin.rows import row_numbers, weighted_sum
from .launch import Kernel
from .scattering import slot_table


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
    call = "deepep_post_reorder_triton_kernel"
    y, out = _ends(call, down_output_ptr, output_ptr, hidden_size, programs)
    index, weights = _slots(call, src2dst_ptr, topk_weights_ptr, topk, len(out))
    weighted_sum(y, row_numbers(index, len(y)), weights, out)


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
    call = "post_reorder_triton_kernel"
    y, out = _ends(call, down_output_ptr, output_ptr, hidden_size, programs)
    index, weights = _slots(call, src2dst_ptr, topk_weights_ptr, topk, len(out))
    is_used = slot_table(call, "topk_ids", topk_ids_ptr, topk, len(out)) >= 0
    weighted_sum(y, row_numbers(index, len(y), is_used), weights, out)


@verb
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
    call = "post_reorder_for_cutlass_moe"
    skip = checks.integer(call, "num_local_experts", num_local_experts, 1)
    tokens = checks.integer(call, "num_tokens", num_tokens, 0)
    factor = checks.number(call, "routed_scaling_factor", routed_scaling_factor)
    y, out = _ends(call, down_output, output, hidden_size, tokens)
    index, weights = _slots(call, src2dst, topk_weights, topk, tokens)
    is_used = slot_table(call, "topk_ids", topk_ids, topk, tokens) != skip
    weights = weights.astype(FP32, copy=False) * factor
    weighted_sum(y, row_numbers(index, len(y), is_used), weights, out)


@verb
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
    call = "ep_gather"
    count, hidden = checks.array(call, "input_tensor", input_tensor, R=None, H=None).shape
    tokens = len(checks.array(call, "output_tensor", output_tensor, T=None, H=hidden))
    k = checks.array(call, "recv_topk_ids", recv_topk_ids, INDICES, T=None, k=None).shape[1]
    is_used = slot_table(call, "recv_topk_ids", recv_topk_ids, k, tokens) >= 0
    index = slot_table(call, "input_index", input_index, k, tokens)
    weights = slot_table(call, "recv_topk_weight", recv_topk_weight, k, tokens, FLOATS)
    weighted_sum(input_tensor, row_numbers(index, count, is_used), weights, output_tensor)


@verb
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
    call, x = "zero_experts_compute_triton", hidden_states
    checks.choice(call, "zero_expert_type", zero_expert_type, ("identity",))
    tokens = len(checks.array(call, "hidden_states", x, T=None, H=None))
    k = checks.array(call, "expert_indices", expert_indices, INDICES, T=tokens, k=None).shape[1]
    checks.array(call, "expert_scales", expert_scales, T=tokens, k=k)
    is_identity = expert_indices >= checks.integer(call, "num_experts", num_experts, 0)

    xp = namespace(x)
    out = xp.empty(x.shape, x.dtype)
    rows = row_numbers(xp.arange(tokens)[:, None], tokens, is_identity)
    weighted_sum(x, rows, expert_scales, out)
    expert_indices[...] = xp.where(is_identity, -1, expert_indices)
    bits(expert_scales)[...] *= ~is_identity
    return out


def _ends(
    call: str, down_output: Any, output: Any, hidden_size: Any, tokens: int | None
) -> tuple[Array, Array]:
    """The experts' rows, and those of the tokens."""
    hidden = checks.integer(call, "hidden_size", hidden_size, 1)
    y = flat_rows(call, "down_output", down_output, FLOATS, hidden)
    return y, flat_rows(call, "output", writable(call, "output", output), FLOATS, hidden, tokens)


def _slots(call: str, src2dst: Any, weights: Any, topk: Any, tokens: int) -> tuple[Array, Array]:
    """Each slot's row, and its weight."""
    index = slot_table(call, "src2dst", src2dst, topk, tokens)
    return index, slot_table(call, "topk_weights", weights, topk, tokens, FLOATS)
