"""A cache for objects of which there must be only one, whichever threads ask for them."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def unique(make: Callable[P, T]) -> Callable[P, T]:
    """As `functools.cache`, but threads that miss at once all get the object that was made first.

    With that cache alone each would keep its own: two ctypes types for one struct, which do not
    mix, or a kernel that is unloaded while its address is in use.
    """
    made: dict[Any, T] = {}

    @cache
    @wraps(make, updated=())
    def first(*arguments: Any, **keywords: Any) -> T:
        return made.setdefault((arguments, *keywords.items()), make(*arguments, **keywords))

    return first  # type: ignore[return-value]
