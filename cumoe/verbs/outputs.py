"""Checks of `out=` and `dtype=`."""

from typing import Any

from ..base import checks
from ..base.dtypes import BF16, FP32, UINT8, DType
from ..formats import Format, data_shape, outer_shape, scale_dtype, scale_shape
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
    call: str, out: Any, shape: tuple[int, ...], format: Format, like: QArray | None = None
) -> None:
    """Check that `out`, if given, can hold a quantized result of this shape and format.

    Its scales are stored as those of `like` are, or else as `quantize` stores them.
    """
    if out is None:
        return
    checks.instance(call, "out", out, QArray)
    if out.format != format:
        raise ValueError(f"{call}: out is in {out.format}, but the result is in {format}")
    if out.tiled:
        raise ValueError(f"{call}: out is packed; pass the array that it was packed from")
    check_out(call, out.data, data_shape(format, shape), UINT8, "out.data")
    dtype = scale_dtype(format) if like is None else like.scale.dtype
    check_out(call, out.scale, scale_shape(format, shape), dtype, "out.scale")

    outer, dtype = outer_shape(format, shape), FP32
    if like is not None:
        given = like.outer_scale
        outer, dtype = (None, FP32) if given is None else (given.shape, given.dtype)
    if outer is not None:
        if out.outer_scale is None:
            raise ValueError(f"{call}: out needs an outer_scale, {dtype} {list(outer)}")
        check_out(call, out.outer_scale, outer, dtype, "out.outer_scale")
    for name in ("zero", "group_index", "order", *(["outer_scale"] if outer is None else [])):
        if getattr(out, name) is not None:
            raise ValueError(f"{call}: out.{name} is set, but the result has none")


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
