"""QServe's W4A8 GEMMs.

Their integers are exact in FP16, so those are multiplied unscaled and the scales follow the sum.
"""

from typing import Any

from ... import QArray, layouts, matmul
from ...base.dtypes import FP16, FP32, INT8, UINT8
from ...layouts import checks
from ..core.dlpack import Array, namespace
from ..dropin.arguments import each, store
from ..dropin.cache import converted
from ..dropin.calls import scoped

__all__ = ["qserve_w4a8_per_chn_gemm", "qserve_w4a8_per_group_gemm"]


@scoped
def qserve_w4a8_per_chn_gemm(
    in_feats: Array,
    kernel: Array,
    wscales: Array,
    ascales: Array,
    w_szs: Array,
    a_ssums: Array,
    out_feats: Array | None = None,
) -> Array:
    """`(in_feats @ codes.T) * wscales * ascales - w_szs * a_ssums`, as `float16 [M, N]`."""
    w = converted(_integers, kernel)
    y = _product(in_feats, w, wscales, ascales)
    sums = each("a_ssums", a_ssums, y, len(y))
    y -= each("w_szs", w_szs, y, y.shape[1]) * sums[:, None]
    return _result(y, out_feats)


@scoped
def qserve_w4a8_per_group_gemm(
    in_feats: Array,
    kernel: Array,
    zeros: Array,
    scales_i8: Array,
    wscales: Array,
    ascales: Array,
    out_feats: Array | None = None,
) -> Array:
    """`(in_feats @ (codes * scales_i8 + zeros).T) * wscales * ascales`, as `float16 [M, N]`."""
    w = converted(_integers, kernel, (scales_i8, zeros))
    return _result(_product(in_feats, w, wscales, ascales), out_feats)


def _integers(kernel: Any, groups: tuple[Array, ...] = ()) -> QArray:
    """The weights with a scale of 1 for each channel, and any scales and zeros of `groups`."""
    checks.array("kernel", kernel, (INT8, UINT8), N=None, bytes=None)
    ones = namespace(kernel).ones(len(kernel), FP16)
    if groups:
        return layouts.from_qserve_groups(kernel, ones, *groups)
    return layouts.from_qserve_channels(kernel, ones, 0 * ones)


def _product(in_feats: Array, w: QArray, wscales: Array, ascales: Array) -> Array:
    x = checks.array("in_feats", in_feats, (INT8,), M=None, K=w.shape[1])
    y = matmul(x.astype(FP16), w, dtype=FP32)
    y *= each("wscales", wscales, y, len(w))
    y *= each("ascales", ascales, y, len(x))[:, None]
    return y


def _result(y: Array, out_feats: Array | None) -> Array:
    if out_feats is None:
        return y.astype(FP16)
    store(checks.array("out_feats", out_feats, (FP16,), M=len(y), N=y.shape[1]), y)
    return out_feats
