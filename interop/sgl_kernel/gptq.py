"""GPTQ's and AWQ's own layouts."""

from typing import Any

from ... import Format, dequantize, layouts, matmul
from ...base.dtypes import HALVES
from ...layouts import checks
from ...layouts.fields import WORDS, interleaved_fields
from ...packing.rows import pack_codes
from ...qarray import Operand, QArray
from ..core.dlpack import Array
from ..dropin.arguments import optional, store
from ..dropin.cache import converted
from ..dropin.calls import scoped, stand_in
from ..dropin.weights import by_column, has_equal_groups

__all__ = ["awq_dequantize", "gptq_gemm", "gptq_shuffle"]


@scoped
def gptq_gemm(
    a: Array,
    b_q_weight: Array,
    b_gptq_qzeros: Array,
    b_gptq_scales: Array,
    b_g_idx: Array | None,
    use_shuffle: bool,
    bit: int,
) -> Array:
    """`a`, `[M, K]`, times GPTQ weights of 2, 3, 4 or 8 bits whose zero points are stored less one.

    `b_g_idx` is each column's group or, with `use_shuffle`, what `gptq_shuffle` was given.
    """
    options = checks.flag("use_shuffle", use_shuffle), checks.bits(bit)
    w = converted(_weights, b_q_weight, b_gptq_qzeros, b_gptq_scales, optional(b_g_idx), *options)
    return matmul(checks.array("a", a, HALVES, M=None, K=w.shape[1]), w)


@stand_in
def gptq_shuffle(q_weight: Array, q_perm: Array | None, bit: int) -> None:
    """In place, sort the columns of GPTQ weights by `q_perm` and interleave each word's codes.

    `q_weight` is `[K * bit / 32, N]`, and `q_perm` is `[K]`.
    """
    store(q_weight, layouts.to_shuffled_gptq(q_weight, optional(q_perm), bits=bit))


@stand_in
def awq_dequantize(qweight: Array, scales: Array, qzeros: Array) -> Array:
    """AWQ's weights as `[K, N]`, in the type of `scales`.

    They are read as they are packed, along N, so unlike `layouts.from_awq` this transposes nothing
    and never waits for the device.
    """
    rows, words = checks.array("qweight", qweight, WORDS, K=None, words=None).shape
    format = Format("int4", (checks.equal_groups("scales", scales, (8 * words, rows)), 1))
    checks.part("qzeros", qzeros, (len(scales), words), WORDS)
    data = pack_codes(interleaved_fields(qweight, 4), 4)
    q = QArray(data, scales, format, zero=interleaved_fields(qzeros, 4))
    return dequantize(q, scales.dtype)


def _weights(
    qweight: Any, qzeros: Any, scales: Any, index: Any, is_shuffled: bool, bits: int
) -> Operand:
    """`[N, K]`. Weights with ragged groups become 16-bit floats."""
    words, rows = checks.array("b_q_weight", qweight, WORDS, words=None, N=None).shape
    columns, groups = 32 * words // bits, checks.matrices("b_gptq_scales", scales)[-2]
    if is_shuffled or index is None or has_equal_groups(index, (columns,), scales):
        read = layouts.from_shuffled_gptq if is_shuffled else layouts.from_gptq
        size = checks.equal_groups("b_gptq_scales", scales, (rows, columns))
        return read(qweight, qzeros, scales, index, bits=bits, group_size=size)
    checks.array("b_gptq_qzeros", qzeros, WORDS, groups=groups, words=None)
    qzeros, scales = by_column(qzeros, index), by_column(scales, index)
    q = layouts.from_gptq(qweight, qzeros, scales, bits=bits, group_size=1)
    return dequantize(q, scales.dtype)
