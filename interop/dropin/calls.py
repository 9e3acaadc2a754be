"""The ways into a stand-in, which put its name on the errors that it raises."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from ...base.values import common_array
from ...layouts.checks import P, R, named, named_verb
from ..core.dlpack import is_array
from ..core.scopes import Scope, scope

stand_in = named_verb
"""Lets a function of NumPy or CuPy arrays take any framework's tensors."""


def scoped(function: Callable[P, R]) -> Callable[P, R]:
    """`stand_in`, for a function that needs the caller's own tensors, to watch or to return them.

    It gets NumPy or CuPy views from `checks.array`, and returns such arrays or its arguments.
    """
    names, function = list(inspect.signature(function).parameters), named(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        given = {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}
        if (first := common_array(function.__name__, given)) is None:
            return function(*args, **kwargs)  # whose checks say what is wrong
        with scope(first) as owner:
            return _exported(function(*args, **kwargs), owner, given.values())

    return wrapper


def _exported(result: Any, owner: Scope, arguments: Collection[Any]) -> Any:
    if isinstance(result, list):
        return [_exported(x, owner, arguments) for x in result]
    is_new = is_array(result) and id(result) not in map(id, arguments)
    return owner.export(result) if is_new else result
