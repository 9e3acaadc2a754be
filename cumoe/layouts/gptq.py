"""GPTQ: codes packed along K, as checkpoints hold them and as `gptq_shuffle` leaves them."""

from typing import Any

import numpy as np

from .. import checks
from ..formats import FP32, UINT8, ceil_div
from ..interop.dlpack import Array, namespace
from ..packing import contiguous
from ..qarray import QArray
from ..verbs.boundary import verb
from .fields import WORDS, fields, interleaved_fields, transposed
from .integers import (
    check_bits,
    check_columns,
    check_group_size,
    check_matrices,
    check_part,
    data_of_codes,
    data_of_stream,
    integer_array,
    words_for,
)


@verb
def from_gptq(
    qweight: Array,
    qzeros: Array | None,
    scales: Array,
    g_idx: Array | None = None,
    *,
    bits: int,
    group_size: int | None,
    version: int = 1,
) -> QArray:
    """GPTQ weights as `[..., N, K]`: INT8 from 8 bits, and INT4 from 2, 3 or 4.

    Args:
        qweight: `int32 [..., K * bits / 32, N]`.
        qzeros: `int32 [..., groups, N * bits / 32]`, or None for symmetric codes.
        scales: `[..., groups, N]`.
        g_idx: `[..., K]`, each column's group.
        bits: 2, 3, 4 or 8.
        group_size: The columns that share a scale; -1 or None for a whole row.
        version: 1 stores each zero point less one, and 2 ("gptq_v2") as it is.
    """
    call = "from_gptq"
    bits = check_bits(call, bits)
    columns, group_size, zero = _read(call, qweight, qzeros, scales, bits, group_size, version)
    g_idx = check_columns(call, "g_idx", g_idx, (*qweight.shape[:-2], columns))
    data = data_of_stream(transposed(qweight), bits, columns)
    return integer_array(data, transposed(scales), zero, bits, group_size, group_index=g_idx)


@verb
def from_shuffled_gptq(
    qweight: Array,
    qzeros: Array | None,
    scales: Array,
    q_perm: Array | None = None,
    *,
    bits: int,
    group_size: int | None,
    version: int = 1,
) -> QArray:
    """`from_gptq` for a `qweight` that has been through `gptq_shuffle(qweight, q_perm, bits)`.

    `q_perm`, `[..., K]`, is the `argsort` of `g_idx`. It becomes the result's `order`.
    """
    call = "from_shuffled_gptq"
    bits = check_bits(call, bits)
    columns, group_size, zero = _read(call, qweight, qzeros, scales, bits, group_size, version)
    q_perm = check_columns(call, "q_perm", q_perm, (*qweight.shape[:-2], columns))
    data = data_of_codes(_unshuffled(transposed(qweight), bits), bits)
    return integer_array(data, transposed(scales), zero, bits, group_size, order=q_perm)


def _read(
    call: str, qweight: Any, qzeros: Any, scales: Any, bits: int, group_size: Any, version: Any
) -> tuple[int, int, Array | None]:
    """Check the tensors. Returns K, the size of a group, and the zero points `[..., N, groups]`."""
    *leading, words, rows = check_matrices(call, "qweight", qweight, WORDS)
    columns, rest = divmod(32 * words, bits)
    if rest:
        raise ValueError(f"{call}: qweight has {words} rows, but 3-bit codes fill words in threes")
    version = checks.integer(call, "version", version, 1, 2)
    group_size = check_group_size(call, group_size, columns)
    groups = ceil_div(columns, group_size)
    check_part(call, "scales", scales, (*leading, groups, rows))
    if qzeros is None:
        return columns, group_size, None
    check_part(call, "qzeros", qzeros, (*leading, groups, words_for(rows, bits)), WORDS)
    stored = transposed(fields(qzeros, bits, rows)).astype(FP32)
    return columns, group_size, stored + 1 if version == 1 else stored


def _unshuffled(words: Array, bits: int) -> Array:
    if bits == 8:
        return fields(words, bits)
    if bits != 3:
        return interleaved_fields(words, bits)
    # Three words hold ten codes each, interleaved. The top bits of their halves make two more.
    words = contiguous(words).view(np.uint32)
    codes = namespace(words).zeros((*words.shape[:-1], words.shape[-1] // 3 * 32), UINT8)
    for place in range(3):
        word = words[..., place::3]
        for i in range(10):
            codes[..., 10 * place + i :: 32] = (word >> (16 * (i % 2) + 3 * (i // 2))) & 7
        for half in range(2):
            codes[..., 30 + half :: 32] |= ((word >> (16 * half + 15)) & 1).astype(UINT8) << place
    return codes
