"""Checks of `out=` and `dtype=`."""

from typing import Any

from .. import checks
from ..formats import BF16, FP32, UINT8, DType, Format, scale_shape
from ..qarray import Operand, QArray


def check_out(call: str, out: Any, shape: tuple[int, ...], dtype: DType, name: str = "out") -> None:
    """Check that `out`, if given, can hold a result of this shape and type."""
    if out is None:
        return
    checks.array(call, name, out, (dtype,))
    if out.shape != shape:
        raise ValueError(f"{call}: {name} is {list(out.shape)}, but the result is {list(shape)}")
    if not out.flags.c_contiguous:
        raise ValueError(f"{call}: {name} is a strided view, but must be C-contiguous")
    if not getattr(out.flags, "writeable", True):
        raise ValueError(f"{call}: {name} is read-only; pass a writable array, or none")


def check_quantized_out(
    call: str, out: Any, shape: tuple[int, ...], format: Format, scale_dtype: DType = FP32
) -> None:
    """Check that `out`, if given, can hold a quantized result of this shape and format."""
    if out is None:
        return
    checks.instance(call, "out", out, QArray)
    if out.format != format:
        raise ValueError(f"{call}: out is in {out.format}, but the result is in {format}")
    check_out(call, out.data, shape, UINT8, "out.data")
    check_out(call, out.scale, scale_shape(format, shape), scale_dtype, "out.scale")


def result_type(call: str, x: Operand, shape: tuple[int, ...], dtype: Any, out: Any) -> DType:
    """`dtype` if given, else that of `out`, else that of `x`, else BF16. Checks `out` too."""
    found: DType
    if dtype is not None:
        found = checks.dtype(call, dtype)
    elif out is not None:
        found = checks.array(call, "out", out).dtype
    else:
        found = BF16 if isinstance(x, QArray) else x.dtype
    check_out(call, out, shape, found)
    return found
