"""Quantized tensors as each scheme's writer lays them out, with the values that they stand for.

Codes, scales and zero points are drawn at random, and packed here a bit at a time. Nothing comes
from cumoe. A `draw` takes a generator, a module's name and its [N, K], and returns the module's
tensors by suffix and its weights in float64, which keep an input's size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
from drawing import rounded_normal

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class Writer:
    config: dict
    draw: Callable

    def but(self, **keys):
        return Writer(self.config | keys, self.draw)


@dataclass(frozen=True)
class ByRole:
    """A `draw` with one layout for the routed experts, and one for all other modules."""

    routed: Callable
    other: Callable

    def __call__(self, rng, module, shape):
        return (self.routed if "experts" in module.split(".") else self.other)(rng, module, shape)


def respelled(draw, **suffixes):
    """The same tensors under other suffixes. Those that become None are left out."""

    def renamed(rng, module, shape):
        tensors, values = draw(rng, module, shape)
        tensors = {suffixes.get(suffix, suffix): x for suffix, x in tensors.items()}
        return {suffix: x for suffix, x in tensors.items() if suffix}, values

    return renamed


def words(items, bits, axis):
    """Unsigned items as one stream of bits along `axis`, in int32 words."""
    items = np.moveaxis(items, axis, -1).astype(np.uint8)
    stream = np.stack([items >> bit & 1 for bit in range(bits)], -1).reshape(len(items), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    packed = np.ascontiguousarray(np.packbits(stream, -1, "little")).view(np.int32)
    return np.ascontiguousarray(np.moveaxis(packed, -1, axis))


def nibbles(codes):
    return (codes[:, 0::2] % 16 + 16 * (codes[:, 1::2] % 16)).astype(np.uint8)


def blocks(shape, block):
    return tuple(-(-size // (side or size)) for size, side in zip(shape, block, strict=True))


def spread(scale, shape, block):
    rows, columns = (side or size for size, side in zip(shape, block, strict=True))
    return scale.astype(np.float64).repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def scales(rng, shape, block, code_size):
    """Exact in every float type."""
    drawn = rng.uniform(0.5, 1.5, blocks(shape, block)) / (code_size * shape[1] ** 0.5)
    return drawn.astype(BF16).astype(np.float16).astype(BF16).astype(np.float32)


def exponents(rng, shape, code_size, block=(1, 32)):
    middle = 127 - round(np.log2(code_size * shape[1] ** 0.5))
    drawn = rng.integers(middle - 1, middle + 1, blocks(shape, block)).astype(np.uint8)
    return drawn, spread(2.0 ** (drawn - 127.0), shape, block)


def calibrated(module, largest_code):
    """An input scale that clips nothing. Every expert has the same one."""
    amax = 33 if module.endswith(("down_proj", "w2", "output_linear")) else 5.5
    return np.array(amax / largest_code, np.float32)


# The layouts.


def eight_bits(rng, module, shape, *, block, dtype=E4M3, suffix="weight_scale", **extras):
    largest, size = (448, 64) if dtype is E4M3 else (7, 4) if extras.get("narrow") else (127, 32)
    codes = rounded_normal(rng, shape, size, dtype, largest)
    scale = scales(rng, shape, block, size)
    tensors = {"weight": codes, suffix: scale.reshape(extras.get("scale_shape", scale.shape))}
    values = codes.astype(np.float64)
    if extras.get("zero"):
        tensors["weight_zero_point"] = rng.integers(-3, 4, scale.shape, np.int8)
        values -= spread(tensors["weight_zero_point"], shape, block)
    if extras.get("static"):
        tensors["input_scale"] = calibrated(module, largest)
    if extras.get("input_zero"):
        tensors["input_zero_point"] = np.array([3], np.int8)
    return tensors, values * spread(scale, shape, block)


def mxfp8(rng, module, shape):
    codes = rounded_normal(rng, shape, 64, E4M3, 448)
    stored, scale = exponents(rng, shape, 64)
    return {"weight": codes, "weight_scale": stored}, codes.astype(np.float64) * scale


def mxfp4(rng, module, shape, *, gpt_oss=False):
    codes = rng.integers(0, 16, shape)
    stored, scale = exponents(rng, shape, 3)
    tensors = {"weight_packed": nibbles(codes), "weight_scale": stored}
    if gpt_oss:
        tensors = {"blocks": nibbles(codes).reshape(shape[0], -1, 16), "scales": stored}
    return tensors, E2M1_VALUES[codes] * scale


def deepseek_fp4(rng, module, shape):
    tensors, values = mxfp4(rng, module, shape)
    codes, scale = tensors["weight_packed"].view(np.int8), tensors["weight_scale"].view(E8M0)
    return {"weight": codes, "scale": scale}, values


def deepseek_fp8(rng, module, shape, *, side=128):
    codes = rounded_normal(rng, shape, 64, E4M3, 448)
    stored, scale = exponents(rng, shape, 64, (side, side))
    return {"weight": codes, "scale": stored.view(E8M0)}, codes.astype(np.float64) * scale


def modelopt_blocks(rng, module, shape):
    tensors, values = eight_bits(rng, module, shape, block=(128, 128))
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, values


def minimax_nvfp4(rng, module, shape):
    tensors, values = nvfp4(rng, module, shape, modelopt=False)
    if not module.endswith(("down_proj", "w2")):
        tensors["input_global_scale"] = np.ones(1, np.float32)
    return tensors, values


def nvfp4(rng, module, shape, *, modelopt):
    codes = rng.integers(0, 16, shape)
    scale = rng.uniform(100, 300, blocks(shape, (1, 16))).astype(E4M3)
    outer, inputs = scales(rng, shape, (None, None), 600), calibrated(module, 2688)
    if modelopt:
        tensors = {"weight": nibbles(codes), "weight_scale_2": outer.reshape(())}
        tensors["input_scale"] = inputs
    else:
        tensors = {"weight_packed": nibbles(codes), "weight_global_scale": 1 / outer.reshape(1)}
        tensors["input_global_scale"] = 1 / inputs.reshape(1)
    values = E2M1_VALUES[codes] * spread(scale, shape, (1, 16)) * outer.item()
    return tensors | {"weight_scale": scale}, values


def integers(rng, shape, bits, group, symmetric, act_order):
    """Unsigned codes [N, K], zero points and scales [N, groups], each column's group, and W."""
    middle, block = 2 ** (bits - 1), (1, group if group > 0 else None)
    codes = rng.integers(0, 2 * middle, shape)
    scale = scales(rng, shape, block, middle * (0.6 if symmetric else 0.8))
    zero = np.full(scale.shape, middle)
    if not symmetric:
        zero = rng.integers(0, 2 * middle, scale.shape)
    index = np.arange(shape[1], dtype=np.int32) // (block[1] or shape[1])
    if act_order:
        index = rng.permutation(index)
    return codes, zero, scale, index, (codes - zero[:, index]) * scale[:, index].astype(np.float64)


def less_one(zero, bits):
    """Version 1's zero points, as GPTQModel 7 stores them: a 0 borrows from the next field."""
    if bits == 3:
        return words((zero - 1) % 8, bits, 1)
    return words(zero, bits, 1) - words(np.ones((1, 32 // bits)), bits, 1)


def as_they_are(zero, bits):
    return words(zero, bits, 1)


def gptq(rng, module, shape, *, bits=4, group=128, sym=True, desc_act=False, store=less_one):
    codes, zero, scale, index, values = integers(rng, shape, bits, group, sym, desc_act)
    return {
        "qweight": words(codes.T, bits, 0),
        "qzeros": store(zero.T, bits),
        "scales": scale.T.astype(np.float16, order="C"),
        "g_idx": index,
    }, values


def awq(rng, module, shape, *, group):
    codes, zero, scale, _, values = integers(rng, shape, 4, group, False, False)
    columns = np.arange(shape[0]).reshape(-1, 8)[:, AWQ_COLUMNS].ravel()
    return {
        "qweight": words(codes[columns].T, 4, 1),
        "qzeros": words(zero[columns].T, 4, 1),
        "scales": scale.T.astype(BF16, order="C"),
    }, values


def pack_quantized(rng, module, shape, *, bits=4, group=128, symmetric=True, act_order=False):
    codes, zero, scale, index, values = integers(rng, shape, bits, group, symmetric, act_order)
    tensors = {
        "weight_packed": words(codes, bits, 1),
        "weight_scale": scale.astype(BF16),
        "weight_shape": np.array(shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = words(zero, bits, 0)
    if act_order:
        tensors["weight_g_idx"] = index
    return tensors, values


def w4afp8(rng, module, shape):
    codes, scale = rng.integers(-8, 8, shape), scales(rng, shape, (1, 128), 5)
    own = module.rpartition(".")[2]
    alias = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.get(own, own)
    return {
        "weight": nibbles(codes).view(np.int8),
        "weight_scale_inv": scale,
        f"../{alias}.input_scale": calibrated(module, 448).reshape(1),
    }, codes * spread(scale, shape, (1, 128))


# The configs.


def gptq_writer(bits=4, group=128, sym=True, desc_act=False, v2=False):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    config |= {"desc_act": desc_act} | ({"checkpoint_format": "gptq_v2"} if v2 else {})
    keywords = {"bits": bits, "group": group, "sym": sym, "desc_act": desc_act}
    return Writer(config, partial(gptq, **keywords, store=as_they_are if v2 else less_one))


def arguments(kind, bits, strategy, **keys):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | keys


def compressed(format, weights, inputs, draw):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": format}
    return Writer(config | {"config_groups": {"group_0": group}}, draw)


def packed_writer(bits=4, group=128, symmetric=True, act_order=False, inputs=None):
    weights = arguments("int", bits, "group" if group > 0 else "channel", group_size=group)
    weights |= {"symmetric": symmetric, "actorder": "group" if act_order else "weight"}
    keywords = {"bits": bits, "group": group, "symmetric": symmetric, "act_order": act_order}
    return compressed("pack-quantized", weights, inputs, partial(pack_quantized, **keywords))


by_tensor = partial(eight_bits, block=(None, None), scale_shape=())
by_row = partial(eight_bits, block=(1, None))
FP8_TOKENS = arguments("float", 8, "token", dynamic=True)
INT8_TOKENS = arguments("int", 8, "token", dynamic=True)

FP8 = Writer(
    {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    partial(eight_bits, block=(128, 128), suffix="weight_scale_inv"),
)
FP8_DYNAMIC = Writer({"quant_method": "fp8", "activation_scheme": "dynamic"}, by_tensor)
FP8_STATIC = Writer(
    {"quant_method": "fp8", "activation_scheme": "static"}, partial(by_tensor, static=True)
)
GPTQ = gptq_writer()
AWQ = Writer({"quant_method": "awq", "bits": 4, "group_size": 64}, partial(awq, group=64))
MODELOPT_FP8 = Writer({"quant_method": "modelopt", "quant_algo": "FP8"}, FP8_STATIC.draw)
MODELOPT_NVFP4 = Writer({"quant_algo": "NVFP4", "group_size": 16}, partial(nvfp4, modelopt=True))
MXFP4 = Writer({"quant_method": "mxfp4"}, partial(mxfp4, gpt_oss=True))
W4AFP8 = Writer({"quant_method": "w4afp8"}, ByRole(w4afp8, FP8.draw))

COMPRESSED_FP8 = compressed(
    "float-quantized",
    arguments("float", 8, "block", block_structure=[128, 128]),
    arguments("float", 8, "group", group_size=128, dynamic=True),
    partial(eight_bits, block=(128, 128)),
)
COMPRESSED_FP8_ROWS = compressed(
    "float-quantized", arguments("float", 8, "channel"), FP8_TOKENS, by_row
)
COMPRESSED_NVFP4 = compressed(
    "nvfp4-pack-quantized",
    arguments("float", 4, "tensor_group", group_size=16),
    arguments("float", 4, "tensor_group", group_size=16, dynamic="local"),
    partial(nvfp4, modelopt=False),
)
COMPRESSED_MXFP4 = compressed(
    "mxfp4-pack-quantized", arguments("float", 4, "group", group_size=32), None, mxfp4
)

unpacked_mxfp4 = respelled(mxfp4, weight_packed="weight")
minimax_mxfp8 = respelled(mxfp8, weight_scale="weight_scale_inv")
weights_only_nvfp4 = respelled(MODELOPT_NVFP4.draw, input_scale=None)


def deepseek_v4(side=128, routed=deepseek_fp4, **keys):
    config = FP8.config | {"fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [side, side]}
    return Writer(config | keys, ByRole(routed, partial(deepseek_fp8, side=side)))


def modelopt(algorithm, draw, **keys):
    return Writer({"quant_method": "modelopt", "quant_algo": algorithm} | keys, draw)


def mistral(draw, **keys):
    names = dict.fromkeys(["weight_scale", "weight_scale_inv"], "qscale_weight")
    draw = respelled(draw, input_scale="qscale_act", **names)
    return Writer({"qformat_weight": "fp8_e4m3"} | keys, draw)


def quark(weight, inputs, draw):
    settings = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    config = {"quant_method": "quark", "export": {"weight_format": "real_quantized"}}
    return Writer(config | {"global_quant_config": settings}, draw)


def auto_round(packing, draw, bits=4, group=128, sym=True):
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config |= {"bits": bits, "group_size": group, "sym": sym}
    return Writer(config, respelled(draw, g_idx=None))


MINIMAX_MXFP8 = Writer({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, minimax_mxfp8)
MINIMAX_NVFP4 = Writer(
    MINIMAX_MXFP8.config
    | {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16},
    ByRole(minimax_nvfp4, minimax_mxfp8),
)
MISTRAL_BLOCKS = mistral(
    FP8.draw, qscheme_weight="BLOCK", qscheme_act="BLOCK", block_size_out=128, block_size_in=128
)
QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
QUARK = quark(QUARK_MXFP4, QUARK_MXFP4 | {"is_dynamic": True}, unpacked_mxfp4)
AUTO_ROUND = auto_round("auto_round:auto_gptq", gptq)
