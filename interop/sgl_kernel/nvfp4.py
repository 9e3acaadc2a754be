"""The NVFP4 quantizers and GEMM. Global scales divide, and block scales are swizzled."""

import math
from typing import Any

from ... import NVFP4, SWIGLU, QArray, activate, layouts, matmul, quantize
from ...base.dtypes import E4M3, FP32, INDICES, INT64, UINT8
from ...base.limits import round_up
from ...layouts import checks
from ...reference.quantize import FP8_NAN
from ..core.dlpack import Array, namespace
from ..dropin.arguments import each, numbers
from ..dropin.cache import converted
from ..dropin.calls import scoped, stand_in
from ..dropin.quantizing import check_mask, live_rows, masked_groups, result_shape
from ..dropin.rows import row_numbers, scatter
from ..dropin.weights import from_swizzled
from .shuffling import shuffle_rows

__all__ = [
    "cutlass_scaled_fp4_mm",
    "scaled_fp4_experts_quant",
    "scaled_fp4_grouped_quant",
    "scaled_fp4_quant",
    "silu_and_mul_scaled_fp4_grouped_quant",
]

_BLOCK = 16
_MAGNITUDES = 0x7777_7777_7777_7777
"""The codes of a block, without their signs."""


@stand_in
def scaled_fp4_quant(input: Array, input_global_scale: Array) -> tuple[Array, Array]:
    """`[..., K]` as codes `[M, K / 2]` and swizzled E4M3 scales, padded with zeros."""
    *leading, width = result_shape("input", input, _BLOCK, gated=False)
    divisor = numbers("input_global_scale", input_global_scale, input)
    codes, scales = _quantized(input.reshape(1, math.prod(leading), width), divisor)
    return codes[0], layouts.to_swizzled(scales[0]).view(E4M3)


@stand_in
def scaled_fp4_grouped_quant(
    input_tensor: Array, input_global_scale: Array, mask: Array
) -> tuple[Array, Array]:
    """The first `mask[l]` rows of `[L, M, K]`, each matrix by its own global scale.

    Both results are views with L last: codes `[M, K / 2, L]`, and scales in which block `c` of row
    `r` is at `[r % 32, r // 32 % 4, r // 128, c % 4, c // 4, l]`.
    """
    return _grouped(input_tensor, input_global_scale, mask, False)


@stand_in
def silu_and_mul_scaled_fp4_grouped_quant(
    input_tensor: Array, input_global_scale: Array, mask: Array
) -> tuple[Array, Array]:
    """`scaled_fp4_grouped_quant` of `silu(gate) * up`, from `[L, M, 2K]`."""
    return _grouped(input_tensor, input_global_scale, mask, True)


@stand_in
def scaled_fp4_experts_quant(
    input_tensor: Array,
    input_global_scale: Array,
    expert_offsets: Array,
    blockscale_offsets: Array,
    topk: int,
    expert_map: Array | None = None,
) -> tuple[Array, Array]:
    """Rows `[R, K]` in the order of their experts, each by its expert's global scale.

    Args:
        expert_offsets: `[E + 1]`, each expert's first row.
        blockscale_offsets: `[E + 1]`, multiples of 128: where its swizzled scales start.
        expert_map: `[T * topk]`, each row's token, if `input_tensor` is `[T, K]`.
    """
    x = input_tensor
    checks.array("input_tensor", x, R=None, K=None)
    count, width = result_shape("input_tensor", x, _BLOCK, gated=False)
    bounds = len(checks.array("expert_offsets", expert_offsets, INDICES, offsets=None))
    experts = checks.integer("the number of experts", bounds - 1, 1)
    checks.array("blockscale_offsets", blockscale_offsets, INDICES, offsets=bounds)
    divisors = each("input_global_scale", input_global_scale, x, experts)
    if expert_map is not None:
        count *= checks.integer("topk", topk, 1)
        checks.array("expert_map", expert_map, INDICES, R=count)
        x = shuffle_rows(x, expert_map, (count, width))

    xp = namespace(x)
    rows = xp.arange(count, dtype=expert_offsets.dtype)
    owners = xp.searchsorted(expert_offsets[1:-1], rows, side="right")
    codes, scales = _quantized(x.reshape(count, 1, width), divisors[owners])
    # Every expert starts a tile, so swizzling all scales at once swizzles each on its own.
    padded = xp.zeros((round_up(count + 127 * experts, 128), width // _BLOCK), UINT8)
    places = rows + (blockscale_offsets - expert_offsets)[owners]
    is_live = (rows >= expert_offsets[:1]) & (rows < expert_offsets[-1:])
    scatter(scales[:, 0], row_numbers(places, len(padded), is_live)[:, None], padded)
    return codes[:, 0], layouts.to_swizzled(padded).view(E4M3)


@scoped
def cutlass_scaled_fp4_mm(
    a: Array, b: Array, block_scale_a: Array, block_scale_b: Array, alpha: Array, out_dtype: Any
) -> Array:
    """`alpha * a @ b.T` on NVFP4 codes `[M, K / 2]` and `[N, K / 2]`, with swizzled scales."""
    w = converted(_operand, "b", b, block_scale_b)
    a = checks.array("a", a, (UINT8,), M=None, **{"K / 2": w.shape[1] // 2})
    # A code times its scale is exact in BF16, so `alpha` is left until after the sum.
    product = matmul(_operand("a", a, block_scale_a), w, dtype=FP32)
    product *= numbers("alpha", alpha, a)
    return product.astype(checks.dtype(out_dtype), copy=False)


def _operand(name: str, codes: Array, swizzled: Array) -> QArray:
    checks.array(name, codes, (UINT8,), rows=None, bytes=None)
    scale = from_swizzled(f"block_scale_{name}", swizzled, codes)
    return QArray(codes, scale, NVFP4, outer_scale=1.0)


def _grouped(x: Array, global_scale: Array, mask: Array, gated: bool) -> tuple[Array, Array]:
    shape = result_shape("input_tensor", x, _BLOCK, gated)
    check_mask("mask", mask, "input_tensor", x)
    count, rows, width = shape
    divisors = each("input_global_scale", global_scale, x, count)
    if gated:
        both, groups = x.reshape(count * rows, 2 * width), masked_groups(mask, rows)
        x = activate(both[:, :width], both[:, width:], SWIGLU, groups=groups)
    codes, scales = _quantized(x.reshape(shape), divisors)
    swizzled = layouts.to_swizzled(scales * live_rows(mask, rows))
    tiles = swizzled.reshape(count, swizzled.shape[1] // 128, swizzled.shape[2] // 4, 32, 4, 4)
    return codes.transpose(1, 2, 0), tiles.transpose(3, 4, 1, 5, 2, 0).view(E4M3)


def _quantized(x: Array, divisors: Array) -> tuple[Array, Array]:
    """The codes and scales of `[L, M, K]`. As upstream, a block of zeros has a scale of 0."""
    q = quantize(x, NVFP4, outer_scale=(1 / divisors)[:, None, None])
    return q.data, q.scale * ((q.data.view(INT64) & _MAGNITUDES != 0) | (q.scale == FP8_NAN))
