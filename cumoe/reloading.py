"""New weights in the memory of the old ones."""

from collections.abc import Iterator
from typing import Any, TypeVar

from .experts import Experts
from .interop import dlpack
from .interop.dlpack import Array
from .interop.scopes import scope
from .interop.spans import overlap, span
from .layer import MoE
from .router import Router
from .values import Value, check_unmoved, common_array, view

Layer = TypeVar("Layer", MoE, Experts, Router)

Pair = tuple[str, Array, Array]
"""The path to an array, the layer's array there, and the source's."""


def reload(layer: Layer, source: Layer) -> None:
    """Copy every array of `source` into that of `layer`, and refresh it. Graphs stay valid.

    The two must be on one device and differ only in what their arrays hold, as do layers that
    `load` gives for two checkpoints of one model and scheme. Otherwise nothing is copied. A `MoE`
    keeps its own `batch_invariant`.
    """
    for name, x in (("layer", layer), ("source", source)):
        if not isinstance(x, MoE | Experts | Router):
            raise TypeError(
                f"reload: {name} is a {type(x).__name__}, but must be a cumoe.MoE, Experts or "
                "Router"
            )
    first = common_array("reload", {"layer": layer, "source": source})
    check_unmoved(layer)
    pairs = list(_pairs("", view(layer), view(source)))
    _check_targets(pairs)
    with scope(first):
        targets = [span(old) for _, old, _ in pairs]
        copies = [(old, _apart(new, targets)) for _, old, new in pairs if not _is_same(old, new)]
        for old, new in copies:
            old[...] = new
    layer.refresh()


def _pairs(path: str, old: Any, new: Any) -> Iterator[Pair]:
    if isinstance(old, Value) and type(new) is type(old):
        for name, part in old._fields.items():
            if name != "batch_invariant":
                yield from _pairs(f"{path}.{name}", part, new._fields[name])
    elif _outline(old) != _outline(new):
        raise ValueError(
            f"reload: layer{path} is {_outline(old)}, but source{path} is {_outline(new)}; only "
            "what arrays hold can change in place"
        )
    elif dlpack.is_array(old):
        yield path, old, new


def _outline(x: Any) -> Any:
    """All that a captured graph has fixed of it."""
    return f"{x.dtype} {list(x.shape)}" if dlpack.is_array(x) else x


def _is_same(old: Array, new: Array) -> bool:
    return span(old) == span(new) and old.strides == new.strides


def _apart(new: Array, targets: list[range]) -> Array:
    """A source may be made of the layer's own arrays, which an earlier copy would overwrite."""
    own = span(new)
    return new.copy() if any(overlap(own, target) for target in targets) else new


def _check_targets(pairs: list[Pair]) -> None:
    """Gate and up share a scale if they are slices of one matrix, and it cannot hold two."""
    firsts: dict[range, tuple[str, range]] = {}
    for path, old, new in pairs:
        repeats = any(n > 1 and not step for n, step in zip(old.shape, old.strides, strict=True))
        if repeats or not getattr(old.flags, "writeable", True):
            raise ValueError(
                f"reload: layer{path} is read-only or broadcast; build the layer of a copy"
            )
        first, origin = firsts.setdefault(span(old), (path, span(new)))
        if origin != span(new):
            raise ValueError(
                f"reload: layer{first} and layer{path} are the same memory, but those of source "
                "are not; build both in the same way"
            )
