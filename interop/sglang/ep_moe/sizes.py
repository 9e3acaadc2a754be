"""Sizes and alignments that other libraries' GEMMs ask for."""

from .... import layouts
from ....base import checks
from ....base.dtypes import INDICES, INT32
from ....base.limits import round_up
from ....packing import ALIGNMENT
from ....verbs.boundary import verb
from ...core.dlpack import Array
from ...dropin.arguments import any_array, flat_rows, returns, writable


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    call = "get_tma_aligned_size"
    if ALIGNMENT % checks.integer(call, "element_size", element_size, 1):
        raise ValueError(f"{call}: element_size is {element_size}, but must divide {ALIGNMENT}")
    return round_up(checks.integer(call, "x", x, 0), ALIGNMENT // element_size)


@verb
def tma_align_input_scale(input_scale: Array) -> Array:
    """A copy of `[M, C]` that is stored by column, each padded to 16 bytes."""
    any_array("tma_align_input_scale", "input_scale", input_scale, M=None, C=None)
    return layouts.to_tma_aligned(input_scale)


@returns("problem_sizes1", "problem_sizes2")
@verb
def compute_problem_sizes_w4a8(
    masked_m: Array, problem_sizes1: Array, problem_sizes2: Array, n: int, k: int, num_experts: int
) -> None:
    """Fill and return both, `[E, 3]`, with `(2n, masked_m[e], k)` and `(k, masked_m[e], n)`."""
    call = "compute_problem_sizes_w4a8"
    n, k = checks.integer(call, "n", n, 1), checks.integer(call, "k", k, 1)
    experts = checks.integer(call, "num_experts", num_experts, 1)
    counts = flat_rows(call, "masked_m", masked_m, INDICES, 1, experts)[:, 0]
    first, second = (
        flat_rows(call, name, writable(call, name, sizes), INDICES, 3, experts)
        for name, sizes in (("problem_sizes1", problem_sizes1), ("problem_sizes2", problem_sizes2))
    )
    first[:, 0], first[:, 1], first[:, 2] = 2 * n, counts, k
    second[:, 0], second[:, 1], second[:, 2] = k, counts, n


@verb
def deepep_ll_get_cutlass_w4a8_moe_mm_data(
    masked_m: Array, problem_sizes1: Array, problem_sizes2: Array, num_experts: int, n: int, k: int
) -> tuple[Array, Array]:
    """`compute_problem_sizes_w4a8`, with results in int32: `[E, 3]` twice, from `[E]`."""
    compute_problem_sizes_w4a8(masked_m, problem_sizes1, problem_sizes2, n, k, num_experts)
    return problem_sizes1.astype(INT32, copy=False), problem_sizes2.astype(INT32, copy=False)
