"""Descriptors for the tensor memory accelerator (TMA)."""

import ctypes
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from ..interop.dlpack import Array
from .device import ok

BOX_BYTES = 128

_TensorMap = ctypes.c_uint8 * 128


def tensor_map(x: Array, box_rows: int) -> Any:
    """A map of `x [B, N, K]` as bytes, whose boxes are `box_rows` by 128 bytes, swizzled.

    Rows must be contiguous and aligned. What lies past an edge loads as zero.
    """
    batch, rows, columns = x.shape
    sizes = columns * x.itemsize, rows, batch
    return _encode(x.data.ptr, sizes, (x.strides[1], x.strides[0]), box_rows)


@lru_cache(4096)
def _encode(pointer: int, sizes: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> Any:
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        pointer,
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(side) for side in (BOX_BYTES, box_rows, 1)],
        [driver.cuuint32_t(1) for _ in sizes],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return _TensorMap.from_buffer_copy(ctypes.string_at(ok(encoded).getPtr(), 128))
