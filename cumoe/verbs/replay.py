"""Verbs that record their launches, so that a call like an earlier one only repeats them."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial, wraps
from threading import get_ident
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from ..base.values import arrays
from ..interop.core import dlpack
from ..interop.core.direct import FRAMEWORKS
from ..interop.core.dlpack import Array
from ..runtime.architecture import limits
from .boundary import WRITTEN, Boundary, import_gpu
from .signature import is_fixed, signature

if TYPE_CHECKING:
    from ..runtime.recording import Recording

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True)
class _Entry:
    seen: bool = False
    recording: "Recording | None" = None
    returns_tuple: bool = False


@lru_cache(4096)
def _entry(*key: Hashable) -> _Entry:
    """Enough for 64 batch sizes of 64 layers. A recording of `moe` takes about 12 KB."""
    return _Entry()


def replayed_verb(function: Callable[P, R]) -> Callable[P, R]:
    """`verb`, for a function that returns arrays and makes no use of their contents on the host.

    A replay skips the function, checks and all. So what the function does may depend only on the
    `signature` of its arguments and on `limited_to`, and it may write to arrays that it was given,
    or that came from `recorder.empty`, only by launches.
    """
    boundary = Boundary(function)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        found = signature((*args, *kwargs.values()))
        if found is None or _launcher().is_tracing():
            return boundary.cross(args, kwargs)
        key, addresses = found
        entry = _entry(function, get_ident(), limits(), key, *kwargs)
        if not entry.seen:  # recording doubles the cost of a call, and many shapes never return
            entry.seen = True
            return boundary.cross(args, kwargs)
        if entry.recording is None:
            return boundary.cross(args, kwargs, partial(_record, entry, addresses, function))
        if (results := entry.recording.replay(addresses)) is None:
            return boundary.cross(args, kwargs)
        if (out := kwargs.get("out")) is not None:
            return out
        return tuple(results) if entry.returns_tuple else results[0]

    return cast(Callable[P, R], wrapper)


@cache
def _launcher() -> Any:
    import_gpu()  # which says what to install, if anything is missing
    from ..runtime import launch

    return launch


def _record(
    entry: _Entry,
    addresses: list[int],
    function: Callable[..., Any],
    first: Array,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function` on CuPy arrays, and fill `entry` if the call can be repeated."""
    from ..runtime.recorder import watch
    from ..runtime.recording import Memory, Recording, Unrepeatable

    with watch() as log:
        result = function(*args, **kwargs)
    if log.used_cupy:
        return result
    arguments = *args, *kwargs.values()
    memory = Memory(
        given=[x for argument in arguments if not is_fixed(argument) for x in arrays(argument)],
        written=[x for name in WRITTEN for x in arrays(kwargs.get(name))],
        fixed=[x for argument in arguments if is_fixed(argument) for x in arrays(argument)],
        results=[*arrays(result)] if kwargs.get("out") is None else [],
    )
    # A value keeps its views even if its tensors are given other memory.
    if [x.data.ptr for x in memory.given] == addresses:
        with suppress(Unrepeatable):
            entry.recording = Recording(log, memory, FRAMEWORKS[dlpack.framework(first)])
            entry.returns_tuple = isinstance(result, tuple)
    return result
