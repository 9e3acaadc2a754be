"""GPTQ: codes packed along K, as checkpoints hold them and as `gptq_shuffle` leaves them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.dtypes import FP32, UINT8
from ..base.limits import ceil_div
from ..interop.core.dlpack import Array, namespace
from ..packing.rows import contiguous, take_columns
from ..qarray import QArray
from . import checks
from .checks import named_verb
from .fields import WORDS, fields
from .integers import data_of_codes, data_of_stream, integer_array, words_for

__all__ = ["from_gptq", "from_shuffled_gptq", "to_shuffled_gptq"]


@named_verb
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
    bits = checks.bits(bits)
    columns, group_size, zero = _read(qweight, qzeros, scales, bits, group_size, version)
    g_idx = checks.column_index("g_idx", g_idx, (*qweight.shape[:-2], columns))
    data = data_of_stream(qweight.mT, bits, columns)
    return integer_array(data, scales.mT, zero, bits, group_size, group_index=g_idx)


@named_verb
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
    bits = checks.bits(bits)
    columns, group_size, zero = _read(qweight, qzeros, scales, bits, group_size, version)
    q_perm = checks.column_index("q_perm", q_perm, (*qweight.shape[:-2], columns))
    data = data_of_codes(_unshuffled(qweight.mT, bits), bits)
    return integer_array(data, scales.mT, zero, bits, group_size, order=q_perm)


@named_verb
def to_shuffled_gptq(qweight: Array, q_perm: Array | None = None, *, bits: int) -> Array:
    """What `gptq_shuffle(qweight, q_perm, bits)` leaves in `qweight`, as a new array.

    `qweight` and the result are `[..., K * bits / 32, N]`, and `q_perm` is `[..., K]`.
    """
    bits = checks.bits(bits)
    columns = _columns(qweight, bits)
    q_perm = checks.column_index("q_perm", q_perm, (*qweight.shape[:-2], columns))
    codes = fields(qweight.mT, bits)
    if q_perm is not None:
        if (namespace(codes).sort(q_perm) != namespace(codes).arange(columns)).any():
            raise ValueError(f"q_perm must name each of the {columns} columns once")
        codes = take_columns(codes, q_perm)
    return contiguous(_shuffled(codes, bits).view(qweight.dtype).mT)


def _columns(qweight: Any, bits: int) -> int:
    """Check `qweight`. Returns K."""
    words = checks.matrices("qweight", qweight, WORDS)[-2]
    if 32 * words % bits:
        raise ValueError(f"qweight has {words} rows, but 3-bit codes fill words in threes")
    return 32 * words // bits


def _read(
    qweight: Any, qzeros: Any, scales: Any, bits: int, group_size: Any, version: Any
) -> tuple[int, int, Array | None]:
    """Check the tensors. Returns K, the size of a group, and the zero points `[..., N, groups]`."""
    columns = _columns(qweight, bits)
    *leading, _, rows = qweight.shape
    version = checks.integer("version", version, 1, 2)
    group_size = checks.group_size(group_size, columns)
    groups = ceil_div(columns, group_size)
    checks.part("scales", scales, (*leading, groups, rows))
    if qzeros is None:
        return columns, group_size, None
    checks.part("qzeros", qzeros, (*leading, groups, words_for(rows, bits)), WORDS)
    stored = fields(qzeros, bits, rows).mT.astype(FP32)
    return columns, group_size, stored + 1 if version == 1 else stored


def _pieces(bits: int) -> Iterator[tuple[Any, Any, int, int, int]]:
    """Where `gptq_shuffle` puts the codes: some columns, their words, and which of their bits.

    Those are a mask, its shift within a code, and its shift within a word.
    """
    per_word, words = 32 // bits, 3 if bits == 3 else 1
    for word in range(words):
        own = np.s_[..., word::words]
        for i in range(per_word):  # All but bytes alternate between the halves of a word.
            shift = 8 * i if bits == 8 else 16 * (i % 2) + bits * (i // 2)
            yield np.s_[..., per_word * word + i :: 32 * words // bits], own, 2**bits - 1, 0, shift
        if bits == 3:  # Three words hold 30 codes, and the top bits of their halves two more.
            yield np.s_[..., 30::32], own, 1, word, 15
            yield np.s_[..., 31::32], own, 1, word, 31


def _unshuffled(words: Array, bits: int) -> Array:
    words = contiguous(words).view(np.uint32)
    codes = namespace(words).zeros((*words.shape[:-1], words.shape[-1] * 32 // bits), UINT8)
    for columns, own, mask, in_code, in_word in _pieces(bits):
        codes[columns] |= (words[own] >> in_word & mask).astype(UINT8) << in_code
    return codes


def _shuffled(codes: Array, bits: int) -> Array:
    words = namespace(codes).zeros((*codes.shape[:-1], codes.shape[-1] * bits // 32), np.uint32)
    for columns, own, mask, in_code, in_word in _pieces(bits):
        words[own] |= (codes[columns] >> in_code & mask).astype(np.uint32) << in_word
    return words
