"""The methods whose codes are floats: FP8, and GPT-OSS's MXFP4."""

from dataclasses import replace

from ...formats import FP8_TENSOR, Format
from ..config import Config
from .readers import InputScale, Plain, read_mxfp4_blocks
from .scheme import Method, Scheme

STATIC_FP8 = Scheme(Plain(FP8_TENSOR), FP8_TENSOR, InputScale("input_scale"))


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
        scheme = replace(STATIC_FP8, input_scale=None)
    return lambda module: scheme


def mxfp4(config: Config) -> Method:
    return lambda module: Scheme(read_mxfp4_blocks)
