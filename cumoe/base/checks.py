"""Argument checks. Each error names the call, the argument, the rule and the way out."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from .dtypes import FLOATS, DType


def instance(call: str, name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        found = "ndarray" if dlpack.is_array(value) else type(value).__name__
        raise TypeError(f"{call}: {name} is a {found}, but must be a cumoe.{kind.__name__}")


def integer(call: str, name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{call}: {name} is {value!r}, but must be an integer")
    if not low <= value <= high:
        raise ValueError(f"{call}: {name} is {value}, but must be from {low} to {high}")
    return operator.index(value)


def number(call: str, name: str, value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{call}: {name} is {value!r}, but must be a number")
    if not math.isfinite(value):
        raise ValueError(f"{call}: {name} is {value}, but must be finite")
    if value and not 2.0**-126 <= abs(float(value)) < 2.0**128 - 2.0**103:
        raise ValueError(f"{call}: {name} is {value}, which is outside the range of float32")
    return float(value)


def flag(call: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{call}: {name} is {value!r}, but must be True or False")
    return bool(value)


def choice(call: str, name: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{call}: {name} is {value!r}; known: {', '.join(known)}")


def view(call: str, name: str, value: Array) -> Array:
    """A tensor as a NumPy or CuPy array."""
    try:
        return dlpack.view(value)
    except dlpack.Unreadable as error:
        raise error.named(call, name) from None


def array(
    call: str, name: str, value: Any, dtypes: Collection[DType] = FLOATS, **sizes: int | None
) -> Array:
    """Check an array's type and, if `sizes` are given, its axes. Returns its NumPy or CuPy view.

    Where float32 is allowed the CPU also takes float64, which is what NumPy makes by default.
    """
    if not dlpack.is_array(value):
        raise TypeError(
            f"{call}: {name} is a {type(value).__name__}, but must be a NumPy or CuPy array "
            "or a DLPack tensor"
        )
    value = view(call, name, value)
    if value.dtype not in dtypes and not (
        dtypes is FLOATS and isinstance(value, np.ndarray) and value.dtype == np.float64
    ):
        raise TypeError(f"{call}: {name} is {value.dtype}; convert it to {one_of(dtypes)}")
    if sizes:
        shape(call, name, value, **sizes)
    return value


def shape(call: str, name: str, value: Any, **sizes: int | None) -> None:
    """Check that `value` has the named axes. A size of None may be anything."""
    actual = tuple(value.shape)
    pairs = zip(sizes.values(), actual, strict=False)
    if len(actual) == len(sizes) and all(want in (None, got) for want, got in pairs):
        return
    wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in sizes.items())
    raise ValueError(f"{call}: {name} is {list(actual)}, but must be [{wanted}]")


def broadcasts(call: str, name: str, value: Any, wanted: tuple[int, ...], meaning: str) -> None:
    """Check that `value` broadcasts to the shape `wanted`, which is that of `meaning`."""
    sides = zip(reversed(value.shape), reversed(wanted), strict=False)
    if value.ndim > len(wanted) or any(got not in (1, want) for got, want in sides):
        raise ValueError(
            f"{call}: {name} is {list(value.shape)}, but must broadcast to {list(wanted)}, "
            f"{meaning}"
        )


def positive(call: str, name: str, value: Any) -> float:
    if number(call, name, value) <= 0:
        raise ValueError(f"{call}: {name} is {value}, but must be positive")
    return float(value)


def dtype(call: str, value: Any, allowed: Collection[DType] = FLOATS) -> DType:
    """A `dtype=` argument, which may be NumPy's, torch's or JAX's, or a name."""
    is_torch = type(value).__module__ == "torch"
    try:
        found: DType = np.dtype(str(value).removeprefix("torch.") if is_torch else value)
    except TypeError:
        raise TypeError(f"{call}: dtype is {value!r}, but must be {one_of(allowed)}") from None
    if found not in allowed:
        raise TypeError(f"{call}: dtype is {found}, but must be {one_of(allowed)}")
    return found


def one_of(options: Collection[object]) -> str:
    *first, last = map(str, options)
    return f"{', '.join(first)} or {last}" if first else last
