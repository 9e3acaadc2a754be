"""The `Scheme` of a layer's parameters: the one that `load` finds in the checkpoint's config.

This file knows only where vLLM departs from the checkpoint, in names and in layouts.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...checkpoints.config import Config
from ...checkpoints.schemes import Scheme, method_of
from ...checkpoints.schemes.readers import Plain
from ...checkpoints.schemes.scheme import Parts, Reader
from ...checkpoints.schemes.words import GptqWords, PackQuantized
from ...formats import Format
from ...qarray import QArray

UNQUANTIZED = "UnquantizedFusedMoEMethod"

# vLLM's methods whose parameters we can read, and the kind of codes that each holds. A subclass
# may mean anything, so names must match exactly.
METHODS = {
    "AutoAWQMoEMethod": "integers",
    "AutoGPTQMoEMethod": "integers",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "MXFP4",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "NVFP4",
    "CompressedTensorsW4A8Fp8MoEMethod": "integers",
    "CompressedTensorsW4A8Int8MoEMethod": "integers",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "MXFP4",
    "CompressedTensorsW8A8Fp8MoEMethod": "FP8",
    "CompressedTensorsW8A8Int8MoEMethod": "integers",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "FP8",
    "CompressedTensorsWNA16MoEMethod": "integers",
    "Fp8MoEMethod": "FP8",
    "GptOssMxfp4MoEMethod": "MXFP4",
    "ModelOptFp8MoEMethod": "FP8",
    "ModelOptMxFp8FusedMoE": "FP8",
    "ModelOptNvFp4FusedMoE": "NVFP4",
    "MoeWNA16Method": "integers",
    "Mxfp4MoEMethod": "MXFP4",
    "PackedMxfp4MoEMethod": "MXFP4",
    "QuarkOCP_MX_MoEMethod": "MXFP4",
    "QuarkW8A8Fp8MoEMethod": "FP8",
    "QuarkW8A8Mxfp8MoEMethod": "FP8",
}


def config_of(model: Any) -> Config:
    """The checkpoint's config, as a vLLM `ModelConfig` has read it and overridden it."""
    return Config(model.hf_config.to_dict(), f"{model.model}: config.json")


def scheme_of(method: Any, layer: Any, model: Any) -> Scheme | None:
    """None for unquantized experts.

    Args:
        method: The stock method that vLLM chose for `layer`.
        layer: A `RoutedExperts`.
        model: vLLM's `ModelConfig`.
    """
    name = type(method).__name__
    if name == UNQUANTIZED:
        return None
    if name not in METHODS:
        raise ValueError(f"it has no scheme like vLLM's {name}")
    scheme = _published(layer, model)
    while _kind(scheme.format) != METHODS[name]:  # Some configs allow a layer one of several.
        if scheme.otherwise is None:
            raise ValueError(f"the checkpoint has {scheme}, which vLLM loads by {name}")
        scheme = scheme.otherwise
    if layer.moe_config.qat_activation_key is not None:
        # The model was trained for dynamic scales, so any static ones are placeholders.
        scheme = replace(scheme, input_scale=None)
    return replace(scheme, read=_reader(name, method, scheme.read))


def _published(layer: Any, model: Any) -> Scheme:
    values = model.model_arch_config.quantization_config or {}
    if values.get("quant_method") == "gpt_oss_mxfp4":  # vLLM's own name
        values = values | {"quant_method": "mxfp4"}
    config = config_of(model)
    method = method_of(Config(values, f"{config.where}: quantization_config"), config)
    names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    scheme, *others = {method(f"{layer.layer_name}.0.{own}", routed=True) for own in names if own}
    if others:
        raise ValueError("its projections have different schemes, and vLLM loads them all in one")
    return scheme


def _kind(format: Format) -> str:
    if format.element == "e2m1":
        return "NVFP4" if format.scale == "e4m3" else "MXFP4"
    return "FP8" if format.element == "e4m3" else "integers"


def _reader(name: str, method: Any, published: Reader) -> Reader:
    """Three of vLLM's loaders change the checkpoint's layout."""
    if name == "Fp8MoEMethod" and method.block_quant:  # It divides blocks that a share would cut.
        return Plain(Format("e4m3", method.moe_block_shape), scale="weight_scale_inv")
    if name == "CompressedTensorsW4A8Fp8MoEMethod":  # It converts SGLang's W4AFP8 to this.
        return PackQuantized(method.num_bits, method.group_size, symmetric=True)
    if name == "MoeWNA16Method":
        has_zeros, config = method.quant_config.has_zp, method.moe
        if has_zeros and (config.use_ep or config.dp_size * config.pcp_size > 1):
            raise ValueError(f"vLLM's {name} shards zero points only by tensor parallelism")
        words = _TransposedWords(published.bits, None, symmetric=not has_zeros)
        if isinstance(published, GptqWords):
            ones = 0x11 if published.bits == 4 else 1
            return replace(words, subtracted=published.subtracted, added=ones)
        return words
    return published


@dataclass(frozen=True)
class _TransposedWords(GptqWords):
    """What vLLM makes of GPTQ and AWQ where Marlin would not fit: GPTQ's bytes, transposed.

    It also halves the groups until they divide a rank's share.

    Attributes:
        added: What it has added to each byte of the zero points, taking all GPTQ for version 1.
    """

    added: int = 0

    def convert(self, parts: Parts) -> QArray:
        qweight, scales = parts["qweight"].view(torch.int32).mT, parts["scales"].mT
        stored = {"qweight": qweight, "scales": scales}
        if not self.symmetric:
            stored["qzeros"] = (parts["qzeros"].mT - self.added).contiguous().view(torch.int32)
        group_size = qweight.shape[1] * 32 // self.bits // scales.shape[1]
        return GptqWords.convert(replace(self, group_size=group_size), stored)
