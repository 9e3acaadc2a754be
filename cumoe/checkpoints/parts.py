"""The bytes of a block that a rank needs, if it holds only some of the experts."""

import math
from collections.abc import Sequence

from .linear import Linear, StackedLinear
from .places import EXPERT
from .storage.folder import Span
from .storage.tensors import STATIC_INPUT_SUFFIXES, Tensors


def needed_parts(
    tensors: Tensors, routed: Sequence[Linear], count: int, ids: Sequence[int]
) -> dict[str, list[Span]]:
    """For each tensor that has other experts than `ids`, the spans that are needed even so.

    The static input scales of all experts are needed, so that every rank chooses the same
    format for the activations.
    """
    others = set(range(count)) - set(ids)
    stacks = tuple(
        linear.module.removesuffix("weight")
        for linear in routed
        if isinstance(linear, StackedLinear)
    )
    parts: dict[str, list[Span]] = {}
    for name in tensors:
        _, shape, (file, start, stop) = tensors[name]
        if name.endswith(STATIC_INPUT_SUFFIXES):
            continue
        if (own := EXPERT.search(name)) and int(own[1]) in others:
            parts[name] = []
        elif name.startswith(stacks) and math.prod(shape) > 1:
            size = (stop - start) // count
            parts[name] = [Span(file, start + e * size, start + (e + 1) * size) for e in ids]
    return parts
