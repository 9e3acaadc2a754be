"""The methods whose codes are floats: FP8, ModelOpt's FP8 and NVFP4, and GPT-OSS's MXFP4."""

from dataclasses import replace

from ...formats import FP8_TENSOR, NVFP4, Format
from ..config import Config
from .readers import Number, Plain, read_mxfp4_blocks
from .scheme import Method, Scheme

STATIC_FP8 = Scheme(Plain(FP8_TENSOR), FP8_TENSOR, Number("input_scale"))


def block_fp8(block: tuple[int, int], act_scale: str = "float32") -> Scheme:
    # Despite its name, this scale multiplies.
    weights = Plain(Format("e4m3", block), scale="weight_scale_inv")
    return Scheme(weights, Format("e4m3", (1, block[1]), act_scale))


def fp8(config: Config) -> Method:
    if "weight_block_size" in config:
        rounded = config.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        scheme = block_fp8(config.block("weight_block_size"), "e8m0" if rounded else "float32")
    elif config.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static":
        scheme = STATIC_FP8
    else:
        scheme = replace(STATIC_FP8, input_scales=None)
    return lambda module: scheme


def modelopt_fp8(config: Config) -> Method:
    return lambda module: STATIC_FP8


def modelopt_nvfp4(config: Config) -> Method:
    format = replace(NVFP4, block=(1, config.integer("group_size", 16)))
    weights = Plain(format, outer_scale=Number("weight_scale_2"))
    return lambda module: Scheme(weights, format, Number("input_scale"))


def mxfp4(config: Config) -> Method:
    return lambda module: Scheme(read_mxfp4_blocks)
