"""The GEMMs whose weights are read where they lie: BF16, FP8 and INT8.

Upstream's `mat_b` is `[K, N]`, the transposed view of weights `[N, K]`.
"""

from collections.abc import Collection
from typing import Any

from ...base import checks
from ...base.dtypes import BF16, E5M2, HALVES, INT8, DType
from ...formats import FP8_BLOCK, FP8_GROUP, FP8_ROW, INT8_ROW, Format, scale_shape
from ...layouts.fields import transposed
from ...layouts.integers import check_part
from ...qarray import QArray
from ...verbs import matmul
from ...verbs.boundary import verb
from ..core.dlpack import Array
from ..dropin.arguments import FP8, bits, each, filling, returns


@verb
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
    a, w = _by_row("int8_scaled_mm", mat_a, mat_b, scales_a, scales_b, (INT8,), INT8_ROW)
    return matmul(a, w, bias=bias, dtype=checks.dtype("int8_scaled_mm", out_dtype))


@verb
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
    a, w = _by_row("fp8_scaled_mm", mat_a, mat_b, scales_a, scales_b, FP8, FP8_ROW)
    return matmul(a, w, bias=bias, dtype=checks.dtype("fp8_scaled_mm", out_dtype))


@verb
def fp8_blockwise_scaled_mm(
    mat_a: Array, mat_b: Array, scales_a: Array, scales_b: Array, out_dtype: Any
) -> Array:
    """`mat_a @ mat_b` on E4M3 codes, with scales `[M, K / 128]` and `[K / 128, N / 128]`."""
    call = "fp8_blockwise_scaled_mm"
    _check_pair(call, mat_a, mat_b, FP8)
    check_part(call, "scales_a", scales_a, scale_shape(FP8_GROUP, mat_a.shape))
    check_part(call, "scales_b", scales_b, scale_shape(FP8_BLOCK, mat_b.shape))
    w = QArray(transposed(bits(mat_b)), transposed(scales_b), FP8_BLOCK)
    return matmul(QArray(mat_a, scales_a, FP8_GROUP), w, dtype=checks.dtype(call, out_dtype))


@verb
def bmm_fp8(
    A: Array, B: Array, A_scale: Array, B_scale: Array, dtype: Any, out: Array | None = None
) -> Array:
    """`[L, M, K] @ [L, K, N]` on E4M3 or E5M2 codes, with one scale for each side."""
    call, dtypes = "bmm_fp8", (*FP8, E5M2)
    count, _, inner = checks.array(call, "A", A, dtypes, L=None, M=None, K=None).shape
    checks.array(call, "B", B, dtypes, L=count, K=inner, N=None)
    a = _by_matrix(bits(A), A.dtype, each(call, "A_scale", A_scale, A, count))
    w = _by_matrix(transposed(bits(B)), B.dtype, each(call, "B_scale", B_scale, B, count))
    dtype = checks.dtype(call, dtype)
    if out is None:
        return matmul(a, w, dtype=dtype)
    with filling(checks.array(call, "out", out, (dtype,))) as target:
        matmul(a, w, out=target)
    return out


@returns("output")
@verb
def dsv3_fused_a_gemm(mat_a: Array, mat_b: Array, output: Array | None = None) -> Array:
    """`mat_a @ mat_b` on 16-bit floats: `[M, N]`, from `[M, K]` and `[K, N]`."""
    _check_pair("dsv3_fused_a_gemm", mat_a, mat_b, HALVES)
    return matmul(mat_a, transposed(mat_b), out=output)


@verb
def dsv3_router_gemm(hidden_states: Array, router_weights: Array, out_dtype: Any = BF16) -> Array:
    """`hidden_states @ router_weights.T` on 16-bit floats: `[M, N]`, from `[M, K]` and `[N, K]`."""
    call = "dsv3_router_gemm"
    hidden = checks.array(call, "hidden_states", hidden_states, HALVES, M=None, K=None).shape[1]
    checks.array(call, "router_weights", router_weights, HALVES, N=None, K=hidden)
    return matmul(hidden_states, router_weights, dtype=checks.dtype(call, out_dtype))


def _check_pair(call: str, mat_a: Any, mat_b: Any, dtypes: Collection[DType]) -> None:
    inner = checks.array(call, "mat_a", mat_a, dtypes, M=None, K=None).shape[1]
    checks.array(call, "mat_b", mat_b, dtypes, K=inner, N=None)


def _by_row(
    call: str,
    mat_a: Any,
    mat_b: Any,
    scales_a: Any,
    scales_b: Any,
    dtypes: Collection[DType],
    format: Format,
) -> tuple[QArray, QArray]:
    _check_pair(call, mat_a, mat_b, dtypes)
    w = transposed(bits(mat_b))
    return (
        QArray(mat_a, each(call, "scales_a", scales_a, mat_a, len(mat_a))[:, None], format),
        QArray(w, each(call, "scales_b", scales_b, w, len(w))[:, None], format),
    )


def _by_matrix(codes: Array, dtype: DType, scales: Array) -> QArray:
    format = Format("e5m2" if dtype == E5M2 else "e4m3", (None, None))
    return QArray(codes, scales[:, None, None], format)
