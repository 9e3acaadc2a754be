"""What the layouts of integer weights share: the `QArray` that they end in."""

from ..base.dtypes import FP32, INT8, UINT8
from ..base.limits import ceil_div
from ..formats import ELEMENTS, Format
from ..interop.core.dlpack import Array, namespace
from ..packing.rows import contiguous, pack_codes
from ..qarray import QArray
from .fields import as_bytes, fields


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def data_of_codes(codes: Array, bits: int) -> Array:
    """The `QArray.data` of unsigned codes, one to a byte. Their middle becomes the default zero."""
    if bits == 8:
        return contiguous(codes) ^ 0x80
    return pack_codes(codes if bits == 4 else codes + (8 - 2 ** (bits - 1)), 4)


def data_of_stream(words: Array, bits: int, columns: int) -> Array:
    """`data_of_codes` for rows that are bit streams. With 4 bits they are that data already."""
    if bits == 4:
        return as_bytes(words)[..., : columns // 2]
    return data_of_codes(fields(words, bits, columns), bits)


def integer_array(
    data: Array,
    scale: Array,
    zero: Array | None,
    bits: int,
    group_size: int,
    *,
    outer_scale: Array | None = None,
    group_index: Array | None = None,
    order: Array | None = None,
) -> QArray:
    """The `QArray` of `data_of_codes`, with the zero points of the unsigned codes.

    Zero points and act-order that change nothing are left out, since the GEMM is faster without.
    """
    element = "int8" if bits == 8 else "int4"
    format = Format(element, (1, group_size if scale.shape[-1] > 1 else None))
    columns = namespace(data).arange(data.shape[-1] * 8 // format.bits)
    if group_index is not None and (group_index == columns // group_size).all():
        group_index = None
    if order is not None and (order == columns).all():
        order = None
    if zero is not None:
        zero = _simplest(
            contiguous(zero, FP32) + ((ELEMENTS[element].zero or 0) - 2 ** (bits - 1)), element
        )
    return QArray(
        contiguous(data),
        contiguous(scale),
        format,
        zero=zero,
        outer_scale=outer_scale,
        group_index=group_index,
        order=order,
    )


def _simplest(zero: Array, element: str) -> Array | None:
    """Float zero points as none, or else as integers, if that loses nothing."""
    if (zero == ELEMENTS[element].zero).all():
        return None
    low, high, dtype = (0, 15, UINT8) if element == "int4" else (-128, 127, INT8)
    return zero.astype(dtype) if (zero.clip(low, high).round() == zero).all() else zero
