"""`activate`."""

from typing import Any

from .. import packing
from ..activations import Activation, parameters
from ..base.dtypes import FP32
from ..base.values import map_arrays
from ..formats import Format
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand
from ..runtime.launch import address
from ..runtime.sources import struct
from .rowwise.passes import Passes


def activate(
    gate: Array | None,
    up: Array,
    activation: Activation,
    *,
    groups: Groups | None = None,
    format: Format | None = None,
    scale: Array | float | None = None,
    outer_scale: Array | float | None = None,
    out: Operand | None = None,
) -> Operand:
    """See `cumoe.activate`."""
    activation = map_arrays(lambda x: packing.contiguous(x, FP32), activation)
    passes = Passes(up, groups, gate, activation.kind, activation_params(activation))
    if format is None:
        return passes.store(out)
    return passes.quantize(format, scale, outer_scale, out)


def activation_params(activation: Activation) -> Any:
    """The `ActivationParams` of an activation whose arrays are contiguous float32."""
    parameter = struct("Parameter")
    fields = {
        name: parameter(0, value) if isinstance(value, float) else parameter(address(value))
        for name, value in parameters(activation).items()
    }
    return struct("ActivationParams")(**fields)
