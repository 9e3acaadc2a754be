"""QServe's W4A8 weights: 4-bit codes in tiles of 32 x 32, scaled by channel or in two levels."""

from typing import Any

from ..base.dtypes import FP16, FP32, INT8, INT32, UINT8
from ..interop.core.dlpack import Array, namespace
from ..qarray import QArray
from . import checks
from .checks import named_verb
from .fields import as_bytes, fields, rearrange
from .integers import data_of_codes, integer_array

__all__ = ["from_qserve_channels", "from_qserve_groups"]

_BYTES = (INT8, UINT8)


@named_verb
def from_qserve_channels(qweight: Array, wscales: Array, w_szs: Array) -> QArray:
    """QServe's per-channel weights, `code * wscales - w_szs`, as INT4 `[..., N, K]`.

    Args:
        qweight: `int8 [..., N, K / 2]`, with N and K multiples of 32.
        wscales: `[..., N]`.
        w_szs: `[..., N]`, each zero point times its scale. Whole zero points are recovered exactly
            from the rounding of that product to FP16; any others stay fractional.
    """
    codes = _codes(qweight, wscales)
    checks.part("w_szs", w_szs, codes.shape[:-1])
    xp, scale, product = namespace(codes), wscales.astype(FP32), w_szs.astype(FP32)
    zero = _quotient(product, scale)
    whole = xp.rint(zero)
    zero = xp.where(abs(whole * scale - product) <= abs(product) * 2**-10 + 2**-24, whole, zero)
    data = data_of_codes(codes, 4)
    return integer_array(data, wscales[..., None], zero[..., None], 4, codes.shape[-1])


@named_verb
def from_qserve_groups(qweight: Array, wscales: Array, scales_i8: Array, zeros: Array) -> QArray:
    """QServe's per-group weights, `(code * scales_i8 + zeros) * wscales`, as INT4 `[..., N, K]`.

    Args:
        qweight: `int8 [..., N, K / 2]`, with N and K multiples of 32.
        wscales: `[..., N]`. It becomes the result's `outer_scale`.
        scales_i8: `int8 [..., groups, N]`, in QServe's order.
        zeros: Like `scales_i8`: minus each zero point times its scale, modulo 256.
    """
    codes = _codes(qweight, wscales)
    group_size = checks.equal_groups("scales_i8", scales_i8, codes.shape, _BYTES)
    checks.part("zeros", zeros, scales_i8.shape, _BYTES)
    scale, offset = (
        rearrange(as_bytes(x), "group, n32 n1 n8", "n32 n8 n1, group", n8=4, n1=8).astype(INT32)
        for x in (scales_i8, zeros)
    )
    # The first level fits int8, so any code of a group shows which multiple of 256 was dropped.
    scaled = codes[..., ::group_size] * scale
    product = scaled - ((scaled + offset + 128) % 256 - 128)
    zero = _quotient(product.astype(FP32), scale.astype(FP32))
    data, outer = data_of_codes(codes, 4), wscales[..., None]
    return integer_array(data, scale.astype(FP16), zero, 4, group_size, outer_scale=outer)


def _codes(qweight: Any, wscales: Any) -> Array:
    """Check what both layouts have. Returns the codes, `[..., N, K]`."""
    *leading, rows, width = checks.matrices("qweight", qweight, _BYTES)
    if rows % 32 or width % 16:
        raise ValueError(
            f"qweight is {list(qweight.shape)}, but must be [..., N, K / 2] "
            "with N and K multiples of 32"
        )
    checks.part("wscales", wscales, (*leading, rows))
    tiles = fields(qweight.reshape(*leading, rows // 32, 32 * width), 4)
    # A digit is named for its index and its place value: n8 is n // 8, modulo its radix.
    radices = {"n16": 2, "n8": 2, "n1": 8, "k16": 2, "k4": 4, "k1": 4}
    return rearrange(
        tiles, "n32, k32 n1 k4 k16 n8 k1 n16", "n32 n16 n8 n1, k32 k16 k4 k1", **radices
    )


def _quotient(product: Array, scale: Array) -> Array:
    """The zero points whose products with `scale` are given."""
    if ((scale == 0) & (product != 0)).any():
        raise ValueError("a scale is 0 but its offset is not, which no zero point gives")
    return product / (scale + (scale == 0))
