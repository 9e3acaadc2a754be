"""`quantize` and `dequantize`."""

from typing import Any

from numpy.typing import DTypeLike

from .. import checks
from ..formats import FP32, Format, scale_shape
from ..groups import Groups
from ..interop import dlpack
from ..interop.dlpack import Array
from ..qarray import QArray
from .boundary import twins, verb
from .outputs import check_quantized_out, result_type


@verb
def quantize(
    x: Array,
    format: Format,
    *,
    scale: Array | float | None = None,
    groups: Groups | None = None,
    out: QArray | None = None,
) -> QArray:
    """`x` as codes and scales. Codes round to nearest even and saturate.

    Args:
        x: `[..., N, K]`, in BF16, FP16 or float32.
        format: The element type and the block that shares a scale.
        scale: A static scale: a number, or an array that broadcasts to the shape of the result's
            scales. By default a block's scale is its largest magnitude, at least 1e-10, over the
            largest code.
        groups: The live rows of an `x` of `[R, K]`. Dead rows are neither used nor written.
        out: A `QArray` to fill, with float32 scales.
    """
    checks.array("quantize", "x", x)
    if x.ndim < 2:
        raise ValueError(f"quantize: x is {list(x.shape)}, but must be [..., N, K]; try x[None]")
    if groups is not None:
        checks.instance("quantize", "groups", groups, Groups)
        checks.shape("quantize", "with groups, x", x, R=None, K=None)
    scale = check_quantization("quantize", x.shape, format, scale, out)
    q: QArray = twins(x).quantize(x, format, scale=scale, groups=groups, out=out)
    return q


@verb
def dequantize(q: QArray, dtype: DTypeLike | None = None, *, out: Array | None = None) -> Array:
    """The values of `q`, `[..., N, K]`: each code times its block's scale.

    Args:
        q: `[..., N, K]`.
        dtype: BF16, FP16 or float32. By default that of `out`, or else float32.
        out: An array to fill.
    """
    checks.instance("dequantize", "q", q, QArray)
    dtype = FP32 if dtype is None and out is None else dtype
    return twins(q).dequantize(q, result_type("dequantize", q, q.shape, dtype, out), out=out)


def check_quantization(
    call: str, shape: tuple[int, ...], format: Format, scale: Any, out: Any
) -> Array | float | None:
    """Check how a result of `shape` is to be quantized. Returns `scale`, a number as a float."""
    checks.instance(call, "format", format, Format)
    check_quantized_out(call, out, shape, format)
    if scale is None:
        return None
    if not dlpack.is_array(scale):
        if checks.number(call, "scale", scale) <= 0:
            raise ValueError(f"{call}: scale is {scale}, but must be positive")
        return float(scale)
    checks.array(call, "scale", scale)
    wanted = scale_shape(format, shape)
    sides = zip(reversed(scale.shape), reversed(wanted), strict=False)
    if scale.ndim > len(wanted) or any(got not in (1, want) for got, want in sides):
        raise ValueError(
            f"{call}: scale is {list(scale.shape)}, but must broadcast to {list(wanted)}, "
            f"the scales of {list(shape)} in {format}"
        )
    return scale
