"""Number formats in plain torch. They share no code with cumoe, whose outputs they judge."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# The code that a block's largest value maps to. GPTQ spreads a symmetric block over all 16 codes.
LARGEST = {"e4m3": 448.0, "int8": 127.0, "int4": 7.5, "e2m1": 6.0}


class Format(NamedTuple):
    element: str
    block: tuple[int | None, int | None]  # None spans the axis
    scale: torch.dtype  # as checkpoints store it; FP8 scales come with an outer scale

    @property
    def bits(self) -> int:
        return 4 if self.element in ("int4", "e2m1") else 8

    @property
    def passes(self) -> int:
        """How often a quantizer must read its input: a scale for all of it takes a pass."""
        return 2 if self.block == (None, None) or self.scale == FP8 else 1

    def block_shape(self, n: int, k: int) -> tuple[int, int]:
        return self.block[0] or n, self.block[1] or k


FORMATS = {
    "fp8_tensor": Format("e4m3", (None, None), torch.float32),
    "fp8_row": Format("e4m3", (1, None), torch.float32),
    "fp8_group": Format("e4m3", (1, 128), torch.float32),
    "fp8_block": Format("e4m3", (128, 128), torch.float32),
    "int8_row": Format("int8", (1, None), torch.bfloat16),
    "int8_group": Format("int8", (1, 128), torch.bfloat16),
    "int4": Format("int4", (1, 128), torch.bfloat16),
    "int4_32": Format("int4", (1, 32), torch.bfloat16),
    "mxfp8": Format("e4m3", (1, 32), E8M0),
    "mxfp4": Format("e2m1", (1, 32), E8M0),
    "nvfp4": Format("e2m1", (1, 16), FP8),
}


class Quantized(NamedTuple):
    """An [N, K] matrix of `(code - zero) * scale * outer_scale`, or a stack of them."""

    data: Tensor  # FP8, int8, or uint8 with two codes a byte, the low nibble first
    scale: Tensor | None = None  # one for each block
    outer_scale: Tensor | None = None  # [1, 1]
    zero: Tensor | None = None  # uint8, like `scale`; 8 for an INT4 matrix that has none
    group_index: Tensor | None = None  # [K]: each column's block, under act-order


@cache
def _e2m1_values(device: torch.device) -> Tensor:
    """By code. Kept, since each copy to the GPU waits for it."""
    return torch.tensor(E2M1 + tuple(-v for v in E2M1), device=device)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def quantize(x: Tensor, name: str, zeros: bool = False) -> Quantized:
    """A float32 matrix rounded to a format. `zeros` makes INT4 asymmetric."""
    format = FORMATS[name]
    rows, columns = format.block_shape(*x.shape)
    blocks = x.view(len(x) // rows, rows, -1, columns)
    low, high = blocks.amin((1, 3), keepdim=True), blocks.amax((1, 3), keepdim=True)
    peak = (high - low) / 2 if zeros else high.maximum(-low)
    scale, outer = _scales(peak, format)
    step = scale.float() if outer is None else scale.float() * outer
    zero = (-low / step).round().clamp(0, 15) if zeros else None
    codes = _encode(blocks / step, format.element, 8 if zero is None else zero).view(x.shape)
    return Quantized(
        pack_nibbles(codes) if format.bits == 4 else codes,
        scale[:, 0, :, 0].contiguous(),
        outer,
        None if zero is None else zero[:, 0, :, 0].to(torch.uint8),
    )


def _scales(peak: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    exact = peak / LARGEST[format.element]
    if format.scale == E8M0:  # as the OCP standard has it, so the largest values may clip
        top_exponent = 2 if format.element == "e2m1" else 8
        return (peak.log2().floor() - top_exponent).exp2().to(E8M0), None
    if format.scale == FP8:
        outer = exact.max().view(1, 1) / LARGEST["e4m3"]
        return (exact / outer).to(FP8), outer
    if format.block == (1, None):  # Humming holds row scales in BF16, so they must fit it
        exact = exact.bfloat16()
    return exact.to(format.scale), None


def _encode(x: Tensor, element: str, zero: Tensor | int) -> Tensor:
    """The nearest codes. `x` is overwritten, since a model's matrix is half a gigabyte."""
    if element == "e4m3":
        return x.clamp_(-448, 448).to(FP8)
    if element == "int8":
        return x.round_().clamp_(-127, 127).to(torch.int8)
    if element == "int4":
        return x.round_().add_(zero).clamp_(0, 15).to(torch.uint8)
    sign, levels = (x < 0).to(torch.uint8) << 3, _e2m1_values(x.device)[:8]
    magnitude = torch.bucketize(x.abs_(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return magnitude.to(torch.uint8) | sign


def shuffle_columns(q: Quantized) -> Quantized:
    """A 4-bit matrix with its columns in a random order, as act-order leaves them."""
    assert q.scale is not None
    codes = unpack_nibbles(q.data)
    source = torch.randperm(codes.shape[1], device=codes.device)
    group_index = source // (codes.shape[1] // q.scale.shape[1])
    return q._replace(data=pack_nibbles(codes[:, source]), group_index=group_index.int())


def dequantize(q: Quantized, name: str | None) -> Tensor:
    """One matrix in float32. Codes and 8-bit scales may be given as bytes."""
    if name is None or q.scale is None:
        return q.data.float()
    format = FORMATS[name]
    values = _decode(q.data, format.element)
    scale = (q.scale.view(format.scale) if q.scale.dtype == torch.uint8 else q.scale).float()
    if q.outer_scale is not None:
        scale = scale * q.outer_scale
    zero = torch.full_like(scale, 8 * (format.element == "int4")) if q.zero is None else q.zero
    if q.group_index is not None:
        return values.sub_(zero[:, q.group_index]).mul_(scale[:, q.group_index])
    rows, columns = format.block_shape(*values.shape)
    blocks = values.view(len(values) // rows, rows, -1, columns)
    return blocks.sub_(zero[:, None, :, None]).mul_(scale[:, None, :, None]).view(values.shape)


def _decode(data: Tensor, element: str) -> Tensor:
    if element in ("e4m3", "int8"):
        return data.view(FP8 if element == "e4m3" else torch.int8).float()
    codes = unpack_nibbles(data)
    if element == "int4":
        return codes.float()
    return _e2m1_values(data.device)[codes.int()]
