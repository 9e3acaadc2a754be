"""Random inputs, in NumPy, and the limits that results on them must meet."""

from dataclasses import dataclass, replace

import formulas
import numpy as np
from drawing import normal
from support import ROUNDOFF, assert_rows_close, relative_error

import cumoe
from cumoe import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4,
    INT8_GROUP,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)
from cumoe.base.dtypes import BF16, FP16, FP32, INT8, INT32, UINT8, DType

PRESETS = [FP8_TENSOR, FP8_ROW, FP8_GROUP, FP8_BLOCK]
STORAGES = [BF16, FP16, FP8_BLOCK]


@dataclass(frozen=True)
class Row:
    """A pair of formats, and what else the weights have.

    Attributes:
        zero: Zero points: "whole" or "fractional".
        scales: The type that float scales are stored in.
        outer: An outer scale for each row.
        negative: Half of the scales are negative.
        static: The experts have static activation scales.
        ragged: K is a multiple of 64 but not of 128, as 2880 is.
    """

    weights: Format
    activations: Format | DType
    zero: str | None = None
    act_order: bool = False
    scales: DType = FP32
    outer: bool = False
    negative: bool = False
    static: bool = False
    ragged: bool = False

    @property
    def act_format(self):
        return self.activations if isinstance(self.activations, Format) else None


E5M2_TENSOR = Format("e5m2", (None, None))
UE8M0_GROUP, UE8M0_BLOCK = (replace(f, scale="e8m0") for f in (FP8_GROUP, FP8_BLOCK))
INT4_32, INT4_64, INT4_ROW = (Format("int4", (1, columns)) for columns in (32, 64, None))
INT8_32, INT8_64 = (Format("int8", (1, columns)) for columns in (32, 64))

FORMAT_ROWS = {
    "fp8tensor_x_fp8tensor_static": Row(FP8_TENSOR, FP8_TENSOR, static=True),
    "fp8tensor_x_fp8tensor_dynamic": Row(FP8_TENSOR, FP8_TENSOR, ragged=True),
    "fp8row_x_fp8row": Row(FP8_ROW, FP8_ROW, scales=BF16, negative=True),
    "fp8block_x_fp8group": Row(FP8_BLOCK, FP8_GROUP, negative=True, ragged=True),
    "fp8block_x_fp8row": Row(FP8_BLOCK, FP8_ROW),
    "fp8row_x_fp8group": Row(FP8_ROW, FP8_GROUP),
    "ue8m0block_x_ue8m0group": Row(UE8M0_BLOCK, UE8M0_GROUP),
    "fp8block_x_bf16": Row(FP8_BLOCK, BF16, ragged=True),
    "fp8block_x_fp16": Row(FP8_BLOCK, FP16),
    "fp8row_x_fp16": Row(FP8_ROW, FP16),
    "mxfp8_x_mxfp8": Row(MXFP8, MXFP8),
    "mxfp8_x_bf16": Row(MXFP8, BF16, ragged=True),
    "e5m2_x_fp8tensor": Row(E5M2_TENSOR, FP8_TENSOR),
    "fp8tensor_x_e5m2": Row(FP8_TENSOR, E5M2_TENSOR),
    "e5m2_x_e5m2": Row(E5M2_TENSOR, E5M2_TENSOR),
    "int8row_x_int8row": Row(INT8_ROW, INT8_ROW, negative=True, ragged=True),
    "int8g128_x_int8row": Row(INT8_GROUP, INT8_ROW),
    "int8row_x_bf16": Row(INT8_ROW, BF16, scales=BF16),
    "int8row_zero_x_bf16": Row(INT8_ROW, BF16, "whole", scales=BF16),
    "int8g32_x_fp16": Row(INT8_32, FP16, scales=FP16),
    "int8g64_zero_order_x_fp16": Row(INT8_64, FP16, "whole", act_order=True, scales=FP16),
    "int4g128_x_bf16": Row(INT4, BF16, scales=BF16, negative=True, ragged=True),
    "int4g32_zero_x_fp16": Row(INT4_32, FP16, "whole", scales=FP16, negative=True),
    "int4g64_zero_order_x_bf16": Row(INT4_64, BF16, "whole", act_order=True, ragged=True),
    "int4row_x_fp16": Row(INT4_ROW, FP16, scales=FP16, ragged=True),
    "int4g128_x_fp8tensor_static": Row(INT4, FP8_TENSOR, scales=BF16, static=True),
    "int4g128_x_fp8group": Row(INT4, FP8_GROUP, scales=BF16, negative=True),
    "int4row_x_fp8row": Row(INT4_ROW, FP8_ROW, scales=FP16, negative=True),
    "int4row_x_fp8group": Row(INT4_ROW, FP8_GROUP, scales=FP16),
    "int4g128_zero_order_x_fp8row": Row(INT4, FP8_ROW, "whole", act_order=True, negative=True),
    "int4g32_x_fp8group": Row(INT4_32, FP8_GROUP, scales=FP16, ragged=True),
    "int4row_zero_x_int8row": Row(INT4_ROW, INT8_ROW, "whole", scales=FP16),
    "int4row_fraction_x_int8row": Row(INT4_ROW, INT8_ROW, "fractional", scales=FP16),
    "int4g128_zero_outer_x_int8row": Row(INT4, INT8_ROW, "whole", scales=FP16, outer=True),
    "mxfp4_x_bf16": Row(MXFP4, BF16, ragged=True),
    "mxfp4_x_fp16": Row(MXFP4, FP16),
    "mxfp4_x_fp8row": Row(MXFP4, FP8_ROW, ragged=True),
    "mxfp4_x_fp8group": Row(MXFP4, FP8_GROUP, ragged=True),
    "nvfp4_x_bf16": Row(NVFP4, BF16, negative=True, ragged=True),
    "nvfp4_x_fp16": Row(NVFP4, FP16),
    "nvfp4_x_nvfp4_static": Row(NVFP4, NVFP4, static=True),
    "nvfp4_x_nvfp4_dynamic": Row(NVFP4, NVFP4, ragged=True),
}
"""The pairs of docs/formats.md, named weights first. A new format needs a line here."""

ACTIVATIONS = {
    "swiglu": cumoe.SWIGLU,
    "clamped": cumoe.Activation("swiglu", alpha=1.702, beta=1, limit=0.75),
    "step": cumoe.Activation("swiglu_step", limit=0.75),
    "geglu": cumoe.GEGLU,
    "geglu by tanh": cumoe.GEGLU_TANH,
    "soft caps": cumoe.Activation("swiglu_softcap", gate_limit=1.5, limit=0.75),
    "soft cap on the gate": cumoe.Activation("swiglu_softcap", gate_limit=1.5),
    "relu2": cumoe.RELU2,
    "identity": cumoe.IDENTITY,
}


def per_expert_activation(count):
    alpha, beta, limit = np.linspace([0.5, -1, 0.5], [3, 1, 2], count, dtype=FP32).T
    return cumoe.Activation("swiglu", alpha=alpha, beta=beta, limit=limit)


def matrix(rng, shape, storage=BF16, size=1.0):
    """Normal values of about `size`, as an array of a dtype or a `QArray` of a format.

    Each block of a `QArray` gets a factor of its own, so that reading the wrong scale shows.
    """
    x = normal(rng, shape) * np.float32(size)
    if not isinstance(storage, cumoe.Format):
        return x.astype(storage)
    q = cumoe.quantize(x, storage)
    if storage.scale == "e8m0":
        return replace(q, scale=(q.scale + rng.integers(-1, 2, q.scale.shape)).astype(UINT8))
    if storage.scale == "e4m3":  # whose largest is in use, so they can only shrink
        outer = q.outer_scale * 2 ** rng.uniform(0, 1, q.outer_scale.shape)
        scale = (q.scale - rng.integers(0, 9, q.scale.shape)).clip(1)
        return replace(q, scale=scale.astype(UINT8), outer_scale=outer.astype(FP32))
    return replace(q, scale=(q.scale * 2 ** rng.uniform(-1, 1, q.scale.shape)).astype(FP32))


def weights(rng, shape, row, size=1.0):
    """A `matrix` with all that the weights of a `Row` have, different for each expert."""
    format = row.weights
    q = matrix(rng, shape, format, size)
    scale, parts = q.scale, {}
    if format.element in ("int4", "int8"):  # Use the whole range, which `quantize` does not.
        parts["data"], scale = rng.integers(0, 256, q.data.shape, UINT8), scale / 2
    if row.zero is not None:
        low, high, dtype = (0, 16, UINT8) if format.bits == 4 else (-128, 128, INT8)
        parts["zero"] = rng.integers(low, high, scale.shape).astype(dtype)
    if row.zero == "fractional":
        parts["zero"] = (parts["zero"] + rng.integers(0, 4, scale.shape) / 4).astype(FP32)
    if row.act_order:
        groups = np.broadcast_to(np.arange(shape[-1]) // format.block[1], q.shape[:-2] + shape[-1:])
        parts["group_index"] = rng.permuted(groups, axis=-1).astype(INT32, order="C")
    if row.outer:
        parts["outer_scale"] = (size * 2 ** rng.uniform(-6, -4, (*shape[:-1], 1))).astype(FP16)
        scale = scale / parts["outer_scale"]
    if row.negative:
        flipped = scale | 0x80 if format.scale == "e4m3" else -scale
        scale = np.where(rng.random(scale.shape) < 0.5, flipped, scale)
    return replace(q, scale=scale.astype(row.scales if scale.dtype == FP32 else UINT8), **parts)


def tokens(rng, count, hidden, storage=BF16, act_format=FP8_GROUP, static=None):
    """An input for experts in `storage`. Its size varies with the token and along each row."""
    sizes = 2 ** rng.uniform(-1, 1, (count, -(-hidden // 128))).repeat(128, 1)[:, :hidden]
    x = rng.standard_normal((count, hidden)) * sizes
    if isinstance(storage, cumoe.Format) and count:
        # Keep clear of the middle of two codes, where float32 and float64 round differently.
        x = 0.6 * x + 0.4 * formulas.round_trip(x, act_format, static)
    return x.astype(activation_type(storage))


def activation_type(storage):
    return BF16 if isinstance(storage, cumoe.Format) else storage


def experts(rng, storage=BF16, count=4, inner=128, hidden=256, gated=True, biases=False, **options):
    gate, up = (matrix(rng, (count, inner, hidden), storage, hidden**-0.5) for _ in range(2))
    down = matrix(rng, (count, hidden, inner), storage, inner**-0.5)
    if isinstance(storage, cumoe.Format):
        options.setdefault("act_format", cumoe.FP8_GROUP)
    if biases:
        options["gate_bias"] = matrix(rng, (count, inner), FP32, 0.5) if gated else None
        options["up_bias"] = matrix(rng, (count, inner), BF16, 0.5)
        options["down_bias"] = matrix(rng, (count, hidden), FP32, 0.5)
    return cumoe.Experts(gate if gated else None, up, down, **options)


def problem(rng, storage, count=37, k=2, /, **options):
    """The arguments of `moe` for `count` tokens. The options are those of `experts`."""
    local = experts(rng, storage, **options)
    x = tokens(rng, count, local.up.shape[2], storage)
    return x, local, *routing(rng, count, len(local), k)


def routing(rng, count, num_experts, k):
    """Distinct ids and positive weights for `count` tokens."""
    ids = np.argsort(rng.random((count, num_experts)))[:, :k].astype(INT32)
    return ids, rng.uniform(0.25, 1, (count, k)).astype(FP32)


def assert_layer_close(got, want, experts, device):
    """Hold a layer's output to the formulas, on the same quantized operands.

    NumPy rounds once, to the result's type. A GPU also rounds the hidden activations and each
    expert's output to 16 bits. With FP8 activations, a value near the middle of two codes may round
    the other way and move by up to an eighth: that is rare overall, but may dominate one row.
    """
    if experts.act_format is not None:
        assert_rows_close(got, want, 0.08)
        assert len(want) < 32 or relative_error(got, want) < 0.02
    elif device == "cpu":
        assert_rows_close(got, want, ROUNDOFF[got.dtype] + 1e-5)
    else:
        assert_rows_close(got, want, ROUNDOFF[got.dtype] + 2 * ROUNDOFF[experts.up.dtype])


def assert_nearly_same_codes(got, want, share):
    """At most `share` of the E4M3 codes differ, each by one step. +0 equals -0."""
    got, want = (np.where(c < 128, c.astype(int), 128 - c.astype(int)) for c in (got, want))
    assert np.abs(got - want).max() <= 1
    assert (got != want).mean() <= share


def groups(counts, gap=0):
    """Groups with `gap` dead rows before each and at the end, and a mask of the live rows."""
    counts = np.array(counts, INT32)
    starts = (np.cumsum(counts + gap) - counts).astype(INT32)
    live = np.zeros(starts[-1] + counts[-1] + gap, bool)
    for start, count in zip(starts, counts, strict=True):
        live[start : start + count] = True
    return cumoe.Groups(starts, counts), live
