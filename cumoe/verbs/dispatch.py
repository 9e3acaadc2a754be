"""`dispatch`."""

from functools import partial

from ..base import checks
from ..base.limits import check_matrices
from ..formats import scale_shape
from ..groups import Plan
from ..interop.core.dlpack import Array
from ..qarray import Allocator, Operand, Packed, QArray, check_operand
from .boundary import backend, prepared
from .outputs import check_out, quantized_result, result
from .plan import check_indices


@prepared
def dispatch(x: Operand, plan: Plan, *, out: Operand | None = None) -> Operand:
    """Each row's token, `[R, H]`, in the type or format of `x`. Dead rows are not written.

    Args:
        x: `[T, H]`: an array, or a `QArray` whose blocks are one row high or span all rows. It
            may have one outer scale, but no zero points and no act-order.
        plan: From `plan`, for the same tokens.
        out: An array or a `QArray` to fill.
    """
    checks.instance("dispatch", "plan", plan, Plan)
    check_operand("dispatch", "x", x, T=len(plan.rows), H=None)
    shape = len(plan.slots), x.shape[1]
    check_matrices("dispatch", "the result", shape)
    check_indices("dispatch", "plan.rows", plan.rows, len(plan.slots))
    machine = backend(x)
    if not isinstance(x, QArray):
        check_out("dispatch", out, shape, x.dtype)
        out = result("dispatch", x, shape, None, out)
        machine.dispatch([(x, out)], plan.rows)
        return out
    _check_tokens(x)
    rows = quantized_result("dispatch", partial(_with_rows, x, len(plan.slots)), x, out)
    pairs = [(x.data, rows.data)]
    if x.format.block[0] == 1:
        pairs.append((x.scale, rows.scale))
    else:
        machine.copy(x.scale, rows.scale)
    if x.outer_scale is not None:
        machine.copy(x.outer_scale, rows.outer_scale)
    machine.dispatch(pairs, plan.rows)
    return rows


def _check_tokens(x: QArray) -> None:
    if x.format.block[0] not in (1, None):
        raise ValueError(
            f"dispatch: x is in {x.format}, whose rows share scales and cannot be reordered; "
            "use blocks that are one row high or span all rows"
        )
    has_parts = any(part is not None for part in (x.zero, x.group_index, x.order))
    several = x.outer_scale is not None and x.outer_scale.size != 1
    if isinstance(x, Packed) or has_parts or several:
        raise ValueError(
            "dispatch: x is packed, or has zero points, act-order or several outer scales, which "
            "are for weights; quantize tokens with cumoe.quantize"
        )


def _with_rows(x: QArray, count: int, allocate: Allocator) -> QArray:
    """A new array like `x`, but of `count` rows."""
    outer = x.outer_scale
    return QArray(
        allocate((count, x.data.shape[1]), x.data.dtype),
        allocate(scale_shape(x.format, (count, x.shape[1])), x.scale.dtype),
        x.format,
        outer_scale=None if outer is None else allocate(outer.shape, outer.dtype),
    )


@prepared
def copy_rows(
    arrays: tuple[Array, ...], rows: Array, sources: Array | None = None, *, out: tuple[Array, ...]
) -> None:
    """`cumoe.reference.dispatch`, for callers within cumoe that have checked the arguments."""
    backend(rows).dispatch(list(zip(arrays, out, strict=True)), rows, sources)
