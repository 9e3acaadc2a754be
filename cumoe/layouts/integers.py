"""What the layouts of integer weights share: the `QArray` that they end in."""

from ..base.dtypes import FP32
from ..base.limits import ceil_div
from ..formats import Element, Format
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
    data: Array, scale: Array, zero: Array | None, bits: int, group_size: int, **parts: Array
) -> QArray:
    """The `QArray` of `data_of_codes`, with the zero points of the unsigned codes and any `parts`.

    Zero points and act-order that change nothing are left out, since the GEMM is faster without.
    """
    element = "int8" if bits == 8 else "int4"
    format = Format(element, (1, group_size if scale.shape[-1] > 1 else None))
    columns = namespace(data).arange(data.shape[-1] * 8 // format.bits)
    for name, in_order in (("group_index", columns // group_size), ("order", columns)):
        if parts.get(name) is not None and (parts[name] == in_order).all():
            del parts[name]
    if zero is not None:
        shift = (format.code.zero or 0) - 2 ** (bits - 1)
        parts["zero"] = _simplest(contiguous(zero, FP32) + shift, format.code)
    return QArray(contiguous(data), contiguous(scale), format, **parts)


def _simplest(zero: Array, code: Element) -> Array | None:
    """Float zero points as none, or else as integers, if that loses nothing."""
    if (zero == code.zero).all():
        return None
    low, high = (0, 15) if code.bits == 4 else (-128, 127)
    return zero.astype(code.zero_dtype) if (zero.clip(low, high).round() == zero).all() else zero
