"""cumoe's verbs inside `jax.jit`. Importing this module makes cumoe's values pytrees.

Each verb takes the arguments of its namesake in `cumoe`, except `out` and `workspace`. Those that
are no arrays, such as `k` and a format, are static. Nothing here has a gradient.
"""

import inspect
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

import cumoe

from ...base import checks
from ...base.values import Value, unchecked, view
from ...qarray import Operand, QArray
from ..core import dlpack
from ..core.dlpack import Array
from .pytrees import Strided
from .xla import stage

__all__ = ["build", "matmul", "moe", "packed", "quantize", "ragged_dot", "route"]

V = TypeVar("V", bound=Value)


def route(logits: Array, k: int, **options: Any) -> tuple[Array, Array]:
    """`cumoe.route`: each token's experts and their weights, `[T, k]` twice, from `[T, E]`."""
    ids, weights = stage(cumoe.route, logits, k, **options)
    return ids, weights


def quantize(x: Array, format: cumoe.Format, **options: Any) -> QArray:
    """`cumoe.quantize`: `x`, `[..., N, K]`, as codes and scales."""
    return cast(QArray, stage(cumoe.quantize, x, format, **options))


def matmul(a: Operand, w: Operand, groups: cumoe.Groups | None = None, **options: Any) -> Array:
    """`cumoe.matmul`: `a @ w.T`, dense, batched or grouped. Rows in no group are zero.

    `a` is `[..., M, K]` and `w` is `[..., N, K]`, or with groups `[R, K]` and `[E, N, K]`.
    """
    y = stage(cumoe.matmul, a, w, groups, **options)
    if groups is None:
        return y
    rows = jnp.arange(len(y))[:, None] - groups.starts
    return jnp.where(((rows >= 0) & (rows < groups.counts)).any(1, keepdims=True), y, 0)


def moe(x: Operand, experts: cumoe.Experts, ids: Array, weights: Array, **options: Any) -> Array:
    """`cumoe.moe`: each token's weighted sum, `[T, H]`, from `[T, H]` and `[T, k]` twice."""
    return stage(cumoe.moe, x, experts, ids, weights, **options)


def ragged_dot(
    lhs: Operand,
    rhs: Operand,
    group_sizes: Array,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
    out_sharding: None = None,
) -> Array:
    """`jax.lax.ragged_dot`: each run of rows times its own matrix, `[m, n]`.

    Args:
        lhs: `[m, k]`, an array or a `QArray`. Rows past the last group give zeros.
        rhs: An array `[g, k, n]`, or a `QArray` `[g, n, k]`. The kernels read the latter order, so
            XLA copies an array on each call, unless it is `w.mT` of a `w` in the same `jit`.
        group_sizes: `[g]`, integers. A negative one counts as 0.
        precision: Any `jax.lax.Precision`. It changes nothing, since sums are always in float32.
        preferred_element_type: The result's type. By default the operands', or BF16 if both are
            quantized.
        group_offset, out_sharding: Not supported.
    """
    for name, given in (("group_offset", group_offset), ("out_sharding", out_sharding)):
        if given is not None:
            raise ValueError(f"ragged_dot: {name} is not supported; leave it as None")
    for side in precision if isinstance(precision, tuple | list) else [precision]:
        jax.lax.Precision(side)
    sizes = jnp.asarray(group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"ragged_dot: group_sizes is {sizes.dtype}, but must be integers")
    checks.shape("ragged_dot", "lhs", lhs, m=None, k=None)
    checks.shape("ragged_dot", "group_sizes", sizes, g=None)
    if isinstance(rhs, QArray):
        checks.shape("ragged_dot", "a quantized rhs", rhs, g=len(sizes), n=None, k=lhs.shape[1])
    else:
        checks.shape("ragged_dot", "rhs", rhs, g=len(sizes), k=lhs.shape[1], n=None)
        rhs = jnp.swapaxes(rhs, 1, 2)

    dtype = preferred_element_type
    if dtype is None and (floats := [x for x in (lhs, rhs) if not isinstance(x, QArray)]):
        dtype = jnp.result_type(*floats)
    sizes = jnp.clip(sizes.astype(jnp.int32), 0, len(lhs))  # so that no two groups overlap
    return matmul(lhs, rhs, build(cumoe.Groups, jnp.cumsum(sizes) - sizes, sizes), dtype=dtype)


def build(kind: type[V], *args: Any, **kwargs: Any) -> V:
    """`kind(*args, **kwargs)`, such as an `Experts`, of tracers or of what `packed` gives.

    The value copies nothing, and is checked when a verb of this module takes it.
    """
    if not (isinstance(kind, type) and issubclass(kind, Value)):
        raise TypeError(f"build: kind is {kind!r}, but must be a class such as cumoe.Experts")
    arguments = inspect.signature(kind).bind(*args, **kwargs)
    arguments.apply_defaults()
    return unchecked(kind, arguments.arguments)


def packed(q: QArray) -> QArray:
    """`q.packed()` in JAX arrays, for the verbs of this module only. Call it outside `jit`.

    On a GPU, a weight `[..., N, K]` that is not packed has its scales, and perhaps its codes, laid
    out anew on each call. On the CPU this does nothing.
    """
    checks.instance("packed", "q", q, QArray)
    leaves = jax.tree.leaves(q)
    if not all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves):
        raise TypeError("packed: q must hold JAX arrays that have values; call this outside jit")
    if any(isinstance(part, Strided) for part in vars(q).values()):
        return q
    own = view(q)
    return q if (laid_out := own.packed()) is own else _in_jax(laid_out, leaves[0])


def _in_jax(q: QArray, like: Array) -> QArray:
    """A copy of NumPy or CuPy arrays in XLA's memory, with the same layout."""

    def copy(x: Array) -> Array:
        return jnp.copy(dlpack.export(x, like)).block_until_ready()

    dense = jax.tree.map(lambda x: x if x.flags.c_contiguous else Strided.of(x), q)
    return cast(QArray, jax.tree.map(copy, dense))
