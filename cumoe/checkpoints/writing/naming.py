"""The modules that experts are written as, and the stacks that those stand for.

compressed-tensors quantizes linear layers, so each expert gets modules of its own, even in a
family whose published checkpoints stack them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...base.values import arrays
from ...formats import Format
from ...projection import Projection
from ...qarray import Operand, QArray
from ..families import Family, Settings
from ..families.family import Names, Stacks, within
from ..places import Place


def modules_of(place: Place, expert: int | str, is_shared: bool) -> list[str]:
    """The whole names of an expert's gate, up and down. Gate may be absent, or be one with up."""
    family = place.family
    names: Names = within(f"experts.{expert}", family.projections)
    if is_shared and family.routed_shared:
        names = within(f"{family.shared[0].rpartition('.')[0]}.{expert}", family.projections)
    elif is_shared:
        names = family.shared
    return [place.prefix + place.name(name) for name in names]


def named(
    place: Place, expert: int, is_shared: bool, projections: Sequence[Projection]
) -> Iterator[tuple[str, Projection]]:
    """An expert's gate, if it has one, up and down, as the modules that it is stored in."""
    modules = modules_of(place, expert, is_shared)
    if len(modules) < len(projections):
        gate, up, down = projections
        bias = None if up.bias is None else np.concatenate([gate.bias, up.bias])
        weight = joined(modules[0], gate.weight, up.weight)
        projections = [replace(up, weight=weight, bias=bias), down]
    return zip(modules, projections, strict=True)


def joined(module: str, gate: Operand, up: Operand) -> Operand:
    """The rows of gate, and then those of up."""
    if not isinstance(gate, QArray):
        return np.concatenate([gate, up])
    rows, data = gate.format.block[0], np.concatenate([gate.data, up.data])
    if rows is not None and len(gate) % rows == 0 and np.all(gate.outer_scale == up.outer_scale):
        zero = None if gate.zero is None else np.concatenate([gate.zero, up.zero])
        return replace(gate, data=data, scale=np.concatenate([gate.scale, up.scale]), zero=zero)
    scales = (arrays((q.scale, q.outer_scale)) for q in (gate, up))
    if rows is None and all(map(np.array_equal, *scales)):
        return replace(gate, data=data)
    raise cannot_join(module, gate.format)


def check_joinable(family: Family, settings: Settings, format: Format) -> None:
    """Raises if gate and up, quantized apart, will not make the one matrix of a shared expert."""
    is_joined = not family.routed_shared and len(family.shared) < len(family.projections)
    rows = format.block[0]
    if is_joined and settings.shared_width and (rows is None or settings.shared_width % rows):
        raise cannot_join(family.shared[0].removeprefix("../"), format)


def cannot_join(module: str, format: Format) -> ValueError:
    return ValueError(
        f"{module} holds both gate and up, whose scales in {format} make no one matrix; "
        "choose a format with scales for each row or group"
    )


def stacks_of(place: Place, settings: Settings) -> dict[str, Any]:
    """The tensors that transformers wants in place of a layer's modules, and how to make each."""
    family = place.family
    if family.expert_set is not None:  # transformers joins both sets itself.
        return {}
    routed = modules_of(place, "{}", False)
    recipes = dict(recipes_of(place, family.stacks, routed, settings.num_experts))
    if settings.shared_width and family.routed_shared:
        stacks, shared = family.stacks._replace(names=family.shared), modules_of(place, "{}", True)
        recipes.update(recipes_of(place, stacks, shared, settings.routed_shared))
    elif settings.shared_width and "." not in family.shared[0]:  # These are bare `[K, N]` tensors.
        for module in modules_of(place, 0, True):
            recipes[module] = recipe([f"{module}.weight"], 1, transposed=True, flat=True)
    return recipes


def recipes_of(
    place: Place, stacks: Stacks, modules: list[str], count: int
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """`modules` have `{}` for the expert's number."""
    parts = [[module] for module in modules]
    if len(stacks.names) < len(modules):
        parts = [modules[:2], modules[2:]]
    for stack, own in zip(stacks.names, parts, strict=True):
        name = place.prefix + place.name(stack)
        is_down = own is parts[-1]
        transposed = is_down if stacks.flat else stacks.transposed and not stacks.either_way
        weights = [f"{module}.weight" for module in own]
        yield name, recipe(weights, count, stacks.interleaved, transposed, stacks.flat)
        if place.family.biases:
            yield (
                f"{name}_bias",
                recipe([f"{module}.bias" for module in own], count, stacks.interleaved),
            )


def recipe(
    parts: list[str],
    experts: int,
    interleaved: bool = False,
    transposed: bool = False,
    flat: bool = False,
) -> dict[str, Any]:
    """The keywords of `stack` in interop/transformers/standalone.py."""
    layout = {"interleaved": interleaved, "transposed": transposed, "flat": flat}
    return {"parts": parts, "experts": experts, **layout}
