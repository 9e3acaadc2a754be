"""What a server needs around its calls: warming up, new weights, and a look at the kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .base.resident import refresh_written
from .base.values import Value, arrays, common_array, view
from .experts import Experts
from .interop.core import dlpack
from .interop.core.changes import wrote
from .interop.core.dlpack import Array
from .interop.core.scopes import scope
from .interop.core.spans import overlap, span
from .layer import MoE
from .qarray import Operand, QArray
from .router import Router
from .runtime.trace import collecting
from .verbs.ahead import each_choice

Layer = TypeVar("Layer", MoE, Experts, Router)

Pair = tuple[str, Array, Array]
"""The path to an array, the layer's array there, and the source's."""


@contextmanager
def trace(*, dry_run: bool = False) -> Iterator[list[str]]:
    """A list that holds, once the block ends, a line for each kernel launched within it.

    A line has the kernel's name and the types and constants that it was compiled with. The lines
    are for people to read, and their form may change. Calls on NumPy arrays launch nothing.

    With `dry_run` the kernels are only named, not compiled or launched, so results hold garbage.
    """
    lines: list[str] = []
    with collecting(dry_run) as launches:
        try:
            yield lines
        finally:
            lines.extend(map(str, launches))


def warm_up(function: Callable[..., object], *inputs: Operand) -> list[str]:
    """Compile the kernels that `function(*inputs)` needs for any batch up to that of `inputs`.

    It calls `function` on the leading rows of `inputs`, several dozen times. Later calls compile
    nothing if their arrays have the same types, strides and alignment.

    Args:
        function: A `MoE`, or anything else that calls cumoe on its arguments.
        inputs: The largest batch: arrays `[T, ...]`, which may hold any values.

    Returns:
        The kernels, as `trace` names them.
    """
    if not callable(function):
        raise TypeError(f"warm_up: function is a {type(function).__name__}, but must be callable")
    tokens = _count_tokens(inputs)

    def kernels(count: int) -> list[str]:
        with trace() as lines:
            function(*(x[:count] for x in inputs))
        return lines

    return sorted(set(each_choice(kernels, tokens)))


def _count_tokens(inputs: tuple[Operand, ...]) -> int:
    for index, x in enumerate(inputs):
        if not (isinstance(x, QArray) or dlpack.is_array(x)):
            raise TypeError(
                f"warm_up: inputs[{index}] is a {type(x).__name__}, but must be an array of "
                "tokens; bind other arguments in the function"
            )
    shapes = [list(x.shape) for x in inputs]
    counts = {shape[0] if shape else 0 for shape in shapes}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(
            f"warm_up: inputs are {shapes}, but each must have a row for every token of the "
            "largest batch"
        )
    return int(counts.pop())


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
    with scope(first):
        pairs = list(_pairs("", layer, source))
        _check_targets(pairs)
        targets = [span(old) for _, old, _ in pairs]
        copies = [(old, _apart(new, targets)) for _, old, new in pairs if not _is_same(old, new)]
        for old, new in copies:
            old[...] = new
    wrote(arrays(layer))
    layer.refresh()
    refresh_written()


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
        yield path, view(old), view(new)


def _outline(x: Any) -> Any:
    """All that a captured graph has fixed of it."""
    return f"{view(x).dtype} {list(x.shape)}" if dlpack.is_array(x) else x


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
