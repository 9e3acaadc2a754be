"""Finds a layer's MoE block among the names of a checkpoint's tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product

from .families import Architecture, Family
from .families.family import INNER, OUTER
from .storage.safetensors import Shards

# Wrapping or unwrapping a language model moves its layers, and so does saving it in transformers.
ROOTS = (
    "model.layers",
    INNER,
    OUTER,
    "language_model.layers",
    "layers",
    "language_model.model.blocks",
)

# The prediction layers that have names of their own, and are counted from 0.
PREDICTION_LAYERS = (
    "mtp.layers.{}.",
    "mtp.{}.",
    "model.mtp_layers.{}.",
    "model.mtp.layers.{}.transformer_layer.",
    "language_model.model.mtp.layers.{}.transformer_layer.",
)

EXPERT = re.compile(r"(?:^|\.)experts\.(\d{1,9})\.")
"""Finds the number of a routed expert that has a module of its own."""


@dataclass(frozen=True)
class Place:
    """A decoder layer's `prefix`, such as "model.layers.3.", and the name of its MoE `block`.

    Attributes:
        first_expert: The number that the first routed expert has in the names there.
    """

    family: Family
    prefix: str
    block: str
    first_expert: int = 0

    def name(self, within_block: str) -> str:
        """One of a `Family`'s names, as it is after the prefix."""
        if within_block.startswith("../") or not self.block:
            return within_block.removeprefix("../")
        return f"{self.block}.{within_block}"

    def names(self, shards: Shards, experts: int) -> list[str]:
        """Those of the block's tensors after the prefix, in a model with so many experts."""
        parts = {self.block, *self.family.beside}
        left_out = tuple(f"{self.name(name)}." for name in self.family.left_out)

        def is_own(name: str) -> bool:
            if self.family.expert_set is not None and (numbered := EXPERT.search(name)):
                return (int(numbered[1]) >= experts) == self.family.expert_set
            return not f"{name}.".startswith(left_out)

        names = (name.removeprefix(self.prefix) for name in shards.under(self.prefix))
        return [n for n in names if n.partition(".")[0] in parts and is_own(n)]

    def has_experts(self, shards: Shards) -> bool:
        starts = ("experts.", self.family.stacks.names[0].removesuffix("weight"))
        return any(shards.under(self.prefix + self.name(start)) for start in starts)


def places_of(model: Architecture, layer: int) -> Iterator[Place]:
    """Where a block may be: as published first, and then under transformers' own names."""
    family = model.family
    for prefix, block in product(prefixes_of(model, layer), (family.block, Family.block)):
        yield Place(family, prefix, block, model.first_expert)


def prefixes_of(model: Architecture, layer: int) -> Sequence[str]:
    if model.family.config_path:  # Any other root would be that of the language model.
        return [f"{model.family.root}.{layer}."]
    roots = model.family.root, f"language_model.{model.family.root}", *ROOTS
    numbered_on = [f"{root}.{layer}." for root in roots]
    if layer in model.layers:
        return numbered_on
    index = layer - len(model.layers)
    is_counted = index < model.config.integer("num_nextn_predict_layers", 0, least=0)
    return (numbered_on if is_counted else []) + [own.format(index) for own in PREDICTION_LAYERS]


def find_place(model: Architecture, shards: Shards, layer: int) -> Place:
    places = list(places_of(model, layer))
    if found := next((place for place in places if place.has_experts(shards)), None):
        return found
    expected = places[0].prefix + places[0].name("experts.")
    raise ValueError(
        f"{shards.files.source} has no tensors named {expected}*. If transformers saved it with "
        "save_original_format=False, save it again without that"
    )


def later_layers(model: Architecture, shards: Shards) -> dict[int, bool]:
    """The prediction layers, and whether each is MoE.

    The tensors decide, since a config may leave them out, or count some that were dropped.
    """
    layers = {}
    for layer in count(len(model.layers)):
        if not any(map(shards.under, prefixes_of(model, layer))):
            break
        layers[layer] = any(place.has_experts(shards) for place in places_of(model, layer))
    return layers
