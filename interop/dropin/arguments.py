"""Arguments as upstream passes them: flat pointers, device scalars and buffers to fill."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ...base import checks
from ...base.dtypes import E4M3, FP32, UINT8, DType
from ...packing import contiguous
from ...verbs.boundary import verb
from ...verbs.outputs import check_out
from ..core.dlpack import Array, is_array, namespace

P = ParamSpec("P")
R = TypeVar("R")

FP8 = (E4M3, UINT8)
"""E4M3 codes may come as bytes, since CuPy cannot allocate their own type."""


def verb_within(call: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`verb`, for a private step of `call`. Its errors bear the name that the caller knows."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        function.__qualname__ = call
        return verb(function)

    return decorate


def returns(*names: str) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Have a verb return the very tensors that it was given to fill, if it was given any."""

    def decorate(function: Callable[P, Any]) -> Callable[P, Any]:
        parameters = list(inspect.signature(function).parameters)

        @wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
            result = function(*args, **kwargs)
            given = dict(zip(parameters, args, strict=False)) | kwargs
            filled = tuple(given.get(name) for name in names)
            if filled[0] is None:
                return result
            return filled if len(filled) > 1 else filled[0]

        return wrapper

    return decorate


def optional(x: Any) -> Array | None:
    """`x`, or None for the empty tensor that stands for none."""
    return None if is_array(x) and 0 in x.shape else x


def bits(x: Array) -> Array:
    """`x` as unsigned integers, which CuPy can copy whatever they hold."""
    return x.view(f"u{x.itemsize}")


def any_array(call: str, name: str, x: Any, **sizes: int | None) -> Array:
    """`checks.array` for an array of any type."""
    return checks.array(call, name, x, (x.dtype,) if is_array(x) else (), **sizes)


def numbers(call: str, name: str, value: Any, like: Array, count: int = 1) -> Array:
    """A number, or floats of any shape, as `float32 [1]` or `[count]` on the device of `like`."""
    if not is_array(value):
        return namespace(like).full(1, checks.number(call, name, value), FP32)
    if checks.array(call, name, value).size not in (1, count):
        wanted = "one number" if count == 1 else f"one number or {count}"
        raise ValueError(f"{call}: {name} is {list(value.shape)}, but must have {wanted}")
    return contiguous(value.ravel(), FP32)


def each(call: str, name: str, value: Any, like: Array, count: int) -> Array:
    """`numbers`, as `[count]` even if there is only one."""
    given = numbers(call, name, value, like, count)
    return given if len(given) == count else namespace(like).broadcast_to(given, (count,)).copy()


def flat_rows(
    call: str, name: str, x: Any, dtypes: Collection[DType], width: int, count: int | None = None
) -> Array:
    """An array of any shape as rows of `width`: the first `count` of them, or else all."""
    found, rest = divmod(checks.array(call, name, x, dtypes).size, width)
    if rest or found < (count or 0):
        wanted = "whole" if count is None else f"at least {count}"
        raise ValueError(
            f"{call}: {name} is {list(x.shape)}, but must hold {wanted} rows of {width}"
        )
    return bits(x).reshape(found, width)[:count].view(x.dtype)


def writable(call: str, name: str, out: Any) -> Array:
    """`out`, once it is known that writing to a reshaped view of it writes to it."""
    check_out(call, out, any_array(call, name, out).shape, out.dtype, name)
    return out


@contextmanager
def filling(out: Array) -> Iterator[Array]:
    """`out` as a contiguous array for a verb to fill. What the verb leaves alone stays as it is."""
    own = contiguous(strided := bits(out))
    yield own.view(out.dtype)
    if own is not strided:
        strided[...] = own
