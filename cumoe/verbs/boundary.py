"""The way into a verb: where the arrays choose the machine, the stream and the allocator.

On the CPU a verb's function runs on NumPy views of the caller's tensors. On a GPU it runs once for
each kind of call, on placeholders, and leaves a `Program`; every such call, the first one too, then
only launches that program on its own addresses.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, wraps
from itertools import combinations, product
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from ..base import checks
from ..base.descriptions import Description, Found, Indirect, describe, rebuild
from ..base.resident import drop_offloaded
from ..base.values import arrays, common_array, first_array, map_arrays, on_gpu, view
from ..interop.core import dlpack
from ..interop.core.changes import wrote
from ..interop.core.dlpack import Array
from ..interop.core.frameworks import CUPY, FRAMEWORKS
from ..interop.core.scopes import scope
from ..interop.core.spans import overlap, span
from ..qarray import WrongLayout
from ..reference.backend import Backend
from ..runtime.architecture import Gpu, limits

P = ParamSpec("P")
R = TypeVar("R")

Arguments = dict[str, Any]

_WRITTEN = ("out", "workspace")
"""The keywords whose arrays a verb writes to."""


def backend(x: Any) -> type[Backend]:
    """The one that runs where `x` is."""
    return _gpu_backend() if on_gpu(x) else Backend


@cache
def _gpu_backend() -> type[Backend]:
    """It is imported on first use, since CuPy takes a second to import."""
    try:
        from ..gpu.backend import GpuBackend
    except ImportError as error:
        raise OSError(
            f"GPU arrays need {error.name}: install cumoe with its cu12 or cu13 extra "
            "(see `cumoe info`)"
        ) from error
    return GpuBackend


def prepared(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function that checks its arguments and calls a `Backend` take any framework's tensors.

    On a GPU it sees only placeholders, so it cannot depend on what arrays hold.
    """
    boundary = _Boundary(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return boundary.launch(args, kwargs, Found())
        except (Indirect, WrongLayout):
            pass
        return boundary.cross(boundary.bind(args, kwargs), boundary.launch_in_scope)

    vars(wrapper)["boundary"] = boundary  # for those who prepare calls ahead
    return cast(Callable[P, R], wrapper)


def verb(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function of NumPy or CuPy arrays, all on one device, take any framework's tensors."""
    boundary = _Boundary(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return boundary.cross(boundary.bind(args, kwargs), boundary.call_on_views)

    return cast(Callable[P, R], wrapper)


class _Boundary:
    """The way into one function.

    The first array among its arguments decides the stream, the allocator and the framework of the
    result. A method's `self` comes last in that order, so a layer follows its input.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.call = function, function.__qualname__.removesuffix(".__call__")
        parameters = inspect.signature(function).parameters.values()
        self._positional = tuple(p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
        self.order = sorted((p.name for p in parameters), key=lambda name: name == "self")

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """The arguments by name."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            self.function(*args, **kwargs)  # for Python's own error
        return given

    def cross(self, given: Arguments, gpu_call: Callable[[Arguments], Any]) -> Any:
        """Make the call within the `Scope` of its first array, and hand the result back."""
        first = self.common_array(given)
        if first is None or dlpack.framework(first) == "placeholder":
            return self.function(**given)  # whose checks say what is wrong, if there is no array
        if on_cpu := dlpack.device_of(first) is None:
            drop_offloaded()
        with scope(first, arrays(tuple(given.values()))) as owner:
            result = (self.call_on_views if on_cpu else gpu_call)(given)
            if (out := given.get("out")) is not None:
                return out
            return map_arrays(owner.export, result) if dlpack.is_foreign(first) else result

    def call_on_views(self, given: Arguments) -> Any:
        self._check_readable(given)
        views = {name: view(x) for name, x in given.items()}
        for message, written, other in _pairs_to_keep_apart(self.call, views):
            if overlap(span(written), span(other)):
                raise ValueError(message)
        result = self.function(**views)
        wrote(arrays(given.get("out")))
        return result

    def launch_in_scope(self, given: Arguments) -> Any:
        """For tensors that must be viewed or packed first, and for values that have changed."""
        self._check_readable(given)
        try:
            return self.launch((), given, Found(scoped=True))
        except WrongLayout as wrong:
            name, convert = wrong.args
        return self.launch_in_scope(given | {name: convert(view(given[name]))})

    def launch(self, args: tuple[Any, ...], kwargs: Arguments, found: Found) -> Any:
        names, values = self._positional[: len(args)], args
        if kwargs:
            names, values = (*names, *kwargs), (*args, *kwargs.values())
        description = describe(values, found)
        if not (addresses := found.addresses):
            raise Indirect
        program, clashes, first = prepare(self, names, description, limits())
        own = dlpack.framework(values[first]) or dlpack.framework(first_array(values[first]))
        framework = FRAMEWORKS.get(own, CUPY) if found.views is None else CUPY
        for message, written, other, distances in clashes:
            if addresses[written] - addresses[other] in distances:
                raise ValueError(message)
        result = program.run(addresses, framework)
        if "out" not in names or (out := values[names.index("out")]) is None:
            return result
        wrote(arrays(out))
        return out

    def common_array(self, given: Arguments) -> Array | None:
        """The first array, once all are known to be on one device."""
        return common_array(self.call, {name: given[name] for name in self.order if name in given})

    def _check_readable(self, given: Arguments) -> None:
        for name, argument in given.items():
            for x in arrays(argument):
                checks.view(self.call, name, x)


class _Clash(NamedTuple):
    """Two arrays, by number, and the distances between their addresses at which they overlap."""

    message: str
    written: int
    other: int
    distances: range


@lru_cache(4096)
def prepare(
    boundary: _Boundary, names: tuple[str, ...], description: Description, _: Gpu | None
) -> tuple[Any, list[_Clash], int]:
    """A call's `Program`, what must not overlap, and which argument has its first array.

    This sees no array, so layers of one shape and format share the result. The last argument is
    what `limited_to` has set.
    """
    _gpu_backend()  # which says what to install, if anything is missing
    from ..runtime.builder import base_of, building
    from ..runtime.program import Program

    with building() as builder:
        values = rebuild(description, builder.argument)
        given = dict(zip(names, values, strict=False))
        if len(given) != len(values):  # one too many, or one twice, which `bind` will report
            raise Indirect
        with dlpack.import_cupy().cuda.Device(dlpack.device_of(boundary.common_array(given))):
            result = boundary.function(**given)
            program = Program(builder, result if given.get("out") is None else None)
    clashes = []
    for message, written, other in _pairs_to_keep_apart(boundary.call, given):
        a, b, apart = span(written), span(other), written.address - other.address
        distances = range(apart + b.start - a.stop + 1, apart + b.stop - a.start)
        if a and b:
            clashes.append(
                _Clash(message, base_of(written.address), base_of(other.address), distances)
            )
    first = next(name for name in boundary.order if first_array(given.get(name)) is not None)
    return program, clashes, names.index(first)


def _pairs_to_keep_apart(call: str, given: Arguments) -> Iterator[tuple[str, Array, Array]]:
    """A kernel's CTAs write in no set order, so they would overwrite what others have to read."""
    for written in _WRITTEN:
        targets = list(arrays(given.get(written)))
        for name, argument in given.items() if targets else ():
            same = name == written
            for pair in combinations(targets, 2) if same else product(targets, arrays(argument)):
                yield f"{call}: {written} overlaps {name}; give it memory of its own", *pair
