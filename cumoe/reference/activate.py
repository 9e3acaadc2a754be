"""`activate`."""

import math

import numpy as np

from ..activations import Activation, parameters
from ..base.dtypes import FP32
from ..groups import Groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, Static
from .quantize import quantize
from .rows import live_rows, ranges, store

_erfc = np.vectorize(math.erfc, otypes=[FP32])


@np.errstate(all="ignore")
def activate(
    gate: Array | None,
    up: Array,
    activation: Activation,
    out: Operand,
    static: Static = None,
    groups: Groups | None = None,
) -> Operand:
    """See `cumoe.activate`."""
    by_row = (_by_row(p, groups, len(up)) for p in parameters(activation).values())
    alpha, beta, limit, gate_limit = by_row
    x = (up if gate is None else gate).astype(FP32)
    match activation.kind:
        case "swiglu":
            x = np.minimum(x, limit)
            x = x / (1 + np.exp(-alpha * x))
        case "swiglu_step":
            x = np.minimum(x / (1 + np.exp(-x)), limit)
        case "swiglu_softcap":
            x = _soft_cap(x, gate_limit) / (1 + np.exp(-x))
        case "geglu_tanh":  # (1 + tanh(t)) / 2 is sigmoid(2 * t), which does not cancel
            x = x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
        case "geglu":
            x = x * _erfc(-x / math.sqrt(2)) / 2
        case "relu2":
            x = np.maximum(x, 0) ** 2
    if gate is not None and activation.kind == "swiglu_softcap":
        x = x * _soft_cap(up.astype(FP32), limit)
    elif gate is not None:
        x = x * (np.clip(up.astype(FP32), -limit, limit) + beta)
    if isinstance(out, QArray):
        return quantize(x, out, static, groups)
    return store(x, out, live_rows(groups, len(x)))


def _soft_cap(x: Array, cap: Array) -> Array:
    return np.where(np.isinf(cap), x, cap * np.tanh(x / cap))


def _by_row(parameter: float | Array, groups: Groups | None, rows: int) -> Array:
    if groups is None or isinstance(parameter, float):
        return np.float32(parameter)
    values = np.zeros((rows, 1), FP32)
    for expert, own in ranges(groups):
        values[own] = parameter[expert]
    return values
