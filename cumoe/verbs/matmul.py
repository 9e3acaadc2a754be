"""`matmul`."""

from numpy.typing import DTypeLike

from ..base import checks
from ..base.limits import check_matrices, check_weights
from ..groups import Groups, check_groups
from ..interop.core.dlpack import Array
from ..qarray import Operand, check_operand
from .boundary import backend, prepared
from .outputs import result


@prepared
def matmul(
    a: Operand,
    w: Operand,
    groups: Groups | None = None,
    *,
    bias: Array | None = None,
    dtype: DTypeLike | None = None,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Array:
    """`a @ w.T + bias`, summed in float32. Either side may be a `QArray`.

                   a          w          bias    result
        dense      [M, K]     [N, K]     [N]     [M, N]
        batched    [B, M, K]  [B, N, K]  [B, N]  [B, M, N]
        grouped    [R, K]     [E, N, K]  [E, N]  [R, N]

    NumPy takes any pair of types and formats. A GPU takes no float32, and no weights whose blocks
    are not whole rows or a multiple of 16 columns. If `w` is a 16-bit float, `a` is converted to
    its type.

    Args:
        groups: The rows of `a` that each `w[e]` multiplies. Dead rows are not written.
        dtype: BF16, FP16 or float32. By default that of `out`, or else of `a`, or else BF16.
        batch_invariant: Give each row the same bits whatever other rows `a` has.
        out: An array to fill.
    """
    check_operand("matmul", "a", a)
    check_operand("matmul", "w", w)
    if groups is not None:
        check_groups("matmul", groups, "a", a)
        checks.shape("matmul", "with groups, w", w, E=len(groups), N=None, K=None)
    elif a.ndim != w.ndim or a.ndim not in (2, 3) or a.shape[:-2] != w.shape[:-2]:
        raise ValueError(
            f"matmul: a is {list(a.shape)} and w is {list(w.shape)}, but they must be [M, K] and "
            "[N, K], or [B, M, K] and [B, N, K], or [R, K] and [E, N, K] with groups"
        )
    if a.shape[-1] != w.shape[-1]:
        hint = ": is w transposed?" if a.shape[-1] == w.shape[-2] else ""
        raise ValueError(
            f"matmul: a has {a.shape[-1]} columns, but w is {list(w.shape)}. "
            f"Weights are [..., N, K]{hint}"
        )
    if 0 in w.shape:
        raise ValueError(f"matmul: w is {list(w.shape)}, but only the rows of a may be empty")
    check_weights("matmul", "w", w.shape)
    check_matrices("matmul", "a", a.shape)
    if bias is not None:
        axes = dict(zip("EN"[3 - w.ndim :], w.shape[:-1], strict=True))
        checks.shape("matmul", "bias", checks.array("matmul", "bias", bias), **axes)
    out = result("matmul", a, (*a.shape[:-1], w.shape[-2]), dtype, out)
    invariant = checks.flag("matmul", "batch_invariant", batch_invariant)
    return backend(a).matmul(a, w, groups, bias, invariant, out)
