"""`cutlass_scaled_fp4_mm`."""

from typing import Any

from ...base import checks
from ...base.dtypes import FP32, UINT8
from ...formats import NVFP4, scale_shape
from ...qarray import QArray
from ...verbs import matmul
from ..core.dlpack import Array
from ..dropin.arguments import numbers, verb_within
from ..dropin.cache import converted
from ..dropin.weights import unswizzled

_CALL = "cutlass_scaled_fp4_mm"


def cutlass_scaled_fp4_mm(
    a: Array, b: Array, block_scale_a: Array, block_scale_b: Array, alpha: Array, out_dtype: Any
) -> Array:
    """`alpha * a @ b.T` on NVFP4 codes `[M, K / 2]` and `[N, K / 2]`, with swizzled scales."""
    w = converted(_CALL, _weights, b=b, block_scale_b=block_scale_b)
    return _scaled_product(a, w, block_scale_a, alpha, checks.dtype(_CALL, out_dtype))


def _weights(call: str, b: Array, block_scale_b: Array) -> QArray:
    return _operand(call, "b", b, block_scale_b).packed()


@verb_within(_CALL)
def _scaled_product(a: Array, b: QArray, block_scale_a: Array, alpha: Array, dtype: Any) -> Array:
    """A code times its scale is exact in BF16, so `alpha` is left until after the sum."""
    checks.array(_CALL, "a", a, (UINT8,), M=None, **{"K / 2": b.shape[1] // 2})
    alpha = numbers(_CALL, "alpha", alpha, a)
    product = matmul(_operand(_CALL, "a", a, block_scale_a), b, dtype=FP32)
    product *= alpha
    return product.astype(dtype, copy=False)


def _operand(call: str, name: str, codes: Any, scales: Any) -> QArray:
    rows, width = checks.array(call, name, codes, (UINT8,), rows=None, bytes=None).shape
    scale = unswizzled(call, f"block_scale_{name}", scales, scale_shape(NVFP4, (rows, 2 * width)))
    return QArray(codes, scale, NVFP4, outer_scale=1.0)
