"""Upstream's weights as operands: the steps that several layouts share."""

import math
from dataclasses import replace
from typing import Any

from ... import layouts
from ...base.dtypes import INDICES, INT32
from ...base.limits import round_up
from ...formats import NVFP4, scale_shape
from ...layouts.fields import as_bytes, transposed
from ...packing import take_columns
from ...packing.scales import LEAST_GROUP
from ...qarray import Operand, QArray
from ..core.dlpack import Array, namespace
from . import checks
from .arguments import FP8, bits


def scaled(w: QArray, factors: Array) -> QArray:
    """Each matrix of `w` times its factor. No weight is copied."""
    factors = factors.reshape(*w.shape[:-2], 1, 1)
    return replace(w, outer_scale=factors if w.outer_scale is None else w.outer_scale * factors)


def halves(name: str, w13: Operand, w2: Operand) -> tuple[Operand, Operand]:
    """The first and the last `I` rows of each expert's first matrix, once it fits the second."""
    count, hidden, inner = w2.shape
    checks.shape(f"in elements, {name}", w13, E=count, **{"2I": 2 * inner}, H=hidden)
    return w13[:, :inner], w13[:, inner:]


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
    return transposed(take_columns(transposed(x), g_idx))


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
