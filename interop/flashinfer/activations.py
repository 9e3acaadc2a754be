"""FlashInfer's activations."""

from enum import IntEnum
from typing import Any

from ... import Activation
from ...layouts import checks
from ..core.dlpack import Array

__all__ = ["ActivationType"]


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


_GATED = {"Swiglu": "swiglu", "SwigluBias": "swiglu", "SwigluStep": "swiglu_step", "Geglu": "geglu"}
_UNGATED = {"Gelu": "geglu", "Silu": "swiglu", "Relu2": "relu2", "Identity": "identity"}
_STEP_LIMIT = 7.0


def activation_of(
    kind: Any, alpha: Array | None = None, beta: Array | None = None, limit: Array | None = None
) -> tuple[Activation, bool]:
    """The activation, and whether it has a gate."""
    if not isinstance(kind, int) or kind not in list(ActivationType):
        known = checks.one_of(ActivationType.__members__)
        raise ValueError(f"activation_type is {kind!r}, but must be ActivationType.{known}")
    kind = ActivationType(kind).name
    if kind == "SwigluStep" and limit is None:
        limit = _STEP_LIMIT
    given = {"alpha": alpha, "beta": beta, "limit": limit}
    given = {name: value for name, value in given.items() if value is not None}
    if kind in _GATED:
        return Activation(_GATED[kind], **given), True
    if given:
        raise ValueError(f"{kind} has no gate, so it takes no swiglu_{min(given)}")
    return Activation(_UNGATED[kind]), False
