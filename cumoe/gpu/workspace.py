"""The buffers between the kernels of a layer."""

from typing import Any

from ..base.dtypes import INT32, UINT8, DType
from ..formats import Format, data_shape
from ..interop.core.dlpack import Array
from ..packing.rows import padded
from ..qarray import empty_quantized
from ..runtime.builder import buffer


def integers(*shape: int) -> Array:
    """An `int32` buffer."""
    return buffer(shape, INT32)


def rows_buffer(shape: tuple[int, ...], storage: Format | DType) -> Any:
    """A matrix whose rows the GEMM can load, of a float type or in a format."""
    if not isinstance(storage, Format):
        return padded(shape, storage, buffer)
    codes = padded(data_shape(storage, shape), UINT8, buffer)
    return empty_quantized(shape, storage, buffer, codes)
