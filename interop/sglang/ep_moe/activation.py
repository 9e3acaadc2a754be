"""`silu(gate) * up`, quantized to FP8 straight from float32."""

from .... import FP8_ROW, FP8_TENSOR, Format
from ....base.dtypes import FLOATS, FP32, INDICES
from ....base.values import view
from ....layouts import checks
from ...core.dlpack import Array, namespace
from ...dropin.arguments import FP8, each, flat_rows, numbers, rows_to_fill
from ...dropin.calls import scoped, stand_in
from ...dropin.quantizing import check_mask, quantize_into, result_shape, store_scales

__all__ = [
    "silu_and_mul_masked_post_per_tensor_quant_fwd",
    "silu_and_mul_masked_post_quant_fwd",
    "silu_mul_static_tensorwise_quant_for_cutlass_moe",
]


@stand_in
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
    group = checks.integer("quant_group_size", quant_group_size, 1)
    *rows, width = shape = result_shape("input", input, group, gated=True)
    check_mask("masked_m", masked_m, "input", input)
    checks.part("output", output, shape, FP8)
    checks.part("output_scale", output_scale, (*rows, width // group), (FP32,))
    is_e8m0 = checks.flag("scale_ue8m0", scale_ue8m0)

    format = Format("e4m3", (1, group), "e8m0" if is_e8m0 else "float32")
    scale = quantize_into(output, input, format, gated=True, mask=masked_m)
    scale = (scale.astype("uint32") << 23).view(FP32) if is_e8m0 else scale
    store_scales(output_scale, scale, masked_m)


@scoped
def silu_and_mul_masked_post_per_tensor_quant_fwd(
    input: Array, output: Array, masked_m: Array, scale: Array
) -> Array:
    """The first `masked_m[e]` rows of `[E, M, 2I]`, by one static scale or one for each expert."""
    shape = result_shape("input", input, 1, gated=True)
    check_mask("masked_m", masked_m, "input", input)
    checks.part("output", output, shape, FP8)
    x, codes, mask = view((input, output, masked_m))
    by_expert = each("scale", scale, x, len(x))
    by_row = namespace(x).broadcast_to(by_expert[:, None], shape[:2]).ravel()[:, None]
    quantize_into(codes, x, FP8_ROW, gated=True, mask=mask, scale=by_row)
    return output


@stand_in
def silu_mul_static_tensorwise_quant_for_cutlass_moe(
    input: Array,
    output: Array,
    scale: Array,
    num_tokens_tensor: Array,
    expected_num_tokens: int,
    intermediate_size: int,
) -> None:
    """The first `num_tokens_tensor[0]` rows of `[R, 2I]`, by one static scale."""
    inner = checks.integer("intermediate_size", intermediate_size, 1)
    x = flat_rows("input", input, FLOATS, 2 * inner)
    codes = rows_to_fill("output", output, FP8, inner, len(x))
    count = flat_rows("num_tokens_tensor", num_tokens_tensor, INDICES, 1, 1)[0]
    scale = numbers("scale", scale, x)
    quantize_into(codes, x, FP8_TENSOR, gated=True, mask=count, scale=scale)
