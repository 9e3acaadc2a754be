"""`moe`, as the five verbs that it fuses."""

from typing import Protocol

import numpy as np

from ..base.dtypes import FP32, INT32, DType
from ..experts import Experts, as_scalar
from ..groups import Plan, empty_plan
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, empty_quantized
from .activate import activate
from .combine import Addend, combine
from .dispatch import dispatch
from .matmul import matmul
from .norm import normalize_output
from .plan import plan
from .quantize import as_float32, quantize
from .rows import empty, ranges


class SharedExpert(Protocol):
    """One expert that all tokens go through. Its output is in `out`, `[T, H]`, once it has run."""

    out: Array

    def run(self) -> None: ...


class _SharedExpert:
    def __init__(self, x: Array, expert: Experts, weights: Array | None, invariant: bool) -> None:
        ids = np.zeros((len(x), 1), INT32)
        order = plan(ids, empty_plan(ids, 1, empty))
        self.out = _expert_outputs(x, expert, order, weights, invariant)

    def run(self) -> None:
        """NumPy gains nothing by putting it off."""


def shared_expert(
    x: Array, expert: Experts, weights: Array | None, invariant: bool
) -> SharedExpert:
    """For `moe` to run, or else its caller. Any `weights`, `[T, 1]`, multiply `x` first."""
    return _SharedExpert(x, expert, weights, invariant)


def moe(
    x: Operand,
    experts: Experts,
    ids: Array,
    weights: Array,
    out: Array,
    batch_invariant: bool,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    workspace: Array | None = None,
    addend: Addend | None = None,
    identity: range = range(0),
    shared: SharedExpert | None = None,
) -> Array:
    """See `cumoe.moe`. `workspace` concerns the kernels alone.

    The last three serve `MoE`. `addend` joins the sum. A slot whose id is in `identity`, before
    any offset or map, adds its weight times its token. `shared` is run along the way, so its output
    can be that addend.
    """
    if shared is not None:
        shared.run()
    order = plan(ids, empty_plan(ids, len(experts), empty), expert_offset, expert_map)
    on_input, on_output = (weights, None) if experts.weight_on_input else (None, weights)
    y = _expert_outputs(x, experts, order, on_input, batch_invariant)
    identities = (x, ids, weights, identity) if identity else None
    return combine(y, order.rows, on_output, out, addend, identities)


def workspace_size(experts: Experts, tokens: int, k: int, x_dtype: DType) -> int:
    """See `cumoe.workspace_size`."""
    return 0


def _expert_outputs(
    x: Operand, experts: Experts, order: Plan, input_weights: Array | None, invariant: bool
) -> Array:
    groups, format, count = order.groups, experts.act_format, len(order.slots)

    def multiply(a: Operand, w: Operand, bias: Array | None) -> Array:
        return matmul(a, w, groups, bias, invariant, empty((count, w.shape[1]), FP32))

    if format is not None and not isinstance(x, QArray):
        is_taken = (order.rows >= 0).any(1, keepdims=True)  # the others count towards no scale
        x = np.where(is_taken, x, x.dtype.type(0))
        x = quantize(x, empty_quantized(x.shape, format, empty), as_scalar(experts.input_scale))
    dispatch([(as_float32(x), rows := empty((count, x.shape[1]), FP32))], order.rows)
    if input_weights is not None:
        rows *= input_weights.astype(FP32).ravel()[order.slots, None]

    gate = None if experts.gate is None else multiply(rows, experts.gate, experts.gate_bias)
    up = multiply(rows, experts.up, experts.up_bias)
    hidden = up if format is None else empty_quantized(up.shape, format, empty)
    activate(gate, up, experts.activation, hidden, as_scalar(experts.hidden_scale), groups)
    y = multiply(hidden, experts.down, experts.down_bias)
    if experts.output_norm is not None:
        for expert, own in ranges(groups):
            normalize_output(y[own], experts.output_norm, expert, y[own])
    return y
