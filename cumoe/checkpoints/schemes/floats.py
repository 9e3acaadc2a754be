"""The methods whose codes are floats: FP8 and MXFP8, and the 4-bit experts that come with them."""

from dataclasses import replace

from ...formats import FP8_TENSOR, MXFP4, MXFP8, NVFP4, Format
from ..config import Config
from .method import Uniform
from .readers import Blocks, InputScale, Number, Plain
from .scheme import Scheme

STATIC_FP8 = Scheme(Plain(FP8_TENSOR), FP8_TENSOR, InputScale("input_scale"))
DYNAMIC_FP8 = replace(STATIC_FP8, input_scale=None)
DYNAMIC_MXFP8 = Scheme(Plain(MXFP8), MXFP8)


def block_fp8(block: tuple[int, int], powers_of_two: bool = False) -> Scheme:
    """Scales of 32 columns stay in a byte each, as in MXFP8. Those of larger blocks are few."""
    scale = "e8m0" if powers_of_two else "float32"
    format = Format("e4m3", block, scale if block[1] == 32 else "float32")
    # Despite its name, this scale multiplies.
    return Scheme(Plain(format, scale="weight_scale_inv"), Format("e4m3", (1, block[1]), scale))


def modelopt_nvfp4(config: Config) -> Scheme:
    format = replace(NVFP4, block=(1, config.integer("group_size", 16)))
    weights = Plain(format, outer_scale=Number("weight_scale_2"))
    return Scheme(weights, format, InputScale("input_scale"))


def compressed_nvfp4(format: Format) -> Plain:
    return Plain(format, "weight_packed", outer_scale=Number("weight_global_scale", divides=True))


def has_nvfp4_experts(config: Config) -> bool:
    return bool(config.choice("moe_quant_algo", ["NVFP4", "nvfp4"], ""))


class Fp8(Uniform):
    """FP8 by tensor or by block. DeepSeek-V4, MiMo and Ling give the routed experts 4 bits."""

    name = "fp8"

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        if "weight_block_size" in config:
            rounded = config.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
            self.other = block_fp8(config.block("weight_block_size"), rounded)
        elif config.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static":
            self.other = STATIC_FP8
        else:
            self.other = DYNAMIC_FP8

        # Conversions of these checkpoints leave some layers as they were, the prediction layers
        # above all, so each scheme gives way to the one that it replaced.
        self.routed = self.other
        if self.has_fp4_experts():
            self.routed = replace(self.other, read=Plain(MXFP4), otherwise=self.routed)
        if has_nvfp4_experts(config):
            self.routed = replace(modelopt_nvfp4(config), otherwise=self.routed)

    def has_fp4_experts(self) -> bool:
        for holder in (self.config, self.model, self.model.section("text_config", {})):
            for key in ("expert_dtype", "store_dtype", "routed_experts_quant_method"):
                if key in holder:
                    return holder.choice(key, ["fp8", "fp4", "mxfp4"]) != "fp8"
        return self.model.text("model_type", "").startswith("deepseek_v4")


class MistralFp8(Uniform):
    """The `quantization` of Mistral's params.json."""

    name = "fp8"

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        config.choice("qformat_weight", ["fp8_e4m3"])
        if config.choice("qscheme_weight", ["TENSOR", "BLOCK"], "TENSOR") == "BLOCK":
            config.choice("qscheme_act", ["BLOCK"], "BLOCK")
            block = config.integer("block_size_out"), config.integer("block_size_in")
            scheme = block_fp8(block, config.flag("use_ue8m0_for_qscales", False))
        elif config.choice("qscheme_act", ["TENSOR", "NO_SCALES"], "TENSOR") == "TENSOR":
            scheme = STATIC_FP8
        else:
            scheme = DYNAMIC_FP8
        self.routed = self.other = scheme


class Mxfp8(Uniform):
    """MiniMax's MXFP8, whose routed experts may be NVFP4 in compressed-tensors' layout."""

    name = "mxfp8"

    def __init__(self, config: Config, model: Config) -> None:
        super().__init__(config, model)
        block = config.block("weight_block_size") if "weight_block_size" in config else (1, 32)
        weights = Plain(replace(MXFP8, block=block), scale="weight_scale_inv")
        self.routed = self.other = Scheme(weights, MXFP8)
        if has_nvfp4_experts(config):
            config.choice("moe_quant_format", ["nvfp4-pack-quantized"])
            format = replace(NVFP4, block=(1, config.integer("group_size", 16)))
            # No static scale: that of the first GEMM's input is a placeholder of 1.
            self.routed = Scheme(compressed_nvfp4(format), format, otherwise=self.other)


class GptOssMxfp4(Uniform):
    """GPT-OSS's MXFP4, which is for the routed experts alone."""

    name = "mxfp4"
    routed = other = Scheme(Blocks(MXFP4, "blocks", "scales"))

    def excludes(self, module: str, routed: bool) -> bool:
        return not routed or super().excludes(module, routed)
