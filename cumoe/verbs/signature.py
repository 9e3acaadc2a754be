"""The arguments of a call on a GPU, as addresses and a key that holds all else about them."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import cache, partial
from types import NoneType
from typing import Any

import numpy as np

from ..base.values import Value
from ..formats import Format
from ..groups import Groups
from ..interop.core import dlpack
from ..interop.core.direct import ALIGNMENT, FRAMEWORKS, Framework
from ..interop.core.dlpack import Array
from ..qarray import QArray

_PLAIN = NoneType, int, float, str, type, np.number, np.bool_, np.dtype, Enum, Format

Describer = Callable[[Any, list[int]], Hashable]


class _Undescribed(Exception):
    pass


def signature(arguments: Iterable[Any]) -> tuple[Hashable, list[int]] | None:
    """The key and the addresses, or None unless all arrays are CuPy's or torch's, on GPUs.

    The key has each address modulo `ALIGNMENT`, so a call may depend on that much of it. A fixed
    value gives no addresses. The key keeps neither such a value nor any array alive.
    """
    addresses: list[int] = []
    try:
        key = _describe_all(arguments, addresses)
    except _Undescribed:
        return None
    return (key, addresses) if addresses else None


def is_fixed(x: Any) -> bool:
    """Whether it is a value that lasts for many calls, as weights do, and is known by identity."""
    return _describer(x.__class__) is _describe_fixed


@cache
def _describer(kind: type) -> Describer:
    if framework := FRAMEWORKS.get(dlpack.framework_of(kind)):
        return partial(_describe_array, framework)
    if issubclass(kind, QArray | Groups):
        return _describe_fields
    if issubclass(kind, Value):
        return _describe_fixed
    if kind is tuple:
        return _describe_all
    if issubclass(kind, _PLAIN) or (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return _describe_plain
    return _refuse


def _describe_all(parts: Iterable[Any], addresses: list[int]) -> Hashable:
    return tuple([_describer(part.__class__)(part, addresses) for part in parts])


def _describe_array(framework: Framework, x: Array, addresses: list[int]) -> Hashable:
    try:
        if (layout := framework.layout(x)) is None:
            raise _Undescribed
        addresses.append(address := framework.address(x))
    except RuntimeError:  # a sparse or nested tensor, which the call in full refuses by name
        raise _Undescribed from None
    return layout, address % ALIGNMENT


def _describe_fields(x: Value, addresses: list[int]) -> tuple[Any, ...]:
    return type(x), _describe_all(x._fields.values(), addresses)


def _describe_fixed(x: Value, addresses: list[int]) -> Hashable:
    return weakref.ref(x)  # unlike an id, it never equals that of a later value


def _describe_plain(x: Any, addresses: list[int]) -> tuple[Any, ...]:
    return type(x), x  # 1, 1.0 and True are equal, but the checks tell them apart


def _refuse(x: Any, addresses: list[int]) -> Hashable:
    raise _Undescribed
