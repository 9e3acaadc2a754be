"""Descriptors for the tensor memory accelerator (TMA)."""

import ctypes
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from .device import ok

_SWIZZLES = {64: "64B", 128: "128B", 512: "NONE"}


class TensorMap(ctypes.Structure):
    """A map of a stack of matrices of bytes, which loads in swizzled boxes.

    What lies past an edge loads as zero. This stands in a kernel's arguments until the launch,
    which puts the driver's own 128 bytes in its place.

    Attributes:
        sizes: The bytes in a row, the rows in a matrix, and the matrices.
        strides: The bytes between rows and between matrices, both multiples of 16.
        box: The bytes in a row of a box, 64, 128 or 512, and its rows. A box is at most 256
            elements wide, so with 512 the elements are 4-byte words.
        fetched: The bytes that L2 fetches at a time, 128 or 256.
    """

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("sizes", ctypes.c_uint64 * 3),
        ("strides", ctypes.c_uint64 * 2),
        ("box", ctypes.c_uint32 * 2),
        ("fetched", ctypes.c_uint64),
        ("padding", ctypes.c_uint8 * 64),
    )


@lru_cache(16384)
def encode(layout: bytes, pointer: int) -> bytes:
    """The driver's form of a `TensorMap`, given as bytes, whose data is at `pointer`."""
    kind, *others = _arguments(layout)
    encoded = driver.cuTensorMapEncodeTiled(kind, 3, pointer, *others)
    return ctypes.string_at(ok(encoded).getPtr(), 128)


@lru_cache(4096)
def _arguments(layout: bytes) -> tuple[Any, ...]:
    """Those of the driver but the rank and the address. They take longer than the encoding."""
    given, types = TensorMap.from_buffer_copy(layout), driver.CUtensorMapDataType
    (width, *sizes), (box_bytes, box_rows) = given.sizes, given.box
    item = 4 if box_bytes == 512 else 1
    return (
        types.CU_TENSOR_MAP_DATA_TYPE_UINT32 if item == 4 else types.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        [driver.cuuint64_t(size) for size in (width // item, *sizes)],
        [driver.cuuint64_t(stride) for stride in given.strides],
        [driver.cuuint32_t(side) for side in (box_bytes // item, box_rows, 1)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[box_bytes]}"),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{given.fetched}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
