"""Where a caller's tensors become NumPy or CuPy arrays, and where the arrays choose the machine."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from itertools import combinations, product
from typing import Any, ParamSpec, TypeVar, cast

from .. import reference
from ..interop import dlpack
from ..interop.scopes import scope
from ..values import arrays, common_array, map_arrays, on_gpu, view

P = ParamSpec("P")
R = TypeVar("R")


def verb(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function of NumPy or CuPy arrays, all on one device, take any framework's tensors.

    The first array among its arguments decides the stream, the allocator and the framework of the
    result. A method's `self` comes last in that order, so a layer follows its input.
    """
    call = function.__qualname__.removesuffix(".__call__")
    names = list(inspect.signature(function).parameters)
    order = sorted(names, key=lambda name: name == "self")

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        first = common_array(call, {name: given[name] for name in order if name in given})
        if first is None:
            return function(*args, **kwargs)  # whose checks say what is wrong
        with scope(first) as owner:
            for written in ("out", "workspace"):
                if given.get(written) is not None:
                    _check_apart(call, written, given)
            result = function(*map(view, args), **{name: view(v) for name, v in kwargs.items()})
            if (out := given.get("out")) is not None:
                return out
            return map_arrays(owner.export, result) if dlpack.is_foreign(first) else result

    return cast(Callable[P, R], wrapper)


def twins(x: Any) -> Any:
    """The package whose verbs run where `x` is: `reference` or `gpu`."""
    return _gpu() if on_gpu(x) else reference


@cache
def _gpu() -> Any:
    try:
        from .. import gpu
    except ImportError as error:
        raise OSError(
            f"GPU arrays need {error.name}: install cumoe with its cu12 or cu13 extra "
            "(see `cumoe info`)"
        ) from error
    return gpu


def _check_apart(call: str, written: str, given: dict[str, Any]) -> None:
    """A kernel's blocks write in no set order, so they would overwrite what others have to read."""
    targets = list(arrays(view(given[written])))
    for name, argument in given.items():
        sources = arrays(view(argument))
        pairs = combinations(targets, 2) if name == written else product(targets, sources)
        for target, source in pairs:
            if dlpack.namespace(source).may_share_memory(target, source):
                raise ValueError(f"{call}: {written} overlaps {name}; give it memory of its own")
