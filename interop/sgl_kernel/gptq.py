"""The GEMM on GPTQ's own layouts."""

from ... import layouts
from ...base import checks
from ...base.dtypes import HALVES
from ...layouts.fields import WORDS
from ...layouts.integers import check_bits, check_matrices, equal_groups
from ...qarray import Operand
from ...verbs import dequantize, matmul
from ..core.dlpack import Array
from ..dropin.arguments import optional, verb_within
from ..dropin.cache import converted
from ..dropin.weights import by_column, has_equal_groups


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
    call = "gptq_gemm"
    w = converted(
        call,
        _weights,
        qweight=b_q_weight,
        qzeros=b_gptq_qzeros,
        scales=b_gptq_scales,
        index=optional(b_g_idx),
        is_shuffled=checks.flag(call, "use_shuffle", use_shuffle),
        bits=check_bits(call, bit),
    )
    checks.array(call, "a", a, HALVES, M=None, K=w.shape[1])
    return matmul(a, w)


def gptq_shuffle(q_weight: Array, q_perm: Array | None, bit: int) -> None:
    """In place, sort the columns of GPTQ weights by `q_perm` and interleave each word's codes.

    `q_weight` is `[K * bit / 32, N]`, and `q_perm` is `[K]`.
    """
    _shuffle(q_weight, optional(q_perm), bit)


@verb_within("gptq_shuffle")
def _shuffle(q_weight: Array, q_perm: Array | None, bit: int) -> None:
    q_weight[...] = layouts.to_shuffled_gptq(q_weight, q_perm, bits=bit)


def _weights(
    call: str,
    qweight: Array,
    qzeros: Array,
    scales: Array,
    index: Array | None,
    is_shuffled: bool,
    bits: int,
) -> Operand:
    """`[N, K]`. Weights with ragged groups become 16-bit floats."""
    words = len(checks.array(call, "b_q_weight", qweight, WORDS, words=None, N=None))
    columns, groups = 32 * words // bits, check_matrices(call, "b_gptq_scales", scales)[-2]
    if is_shuffled or index is None or has_equal_groups(call, index, (columns,), scales):
        read = layouts.from_shuffled_gptq if is_shuffled else layouts.from_gptq
        size = equal_groups(call, "b_gptq_scales", groups, columns)
        return read(qweight, qzeros, scales, index, bits=bits, group_size=size).packed()
    checks.array(call, "b_gptq_qzeros", qzeros, WORDS, groups=groups, words=None)
    qzeros, scales = by_column(qzeros, index), by_column(scales, index)
    q = layouts.from_gptq(qweight, qzeros, scales, bits=bits, group_size=1)
    return dequantize(q, scales.dtype)
