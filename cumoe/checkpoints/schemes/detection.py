"""Which quantization method a checkpoint has, by its configs alone."""

from collections.abc import Iterable

from ..config import Config
from ..storage.documents import read_object
from ..storage.folder import Folder
from .compressed import CompressedTensors
from .floats import Fp8, GptOssMxfp4, MistralFp8, Mxfp8
from .integers import AutoRound, Awq, Gptq, W4afp8
from .method import Method
from .modelopt import Inkling2, ModelOpt
from .quark import Quark

# By `quant_method`.
METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        AutoRound,
        Awq,
        CompressedTensors,
        Fp8,
        Gptq,
        ModelOpt,
        GptOssMxfp4,
        Mxfp8,
        Quark,
        W4afp8,
    )
}
OTHER_SPELLINGS = {
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "intel/auto-round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "modelopt_mxfp8": "modelopt",
}

TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
MODELOPT_CONFIG = "hf_quant_config.json"
MODELOPT_SCALES = ("weight_scale", "weight_scale_inv", "proj_scale", "scale_2", "scale2")


def find_method(files: Folder, config: Config, names: Iterable[str] | None = None) -> Method | None:
    """How a checkpoint is quantized, or None if it is not.

    Args:
        files: The checkpoint's, among which ModelOpt may have left a config of its own.
        config: The whole config.json, or Mistral's params.json.
        names: Those of tensors. Looking for a file may need the network, which a cached
            unquantized model must not, so that is skipped if none of these is a scale.
    """
    holders = config, *(config.section(key, {}) for key in TEXT_CONFIGS)
    sections = (
        holder.section(key)
        for key in ("quantization_config", "quantization")
        for holder in holders
        if key in holder
    )
    stated = next(sections, None)
    has_scales = names is not None and any(name.endswith(MODELOPT_SCALES) for name in names)
    may_be_beside = lacks_its_table(stated) if stated else names is None or has_scales
    if may_be_beside and files.find(MODELOPT_CONFIG):
        beside = Config(read_object(files, MODELOPT_CONFIG), f"{files.source}/{MODELOPT_CONFIG}")
        if is_inkling2(config):
            return Inkling2(beside.section("quantization", {}), config)
        quantization = beside.section("quantization")
        if quantization.values.get("quant_algo", "missing") is not None:  # Else only the KV cache.
            return ModelOpt(quantization, config)
    if stated is None:
        return Inkling2(config, config) if has_scales and is_inkling2(config) else None
    return method_of(stated, config)


def lacks_its_table(quantization: Config) -> bool:
    """Whether it is ModelOpt's, and does not say which module has which algorithm."""
    values = quantization.values
    is_modelopts = str(values.get("quant_method", "modelopt")).startswith("modelopt")
    is_mixed = values.get("quant_algo") == "MIXED_PRECISION"
    return is_modelopts and is_mixed and "quantized_layers" not in quantization


def method_of(quantization: Config, model: Config | None = None) -> Method:
    """The method that a `quantization_config` describes, in a `model` with this whole config."""
    model = model or Config({}, quantization.where)
    if "quantization" in quantization:  # ModelOpt's own file, pasted whole.
        quantization = quantization.section("quantization").over(quantization)
    if "qformat_weight" in quantization:
        return MistralFp8(quantization, model)
    name = OTHER_SPELLINGS.get(str(quantization.values.get("quant_method")))
    default = "modelopt" if "quant_algo" in quantization else None
    method = METHODS[name or quantization.choice("quant_method", METHODS, default)]
    return (Inkling2 if method is ModelOpt and is_inkling2(model) else method)(quantization, model)


def is_inkling2(model: Config) -> bool:
    return model.text("model_type", "").startswith("inkling2")
