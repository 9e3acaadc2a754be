"""Where a caller's tensors become NumPy or CuPy arrays, and where the arrays choose the machine."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from itertools import chain, combinations, product, repeat
from typing import Any, ParamSpec, TypeVar, cast

from .. import reference
from ..base.values import arrays, common_array, map_arrays, on_gpu, view
from ..interop.core import dlpack
from ..interop.core.changes import wrote
from ..interop.core.dlpack import Array
from ..interop.core.scopes import scope
from ..interop.core.spans import overlap, span

P = ParamSpec("P")
R = TypeVar("R")

WRITTEN = ("out", "workspace")
"""The keywords whose arrays a verb writes to."""

Runner = Callable[[Array, tuple[Any, ...], dict[str, Any]], Any]


def verb(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function of NumPy or CuPy arrays, all on one device, take any framework's tensors."""
    boundary = Boundary(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return boundary.cross(args, kwargs)

    return cast(Callable[P, R], wrapper)


class Boundary:
    """The way into one function.

    The first array among its arguments decides the stream, the allocator and the framework of the
    result. A method's `self` comes last in that order, so a layer follows its input.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._call = function.__qualname__.removesuffix(".__call__")
        self._names = list(inspect.signature(function).parameters)
        self._order = sorted(self._names, key=lambda name: name == "self")

    def cross(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], run: Runner | None = None
    ) -> Any:
        """Call the function on views of the arguments, or else `run(first array, args, kwargs)`."""
        given = self._named(args, kwargs)
        first = common_array(
            self._call, {name: given[name] for name in self._order if name in given}
        )
        if first is None:
            return self._function(*args, **kwargs)  # whose checks say what is wrong
        with scope(first) as owner:
            args = tuple(map(self._view, chain(self._names, repeat("an extra argument")), args))
            kwargs = {name: self._view(name, x) for name, x in kwargs.items()}
            for written in WRITTEN:
                if given.get(written) is not None:
                    _check_apart(self._call, written, self._named(args, kwargs))
            result = run(first, args, kwargs) if run else self._function(*args, **kwargs)
            if (out := given.get("out")) is not None:
                wrote(arrays(out))
                return out
            return map_arrays(owner.export, result) if dlpack.is_foreign(first) else result

    def _view(self, name: str, x: Any) -> Any:
        try:
            return view(x)
        except dlpack.Unreadable as error:
            raise error.named(self._call, name) from None

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False)) | kwargs


def twins(x: Any) -> Any:
    """The package whose verbs run where `x` is: `reference` or `gpu`."""
    return import_gpu() if on_gpu(x) else reference


@cache
def import_gpu() -> Any:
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
    targets = [span(x) for x in arrays(given[written])]
    for name, argument in given.items():
        sources = map(span, arrays(argument))
        pairs = combinations(targets, 2) if name == written else product(targets, sources)
        if any(overlap(*pair) for pair in pairs):
            raise ValueError(f"{call}: {written} overlaps {name}; give it memory of its own")
