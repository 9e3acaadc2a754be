"""`moe`, and the scratch that it needs."""

from numpy.typing import DTypeLike

from ..base import checks
from ..base.dtypes import FP16, HALVES, INDICES, UINT8
from ..base.limits import check_rows, check_weights
from ..experts import Experts
from ..formats import shares_scales
from ..interop.core.dlpack import Array
from ..qarray import Operand, QArray, check_operand
from .boundary import backend, prepared
from .outputs import result
from .plan import check_placement


@prepared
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
    """The weighted sum of each token's experts, `[T, H]`.

    This is `plan`, `dispatch`, `matmul`, `activate`, `matmul` and `combine`, fused. On a GPU it
    never waits for the host, so a CUDA graph can capture it and replay it with new routing.

    Args:
        x: `[T, H]`: an array, or a `QArray` that is quantized already.
        experts: The local experts.
        ids: `[T, k]`, in int32 or int64. A slot whose expert is not local adds nothing.
        weights: `[T, k]`.
        expert_offset: The id of local expert 0.
        expert_map: In place of an offset, each id's local expert, or -1.
        dtype: BF16, FP16 or float32. By default that of `out`, or else of `x`, or else BF16.
        workspace: `uint8` scratch of at least `workspace_size` bytes. By default it is allocated.
        batch_invariant: Give each token the same bits whatever else is in the batch.
        out: An array to fill.
    """
    checks.instance("moe", "experts", experts, Experts)
    check_operand("moe", "x", x, T=None, H=experts.up.shape[2])
    tokens = len(x)
    checks.array("moe", "ids", ids, INDICES, T=tokens, k=None)
    k = checks.integer("moe", "k, the width of ids,", ids.shape[1], 1)
    checks.array("moe", "weights", weights, T=tokens, k=k)
    check_rows("moe", tokens * k)
    check_weights("moe", "experts.up", experts.up.shape)
    if workspace is not None:
        checks.array("moe", "workspace", workspace, (UINT8,), bytes=None)
        if not workspace.flags.c_contiguous:
            raise ValueError("moe: workspace is a strided view, but must be contiguous")
    if batch_invariant := checks.flag("moe", "batch_invariant", batch_invariant):
        check_invariance("moe", experts, isinstance(x, QArray))
    offset = check_placement("moe", expert_offset, expert_map)
    out = result("moe", x, x.shape, dtype, out)
    return backend(x).moe(
        x, experts, ids, weights, out, batch_invariant, offset, expert_map, workspace
    )


@prepared
def workspace_size(experts: Experts, tokens: int, k: int, *, x_dtype: DTypeLike = FP16) -> int:
    """The bytes of `workspace` that `moe` needs for ids up to `[tokens, k]`; 0 on the CPU.

    What suffices for FP16 tokens does for any. BF16 ones need less with quantized weights.
    """
    checks.instance("workspace_size", "experts", experts, Experts)
    tokens = checks.integer("workspace_size", "tokens", tokens, 0)
    k = checks.integer("workspace_size", "k", k, 1)
    check_rows("workspace_size", tokens * k)
    x_dtype = checks.dtype("workspace_size", x_dtype, HALVES)
    return backend(experts).workspace_size(experts, tokens, k, x_dtype)


def check_invariance(call: str, experts: Experts, is_quantized: bool = False) -> None:
    """Check that `batch_invariant` can hold, for an input that may be quantized already."""
    scales = [experts.hidden_scale, *([] if is_quantized else [experts.input_scale])]
    is_static = all(scale is not None for scale in scales)
    if experts.act_format is not None and shares_scales(experts.act_format, is_static):
        raise ValueError(
            f"{call}: tokens share dynamic scales in {experts.act_format}, so batch_invariant "
            "cannot hold; give Experts an input_scale and a hidden_scale, or scale by row or group"
        )
