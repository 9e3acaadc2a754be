"""Sizes and alignments that other libraries' GEMMs ask for."""

from .... import layouts
from ....base.dtypes import INDICES, INT32
from ....base.limits import ALIGNMENT, round_up
from ....layouts import checks
from ...core.dlpack import Array
from ...dropin.arguments import any_array, flat_rows, rows_to_fill
from ...dropin.calls import scoped, stand_in

__all__ = [
    "compute_problem_sizes_w4a8",
    "deepep_ll_get_cutlass_w4a8_moe_mm_data",
    "get_tma_aligned_size",
    "tma_align_input_scale",
]


@checks.named
def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    if ALIGNMENT % checks.integer("element_size", element_size, 1):
        raise ValueError(f"element_size is {element_size}, but must divide {ALIGNMENT}")
    return round_up(checks.integer("x", x, 0), ALIGNMENT // element_size)


@stand_in
def tma_align_input_scale(input_scale: Array) -> Array:
    """A copy of `[M, C]` that is stored by column, each padded to 16 bytes."""
    any_array("input_scale", input_scale, M=None, C=None)
    return layouts.to_tma_aligned(input_scale)


@scoped
def compute_problem_sizes_w4a8(
    masked_m: Array, problem_sizes1: Array, problem_sizes2: Array, n: int, k: int, num_experts: int
) -> tuple[Array, Array]:
    """Fill and return both, `[E, 3]`, with `(2n, masked_m[e], k)` and `(k, masked_m[e], n)`."""
    n, k = checks.integer("n", n, 1), checks.integer("k", k, 1)
    experts = checks.integer("num_experts", num_experts, 1)
    counts = flat_rows("masked_m", masked_m, INDICES, 1, experts)[:, 0]
    first = rows_to_fill("problem_sizes1", problem_sizes1, INDICES, 3, experts)
    second = rows_to_fill("problem_sizes2", problem_sizes2, INDICES, 3, experts)
    first[:, 0], first[:, 1], first[:, 2] = 2 * n, counts, k
    second[:, 0], second[:, 1], second[:, 2] = k, counts, n
    return problem_sizes1, problem_sizes2


@stand_in
def deepep_ll_get_cutlass_w4a8_moe_mm_data(
    masked_m: Array, problem_sizes1: Array, problem_sizes2: Array, num_experts: int, n: int, k: int
) -> tuple[Array, Array]:
    """`compute_problem_sizes_w4a8`, with results in int32: `[E, 3]` twice, from `[E]`."""
    compute_problem_sizes_w4a8(masked_m, problem_sizes1, problem_sizes2, n, k, num_experts)
    return problem_sizes1.astype(INT32, copy=False), problem_sizes2.astype(INT32, copy=False)
