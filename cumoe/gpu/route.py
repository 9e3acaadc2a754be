"""`route`: choosing and launching a specialisation of `router_kernel`."""

import math
from ctypes import c_float, c_int64, c_uint32, c_void_p
from functools import cache
from typing import NamedTuple

from ..base.dtypes import DType
from ..base.limits import ceil_div, check_router
from ..interop.core.dlpack import Array
from ..interop.core.spans import address
from ..reference.route import Choice, Rule, RuleArrays
from ..runtime.builder import launch
from ..runtime.numba_kernel import NumbaKernel
from .rowwise.copy import contiguous, unit_stride
from .rowwise.strips import alignment, row_stride

_MAX_WARPS = 4
_SHARED_BYTES = 47 * 1024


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


def route(logits: Array, rule: Rule, arrays: RuleArrays, out: Choice) -> Choice:
    """See `cumoe.route`."""
    (tokens, experts), (ids, weights) = logits.shape, out
    logits, arrays = unit_stride(logits), RuleArrays(*map(contiguous, arrays))
    types = RuleArrays(*(None if x is None else x.dtype for x in arrays))
    aligned_to = alignment(logits, arrays.bias)
    kernel = route_kernel(experts, rule._replace(scale=1.0), logits.dtype, types, aligned_to)
    warps = kernel.settings.warps
    launch(
        kernel,
        ceil_div(tokens, warps),
        32 * warps,
        c_void_p(address(logits)),
        c_int64(row_stride(logits)),
        *(c_void_p(address(x)) for x in arrays),
        c_uint32(0 if arrays.ids is None else len(arrays.ids)),
        c_void_p(address(ids)),
        c_void_p(address(weights)),
        c_uint32(tokens),
        c_float(rule.scale),
    )
    return out


@cache
def route_kernel(
    experts: int, rule: Rule, logits: DType, types: RuleArrays, aligned_to: int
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
    )
    return NumbaKernel(f"{__package__}.router_kernel", "route", settings)
