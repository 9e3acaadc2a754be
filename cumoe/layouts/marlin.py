"""Marlin: integer weights in tiles of 16 x 64, in the order of `mma.sync` fragments."""

from ..interop.dlpack import Array
from ..qarray import QArray
from ..verbs.boundary import verb
from .fields import WORDS, fields, interleaved_fields, rearrange
from .integers import (
    check_bits,
    check_columns,
    check_matrices,
    check_part,
    data_of_codes,
    equal_groups,
    integer_array,
)

# A digit is named for its index and its place value: n8 is n // 8, modulo its radix.
_TILES = {4: "k16, n64 n1 k2 n16 k1 n8 k8", 8: "k16, n64 n1 k2 n16 n8 k1 k8"}
_RADICES = {"n16": 4, "n8": 2, "n1": 8, "k8": 2, "k2": 4, "k1": 2}


@verb
def from_marlin(
    qweight: Array,
    scales: Array,
    zeros: Array | None = None,
    perm: Array | None = None,
    *,
    bits: int,
) -> QArray:
    """Marlin's INT4 or INT8 weights as `[..., N, K]`.

    Args:
        qweight: `int32 [..., K / 16, N * bits / 2]`, with N a multiple of 64.
        scales: `[..., groups, N]`, in Marlin's order.
        zeros: `int32 [..., groups, N * bits / 32]`, in Marlin's order; None for symmetric codes.
        perm: `[..., K]`, the indices that sorted the columns. It becomes the result's `order`.
        bits: 4 or 8.
    """
    call = "from_marlin"
    bits = check_bits(call, bits, _TILES)
    *leading, tiles, words = check_matrices(call, "qweight", qweight, WORDS)
    if words % (32 * bits):
        raise ValueError(
            f"{call}: qweight is {list(qweight.shape)}, but must be [..., K / 16, N * {bits // 2}] "
            "with N a multiple of 64"
        )
    rows, columns = 2 * words // bits, 16 * tiles
    groups = check_matrices(call, "scales", scales)[-2]
    check_part(call, "scales", scales, (*leading, groups, rows))
    group_size = equal_groups(call, "scales", groups, columns)
    perm = check_columns(call, "perm", perm, (*leading, columns))
    if zeros is not None:
        check_part(call, "zeros", zeros, (*leading, groups, rows * bits // 32), WORDS)
        zeros = _by_group(interleaved_fields(zeros, bits))
    codes = rearrange(
        fields(qweight, bits), _TILES[bits], "n64 n16 n8 n1, k16 k8 k2 k1", **_RADICES
    )
    scale = _by_group(scales) if groups > 1 else _by_channel(scales)
    return integer_array(data_of_codes(codes, bits), scale, zeros, bits, group_size, order=perm)


def _by_group(x: Array) -> Array:
    return rearrange(x, "group, n64 n1 n8", "n64 n8 n1, group", n8=8, n1=8)


def _by_channel(x: Array) -> Array:
    return rearrange(x, "group, n32 n2 n8 n1", "n32 n8 n2 n1, group", n8=4, n2=4, n1=2)
