"""Descriptors for the tensor memory accelerator (TMA)."""

import ctypes
from functools import lru_cache, partial
from typing import Any

from cuda.bindings import driver

from .device import ok
from .recorder import note_map

_SWIZZLES = {
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    512: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
}

_PROMOTIONS = {
    128: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}

TensorMap = ctypes.c_uint8 * 128


def tensor_map(
    pointer: int,
    sizes: tuple[int, int, int],
    strides: tuple[int, int],
    box: tuple[int, int],
    fetched: int = 256,
) -> Any:
    """A map of a stack of matrices of bytes, which loads in swizzled boxes.

    What lies past an edge loads as zero.

    Args:
        sizes: The bytes in a row, the rows in a matrix, and the matrices.
        strides: The bytes between rows and between matrices, both multiples of 16.
        box: The bytes in a row of a box, 64, 128 or 512, and its rows. A box is at most 256
            elements wide, so with 512 the elements are 4-byte words.
        fetched: The bytes that L2 fetches at a time, 128 or 256.
    """
    encode = partial(_encode, sizes, strides, box, fetched)
    note_map(encoded := encode(pointer), pointer, encode)
    return encoded


@lru_cache(4096)
def _encode(
    sizes: tuple[int, int, int],
    strides: tuple[int, int],
    box: tuple[int, int],
    fetched: int,
    pointer: int,
) -> Any:
    types, item = driver.CUtensorMapDataType, 4 if box[0] == 512 else 1
    encoded = driver.cuTensorMapEncodeTiled(
        types.CU_TENSOR_MAP_DATA_TYPE_UINT32 if item == 4 else types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        pointer,
        [driver.cuuint64_t(size) for size in (sizes[0] // item, *sizes[1:])],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(side) for side in (box[0] // item, box[1], 1)],
        [driver.cuuint32_t(1) for _ in sizes],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[box[0]],
        _PROMOTIONS[fetched],
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return TensorMap.from_buffer_copy(ctypes.string_at(ok(encoded).getPtr(), 128))
