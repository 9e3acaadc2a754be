"""Upstream's weights as operands. What is here may wait for the device, so it is `converted`."""

import math
from typing import Any

from ... import layouts
from ...base import checks
from ...base.dtypes import INDICES, INT32
from ...base.limits import round_up
from ...experts import Experts
from ...layouts.fields import WORDS, as_bytes, transposed
from ...layouts.integers import check_matrices, check_part
from ...packing import take_columns
from ...packing.scales import LEAST_GROUP
from ...qarray import Operand, QArray
from ...verbs import dequantize
from ..core.dlpack import Array, namespace
from .arguments import FP8, bits


def packed(w: Operand) -> Operand:
    return w.packed() if isinstance(w, QArray) else w


def experts_of(gate: Operand | None, up: Operand, down: Operand, **options: Any) -> Experts:
    """`Experts` that hold their weights only as the GEMM reads them."""
    return Experts(packed(gate), packed(up), packed(down), **options)


def marlin_weights(
    call: str,
    qweight: Array,
    scales: Array,
    zeros: Array | None,
    g_idx: Array | None,
    perm: Array | None,
    num_bits: int,
    is_k_full: bool,
) -> Operand:
    """Marlin's integer weights, `[..., N, K]`. Those with ragged groups become 16-bit floats."""
    if (g_idx is None) != (perm is None):
        raise ValueError(f"{call}: act-order needs both g_idx and the indices that sorted it")
    *leading, tiles, _ = check_matrices(call, "the Marlin weight", qweight, WORDS)
    if is_k_full or g_idx is None or has_equal_groups(call, g_idx, (*leading, 16 * tiles), scales):
        return layouts.from_marlin(qweight, scales, zeros, perm, bits=num_bits)
    scales, zeros = (None if x is None else by_column(x, g_idx) for x in (scales, zeros))
    q = layouts.from_marlin(qweight, scales, zeros, perm, bits=num_bits)
    return dequantize(q, q.scale.dtype)


def has_equal_groups(call: str, g_idx: Any, shape: tuple[int, ...], scales: Any) -> bool:
    """Check `g_idx`, `[..., K]`. Returns whether its groups all have one size that the GEMM takes.

    Those of a K-shard of act-order weights do not: it has some columns of every group.
    """
    check_part(call, "g_idx", g_idx, shape, INDICES)
    xp, groups = namespace(g_idx), check_matrices(call, "scales", scales)[-2]
    if ((g_idx < 0) | (g_idx >= groups)).any():
        raise ValueError(f"{call}: g_idx must be from 0 to {groups - 1}, for these scales")
    size, rest = divmod(shape[-1], groups)
    if rest or size % LEAST_GROUP:
        return groups == 1
    return bool((xp.sort(g_idx) == xp.arange(shape[-1]) // size).all())


def by_column(x: Array, g_idx: Array) -> Array:
    """Scales or zero points with a row for each group, as ones with a row for each column."""
    return transposed(take_columns(transposed(x), g_idx))


def unswizzled(call: str, name: str, x: Any, shape: tuple[int, ...]) -> Array:
    """The E4M3 scales of this shape, from swizzled bytes or words in an array of any shape."""
    *leading, rows, columns = shape
    padded = *leading, round_up(rows, 128), round_up(columns, 4)
    if checks.array(call, name, x, (*FP8, INT32)).nbytes != math.prod(padded):
        raise ValueError(
            f"{call}: {name} has {x.nbytes} bytes, but scales of {list(shape)} are swizzled "
            f"into {list(padded)}"
        )
    return layouts.from_swizzled(as_bytes(bits(x).ravel()).reshape(padded), rows, columns)
