"""Upstream's weights as operands: the steps that several layouts share."""

import math
from dataclasses import replace
from typing import Any

from ... import Experts, layouts
from ...base.dtypes import INDICES, INT32
from ...base.limits import round_up
from ...base.values import on_gpu
from ...formats import NVFP4, scale_shape
from ...layouts import checks
from ...layouts.fields import as_bytes
from ...packing.rows import take_columns
from ...packing.scales import LEAST_GROUP
from ...qarray import Operand, QArray, packed
from ..core.dlpack import Array, bits, namespace
from .arguments import FP8


def experts_of(*matrices: Operand | None, **options: Any) -> Experts:
    """`Experts` that hold their gate, up and down weights only as the GEMM reads them."""
    gate, up, down = (packed(w) if w is not None and on_gpu(w) else w for w in matrices)
    return Experts(gate, up, down, **options)


def scaled(w: QArray, factors: Array) -> QArray:
    """The matrices of `w` times one factor, or each times its own. No code is copied."""
    factors = factors.reshape(-1, 1, 1) if w.ndim == 3 else factors.reshape(1, 1)
    if w.format.scale == "float32":
        return replace(w, scale=w.scale * factors)
    return replace(w, outer_scale=factors if w.outer_scale is None else w.outer_scale * factors)


def has_equal_groups(g_idx: Any, shape: tuple[int, ...], scales: Any) -> bool:
    """Check `g_idx`, `[..., K]`. Returns whether its groups all have one size that the GEMM takes.

    Those of a K-shard of act-order weights do not: it has some columns of every group.
    """
    checks.part("g_idx", g_idx, shape, INDICES)
    xp, groups = namespace(g_idx), checks.matrices("scales", scales)[-2]
    if ((g_idx < 0) | (g_idx >= groups)).any():
        raise ValueError(f"g_idx must be from 0 to {groups - 1}, for these scales")
    size, rest = divmod(shape[-1], groups)
    if rest or size % LEAST_GROUP:
        return groups == 1
    return bool((xp.sort(g_idx) == xp.arange(shape[-1]) // size).all())


def by_column(x: Array, g_idx: Array) -> Array:
    """Scales or zero points with a row for each group, as ones with a row for each column."""
    return take_columns(x.mT, g_idx).mT


def from_swizzled(name: str, swizzled: Any, codes: Array) -> Array:
    """The block scales of NVFP4 codes, from swizzled bytes or words in an array of any shape."""
    *leading, rows, columns = shape = scale_shape(NVFP4, (*codes.shape[:-1], 2 * codes.shape[-1]))
    padded = *leading, round_up(rows, 128), round_up(columns, 4)
    swizzled = checks.array(name, swizzled, (*FP8, INT32))
    if swizzled.nbytes != math.prod(padded):
        raise ValueError(
            f"{name} has {swizzled.nbytes} bytes, but scales of {list(shape)} are swizzled "
            f"into {list(padded)}"
        )
    return layouts.from_swizzled(as_bytes(bits(swizzled).ravel()).reshape(padded), rows, columns)
