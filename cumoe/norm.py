"""A root-mean-square norm, as a value."""

from dataclasses import KW_ONLY, dataclass

from .base import checks
from .base.values import Value, first_array
from .interop.core.dlpack import Array


@dataclass(frozen=True, eq=False)
class RMSNorm(Value):
    """`rms(x) * (offset + weight)`, where `rms(x) = x / sqrt(mean(x ** 2) + eps)`, in float32.

    It is a part of a `Router`, an `Experts` or a `MoE`, which say where it applies.

    Attributes:
        weight: `[H]`, or None for `rms(x)` alone. For the outputs of experts it may be `[E, H]`.
        offset: 1 for a model that stores the weight less one.
        weight_first: Multiply before normalizing: `rms(x * (offset + weight))`.
    """

    weight: Array | None = None
    _: KW_ONLY
    eps: float = 1e-6
    offset: float = 0.0
    weight_first: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", checks.positive("RMSNorm", "eps", self.eps))
        object.__setattr__(self, "offset", checks.number("RMSNorm", "offset", self.offset))
        checks.flag("RMSNorm", "weight_first", self.weight_first)
        if self.weight is not None:
            checks.array("RMSNorm", "weight", self.weight)
        elif self.offset or self.weight_first:
            raise ValueError("RMSNorm: offset and weight_first are about a weight, so pass one")
        first_array(self)


def check_norm(
    call: str, name: str, norm: RMSNorm | None, width: int, experts: int | None = None
) -> None:
    """Check any norm of rows of this width. Each of so many `experts` may have its own weight."""
    if norm is None:
        return
    checks.instance(call, name, norm, RMSNorm)
    if norm.weight is not None:
        by_expert = {"E": experts} if experts and len(norm.weight.shape) == 2 else {}
        checks.shape(call, f"{name}.weight", norm.weight, **by_expert, H=width)
