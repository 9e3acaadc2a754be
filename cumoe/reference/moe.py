"""`moe`, as the five verbs that it fuses."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..base.dtypes import BF16, FP32
from ..experts import Experts
from ..formats import Format, static_keyword
from ..groups import Plan
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray
from .activate import activate
from .matmul import matmul
from .permutation import combine, dispatch, plan
from .quantize import as_float32, quantize
from .rows import result


def moe(
    x: Operand,
    experts: Experts,
    ids: Array,
    weights: Array,
    *,
    expert_offset: int = 0,
    expert_map: Array | None = None,
    dtype: DTypeLike | None = None,
    workspace: Array | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
    addend: Array | None = None,
    identity: range = range(0),
) -> Array:
    """See `cumoe.moe`. `workspace` concerns the kernels alone.

    The last two keywords serve `MoE`. `addend`, `[T, H]`, joins the sum with no weight. A slot
    whose id is in `identity`, before any offset or map, adds its weight times its token.
    """
    if dtype is None:
        dtype = BF16 if isinstance(x, QArray) else x.dtype
    weights = weights.astype(FP32)
    order = plan(ids, len(experts), expert_offset=expert_offset, expert_map=expert_map)
    total = _routed(x, experts, order, weights, batch_invariant)
    if identity:
        add_identity(total, x, ids, weights, identity)
    if addend is not None:
        total += addend.astype(FP32)
    return result(total, dtype, out)


def add_identity(total: Array, x: Operand, ids: Array, weights: Array, identity: range) -> None:
    """Add its weight times its token for each slot whose id is in `identity`."""
    is_identity = (ids >= identity.start) & (ids < identity.stop)
    for chosen, weight in zip(is_identity.T, weights.T, strict=True):
        total[chosen] += weight[chosen, None] * as_float32(x)[chosen]


def _routed(x: Operand, experts: Experts, order: Plan, weights: Array, invariant: bool) -> Array:
    groups, format = order.groups, experts.act_format
    multiply = partial(matmul, groups=groups, batch_invariant=invariant)
    if format is not None and not isinstance(x, QArray):
        x = quantize(x, format, **_static(format, experts.input_scale))
    rows = dispatch(as_float32(x), order)
    if experts.weight_on_input:
        rows *= weights.ravel()[order.slots, None]
        weights = np.ones_like(weights)

    gate = None
    if experts.gate is not None:
        gate = multiply(rows, experts.gate, bias=experts.gate_bias)
    up = multiply(rows, experts.up, bias=experts.up_bias)
    static = _static(format, experts.hidden_scale)
    hidden = activate(gate, up, experts.activation, groups=groups, format=format, **static)
    y = multiply(hidden, experts.down, bias=experts.down_bias, dtype=FP32)
    return combine(y, order, weights)


def _static(format: Format | None, scale: Array | float | None) -> dict[str, Any]:
    """A static activation scale, as a keyword of `quantize` and `activate`."""
    if format is None or scale is None:
        return {}
    return {static_keyword(format): np.reshape(scale, ())}
