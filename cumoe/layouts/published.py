"""Integer weights as AWQ, compressed-tensors and W4AFP8 checkpoints hold them."""

from ..base.dtypes import INT8, UINT8
from ..base.limits import ceil_div
from ..formats import INT4, scale_shape
from ..interop.core.dlpack import Array
from ..qarray import QArray
from . import checks
from .checks import named_verb
from .fields import WORDS, as_bytes, fields, interleaved_fields
from .integers import data_of_codes, data_of_stream, integer_array, words_for

__all__ = ["from_awq", "from_compressed_tensors", "from_w4afp8"]


@named_verb
def from_awq(qweight: Array, qzeros: Array | None, scales: Array) -> QArray:
    """AWQ's 4-bit "gemm" weights as INT4, `[..., N, K]`.

    Args:
        qweight: `int32 [..., K, N / 8]`.
        qzeros: `int32 [..., groups, N / 8]`, or None for symmetric codes.
        scales: `[..., groups, N]`.
    """
    *leading, columns, words = checks.matrices("qweight", qweight, WORDS)
    group_size = checks.equal_groups("scales", scales, (*leading, 8 * words, columns))
    _check_even(columns)
    zero = None
    if qzeros is not None:
        checks.part("qzeros", qzeros, (*scales.shape[:-1], words), WORDS)
        zero = interleaved_fields(qzeros, 4).mT
    data = data_of_codes(interleaved_fields(qweight, 4).mT, 4)
    return integer_array(data, scales.mT, zero, 4, group_size)


@named_verb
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
    bits, columns = checks.bits(bits), checks.integer("columns", columns, 1)
    if bits != 8:
        _check_even(columns)
    group_size = checks.group_size(group_size, columns)
    *leading, rows, _ = checks.matrices("packed", packed, WORDS)
    groups = ceil_div(columns, group_size)
    checks.part("packed", packed, (*leading, rows, words_for(columns, bits)), WORDS)
    checks.part("scale", scale, (*leading, rows, groups))
    g_idx = checks.column_index("g_idx", g_idx, (*leading, columns))
    zero = None
    if zero_point is not None:
        checks.part("zero_point", zero_point, (*leading, words_for(rows, bits), groups), WORDS)
        zero = fields(zero_point.mT, bits, rows).mT
    data = data_of_stream(packed, bits, columns)
    return integer_array(data, scale, zero, bits, group_size, group_index=g_idx)


@named_verb
def from_w4afp8(weight: Array, scale: Array) -> QArray:
    """SGLang's W4AFP8 weights as INT4, `[..., N, K]`.

    Args:
        weight: `int8 [..., N, K / 2]`, two's-complement nibbles.
        scale: `[..., N, ceil(K / 128)]`, the checkpoint's `weight_scale_inv`.
    """
    *outer, width = checks.matrices("weight", weight, (INT8, UINT8))
    checks.part("scale", scale, scale_shape(INT4, (*outer, 2 * width)))
    return QArray(as_bytes(weight) ^ 0x88, scale, INT4)


def _check_even(columns: int) -> None:
    if columns % 2:
        raise ValueError(f"K is {columns}, but must be even for two codes to a byte")
