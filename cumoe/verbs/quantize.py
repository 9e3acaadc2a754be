"""`quantize` and `dequantize`."""

from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from ..base import checks
from ..base.dtypes import FP32
from ..base.limits import check_matrices
from ..formats import Format, static_keyword
from ..groups import Groups, check_groups
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..qarray import QArray, Static, empty_quantized
from .boundary import backend, prepared
from .outputs import quantized_result, result


@prepared
def quantize(
    x: Array,
    format: Format,
    *,
    scale: Array | float | None = None,
    outer_scale: Array | float | None = None,
    groups: Groups | None = None,
    out: QArray | None = None,
) -> QArray:
    """`x` as codes and scales. Codes round to nearest even and saturate.

    Integer codes are symmetric, with the default zero point. NaN does not count towards a scale. It
    stays NaN in FP8, and becomes zero in the other elements.

    Args:
        x: `[..., N, K]`, in BF16, FP16 or float32. For 4-bit codes K is even.
        format: The element type, the block that shares a scale, and the scale's type.
        scale: A static scale: a number, or an array that broadcasts to the shape of the result's
            scales. By default a block's scale is its largest magnitude, at least 1e-10, over the
            largest code. An E8M0 scale is rounded up to a power of two, static or not.
        outer_scale: In place of `scale` where scales are E4M3, as in NVFP4: a number, or an array
            that broadcasts to `[..., 1, 1]`. By default it gives each matrix's largest block the
            largest scale, 448.
        groups: The live rows of an `x` of `[R, K]`. Dead rows are neither used nor written.
        out: A `QArray` to fill, whose parts have the shapes and types of a result's.
    """
    checks.array("quantize", "x", x)
    if x.ndim < 2:
        raise ValueError(f"quantize: x is {list(x.shape)}, but must be [..., N, K]; try x[None]")
    check_matrices("quantize", "x", x.shape)
    if groups is not None:
        check_groups("quantize", groups, "x", x)
    out, static = check_quantization("quantize", x, format, scale, outer_scale, out)
    return backend(x).quantize(x, out, static, groups)


@prepared
def dequantize(q: QArray, dtype: DTypeLike | None = None, *, out: Array | None = None) -> Array:
    """The values of `q`, `[..., N, K]`: `(code - zero) * scale * outer_scale`, in float32.

    Args:
        q: `[..., N, K]`.
        dtype: BF16, FP16 or float32. By default that of `out`, or else float32.
        out: An array to fill.
    """
    checks.instance("dequantize", "q", q, QArray)
    check_matrices("dequantize", "q", q.shape)
    dtype = FP32 if dtype is None and out is None else dtype
    return backend(q).dequantize(q, result("dequantize", q, q.shape, dtype, out))


def check_quantization(
    call: str, x: Array, format: Format, scale: Any, outer_scale: Any, out: Any
) -> tuple[QArray, Static]:
    """Check how values shaped like `x` are to be quantized. Returns the result to fill."""
    shape = x.shape
    checks.instance(call, "format", format, Format)
    if format.bits == 4 and shape[-1] % 2:
        raise ValueError(
            f"{call}: {format} packs two codes to a byte, but there are {shape[-1]} columns; "
            "add a column of zeros"
        )
    out = quantized_result(call, partial(empty_quantized, shape, format), x, out)
    given = {"scale": scale, "outer_scale": outer_scale}
    name = static_keyword(format)
    static = given.pop(name)
    for other, value in given.items():
        if value is not None:
            raise ValueError(f"{call}: {format} takes a static scale as {name}=, not as {other}=")
    if not dlpack.is_array(static):
        return out, None if static is None else checks.positive(call, name, static)
    checks.array(call, name, static)
    wanted = getattr(out, name).shape
    checks.broadcasts(call, name, static, wanted, f"the {name} of {list(shape)} in {format}")
    return out, static
