"""The schemes and the size that a layer will have, by the configs alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..base.dtypes import BF16, FP32
from ..formats import SCALES, Format, data_shape, scale_shape
from .block import outlines
from .families import Architecture
from .families.family import Names, within
from .places import places_of
from .schemes import Method


class Part(NamedTuple):
    """Some of a layer's matrices: how they and their inputs are stored, and the bytes they take."""

    weights: str
    act_format: Format | None
    nbytes: int


class LayerSurvey(NamedTuple):
    """The projections of the routed experts and of the shared ones, and the bytes of the rest."""

    routed: list[Part]
    shared: list[Part]
    other_bytes: int

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.routed + self.shared) + self.other_bytes


def survey(
    model: Architecture, layer: int, method: Method | None, format: Format | None
) -> LayerSurvey:
    """Raises if the config gives an expert a scheme that `load` would refuse."""
    family, settings, place = model.family, model.settings(layer), next(places_of(model, layer))

    def parts(names: Names, count: int, sizes: tuple[int, int], routed: bool) -> Iterator[Part]:
        shapes = (outline.shape for outline in outlines(len(names), family.is_gated, *sizes))
        for name, shape in zip(names, shapes, strict=True):
            scheme = method.stated(place.prefix + place.name(name), routed) if method else None
            if scheme is not None:
                yield Part(str(scheme), scheme.act_format, count * scheme.nbytes(shape))
            elif format is not None:
                yield Part(str(format), None, count * searched_bytes(format, shape))
            else:
                yield Part("unquantized", None, count * math.prod(shape) * BF16.itemsize)

    sizes = settings.latent, settings.width
    first = within(f"experts.{place.first_expert}", family.projections)
    routed = parts(first, settings.num_experts, sizes, True)
    sizes = settings.hidden, settings.shared_width
    shared = parts(family.shared, settings.routed_shared or 1, sizes, False)
    rows = settings.outputs + 2 * settings.latent * settings.is_projected
    other_bytes = rows * settings.hidden * BF16.itemsize
    return LayerSurvey([*routed], [*shared] if settings.shared_width else [], other_bytes)


def searched_bytes(format: Format, shape: tuple[int, int]) -> int:
    """Those of a 16-bit matrix once `load` has quantized it: float scales have the same type."""
    scale_bytes = BF16.itemsize if SCALES[format.scale] == FP32 else 1
    return (
        math.prod(data_shape(format, shape)) + math.prod(scale_shape(format, shape)) * scale_bytes
    )
