"""`combine`."""

from numpy.typing import DTypeLike

from ..base import checks
from ..base.limits import check_matrices
from ..groups import Plan
from ..interop.core.dlpack import Array
from .boundary import backend, prepared
from .outputs import result
from .plan import check_indices


@prepared
def combine(
    y: Array,
    plan: Plan,
    weights: Array,
    *,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The weighted sum of each token's rows, `[T, H]`, taken in float32 and in slot order.

    Args:
        y: `[R, H]`, in plan order.
        plan: From `plan`.
        weights: `[T, k]`. Those of skipped slots are not used.
        dtype: BF16, FP16 or float32. By default that of `out`, or else of `y`.
        out: An array to fill.
    """
    checks.instance("combine", "plan", plan, Plan)
    tokens, k = plan.rows.shape
    checks.array("combine", "y", y, R=len(plan.slots), H=None)
    checks.array("combine", "weights", weights, T=tokens, k=k)
    check_matrices("combine", "y", y.shape)
    check_indices("combine", "plan.rows", plan.rows, len(y))
    out = result("combine", y, (tokens, y.shape[1]), dtype, out)
    return backend(y).combine(y, plan.rows, weights, out)
