"""FlashInfer's activations."""

from enum import IntEnum
from typing import Any

from ...activations import Activation
from ...base import checks
from ..core.dlpack import Array


class ActivationType(IntEnum):
    """The activations that cumoe has, by FlashInfer's numbers, so its own members serve too."""

    Gelu = 0
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    Identity = 9


_GATED = {
    ActivationType.Swiglu: "swiglu",
    ActivationType.SwigluBias: "swiglu",
    ActivationType.SwigluStep: "swiglu_step",
    ActivationType.Geglu: "geglu",
}
_UNGATED = {
    ActivationType.Gelu: "geglu",
    ActivationType.Silu: "swiglu",
    ActivationType.Relu2: "relu2",
    ActivationType.Identity: "identity",
}
_STEP_LIMIT = 7.0


def activation_of(
    call: str, kind: Any, alpha: Array | None, beta: Array | None, limit: Array | None
) -> tuple[Activation, bool]:
    """The activation, and whether it has a gate."""
    if not isinstance(kind, int) or kind not in _GATED | _UNGATED:
        known = checks.one_of([member.name for member in ActivationType])
        raise ValueError(f"{call}: activation_type is {kind!r}, but must be ActivationType.{known}")
    kind = ActivationType(kind)
    if kind == ActivationType.SwigluStep and limit is None:
        limit = _STEP_LIMIT
    given = {"alpha": alpha, "beta": beta, "limit": limit}
    given = {name: value for name, value in given.items() if value is not None}
    if kind in _GATED:
        return Activation(_GATED[kind], **given), True
    if given:
        raise ValueError(f"{call}: {kind.name} has no gate, so it takes no swiglu_{min(given)}")
    return Activation(_UNGATED[kind]), False
