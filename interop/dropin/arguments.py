"""Arguments as upstream passes them: flat pointers, device scalars and buffers to fill."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from ...base.dtypes import E4M3, FP32, UINT8, DType
from ...layouts import checks
from ...packing.rows import contiguous
from ...verbs.outputs import check_out
from ..core.changes import wrote
from ..core.dlpack import Array, bits, is_array, namespace

FP8 = (E4M3, UINT8)
"""E4M3 codes may come as bytes, since CuPy cannot allocate their own type."""


def optional(x: Any) -> Array | None:
    """`x`, or None for the empty tensor that stands for none."""
    return None if is_array(x) and 0 in x.shape else x


def any_array(name: str, x: Any, **sizes: int | None) -> Array:
    """`checks.array` for an array of any type."""
    dtypes = (checks.view(name, x).dtype,) if is_array(x) else ()
    return checks.array(name, x, dtypes, **sizes)


def numbers(name: str, value: Any, like: Array, count: int = 1) -> Array:
    """A number, or floats of any shape, as `float32 [1]` or `[count]` on the device of `like`."""
    if not is_array(value):
        return namespace(like).full(1, checks.number(name, value), FP32)
    if (value := checks.array(name, value)).size not in (1, count):
        wanted = "one number" if count == 1 else f"one number or {count}"
        raise ValueError(f"{name} is {list(value.shape)}, but must have {wanted}")
    return contiguous(value.ravel(), FP32)


def each(name: str, value: Any, like: Array, count: int) -> Array:
    """`numbers`, as `[count]` even if there is only one."""
    given = numbers(name, value, like, count)
    return given if len(given) == count else namespace(like).broadcast_to(given, (count,)).copy()


def times_factor(topk_weights: Array, factor: float | None) -> Array:
    """The router's weights with `routed_scaling_factor` in them."""
    weights = checks.array("topk_weights", topk_weights)
    if factor is None or checks.number("routed_scaling_factor", factor) == 1:
        return weights
    return weights.astype(FP32, copy=False) * float(factor)


def flat_rows(
    name: str, x: Any, dtypes: Collection[DType], width: int, count: int | None = None
) -> Array:
    """An array of any shape as rows of `width`: the first `count` of them, or else all."""
    x = checks.array(name, x, dtypes)
    found, rest = divmod(x.size, width)
    if rest or found < (count or 0):
        wanted = "whole" if count is None else f"at least {count}"
        raise ValueError(f"{name} is {list(x.shape)}, but must hold {wanted} rows of {width}")
    return bits(x).reshape(found, width)[:count].view(x.dtype)


def rows_to_fill(
    name: str, out: Any, dtypes: Collection[DType], width: int, count: int | None = None
) -> Array:
    """`flat_rows` of a buffer that is about to be written, so they must be a view of it."""
    out = checks.array(name, out, dtypes)
    check_out("", out, out.shape, out.dtype, name)
    wrote([out])
    return flat_rows(name, out, dtypes, width, count)


@contextmanager
def filling(out: Array) -> Iterator[Array]:
    """`out` as a contiguous array for a verb to fill. What the verb leaves alone stays as it is."""
    own = contiguous(strided := bits(out))
    yield own.view(out.dtype)
    if own is not strided:
        store(strided, own)


def store(out: Array, values: Array) -> None:
    """`out[...] = values`, announced to whatever holds a copy of `out`."""
    out[...] = values
    wrote([out])
