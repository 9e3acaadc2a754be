"""Undoes what `QArray.packed` did to the scales. Moving to the CPU has undone the rest."""

from dataclasses import replace

import numpy as np

from ...base.dtypes import E8M0, FP32, UINT8, DType
from ...formats import MXFP4, MXFP8, NVFP4
from ...interop.core.dlpack import Array
from ...qarray import QArray


def as_stored(module: str, q: QArray, dtype: DType) -> QArray:
    """The same values, with only the parts that a checkpoint has. Raises if there are none such.

    Args:
        module: What messages call it.
        q: One matrix, on the CPU.
        dtype: The model's. Float scales get it back, if they fit it exactly.
    """
    if q.group_index is not None or q.order is not None:
        raise ValueError(f"{module} has act-order, which compressed-tensors does not store")
    if q.zero is not None and q.zero.dtype != q.format.code.zero_dtype:
        raise ValueError(f"{module} has float zero points, which compressed-tensors does not store")
    if q.format == NVFP4:
        return with_one_outer_scale(module, q)
    if q.format == MXFP4 and q.outer_scale is not None:
        return with_whole_exponents(module, q)
    if q.outer_scale is not None:
        raise ValueError(f"{module} has an outer scale, which only NVFP4 can be stored with")
    if q.format in (MXFP4, MXFP8) or q.format.scale == "e4m3":
        return q

    scale = q.scale.view(E8M0).astype(FP32) if q.format.scale == "e8m0" else q.scale
    return replace(q, scale=narrowed(scale, dtype), format=replace(q.format, scale="float32"))


@np.errstate(over="ignore")
def narrowed(floats: Array, dtype: DType) -> Array:
    """What was widened to float32, in `dtype` again if that is exact."""
    narrow = floats.astype(dtype)
    return narrow if floats.dtype == FP32 and (narrow.astype(FP32) == floats).all() else floats


def with_one_outer_scale(module: str, q: QArray) -> QArray:
    outer = np.unique(np.float32(1) if q.outer_scale is None else q.outer_scale.astype(FP32))
    if len(outer) != 1 or not outer[0] > 0:
        raise ValueError(f"{module} must have one positive outer scale for all its rows")
    return replace(q, outer_scale=outer.reshape(1, 1))


def with_whole_exponents(module: str, q: QArray) -> QArray:
    """Packing moves each row's largest power of two from MXFP4's scales to an outer scale."""
    assert q.outer_scale is not None
    mantissas, exponents = np.frexp(q.outer_scale.astype(FP32))  # 2^n gives 0.5 and n + 1.
    scale = q.scale + (exponents - 1)
    if ((mantissas != 0.5) | (scale < 0) | (scale > 254)).any():
        raise ValueError(f"{module} has an outer scale that does not fit into MXFP4's scales")
    return replace(q, scale=scale.astype(UINT8), outer_scale=None)
