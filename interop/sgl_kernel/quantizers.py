"""The FP8 and INT8 quantizers, which fill the caller's codes and scales."""

import math
import os
from dataclasses import replace

import numpy as np

from ... import layouts
from ...base.dtypes import FP32, INT8, INT32
from ...base.limits import ceil_div
from ...formats import ELEMENTS, FP8_ROW, FP8_TENSOR, Format
from ...layouts import checks
from ...reference.quantize import AMAX_FLOOR
from ..core.dlpack import Array, bits, namespace
from ..dropin.arguments import FP8, flat_rows, rows_to_fill
from ..dropin.calls import stand_in
from ..dropin.quantizing import check_mask, quantize_into, result_shape, store_scales

__all__ = [
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
]

_LEAST_V1_UE8M0 = 1e-10
"""The first version of the group quantizer floors a power-of-two scale, as well as amax."""


@stand_in
def sgl_per_tensor_quant_fp8(
    input: Array, output_q: Array, output_s: Array, is_static: bool
) -> None:
    """E4M3 codes by the one scale in `output_s`. Unless static, it first rises to fit `input`.

    `input` and `output_q` are `[..., H]`.
    """
    checks.part("output_q", output_q, result_shape("input", input, 1, False), FP8)
    scale = flat_rows("output_s", output_s, (FP32,), 1, 1)
    xp = namespace(input)
    if not checks.flag("is_static", is_static):
        scale = rows_to_fill("output_s", output_s, (FP32,), 1, 1)
        needed = quantize_into(output_q, input, FP8_TENSOR) * bits(output_q).any()
        scale[...] = xp.maximum(scale, needed)
    quantize_into(output_q, input, FP8_TENSOR, scale=xp.where(scale == 0, np.float32("inf"), scale))


@stand_in
def sgl_per_token_quant_fp8(input: Array, output_q: Array, output_s: Array) -> None:
    """E4M3 codes of `[T, H]` and a scale for each row, which is 0 for a row of zeros."""
    tokens, hidden = checks.array("input", input, T=None, H=None).shape
    checks.array("output_q", output_q, FP8, T=tokens, H=hidden)
    scale = rows_to_fill("output_s", output_s, (FP32,), 1, tokens)
    scale[...] = quantize_into(output_q, input, FP8_ROW) * bits(output_q).any(1, keepdims=True)


@stand_in
def sgl_per_token_group_quant_8bit(
    input: Array,
    output_q: Array,
    output_s: Array,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Array | None = None,
    enable_v2: bool | None = None,
) -> None:
    """E4M3 or int8 codes, by the type of `output_q`, with a scale for each group of a row.

    Args:
        output_s: `float32 [..., groups]` with any strides or, with `scale_ue8m0`, exponent bytes
            four to a word: `int32 [..., ceil(groups / 4)]`.
        eps: The floor of a group's largest magnitude; at least 1e-10.
        fp8_min, fp8_max: The range of the codes' type.
        fuse_silu_and_mul: Quantize `silu(gate) * up`, of the halves of each row.
        masked_m: The rows to write, in each matrix of an `input` of `[E, M, K]`.
        enable_v2: Do not floor power-of-two scales at 1e-10. None reads the environment.
    """
    group = checks.integer("group_size", group_size, 1)
    gated = checks.flag("fuse_silu_and_mul", fuse_silu_and_mul)
    is_e8m0 = checks.flag("scale_ue8m0", scale_ue8m0)
    *rows, width = shape = result_shape("input", input, group, gated)
    checks.part("output_q", output_q, shape, (*FP8, INT8))
    stored = (*rows, ceil_div(width // group, 4 if is_e8m0 else 1))
    checks.part("output_s", output_s, stored, (INT32 if is_e8m0 else FP32,))
    if masked_m is not None:
        check_mask("masked_m", masked_m, "input", input)
    element = "int8" if output_q.dtype == INT8 else "e4m3"
    least = _least_scale(element, eps, fp8_min, fp8_max)
    if is_e8m0 and not _is_v2(enable_v2):
        least = max(least, _LEAST_V1_UE8M0)

    format, static = Format(element, (1, group)), None
    if least:  # the verbs have a floor of their own, so a higher one takes a pass to measure
        measured = quantize_into(output_q, input, format, gated=gated, mask=masked_m)
        static = namespace(input).maximum(measured, np.float32(least))
    format = replace(format, scale="e8m0" if is_e8m0 else "float32")
    scale = quantize_into(output_q, input, format, gated=gated, mask=masked_m, scale=static)
    store_scales(output_s, layouts.to_packed_ue8m0(scale) if is_e8m0 else scale, masked_m)


sgl_per_token_group_quant_fp8 = sgl_per_token_group_quant_int8 = sgl_per_token_group_quant_8bit


def _least_scale(element: str, eps: float, low: float, high: float) -> float:
    """Check the limits. Returns the floor that `eps` puts on a scale, or 0 for the verbs' own."""
    largest = ELEMENTS[element].largest
    if high != largest or low not in (-largest, -128 if element == "int8" else -largest):
        raise ValueError(
            f"fp8_min and fp8_max are {low} and {high}, but {element} codes take their "
            f"whole range, up to {largest:g}"
        )
    if math.isclose(checks.number("eps", eps), AMAX_FLOOR, rel_tol=1e-6):
        return 0
    if eps < AMAX_FLOOR:
        raise ValueError(f"eps is {eps}, but must be at least {AMAX_FLOOR}")
    return eps / largest


def _is_v2(enable_v2: bool | None) -> bool:
    if enable_v2 is not None:
        return checks.flag("enable_v2", enable_v2)
    return os.environ.get("SGLANG_PER_TOKEN_GROUP_QUANT_8BIT_V2", "").lower() in ("1", "true")
