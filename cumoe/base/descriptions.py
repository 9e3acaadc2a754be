"""Arguments on a GPU, split into the addresses of their arrays and a description of all else.

A description is hashable, and keeps no array alive. It is a tuple: the function that makes the
argument again of placeholders, followed by what that function needs.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, lru_cache, partial
from typing import Any

from ..interop.core import dlpack
from ..interop.core.dlpack import Array
from ..interop.core.frameworks import CUPY, FRAMEWORKS, Framework, Layout
from ..interop.core.placeholder import Placeholder, c_strides
from .dtypes import DType
from .limits import ALIGNMENT
from .values import Value

Description = tuple[Any, ...]

Maker = Callable[[int, tuple[int, ...], Any, tuple[int, ...], int], Placeholder]
"""Gives the next placeholder, for an address modulo `ALIGNMENT` and the rest of its fields."""


class Indirect(Exception):
    """An array is not CuPy's or torch's, not on a GPU, or cannot be read."""


class Found:
    """What describing has come across.

    Attributes:
        addresses: One for each array, in the order in which `rebuild` makes their placeholders.
        views: The CuPy arrays behind those addresses that nothing else holds. None where tensors
            may not be viewed, for want of a `Scope`.
    """

    __slots__ = ("addresses", "views")

    def __init__(self, scoped: bool = False) -> None:
        self.addresses: list[int] = []
        self.views: list[Array] | None = [] if scoped else None


def describe(parts: Iterable[Any], found: Found) -> Description:
    """The description of a tuple of `parts`."""
    description: Description = (_tuple,)
    for part in parts:
        description += (_describer(part.__class__)(part, found),)
    return description


def describe_value(kind: type, fields: dict[str, Any], found: Found) -> Description:
    """That of a value with these fields. A name that begins with `_` is a cached property's."""
    return _value, kind, tuple(fields), describe(fields.values(), found)


def describe_new(shape: tuple[int, ...], dtype: DType, device: int) -> Description:
    """That which a new, contiguous array on this GPU would have."""
    return _placeholder, (device, dtype, shape, c_strides(shape, dtype), 1), 0


def rebuild(description: Description, make: Maker) -> Any:
    """What was described, with a placeholder for each array."""
    return description[0](make, *description[1:])


class _ByIdentity:
    """Lets anything into a description, at no cost in hashing."""

    def __init__(self, x: Any) -> None:
        self.x = x


@lru_cache(4096)
def interned(description: Description) -> Description:
    """The same, in a form that is quick to hash and to compare."""
    return (lambda make, own: rebuild(own.x, make)), _ByIdentity(description)


@cache
def _describer(kind: type) -> Callable[[Any, Found], Description]:
    if (name := dlpack.framework_of(kind)) is not None:
        return partial(_describe_array, FRAMEWORKS.get(name))
    if issubclass(kind, Value):
        return getattr(kind, "_describe", _describe_fields)
    if issubclass(kind, tuple):
        return describe
    if issubclass(kind, Hashable):  # 1, 1.0 and True are equal, but the checks tell them apart
        return lambda x, found: (_constant, x, kind)
    return lambda x, found: ((lambda make, own: own.x), _ByIdentity(x))


def _describe_fields(x: Value, found: Found) -> Description:
    return describe_value(type(x), x._fields, found)


def _describe_array(framework: Framework | None, x: Array, found: Found) -> Description:
    place = None if framework is None else framework.locate(x)
    if place is None:
        if found.views is None:
            raise Indirect
        found.views.append(dlpack.view(x))
        return _describe_array(CUPY, found.views[-1], found)
    address, layout = place
    found.addresses.append(address)
    return _placeholder, layout, address % ALIGNMENT


def _placeholder(make: Maker, layout: Layout, misalignment: int) -> Placeholder:
    device, dtype, shape, strides, unit = layout
    return make(misalignment, tuple(shape), dtype, tuple(unit * n for n in strides), device)


def _tuple(make: Maker, *parts: Description) -> tuple[Any, ...]:
    return tuple(rebuild(part, make) for part in parts)


def _constant(make: Maker, x: Any, kind: type) -> Any:
    return x


def _value(make: Maker, kind: type, names: tuple[str, ...], parts: Description) -> Any:
    """Its constructor checks it again, since a tensor may have been given another shape."""
    given = dict(zip(names, rebuild(parts, make), strict=True))
    value = kind(**{name: part for name, part in given.items() if not name.startswith("_")})
    vars(value).update(given)
    return value
