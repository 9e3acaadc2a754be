"""`moe` one verb at a time, for static activation scales of which each expert has its own."""

from dataclasses import replace

from ... import Experts, Plan, activate, dispatch, matmul, plan, quantize
from ...base.dtypes import FP32
from ...base.values import map_arrays
from ...formats import FP8_ROW, NVFP4, Format, static_keyword
from ...qarray import Operand, QArray
from ..core.dlpack import Array


def expert_rows(
    x: Operand, experts: Experts, static: tuple[Array, ...], ids: Array, expert_offset: int
) -> tuple[Array, Plan]:
    """What `combine` takes. Tokens are quantized once dispatched, when each row has one expert.

    `static` has the scales of the inputs of both GEMMs, each `[1]` or `[E]`.
    """
    order = plan(ids, len(experts), expert_offset=expert_offset)
    groups, owners = order.groups, ids.ravel()[order.slots] - expert_offset
    format = NVFP4 if experts.act_format == NVFP4 else FP8_ROW

    def by_row(scales: Array) -> Array:
        return scales[owners.clip(0, len(scales) - 1)][:, None]

    def linear(rows: Operand, w: Operand, bias: Array | None) -> Array:
        return matmul(rows, w, groups, bias=bias, dtype=FP32)

    rows = dispatch(x, order)
    if not isinstance(rows, QArray):
        rows = _quantize_rows(rows, format, by_row(static[0]))
    elif format == NVFP4:
        rows = replace(rows, outer_scale=by_row(static[0]))
    gate = None if experts.gate is None else linear(rows, experts.gate, experts.gate_bias)
    hidden = activate(
        gate, linear(rows, experts.up, experts.up_bias), experts.activation, groups=groups
    )
    hidden = _quantize_rows(hidden, format, by_row(static[1]))
    return linear(hidden, experts.down, experts.down_bias), order


def _quantize_rows(x: Array, format: Format, scales: Array) -> Operand:
    """Each row as a matrix of its own, since only a matrix has its own outer scale."""
    static = {static_keyword(format): scales[:, None]}
    q = quantize(x.reshape(len(x), 1, x.shape[1]), format, **static)
    return map_arrays(lambda part: part[:, 0], q)
