"""One MoE block of a checkpoint: which of its tensors are which projection, and in what scheme."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .families import Settings
from .families.family import GATE_UP_DOWN, STACKS, Names, Stacks, within
from .linear import ALL_ROWS, BareLinear, FlatLinear, Linear, StackedLinear, UnderscoredLinear
from .places import EXPERT, Place
from .schemes import Method, Scheme
from .storage.safetensors import Shards
from .storage.tensors import Tensors

ROLES = ("gate", "up", "down")


class ExpertProjection(NamedTuple):
    """Gate, up, down, or gate and up as one, of some experts.

    Attributes:
        linears: That of each expert.
        scheme: None if it is stored unquantized.
        rows: Those of each matrix that it holds.
        roles: Which of `ROLES` each of those matrices is.
    """

    linears: Sequence[Linear]
    scheme: Scheme | None
    rows: Sequence[slice]
    roles: Names


class Outline(NamedTuple):
    """An `ExpertProjection` as the config implies it."""

    shape: tuple[int, int]
    rows: Sequence[slice]
    roles: Names


def outlines(
    modules: int, is_gated: bool, hidden: int, width: int, interleaved: bool = False
) -> list[Outline]:
    """Those of an expert that is stored as so many modules."""
    down = Outline((hidden, width), ALL_ROWS, ("down",))
    if is_gated and modules < len(ROLES):
        halves = np.s_[0::2, 1::2] if interleaved else np.s_[:width, width:]
        return [Outline((2 * width, hidden), halves, ("gate", "up")), down]
    firsts = ("gate", "up") if is_gated else ("up",)
    return [*(Outline((width, hidden), ALL_ROWS, (role,)) for role in firsts), down]


class Block:
    """Opening one reads the headers of its shards, and no weights.

    Attributes:
        tensors: The block's, and any beside it that it needs, named within the decoder layer.
    """

    def __init__(
        self, shards: Shards, place: Place, settings: Settings, method: Method | None
    ) -> None:
        self.place, self.family, self.settings, self.method = place, place.family, settings, method
        names = set(place.names(shards, settings.num_experts))
        self.tensors = Tensors(shards, [place.prefix], names.__contains__)

    def has(self, name: str) -> bool:
        """Whether there is a tensor or a module with this name, which is one of a `Family`'s."""
        name = self.place.name(name)
        return name in self.tensors or any(own.startswith(f"{name}.") for own in self.tensors)

    def first_of(self, *names: str) -> str:
        """The first that the block has. If it has none, the first, so that errors name that."""
        return next(filter(self.has, names), names[0])

    def linear(self, name: str, shape: tuple[int, int]) -> Linear:
        name = self.place.name(name)
        if name.endswith("_weight"):
            return UnderscoredLinear(self.tensors, name.removesuffix("_weight"), shape)
        return (BareLinear if name in self.tensors else Linear)(self.tensors, name, shape)

    def scheme(self, linear: Linear) -> Scheme | None:
        return self.method.scheme_of(linear) if self.method else None

    # The experts.

    @cached_property
    def routed(self) -> list[ExpertProjection]:
        family, settings = self.family, self.settings
        count, sizes = settings.num_experts, (settings.latent, settings.width)
        if any(map(EXPERT.search, self.tensors)):
            numbered = self._numbered("experts", count, self.place.first_expert)
            return self._projections(numbered, sizes, routed=True)
        # transformers 5 may save its own stacks in place of those that were published.
        is_renamed = any(name.startswith(self.place.name(STACKS.names[0])) for name in self.tensors)
        stacks = STACKS if is_renamed and family.stacks.names != STACKS.names else family.stacks
        return self._stacked(stacks, count, sizes, routed=True)

    @cached_property
    def shared(self) -> list[ExpertProjection]:
        """Empty if there is no shared expert."""
        family, settings = self.family, self.settings
        if not settings.shared_width:
            return []
        count, sizes = settings.routed_shared, (settings.hidden, settings.shared_width)
        if count and self.has(f"{self._shared_module}.0"):
            return self._projections(self._numbered(self._shared_module, count), sizes)
        if count:
            return self._stacked(family.stacks._replace(names=family.shared), count, sizes)
        options = [family.shared, within(self._shared_module), within("shared_experts")]
        options.append(within("shared_experts", ("gate_up_proj", "down_proj")))
        # transformers saves Hunyuan-4's gate under the name of its attention's.
        options.append(within("shared_experts", ("linear_gate", "up_proj", "down_proj")))
        names = next((names for names in options if self.has(names[0])), family.shared)
        return self._projections([names], sizes)

    def expert_names(self) -> list[str]:
        """The whole names of the weights, scales and biases of the routed and shared experts."""
        linears = [linear for projection in self.shared for linear in projection.linears]
        linears += [p.linears[0] for p in self.routed if isinstance(p.linears[0], StackedLinear)]
        stems = tuple({linear.module.removesuffix("weight") for linear in linears})
        names = (name for name in self.tensors if name.startswith(stems) or EXPERT.search(name))
        return [self.tensors.prefix + name for name in names]

    @property
    def _shared_module(self) -> str:
        return self.family.shared[0].rpartition(".")[0]

    def _numbered(self, module: str, count: int, first: int = 0) -> list[Names]:
        """The projections of experts that each have a module within this one."""
        names = self.family.projections
        if self.family.is_gated and self.has(f"{module}.{first}.{GATE_UP_DOWN[0]}"):
            names = GATE_UP_DOWN
        return [within(f"{module}.{expert}", names) for expert in range(first, first + count)]

    def _projections(
        self, experts: Sequence[Names], sizes: tuple[int, int], routed: bool = False
    ) -> list[ExpertProjection]:
        shapes = outlines(len(experts[0]), self.family.is_gated, *sizes)
        return [
            alike(
                [self.linear(names[i], outline.shape) for names in experts],
                outline,
                self.method,
                routed,
            )
            for i, outline in enumerate(shapes)
        ]

    def _stacked(
        self, stacks: Stacks, count: int, sizes: tuple[int, int], routed: bool = False
    ) -> list[ExpertProjection]:
        modules = [self.place.name(name) for name in stacks.names]
        shapes = outlines(len(modules), self.family.is_gated, *sizes, stacks.interleaved)
        # One stack may be square, but gate with up and down cannot both be.
        is_as_implied = all(
            module in self.tensors and self.tensors[module].shape == (count, *outline.shape)
            for module, outline in zip(modules, shapes, strict=True)
        )
        transposed = stacks.transposed and not (stacks.either_way and is_as_implied)
        projections = []
        for module, outline in zip(modules, shapes, strict=True):
            kind = FlatLinear if stacks.flat else StackedLinear
            turned = outline.roles == ("down",) if stacks.flat else transposed
            linears = [
                kind(self.tensors, module, outline.shape, expert, count, turned, outline.rows)
                for expert in range(count)
            ]
            projections.append(alike(linears, outline, self.method, routed))
        return projections


def alike(
    linears: Sequence[Linear], outline: Outline, method: Method | None, routed: bool
) -> ExpertProjection:
    """All the experts are compared, so that every rank refuses what one would."""
    first, tensors = linears[0], linears[0].tensors
    scheme = method.scheme_of(first, routed) if method else None
    for other in linears[1:]:
        if method and method.scheme_of(other, routed) != scheme:
            raise ValueError(
                f"{tensors.source}: {tensors.prefix}{other.module} is not quantized as "
                f"{tensors.prefix}{first.module} is, but all the experts of a layer must be alike"
            )
    return ExpertProjection(linears, scheme, outline.rows, outline.roles)
