"""`activate`."""

from typing import Any

from ..activations import Activation, parameters
from ..base.dtypes import FP32
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..interop.core.spans import address
from ..qarray import Operand, QArray, Static
from ..runtime.sources import struct
from .rowwise.copy import contiguous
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
    passes = Passes(up, groups, gate, activation.kind, activation_params(activation))
    return passes.quantize(out, static) if isinstance(out, QArray) else passes.store(out)


def activation_params(activation: Activation) -> Any:
    """The `ActivationParams` of kernels_cu/common/activation.cuh."""
    fields = {
        name: (0, value) if isinstance(value, float) else (address(contiguous(value, FP32)),)
        for name, value in parameters(activation).items()
    }
    return struct("ActivationParams")(**fields)
