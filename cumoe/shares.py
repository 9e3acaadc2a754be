"""Which experts a rank holds, and which of their columns."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .base import checks
from .base.dtypes import INDICES
from .base.limits import ceil_div
from .base.values import move
from .interop.core.dlpack import Array

_STEPS = (128, 64, 32, 16, 8, 4, 2)
"""What slices start at multiples of. 128 cuts no preset's blocks, and 2 no byte of 4-bit codes."""


@dataclass(frozen=True, eq=False)
class Share:
    """The part of a layer's experts that one of `size` ranks holds.

    Each run of `tensor_parallel` ranks is a group. The groups divide the experts in order, and the
    ranks of a group divide each expert's width, `I`. Neither needs to divide evenly.

    Attributes:
        tensor_parallel: The ranks in a group. It must divide `size`.
        expert_map: `[E]`, in place of that division: each id's local expert on this rank, or -1.
    """

    rank: int
    size: int
    _: KW_ONLY
    tensor_parallel: int = 1
    expert_map: Array | None = None

    def __post_init__(self) -> None:
        size = checks.integer("Share", "size", self.size, 1)
        checks.integer("Share", "rank", self.rank, 0, size - 1)
        if size % checks.integer("Share", "tensor_parallel", self.tensor_parallel, 1):
            raise ValueError(
                f"Share: tensor_parallel is {self.tensor_parallel}, but must divide the "
                f"{size} ranks"
            )
        if self.expert_map is not None:
            checks.array("Share", "expert_map", self.expert_map, INDICES, ids=None)
            places = move(self.expert_map, "cpu").copy()
            used = np.sort(places[places != -1])
            if not used.size or (used != np.arange(used.size)).any():
                raise ValueError(
                    "Share: expert_map must name the local experts 0, 1, ... once each, and hold "
                    "-1 for every other id"
                )
            object.__setattr__(self, "expert_map", places)


WHOLE = Share(0, 1)


def ids_of(share: Share, count: int) -> list[int]:
    """The ids of the share's local experts, in a model of `count` experts."""
    if (places := share.expert_map) is not None:
        checks.shape("Share", "expert_map", places, ids=count)
        return sorted(np.flatnonzero(places >= 0).tolist(), key=places.item)
    groups = share.size // share.tensor_parallel
    if groups > count:
        raise ValueError(
            f"Share: {count} experts are too few for {groups} groups of ranks; use fewer ranks, "
            "or a larger tensor_parallel"
        )
    return list(range(count)[part(count, groups, share.rank // share.tensor_parallel)])


def columns_of(share: Share, width: int) -> slice:
    """The share's slice of `I`, in the largest steps that leave no rank without columns."""
    parts = share.tensor_parallel
    for step in _STEPS:
        if (units := ceil_div(width, step)) >= parts:
            own = part(units, parts, share.rank % parts)
            return slice(own.start * step, min(own.stop * step, width))
    raise ValueError(f"Share: I is {width}, too narrow for a tensor_parallel of {parts}")


def placement_of(share: Share, count: int, device: str) -> dict[str, Any]:
    """The keyword of `MoE` that says which of `count` experts the local ones are."""
    if share.expert_map is None:
        return {"expert_offset": ids_of(share, count)[0]}
    return {"expert_map": move(share.expert_map, device)}


def part(count: int, parts: int, index: int) -> slice:
    """One of the nearly equal `parts` of `count` things. The earlier parts are the larger."""
    size, larger = divmod(count, parts)
    start = index * size + min(index, larger)
    return slice(start, start + size + (index < larger))
