"""`route`: choosing and launching a specialisation of `router_kernel`."""

import math
from ctypes import c_float, c_int64, c_uint32, c_void_p
from functools import cache
from typing import NamedTuple

from .. import packing
from ..base.dtypes import FP32, INT32, DType
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array
from ..runtime.launch import address, launch
from ..runtime.numba_kernel import NumbaKernel
from ..runtime.recorder import empty
from .strides import alignment, row_stride, unit_stride

MAX_GROUPS = 32
"""Each group needs a lane of its own."""

MAX_K = 2048
"""A token's slots lie in shared memory beside its keys."""

_MAX_WARPS = 4
_SHARED_BYTES = 47 * 1024


class Settings(NamedTuple):
    """What the router is compiled for: the rule, and then how a warp holds a token."""

    experts: int
    k: int
    score: str
    n_groups: int
    top_groups: int
    group_score: str
    normalize: bool
    logits: str
    bias: str | None
    logits_width: int  # the elements of one load
    bias_width: int
    group_lanes: int  # the lanes that share a group, a power of two
    run: int  # the experts of one lane
    warps: int  # the tokens of one block


def route(
    logits: Array,
    k: int,
    *,
    score: str = "softmax",
    bias: Array | None = None,
    n_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    normalize: bool = True,
    scale: float = 1.0,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """See `cumoe.route`."""
    tokens, experts = logits.shape
    logits = unit_stride(logits)
    bias = None if bias is None else packing.contiguous(bias)
    kernel = route_kernel(
        experts,
        k,
        score=score,
        n_groups=n_groups,
        top_groups=top_groups,
        group_score=group_score,
        normalize=normalize,
        logits=logits.dtype,
        bias=None if bias is None else bias.dtype,
        aligned_to=alignment(logits, bias),
    )
    ids, weights = out or (empty((tokens, k), INT32), empty((tokens, k), FP32))
    warps = kernel.settings.warps
    launch(
        kernel,
        ceil_div(tokens, warps),
        32 * warps,
        c_void_p(address(logits)),
        c_int64(row_stride(logits)),
        c_void_p(address(bias)),
        c_void_p(address(ids)),
        c_void_p(address(weights)),
        c_uint32(tokens),
        c_float(scale),
    )
    return ids, weights


def check_router(call: str, k: int, n_groups: int) -> None:
    """Check the limits that only the GPU has."""
    if n_groups > MAX_GROUPS:
        raise ValueError(
            f"{call}: n_groups is {n_groups}, but the GPU takes at most {MAX_GROUPS}; "
            "use fewer groups, or NumPy arrays"
        )
    if k > MAX_K:
        raise ValueError(
            f"{call}: k is {k}, but the GPU takes at most {MAX_K}; "
            "choose fewer, or use NumPy arrays"
        )


@cache
def route_kernel(
    experts: int,
    k: int,
    *,
    score: str = "softmax",
    n_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    normalize: bool = True,
    logits: DType = FP32,
    bias: DType | None = None,
    aligned_to: int = packing.ALIGNMENT,
) -> NumbaKernel:
    """The router for a rule, whose logits and bias have rows on multiples of `aligned_to` bytes."""
    check_router("route", k, n_groups)
    group_size = experts // n_groups
    group_lanes = 32 >> (n_groups - 1).bit_length()
    run = ceil_div(group_size, group_lanes)
    shared_bytes = 4 * 32 * run + 5 * k

    def width(dtype: DType) -> int:
        return math.gcd(run, group_size, max(aligned_to // dtype.itemsize, 1))

    settings = Settings(
        experts,
        k,
        score,
        n_groups,
        top_groups,
        group_score,
        normalize,
        logits=logits.name,
        bias=None if bias is None else bias.name,
        logits_width=width(logits),
        bias_width=1 if bias is None else width(bias),
        group_lanes=group_lanes,
        run=run,
        warps=min(_MAX_WARPS, _SHARED_BYTES // shared_bytes),
    )
    return NumbaKernel(f"{__package__}.router_kernel", "route", settings)
