"""`quantize` and `dequantize`."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..base import checks
from ..base.dtypes import FP32, UINT8
from ..base.limits import check_matrices
from ..formats import Format, data_shape, has_outer_scale, scale_dtype, scale_shape, static_keyword
from ..groups import Groups, check_groups
from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..qarray import Allocator, QArray, Static, empty_quantized
from ..reference.search import targets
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
    search: bool = False,
    importance: Array | None = None,
    zero_points: bool = False,
    out: QArray | None = None,
) -> QArray:
    """`x` as codes and scales. Codes round to nearest even and saturate.

    NaN stays NaN in FP8, and counts towards no scale. The other elements have no code for it, so it
    makes its block's scale NaN, unless that is static.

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
        search: For weights: try several scales for each block, and keep the one with the least
            squared error. Searched float scales have the type of `x`, and in INT4 either sign.
        importance: `[K]`, or `[..., K]` for each matrix: what each column's squared error counts
            for, such as its mean square input. It implies `search`. A block whose importances are
            all 0 counts its columns alike.
        zero_points: Give each block of integer codes a zero point. It implies `search`.
        out: A `QArray` to fill, whose parts have the shapes and types of a result's.
    """
    checks.array("quantize", "x", x)
    if x.ndim < 2:
        raise ValueError(f"quantize: x is {list(x.shape)}, but must be [..., N, K]; try x[None]")
    check_matrices("quantize", "x", x.shape)
    if groups is not None:
        check_groups("quantize", groups, "x", x)
    checks.flag("quantize", "search", search)
    if checks.flag("quantize", "zero_points", zero_points) or search or importance is not None:
        _check_search(x, format, importance, zero_points, scale=scale, groups=groups)
        new = partial(_empty_searched, x, format, zero_points)
        out = quantized_result("quantize", new, x, out)
        static = _check_static("quantize", out, scale, outer_scale)
        return backend(x).search(x, out, static, importance)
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
    _check_format(call, x, format)
    out = quantized_result(call, partial(empty_quantized, x.shape, format), x, out)
    return out, _check_static(call, out, scale, outer_scale)


def _check_format(call: str, x: Array, format: Format) -> None:
    checks.instance(call, "format", format, Format)
    if format.bits == 4 and x.shape[-1] % 2:
        raise ValueError(
            f"{call}: {format} packs two codes to a byte, but there are {x.shape[-1]} columns; "
            "add a column of zeros"
        )


def _check_static(call: str, out: QArray, scale: Any, outer_scale: Any) -> Static:
    format, shape = out.format, out.shape
    given = {"scale": scale, "outer_scale": outer_scale}
    name = static_keyword(format)
    static = given.pop(name)
    for other, value in given.items():
        if value is not None:
            raise ValueError(f"{call}: {format} takes a static scale as {name}=, not as {other}=")
    if not dlpack.is_array(static):
        return None if static is None else checks.positive(call, name, static)
    checks.array(call, name, static)
    wanted = getattr(out, name).shape
    checks.broadcasts(call, name, static, wanted, f"the {name} of {list(shape)} in {format}")
    return static


def check_searchable(call: str, format: Format) -> None:
    if format.bits == 4 and (format.block[1] or 0) % 2:
        raise ValueError(
            f"{call}: the blocks of {format} share bytes, so they cannot be searched one by one; "
            "give them an even number of columns"
        )


def _check_search(
    x: Array, format: Format, importance: Any, zero_points: bool, **excluded: Any
) -> None:
    """Importances are read only on the CPU, where that does not wait for a device."""
    _check_format("quantize", x, format)
    for name, value in excluded.items():
        if value is not None:
            raise ValueError(
                f"quantize: {name}= cannot be joined with search, importance or zero_points, "
                "which choose the scales of whole matrices of weights"
            )
    if zero_points and format.code.zero is None:
        raise ValueError(f"quantize: zero_points are for integer codes, and {format} has floats")
    check_searchable("quantize", format)
    if importance is None:
        return
    checks.array("quantize", "importance", importance)
    wanted, meaning = (*x.shape[:-2], x.shape[-1]), "one for each column of each matrix"
    if importance.shape[-1:] != wanted[-1:]:
        raise ValueError(
            f"quantize: importance is {list(importance.shape)}, but must be {list(wanted)}, "
            f"{meaning}"
        )
    checks.broadcasts("quantize", "importance", importance, wanted, meaning)
    if (
        isinstance(importance, np.ndarray)
        and not (np.isfinite(importance) & (importance >= 0)).all()
    ):
        raise ValueError(
            "quantize: importance must be finite and not negative, as mean squares are"
        )


def _empty_searched(x: Array, format: Format, zero_points: bool, allocate: Allocator) -> QArray:
    """Searched float scales have the weights' type, which is how checkpoints store them."""
    shape, is_float = scale_shape(format, x.shape), format.scale == "float32"
    is_narrow = is_float and x.dtype.itemsize == 2 and bool(targets(format))
    return QArray(
        allocate(data_shape(format, x.shape), UINT8),
        allocate(shape, x.dtype if is_narrow else scale_dtype(format)),
        format,
        zero=allocate(shape, format.code.zero_dtype) if zero_points else None,
        outer_scale=allocate((*shape[:-2], 1, 1), FP32) if has_outer_scale(format) else None,
    )
