"""Activation functions, as values."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from .base import checks
from .base.values import Value, first_array
from .interop.core.dlpack import Array

KINDS = ("identity", "relu2", "geglu", "swiglu", "swiglu_step", "geglu_tanh", "swiglu_softcap")
"""In the order of `enum class Kind` in kernels_cu/common/activation.cuh."""

_DEFAULTS = {"alpha": 1.0, "beta": 0.0, "limit": math.inf, "gate_limit": math.inf}
_PARAMETERS = {
    "swiglu": ("alpha", "beta", "limit"),
    "swiglu_step": ("limit",),
    "swiglu_softcap": ("limit", "gate_limit"),
}


@dataclass(frozen=True, eq=False)
class Activation(Value):
    """What comes between an expert's two GEMMs: a function `f` and, if there is a gate, a product.

    With a gate the result is `f(gate) * (clip(up, -limit, limit) + beta)`; without, `f(up)`.

        kind              f(x)
        "swiglu"          m * sigmoid(alpha * m), where m = min(x, limit)
        "swiglu_step"     min(silu(x), limit)
        "swiglu_softcap"  cap(x, gate_limit) * sigmoid(x)
        "geglu"           gelu(x), by erf
        "geglu_tanh"      gelu(x), by its approximation with tanh
        "relu2"           max(x, 0) ** 2
        "identity"        x

    `cap(x, c)` is `c * tanh(x / c)`, or `x` if `c` is infinite. "swiglu_softcap" also has
    `cap(up, limit)` in place of the clip.

    The parameters are numbers, or arrays `[E]` with a value for each expert. GPT-OSS is
    `Activation("swiglu", alpha=1.702, beta=1, limit=7)`.
    """

    kind: str = "swiglu"
    _: KW_ONLY
    alpha: float | Array = 1.0
    beta: float | Array = 0.0
    limit: float | Array = math.inf
    gate_limit: float | Array = math.inf

    def __post_init__(self) -> None:
        checks.choice("Activation", "kind", self.kind, KINDS)
        for name, value in parameters(self).items():
            if isinstance(value, Real):
                check = checks.positive if name.endswith("limit") else checks.number
                number = value if value == _DEFAULTS[name] else check("Activation", name, value)
                object.__setattr__(self, name, float(number))
            else:
                checks.array("Activation", name, value, E=None)
            is_default = isinstance(value, Real) and value == _DEFAULTS[name]
            if not is_default and name not in _PARAMETERS.get(self.kind, ()):
                owner = next(kind for kind, names in _PARAMETERS.items() if name in names)
                raise ValueError(f"Activation: {self.kind!r} has no {name}; {owner!r} has")
        first_array(self)


def parameters(activation: Activation) -> dict[str, float | Array]:
    return {name: getattr(activation, name) for name in _DEFAULTS}


def check_activation(call: str, activation: Activation, experts: int | None) -> None:
    """Check that per-expert parameters match the experts, of which None means there are none."""
    checks.instance(call, "activation", activation, Activation)
    for name, value in parameters(activation).items():
        if isinstance(value, float):
            continue
        if experts is None:
            raise ValueError(f"{call}: the activation's {name} is per expert, so pass groups=")
        checks.shape(call, f"the activation's {name}", value, E=experts)


SWIGLU = Activation("swiglu")
GEGLU = Activation("geglu")
GEGLU_TANH = Activation("geglu_tanh")
RELU2 = Activation("relu2")
IDENTITY = Activation("identity")
