"""Which torch tensors are views of which, so that a view that was left behind can be refused.

`p.data = new` gives `p` other memory, and its views keep the old. torch's own `_base` does not tell
which of the two has moved, and a view of another dtype or of an inference tensor has none.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeAlias
from weakref import ref

Tie: TypeAlias = tuple[ref[Any], ref[Any]]
"""A tensor that a view was taken of, and the storage that they shared."""

tied: dict[int, tuple[ref[Any], list[Tie]]] = {}
"""By the `id` of each view, for as long as it lives."""


def tie(view: Any, base: Any) -> Any:
    """Record that `view` shows the memory of `base`, if it does. Returns `view`."""
    if base is not None and base.untyped_storage() is (storage := view.untyped_storage()):
        own = [*ties(tie(base, base._base)), (ref(base), ref(storage))]
        known = {id(each[0]): each for each in ties(view) + own}
        tied[id(view)] = ref(view, partial(tied.pop, id(view))), [*known.values()]
    return view


def ties(view: Any) -> list[Tie]:
    """Those that still bind it: none, once it has been given other memory itself."""
    _, known = tied.get(id(view), (None, []))
    return [each for each in known if each[1]() is view.untyped_storage()]


def any_broken(ties: Iterable[Tie]) -> bool:
    """Whether any of these tensors has left the storage that it shared."""
    for base, storage in ties:
        if (x := base()) is not None and x.untyped_storage() is not storage():
            return True
    return False
