"""Checks of tensors in other libraries' layouts, for the converters and the stand-ins.

They leave the name of the call blank, and `named` fills it in.
"""

from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from ..base import checks
from ..base.dtypes import FLOATS, INDICES, INT32, DType
from ..interop.core.dlpack import Array
from ..packing.rows import contiguous
from ..verbs.boundary import verb

P = ParamSpec("P")
R = TypeVar("R")

WIDTHS = (2, 3, 4, 8)

array = partial(checks.array, "")
choice = partial(checks.choice, "")
dtype = partial(checks.dtype, "")
flag = partial(checks.flag, "")
integer = partial(checks.integer, "")
number = partial(checks.number, "")
shape = partial(checks.shape, "")
view = partial(checks.view, "")
one_of = checks.one_of


def named(function: Callable[P, R]) -> Callable[P, R]:
    """Start each refusal with the function's name, whichever check or verb it came from."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            error.args = (f"{function.__name__}: {str(error).removeprefix(': ')}",)
            raise

    return wrapper


def named_verb(function: Callable[P, R]) -> Callable[P, R]:
    """`named`, for a function of NumPy or CuPy arrays that is to take any framework's tensors."""
    return verb(named(function))


def bits(value: Any, known: Collection[int] = WIDTHS) -> int:
    if integer("bits", value, 1) not in known:
        raise ValueError(f"bits is {value}, but must be {one_of(known)}")
    return int(value)


def group_size(value: Any, columns: int) -> int:
    """The columns of a group. -1 and None stand for a whole row."""
    return columns if value is None or value == -1 else integer("group_size", value, 1)


def matrices(name: str, value: Any, dtypes: Collection[DType] = FLOATS) -> tuple[int, ...]:
    """Check for matrices that are not empty. Returns their shape."""
    if array(name, value, dtypes).ndim < 2 or 0 in value.shape:
        raise ValueError(f"{name} is {list(value.shape)}, but must be one or more matrices")
    return tuple(value.shape)


def part(
    name: str, value: Any, wanted: tuple[int, ...], dtypes: Collection[DType] = FLOATS
) -> Array:
    """`array`, for one whose shape follows from the other arguments."""
    if (value := array(name, value, dtypes)).shape != wanted:
        raise ValueError(
            f"{name} is {list(value.shape)}, but the other arguments need {list(wanted)}"
        )
    return value


def column_index(name: str, index: Any, wanted: tuple[int, ...]) -> Array | None:
    """An optional index over the columns, in int32. An empty one stands for none."""
    if index is None or array(name, index, INDICES).size == 0:
        return None
    return contiguous(part(name, index, wanted, INDICES), INT32)


def equal_groups(
    name: str, scales: Any, weights: tuple[int, ...], dtypes: Collection[DType] = FLOATS
) -> int:
    """Check scales `[..., groups, N]` of `weights` `[..., N, K]`. Returns the size of a group."""
    *leading, rows, columns = weights
    groups = matrices(name, scales, dtypes)[-2]
    part(name, scales, (*leading, groups, rows), dtypes)
    if columns % groups:
        raise ValueError(f"{name} has {groups} groups, which do not divide K = {columns}")
    return columns // groups
