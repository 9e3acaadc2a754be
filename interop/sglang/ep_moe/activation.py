"""`silu(gate) * up`, quantized to FP8 straight from float32."""

from ....base import checks
from ....base.dtypes import FLOATS, FP32, INDICES
from ....formats import FP8_ROW, FP8_TENSOR, Format
from ....layouts.integers import check_part
from ....verbs.boundary import verb
from ...core.dlpack import Array, namespace
from ...dropin.arguments import FP8, each, flat_rows, numbers, returns, writable
from ...dropin.quantizing import check_mask, quantize_into, result_shape, store


@verb
def silu_and_mul_masked_post_quant_fwd(
    input: Array,
    output: Array,
    output_scale: Array,
    quant_group_size: int,
    masked_m: Array,
    scale_ue8m0: bool = False,
) -> None:
    """The first `masked_m[e]` rows of `[E, M, 2I]`, with a float32 scale for each group.

    With `scale_ue8m0` the scales are powers of two.
    """
    call = "silu_and_mul_masked_post_quant_fwd"
    group = checks.integer(call, "quant_group_size", quant_group_size, 1)
    *rows, width = shape = result_shape(call, "input", input, group, gated=True)
    check_mask(call, "masked_m", masked_m, "input", input)
    check_part(call, "output", output, shape, FP8)
    check_part(call, "output_scale", output_scale, (*rows, width // group), (FP32,))
    is_e8m0 = checks.flag(call, "scale_ue8m0", scale_ue8m0)

    format = Format("e4m3", (1, group), "e8m0" if is_e8m0 else "float32")
    scale = quantize_into(output, input, format, gated=True, mask=masked_m)
    store(output_scale, (scale.astype("uint32") << 23).view(FP32) if is_e8m0 else scale, masked_m)


@returns("output")
@verb
def silu_and_mul_masked_post_per_tensor_quant_fwd(
    input: Array, output: Array, masked_m: Array, scale: Array
) -> None:
    """The first `masked_m[e]` rows of `[E, M, 2I]`, by one static scale or one for each expert."""
    call = "silu_and_mul_masked_post_per_tensor_quant_fwd"
    shape = result_shape(call, "input", input, 1, gated=True)
    check_mask(call, "masked_m", masked_m, "input", input)
    check_part(call, "output", output, shape, FP8)
    by_expert = each(call, "scale", scale, input, len(input))
    by_row = namespace(input).broadcast_to(by_expert[:, None], shape[:2]).ravel()[:, None]
    quantize_into(output, input, FP8_ROW, gated=True, mask=masked_m, scale=by_row)


@verb
def silu_mul_static_tensorwise_quant_for_cutlass_moe(
    input: Array,
    output: Array,
    scale: Array,
    num_tokens_tensor: Array,
    expected_num_tokens: int,
    intermediate_size: int,
) -> None:
    """The first `num_tokens_tensor[0]` rows of `[R, 2I]`, by one static scale."""
    call = "silu_mul_static_tensorwise_quant_for_cutlass_moe"
    inner = checks.integer(call, "intermediate_size", intermediate_size, 1)
    x = flat_rows(call, "input", input, FLOATS, 2 * inner)
    codes = flat_rows(call, "output", writable(call, "output", output), FP8, inner, len(x))
    count = flat_rows(call, "num_tokens_tensor", num_tokens_tensor, INDICES, 1, 1)[0]
    scale = numbers(call, "scale", scale, x)
    quantize_into(codes, x, FP8_TENSOR, gated=True, mask=count, scale=scale)
