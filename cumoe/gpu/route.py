"""`route`: choosing and launching a specialisation of `router_kernel`."""

import math
from ctypes import c_float, c_int64, c_uint32, c_void_p
from typing import NamedTuple

from ..base.dtypes import DType
from ..base.limits import ceil_div, check_router
from ..interop.core.dlpack import Array
from ..interop.core.spans import address
from ..reference.route import Choice, Gate, Rule, RuleArrays
from ..runtime.builder import launch
from ..runtime.numba_kernel import NumbaKernel
from ..runtime.unique import unique
from .rowwise.copy import contiguous, unit_stride
from .rowwise.strips import alignment, row_stride

_MAX_WARPS = 4
_SHARED_BYTES = 47 * 1024


class GateSettings(NamedTuple):
    """The types of a `Gate`'s tokens and weight, their columns, and the elements of one load."""

    x: str
    weight: str
    columns: int
    width: int


class Settings(NamedTuple):
    """What the router is compiled for: the rule, and then how a warp holds a token."""

    experts: int
    rule: Rule
    logits: str
    bias: str | None  # the type of each of the `RuleArrays`, if it is there
    expert_scale: str | None
    ids: str | None
    token_ids: str | None
    logits_width: int  # the elements of one load
    bias_width: int
    group_lanes: int  # the lanes that share a group, a power of two
    run: int  # the experts of one lane
    warps: int  # the tokens of one CTA
    gate: GateSettings | None


def route(
    logits: Array, rule: Rule, arrays: RuleArrays, out: Choice, gate: Gate | None = None
) -> Choice:
    """See `cumoe.reference.route`."""
    (tokens, experts), (ids, weights) = logits.shape, out
    logits, arrays = unit_stride(logits), RuleArrays(*map(contiguous, arrays))
    types = RuleArrays(*(None if x is None else x.dtype for x in arrays))
    aligned_to = alignment(logits, arrays.bias)
    x, gate_weight, gates = map(unit_stride, gate or (None, None, None))
    gating = None
    if gate is not None:
        width = math.gcd(x.shape[1], alignment(x) // x.itemsize)
        width = math.gcd(width, alignment(gate_weight[0]) // gate_weight.itemsize)
        gating = GateSettings(x.dtype.name, gate_weight.dtype.name, x.shape[1], width)
    rule, scale = rule._replace(scale=1.0), rule.scale
    kernel = route_kernel(experts, rule, logits.dtype, types, aligned_to, gating)
    warps, gated = kernel.settings.warps, 0 if gate is None else len(x)
    launch(
        kernel,
        ceil_div(tokens + gated, warps),
        32 * warps,
        c_void_p(address(logits)),
        c_int64(row_stride(logits)),
        *(c_void_p(address(x)) for x in arrays),
        c_uint32(0 if arrays.ids is None else len(arrays.ids)),
        c_void_p(address(ids)),
        c_void_p(address(weights)),
        c_uint32(tokens),
        c_float(scale),
        c_void_p(address(x)),
        c_int64(row_stride(x)),
        c_void_p(address(gate_weight)),
        c_void_p(address(gates)),
        c_uint32(gated),
    )
    return out


@unique
def route_kernel(
    experts: int,
    rule: Rule,
    logits: DType,
    types: RuleArrays,
    aligned_to: int,
    gate: GateSettings | None = None,
) -> NumbaKernel:
    """The router for a rule, whose logits and bias have rows on multiples of `aligned_to` bytes.

    `types` has the type of each array in its place.
    """
    k, n_groups = rule.k, rule.n_groups
    check_router("route", k, n_groups)
    group_size = experts // n_groups
    group_lanes = 32 >> (n_groups - 1).bit_length()
    run = ceil_div(group_size, group_lanes)
    shared_bytes = 4 * 32 * run + 5 * k

    def width(dtype: DType) -> int:
        return math.gcd(run, group_size, max(aligned_to // dtype.itemsize, 1))

    settings = Settings(
        experts,
        rule,
        logits=logits.name,
        **{name: None if kind is None else kind.name for name, kind in types._asdict().items()},
        logits_width=width(logits),
        bias_width=1 if types.bias is None else width(types.bias),
        group_lanes=group_lanes,
        run=run,
        warps=min(_MAX_WARPS, _SHARED_BYTES // shared_bytes),
        gate=gate,
    )
    return NumbaKernel(f"{__package__}.router_kernel", "route", settings)
