"""QServe's W4A8 GEMMs.

Their integers are exact in FP16, so those are multiplied unscaled and the scales follow the sum.
"""

from typing import Any

from ... import layouts
from ...base import checks
from ...base.dtypes import FP16, FP32, INT8, UINT8
from ...qarray import QArray
from ...verbs import matmul
from ..core.dlpack import Array, namespace
from ..dropin.arguments import each, returns, verb_within
from ..dropin.cache import converted


@returns("out_feats")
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
    call = "qserve_w4a8_per_chn_gemm"
    w = converted(call, _codes, kernel=kernel)
    return _product(call, in_feats, w, wscales, ascales, (w_szs, a_ssums), out_feats)


@returns("out_feats")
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
    call = "qserve_w4a8_per_group_gemm"
    w = converted(call, _first_level, kernel=kernel, scales_i8=scales_i8, zeros=zeros)
    return _product(call, in_feats, w, wscales, ascales, None, out_feats)


def _codes(call: str, kernel: Array) -> QArray:
    ones = _ones(call, kernel)
    return layouts.from_qserve_channels(kernel, ones, 0 * ones).packed()


def _first_level(call: str, kernel: Array, scales_i8: Array, zeros: Array) -> QArray:
    return layouts.from_qserve_groups(kernel, _ones(call, kernel), scales_i8, zeros).packed()


def _ones(call: str, kernel: Any) -> Array:
    """A scale of 1 for each channel."""
    checks.array(call, "kernel", kernel, (INT8, UINT8), N=None, bytes=None)
    return namespace(kernel).ones(len(kernel), FP16)


@verb_within("qserve_w4a8_*_gemm")
def _product(
    call: str,
    in_feats: Array,
    kernel: QArray,
    wscales: Array,
    ascales: Array,
    offsets: tuple[Array, Array] | None,
    out_feats: Array | None,
) -> Array:
    channels, inner = kernel.shape
    tokens = len(checks.array(call, "in_feats", in_feats, (INT8,), M=None, K=inner))
    if out_feats is None:
        out_feats = namespace(in_feats).empty((tokens, channels), FP16)
    checks.array(call, "out_feats", out_feats, (FP16,), M=tokens, N=channels)
    y = matmul(in_feats.astype(FP16), kernel, dtype=FP32)
    y *= each(call, "wscales", wscales, y, channels)
    y *= each(call, "ascales", ascales, y, tokens)[:, None]
    if offsets is not None:
        w_szs = each(call, "w_szs", offsets[0], y, channels)
        y -= w_szs * each(call, "a_ssums", offsets[1], y, tokens)[:, None]
    out_feats[...] = y
    return out_feats
