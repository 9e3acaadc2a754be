"""GPTQ: codes packed along K, as checkpoints hold them and as `gptq_shuffle` leaves them."""

from typing import Any

import numpy as np

from ..base import checks
from ..base.dtypes import FP32, UINT8
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array, namespace
from ..packing import contiguous, take_columns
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


@verb
def to_shuffled_gptq(qweight: Array, q_perm: Array | None = None, *, bits: int) -> Array:
    """What `gptq_shuffle(qweight, q_perm, bits)` leaves in `qweight`, as a new array.

    `qweight` and the result are `[..., K * bits / 32, N]`, and `q_perm` is `[..., K]`.
    """
    call = "to_shuffled_gptq"
    bits = check_bits(call, bits)
    columns = _columns(call, qweight, bits)
    q_perm = check_columns(call, "q_perm", q_perm, (*qweight.shape[:-2], columns))
    codes = fields(transposed(qweight), bits)
    if q_perm is not None:
        if (namespace(codes).sort(q_perm) != namespace(codes).arange(columns)).any():
            raise ValueError(f"{call}: q_perm must name each of the {columns} columns once")
        codes = take_columns(codes, q_perm)
    return contiguous(transposed(_shuffled(codes, bits).view(qweight.dtype)))


def _columns(call: str, qweight: Any, bits: int) -> int:
    """Check `qweight`. Returns K."""
    words = check_matrices(call, "qweight", qweight, WORDS)[-2]
    if 32 * words % bits:
        raise ValueError(f"{call}: qweight has {words} rows, but 3-bit codes fill words in threes")
    return 32 * words // bits


def _read(
    call: str, qweight: Any, qzeros: Any, scales: Any, bits: int, group_size: Any, version: Any
) -> tuple[int, int, Array | None]:
    """Check the tensors. Returns K, the size of a group, and the zero points `[..., N, groups]`."""
    columns = _columns(call, qweight, bits)
    *leading, _, rows = qweight.shape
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


def _shuffled(codes: Array, bits: int) -> Array:
    """The inverse of `_unshuffled`."""
    if bits == 8:
        return contiguous(codes).view(np.uint32)
    per_word, words_in_run = 32 // bits, 3 if bits == 3 else 1
    run = 32 * words_in_run // bits
    words = namespace(codes).zeros((*codes.shape[:-1], codes.shape[-1] * bits // 32), np.uint32)
    for place in range(words_in_run):
        word = words[..., place::words_in_run]
        for i in range(per_word):
            code = codes[..., per_word * place + i :: run].astype(np.uint32)
            word |= code << (16 * (i % 2) + bits * (i // 2))
        for half in range(run - per_word * words_in_run):
            word |= (codes[..., 30 + half :: run] >> place & 1).astype(np.uint32) << 16 * half + 15
    return words
