"""The GEMMs whose weights are read where they lie: BF16, FP8 and INT8.

Upstream's `mat_b` is `[K, N]`, the transposed view of weights `[N, K]`.
"""

from collections.abc import Collection
from typing import Any

from ... import QArray, matmul
from ...base.dtypes import BF16, E5M2, HALVES, INT8, DType
from ...formats import FP8_BLOCK, FP8_GROUP, FP8_ROW, INT8_ROW, Format, scale_shape
from ...layouts import checks
from ..core.dlpack import Array, bits
from ..dropin.arguments import FP8, each, filling
from ..dropin.calls import scoped, stand_in

__all__ = [
    "bmm_fp8",
    "dsv3_fused_a_gemm",
    "dsv3_router_gemm",
    "fp8_blockwise_scaled_mm",
    "fp8_scaled_mm",
    "int8_scaled_mm",
]


@stand_in
def int8_scaled_mm(
    mat_a: Array,
    mat_b: Array,
    scales_a: Array,
    scales_b: Array,
    out_dtype: Any,
    bias: Array | None = None,
) -> Array:
    """`mat_a @ mat_b + bias` on int8 codes, with a scale for each row of A and column of B.

    `mat_a` is `[M, K]`, `mat_b` is `[K, N]`, `bias` is `[N]` and the result is `[M, N]`.
    """
    return _by_row(INT8_ROW, mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


@stand_in
def fp8_scaled_mm(
    mat_a: Array,
    mat_b: Array,
    scales_a: Array,
    scales_b: Array,
    out_dtype: Any,
    bias: Array | None = None,
) -> Array:
    """`mat_a @ mat_b + bias` on E4M3 codes, with a scale for each row of A and column of B.

    `mat_a` is `[M, K]`, `mat_b` is `[K, N]`, `bias` is `[N]` and the result is `[M, N]`.
    """
    return _by_row(FP8_ROW, mat_a, mat_b, scales_a, scales_b, out_dtype, bias)


@stand_in
def fp8_blockwise_scaled_mm(
    mat_a: Array, mat_b: Array, scales_a: Array, scales_b: Array, out_dtype: Any
) -> Array:
    """`mat_a @ mat_b` on E4M3 codes, with scales `[M, K / 128]` and `[K / 128, N / 128]`."""
    _check_pair(mat_a, mat_b, FP8)
    checks.part("scales_a", scales_a, scale_shape(FP8_GROUP, mat_a.shape))
    checks.part("scales_b", scales_b, scale_shape(FP8_BLOCK, mat_b.shape))
    w = QArray(bits(mat_b).T, scales_b.T, FP8_BLOCK)
    return matmul(QArray(mat_a, scales_a, FP8_GROUP), w, dtype=checks.dtype(out_dtype))


@stand_in
def bmm_fp8(
    A: Array, B: Array, A_scale: Array, B_scale: Array, dtype: Any, out: Array | None = None
) -> Array:
    """`[L, M, K] @ [L, K, N]` on E4M3 or E5M2 codes, with one scale for each side."""
    dtypes = *FP8, E5M2
    count, _, inner = checks.array("A", A, dtypes, L=None, M=None, K=None).shape
    checks.array("B", B, dtypes, L=count, K=inner, N=None)
    a = _by_matrix(bits(A), A.dtype, each("A_scale", A_scale, A, count))
    w = _by_matrix(bits(B).swapaxes(1, 2), B.dtype, each("B_scale", B_scale, B, count))
    dtype = checks.dtype(dtype)
    if out is None:
        return matmul(a, w, dtype=dtype)
    with filling(checks.array("out", out, (dtype,))) as target:
        matmul(a, w, out=target)
    return out


@scoped
def dsv3_fused_a_gemm(mat_a: Array, mat_b: Array, output: Array | None = None) -> Array:
    """`mat_a @ mat_b` on 16-bit floats: `[M, N]`, from `[M, K]` and `[K, N]`."""
    a, b = _check_pair(mat_a, mat_b, HALVES)
    return matmul(a, b.T, out=output)


@stand_in
def dsv3_router_gemm(hidden_states: Array, router_weights: Array, out_dtype: Any = BF16) -> Array:
    """`hidden_states @ router_weights.T` on 16-bit floats: `[M, N]`, from `[M, K]` and `[N, K]`."""
    hidden = checks.array("hidden_states", hidden_states, HALVES, M=None, K=None).shape[1]
    checks.array("router_weights", router_weights, HALVES, N=None, K=hidden)
    return matmul(hidden_states, router_weights, dtype=checks.dtype(out_dtype))


def _check_pair(mat_a: Any, mat_b: Any, dtypes: Collection[DType]) -> tuple[Any, Any]:
    a = checks.array("mat_a", mat_a, dtypes, M=None, K=None)
    return a, checks.array("mat_b", mat_b, dtypes, K=a.shape[1], N=None)


def _by_row(
    format: Format, a: Any, b: Any, scales_a: Any, scales_b: Any, dtype: Any, bias: Any
) -> Array:
    _check_pair(a, b, (INT8,) if format == INT8_ROW else FP8)
    x = QArray(a, each("scales_a", scales_a, a, len(a))[:, None], format)
    w = QArray(bits(b).T, each("scales_b", scales_b, b, b.shape[1])[:, None], format)
    return matmul(x, w, bias=bias, dtype=checks.dtype(dtype))


def _by_matrix(codes: Array, dtype: DType, scales: Array) -> QArray:
    format = Format("e5m2" if dtype == E5M2 else "e4m3", (None, None))
    return QArray(codes, scales[:, None, None], format)
