"""`moe`, as the five verbs that it fuses."""

import numpy as np
from numpy.typing import DTypeLike

from ..experts import Experts
from ..formats import BF16, FP32
from ..interop.dlpack import Array
from ..qarray import Operand, QArray
from .activation import activate
from .gemm import matmul
from .permutation import combine, dispatch, plan
from .quantization import as_float32, quantize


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
) -> Array:
    """See `cumoe.moe`. `workspace` and `batch_invariant` concern the kernels alone."""
    if dtype is None:
        dtype = BF16 if isinstance(x, QArray) else x.dtype
    order = plan(ids, len(experts), expert_offset=expert_offset, expert_map=expert_map)
    groups, format = order.groups, experts.act_format

    if format is not None and not isinstance(x, QArray):
        x = quantize(x, format)
    rows = dispatch(as_float32(x), order)
    if experts.weight_on_input:
        rows *= weights.astype(FP32).ravel()[order.slots, None]
        weights = np.ones(ids.shape, FP32)

    gate = None
    if experts.gate is not None:
        gate = matmul(rows, experts.gate, groups, bias=experts.gate_bias)
    up = matmul(rows, experts.up, groups, bias=experts.up_bias)
    hidden = activate(gate, up, experts.activation, groups=groups, format=format)
    y = matmul(hidden, experts.down, groups, bias=experts.down_bias, dtype=FP32)
    return combine(y, order, weights, dtype=dtype, out=out)
