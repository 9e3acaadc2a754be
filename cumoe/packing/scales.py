"""The three ways in which the GEMM applies the scales of weights, and the layout of each."""

import math
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeAlias

from ..base.dtypes import FP32, UINT8
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array
from .rows import aligned, has_aligned_rows

QArray: TypeAlias = Any
"""`cumoe.QArray`, whose module imports this one."""

LEAST_GROUP = 16
"""The columns of one tensor-core instruction."""


class Scaling(IntEnum):
    """How scales change along K. Outer scales are always applied at the end."""

    NONE = 0
    """A row has one scale, which is applied at the end too. It is float32."""

    BLOCK = 1
    """One float32 scale covers 128 rows by 128 columns, or a multiple."""

    TABLE = 2
    """Each row has its own scales and zero points. Those of neighbouring rows lie together."""


def scaling_of(q: QArray) -> Scaling:
    rows, columns = q.format.block
    if q.zero is not None or q.format.scale == "e4m3":
        return Scaling.TABLE
    if columns is None and rows in (1, None) and q.outer_scale is None:
        return Scaling.NONE
    if q.format.bits == 8 and (rows or 0) % 128 == 0 and (columns or 0) % 128 == 0:
        return Scaling.BLOCK
    return Scaling.TABLE


def has_gemm_scales(q: QArray) -> bool:
    """Whether its scales are as their `Scaling` needs them."""
    if q.outer_scale is not None and q.outer_scale.dtype != FP32:
        return False
    if scaling_of(q) != Scaling.TABLE:
        return bool(q.scale.dtype == FP32)
    tables = (x.swapaxes(-1, -2) for x in (q.scale, q.zero) if x is not None)
    return q.format.block == (1, _table_group(q)) and all(map(has_aligned_rows, tables))


def with_gemm_scales(q: QArray, is_lowered: bool = False) -> QArray:
    """The same values, with scales as their `Scaling` needs them.

    `is_lowered` says that `q` was packed before, so any outer scales of MXFP4 are chosen already.
    """
    if scaling_of(q) == Scaling.TABLE:
        q = _refined(q)
        is_mxfp4 = (q.format.element, q.format.scale) == ("e2m1", "e8m0")
        if is_mxfp4 and q.scale.size and not is_lowered:
            q = _lowered(q)
    outer = None if q.outer_scale is None else q.outer_scale.astype(FP32, copy=False)
    if scaling_of(q) == Scaling.TABLE:
        zero = None if q.zero is None else _column_major(q.zero)
        return replace(q, scale=_column_major(q.scale), zero=zero, outer_scale=outer)
    if q.format.scale == "e8m0":
        q = replace(q, scale=_powers(q.scale), format=replace(q.format, scale="float32"))
    return replace(q, scale=q.scale.astype(FP32, copy=False), outer_scale=outer)


def _table_group(q: QArray) -> int | None:
    """The columns that share a scale in a table: a divisor of 128 or a multiple, if that can be."""
    columns: int | None = q.format.block[1]
    if columns is not None and columns % 128 and columns % LEAST_GROUP == 0:
        return math.gcd(columns, 128)
    return columns


def _refined(q: QArray) -> QArray:
    """With blocks of one row and `_table_group` columns."""
    (rows, columns), (features, width), group = q.format.block, q.shape[-2:], _table_group(q)
    if (rows, columns) == (1, group):
        return q

    def repeat(x: Array) -> Array:
        x = x.repeat(rows or features, -2)[..., :features, :]
        if columns is None or group is None:
            return x
        return x.repeat(columns // group, -1)[..., : ceil_div(width, group)]

    zero = None if q.zero is None else repeat(q.zero)
    return replace(q, scale=repeat(q.scale), zero=zero, format=replace(q.format, block=(1, group)))


def _lowered(q: QArray) -> QArray:
    """With each row's largest power of two in the outer scale, so that FP8 can hold the others."""
    tops = q.scale.max(-1, keepdims=True).clip(1, None)
    scale = (q.scale.astype("int16") - tops + 127).clip(0, None).astype(UINT8)
    outer = _powers(tops)
    if q.outer_scale is not None:
        outer = outer * q.outer_scale.astype(FP32, copy=False)
    return replace(q, scale=scale, outer_scale=outer)


def _powers(exponents: Array) -> Array:
    """E8M0 scales in float32. The largest is NaN, which needs a bit in the mantissa."""
    bits = exponents.astype("uint32")
    return (bits << 23 | bits // 255 << 22).view(FP32)


def _column_major(x: Array) -> Array:
    turned = x.swapaxes(-1, -2)
    return x if has_aligned_rows(turned) else aligned(turned).swapaxes(-1, -2)
