"""Integer weights as AWQ, compressed-tensors and W4AFP8 checkpoints hold them."""

from ..base import checks
from ..base.dtypes import INT8, UINT8
from ..base.limits import ceil_div
from ..formats import INT4, scale_shape
from ..interop.core.dlpack import Array
from ..qarray import QArray
from ..verbs.boundary import verb
from .fields import WORDS, as_bytes, fields, interleaved_fields, transposed
from .integers import (
    check_bits,
    check_columns,
    check_group_size,
    check_matrices,
    check_part,
    data_of_codes,
    data_of_stream,
    equal_groups,
    integer_array,
    words_for,
)


@verb
def from_awq(qweight: Array, qzeros: Array | None, scales: Array) -> QArray:
    """AWQ's 4-bit "gemm" weights as INT4, `[..., N, K]`.

    Args:
        qweight: `int32 [..., K, N / 8]`.
        qzeros: `int32 [..., groups, N / 8]`, or None for symmetric codes.
        scales: `[..., groups, N]`.
    """
    call = "from_awq"
    *leading, columns, words = check_matrices(call, "qweight", qweight, WORDS)
    groups = check_matrices(call, "scales", scales)[-2]
    check_part(call, "scales", scales, (*leading, groups, 8 * words))
    group_size = equal_groups(call, "scales", groups, columns)
    _check_even(call, columns)
    zero = None
    if qzeros is not None:
        check_part(call, "qzeros", qzeros, (*leading, groups, words), WORDS)
        zero = transposed(interleaved_fields(qzeros, 4))
    data = data_of_codes(transposed(interleaved_fields(qweight, 4)), 4)
    return integer_array(data, transposed(scales), zero, 4, group_size)


@verb
def from_compressed_tensors(
    packed: Array,
    scale: Array,
    zero_point: Array | None = None,
    g_idx: Array | None = None,
    *,
    bits: int,
    columns: int,
    group_size: int | None,
) -> QArray:
    """compressed-tensors' "pack-quantized" weights as `[..., N, K]`: INT8 from 8 bits, else INT4.

    Args:
        packed: `int32 [..., N, ceil(K * bits / 32)]`.
        scale: `[..., N, groups]`.
        zero_point: `int32 [..., ceil(N * bits / 32), groups]`, or None for symmetric codes.
        g_idx: `[..., K]`, each column's group.
        bits: 2, 3, 4 or 8.
        columns: K, the second entry of `weight_shape`.
        group_size: The columns that share a scale; -1 or None for a whole row.
    """
    call = "from_compressed_tensors"
    bits, columns = check_bits(call, bits), checks.integer(call, "columns", columns, 1)
    if bits != 8:
        _check_even(call, columns)
    group_size = check_group_size(call, group_size, columns)
    *leading, rows, _ = check_matrices(call, "packed", packed, WORDS)
    groups = ceil_div(columns, group_size)
    check_part(call, "packed", packed, (*leading, rows, words_for(columns, bits)), WORDS)
    check_part(call, "scale", scale, (*leading, rows, groups))
    g_idx = check_columns(call, "g_idx", g_idx, (*leading, columns))
    zero = None
    if zero_point is not None:
        check_part(call, "zero_point", zero_point, (*leading, words_for(rows, bits), groups), WORDS)
        zero = transposed(fields(transposed(zero_point), bits, rows))
    data = data_of_stream(packed, bits, columns)
    return integer_array(data, scale, zero, bits, group_size, group_index=g_idx)


@verb
def from_w4afp8(weight: Array, scale: Array) -> QArray:
    """SGLang's W4AFP8 weights as INT4, `[..., N, K]`.

    Args:
        weight: `int8 [..., N, K / 2]`, two's-complement nibbles.
        scale: `[..., N, ceil(K / 128)]`, the checkpoint's `weight_scale_inv`.
    """
    *outer, width = check_matrices("from_w4afp8", "weight", weight, (INT8, UINT8))
    check_part("from_w4afp8", "scale", scale, scale_shape(INT4, (*outer, 2 * width)))
    return QArray(as_bytes(weight) ^ 0x88, scale, INT4)


def _check_even(call: str, columns: int) -> None:
    if columns % 2:
        raise ValueError(f"{call}: K is {columns}, but must be even for two codes to a byte")
