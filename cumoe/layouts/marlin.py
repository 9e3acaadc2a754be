"""Marlin: weights in tiles of 16 x 64, in the order of `mma.sync` fragments."""

import math

import numpy as np

from ..base.dtypes import BF16, E4M3, FLOATS, FP16, FP32, HALVES, UINT8
from ..formats import NVFP4, Format
from ..interop.core.dlpack import Array, namespace
from ..packing.rows import pack_codes
from ..qarray import QArray
from . import checks
from .checks import named_verb
from .fields import WORDS, as_bytes, fields, interleaved_fields, rearrange
from .integers import data_of_codes, integer_array

__all__ = ["from_marlin", "from_marlin_fp8", "from_marlin_nvfp4"]

# A digit is named for its index and its place value: n8 is n // 8, modulo its radix.
_TILES = {4: "k16, n64 n1 k2 n16 k1 n8 k8", 8: "k16, n64 n1 k2 n16 n8 k1 k8"}
_RADICES = {"n16": 4, "n8": 2, "n1": 8, "k8": 2, "k2": 4, "k1": 2}

_LIFTS = {FP16: 8, BF16: 120}
"""The exponent bias of each type less that of E4M3, which Marlin folds into its scales."""


@named_verb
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
        zeros: `int32 [..., groups, N * bits / 32]`, in Marlin's order; floats like `scales`; or
            None for symmetric codes.
        perm: `[..., K]`, the indices that sorted the columns. It becomes the result's `order`.
        bits: 4 or 8.
    """
    bits = checks.bits(bits, _TILES)
    codes = _codes(qweight, bits)
    *leading, rows, columns = codes.shape
    scale = _scales(scales, codes.shape)
    groups = scale.shape[-1]
    perm = checks.column_index("perm", perm, (*leading, columns))
    if zeros is not None and checks.array("zeros", zeros, (*WORDS, *FLOATS)).dtype in FLOATS:
        zeros = _scales(checks.part("zeros", zeros, scales.shape), codes.shape)
    elif zeros is not None:
        checks.part("zeros", zeros, (*leading, groups, rows * bits // 32), WORDS)
        zeros = _by_group(interleaved_fields(zeros, bits))
    data = data_of_codes(codes, bits)
    return integer_array(data, scale, zeros, bits, columns // groups, order=perm)


@named_verb
def from_marlin_fp8(qweight: Array, scales: Array) -> QArray:
    """Marlin's E4M3 weights as `[..., N, K]`.

    Args:
        qweight: `int32 [..., K / 16, 4 * N]`, with N a multiple of 64.
        scales: `[..., groups, N]`, in Marlin's order: FP16 times 2^8, or BF16 times 2^120.
    """
    codes = _codes(qweight, 8)
    scale = _scales(checks.array("scales", scales, HALVES), codes.shape)
    groups = scale.shape[-1]
    format = Format("e4m3", (1, codes.shape[-1] // groups if groups > 1 else None))
    return QArray(codes, scale.astype(FP32) * 2.0 ** -_LIFTS[scale.dtype], format)


@named_verb
def from_marlin_nvfp4(qweight: Array, scales: Array, global_scale: Array) -> QArray:
    """Marlin's NVFP4 weights as `[..., N, K]`.

    Args:
        qweight: `int32 [..., K / 16, 2 * N]`, with N a multiple of 64.
        scales: Bytes `[..., K / 16, N]`, in Marlin's order: bits 14 to 7 of 128 times each scale
            in FP16.
        global_scale: One number for each matrix: FP16 times 2^7, or BF16 times 2^119.
    """
    codes = _codes(qweight, 4)
    *leading, rows, columns = codes.shape
    checks.part("scales", scales, (*leading, columns // 16, rows), (UINT8, E4M3))
    if checks.array("global_scale", global_scale, HALVES).size != math.prod(leading):
        raise ValueError(
            f"global_scale is {list(global_scale.shape)}, but must have one number for "
            f"each of the {math.prod(leading)} matrices"
        )
    pattern = "group, n64 n1 n32 n8 n16", "n64 n32 n16 n8 n1, group"
    stored = rearrange(as_bytes(scales), *pattern, n1=8, n32=2, n16=2, n8=2)
    values = (np.arange(248, dtype=np.uint16) << 7).view(FP16) / 128  # the rest are not finite
    as_e4m3 = np.pad(values.astype(E4M3).view(UINT8), (0, 8), constant_values=0x7F)
    scale = namespace(stored).asarray(as_e4m3)[stored]
    outer = global_scale.astype(FP32) * 2.0 ** (1 - _LIFTS[global_scale.dtype])
    return QArray(pack_codes(codes, 4), scale, NVFP4, outer_scale=outer.reshape(*leading, 1, 1))


def _codes(qweight: Array, bits: int) -> Array:
    """`[..., N, K]`, one to a byte."""
    if checks.matrices("qweight", qweight, WORDS)[-1] % (32 * bits):
        raise ValueError(
            f"qweight is {list(qweight.shape)}, but must be [..., K / 16, N * {bits // 2}] "
            "with N a multiple of 64"
        )
    target = "n64 n16 n8 n1, k16 k8 k2 k1"
    return rearrange(fields(qweight, bits), _TILES[bits], target, **_RADICES)


def _scales(scales: Array, shape: tuple[int, ...]) -> Array:
    """`[..., N, groups]`, for weights of this shape."""
    is_grouped = checks.equal_groups("scales", scales, shape) < shape[-1]
    return _by_group(scales) if is_grouped else by_channel(scales)


def _by_group(x: Array) -> Array:
    return rearrange(x, "group, n64 n1 n8", "n64 n8 n1, group", n8=8, n1=8)


def by_channel(x: Array) -> Array:
    """`[..., N, rows]`, from the order that Marlin gives one row of scales, or a bias."""
    return rearrange(x, "group, n32 n2 n8 n1", "n32 n8 n2 n1, group", n8=4, n2=4, n1=2)
