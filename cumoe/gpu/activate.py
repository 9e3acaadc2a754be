"""`activate`."""

from ..activations import Activation
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, Static
from .rowwise.passes import Passes


def activate(
    gate: Array | None,
    up: Array,
    activation: Activation,
    out: Operand,
    static: Static = None,
    groups: Groups | None = None,
) -> Operand:
    """See `cumoe.activate`."""
    passes = Passes(gate, up, activation, groups)
    return passes.quantize(out, static) if isinstance(out, QArray) else passes.store(out)
