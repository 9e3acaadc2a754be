"""The result of a verb: its `out=`, checked, or else a new array."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ..base import checks
from ..base.dtypes import BF16, DType
from ..interop.core.dlpack import Array
from ..qarray import Allocator, Operand, Packed, QArray
from .boundary import backend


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


def result(call: str, x: Operand, shape: tuple[int, ...], dtype: Any, out: Any) -> Array:
    """In `dtype` if that is given, else in the type of `out`, else in that of `x`, else in BF16."""
    if dtype is not None:
        dtype = checks.dtype(call, dtype)
    elif out is not None:
        dtype = checks.array(call, "out", out).dtype
    else:
        dtype = BF16 if isinstance(x, QArray) else x.dtype
    check_out(call, out, shape, dtype)
    return backend(x).empty(shape, dtype) if out is None else out


def quantized_result(call: str, new: Callable[[Allocator], QArray], x: Operand, out: Any) -> QArray:
    """What `new` makes with an allocator; or `out`, which must have the same parts."""
    if out is None:
        return new(backend(x).empty)
    checks.instance(call, "out", out, QArray)
    wanted = new(lambda shape, dtype: np.broadcast_to(np.zeros((), dtype), shape))
    if out.format != wanted.format:
        raise ValueError(f"{call}: out is in {out.format}, but the result is in {wanted.format}")
    if isinstance(out, Packed):
        raise ValueError(f"{call}: out is packed; pass the array that it was packed from")
    for name in ("data", "scale", "outer_scale", "zero", "group_index", "order"):
        given, like = getattr(out, name), getattr(wanted, name)
        if like is None and given is not None:
            raise ValueError(f"{call}: out.{name} is set, but the result has none")
        if like is not None and given is None:
            raise ValueError(f"{call}: out needs an {name}, {like.dtype} {list(like.shape)}")
        if like is not None:
            check_out(call, given, like.shape, like.dtype, f"out.{name}")
    return cast(QArray, out)
