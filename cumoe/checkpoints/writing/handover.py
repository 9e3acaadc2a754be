"""The config, and what plain transformers needs where it would misread the experts.

transformers 5.27 decodes compressed experts only as it merges their modules into its stacks. It
decodes all of them as the config's first group says, and drops zero points and NVFP4's global
scale. In a family that it does not merge, such as Granite, it makes up random experts.

A checkpoint that it would get wrong therefore carries a loader, which `trust_remote_code=True`
runs. Without that, transformers raises.
"""

import copy
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config import Config
from ..families import Architecture
from ..places import EXPERT, Place
from .encoding import PACKED_INTEGERS, Encoding
from .naming import stacks_of
from .writer import Writer, write_json

LOADER = "modeling_compressed_experts.py"
STACKS = "expert_stacks.json"
LOADER_SOURCE = Path(__file__).parents[2] / "interop/transformers/standalone.py"
LOADER_CLASS = f"{LOADER.removesuffix('.py')}.CompressedExpertsModel"
GENERATORS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")

# transformers takes this key for the name of a file. It is none, so it is quoted in an error.
STOP = {
    "transformers_weights": "transformers alone would misread this checkpoint's experts. Open it "
    "with an Auto class of its auto_map and trust_remote_code=True, or with cumoe"
}

MERGED = """
    afmoe axk1 axk2 beam cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32
    deepseek_v4 dots1 dots3_note ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite
    glm4v_moe glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kimi_k25 kolibri1 kolibri1_1 laguna lfm2_moe
    llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 mistral_large4
    mixtral nemotron_h nemotron_h_omni olmoe param2moe phimoe qwen2_moe qwen3_5_moe qwen3_moe
    qwen3_next qwen3_omni_moe sarvam_mla sarvam_moe solar_open
""".split()  # noqa: SIM905
"""The model types whose experts plain transformers decodes. `make census` tries each."""


def finish(
    writer: Writer, config: dict[str, Any], places: Mapping[int, Place], is_rearranged: bool = False
) -> None:
    """Ends a checkpoint.

    Args:
        config: The model's. Whatever it says of quantization is replaced.
        places: The blocks whose experts may have been written as modules, by their layers.
        is_rearranged: Whether transformers splits or joins a quantized linear layer as it loads it.
            It would do that to the codes alone.
    """
    config = without_quantization(config)
    if writer.modules:
        model = Architecture(Config(config, "config.json"))
        config["quantization_config"] = writer.quantization_config()
        if is_rearranged or needs_loader(model, writer):
            shutil.copyfile(LOADER_SOURCE, writer.folder / LOADER)
            stacks = [stacks_of(place, model.settings(layer)) for layer, place in places.items()]
            recipes = {k: v for own in stacks for k, v in own.items() if has_parts(writer, v)}
            write_json(writer.folder / STACKS, recipes)
            classes = dict.fromkeys(auto_classes(config), LOADER_CLASS)
            config["auto_map"] = config.get("auto_map", {}) | classes
            config |= STOP
        else:
            # It then finds quantized layers by their tensors, and not by names that it may change.
            config["quantization_config"]["dequantize"] = True
    writer.finish(config)


def has_parts(writer: Writer, recipe: dict[str, Any]) -> bool:
    """Unquantized experts may have been written as the stack itself."""
    first = recipe["parts"][0].format(0)
    return first in writer.names or f"{first}_scale" in writer.names


def auto_classes(config: dict[str, Any]) -> tuple[str, ...]:
    """Those that stand for the config's architecture, which is what the loader returns."""
    architecture = next(iter(config.get("architectures") or ()), "")
    if head := re.search(r"For(\w+Classification|QuestionAnswering)$", architecture):
        return (f"AutoModel{head[0]}",)
    return ("AutoModel",) if architecture.endswith("Model") else GENERATORS


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """A copy, which has nothing either of an earlier `finish`."""
    config = copy.deepcopy(config)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key in ("quantization_config", *STOP):
            section.pop(key, None)
    classes = config.pop("auto_map", None) or {}
    if own := {auto: name for auto, name in classes.items() if name != LOADER_CLASS}:
        config["auto_map"] = own
    return config


def needs_loader(model: Architecture, writer: Writer) -> bool:
    model_type, names = model.model_type.removesuffix("_text"), writer.names
    if model_type not in MERGED or len(writer.modules) > 1:
        return True
    if model_type == "llama4":  # It gives these experts linear layers, and then reads no stack.
        return any(name.endswith(model.family.stacks.names) for name in names)
    # It would try to decode unquantized experts too, but never reads a prediction layer.
    has_plain_experts = any(
        EXPERT.search(name) and not is_predicting(model, name)
        for name in names
        if name.endswith(".weight") and f"{name}_scale" not in names
    )
    [encoding] = writer.modules
    return has_plain_experts or not is_decoded_in_merging(encoding)


def is_decoded_in_merging(encoding: Encoding) -> bool:
    if encoding.layout == "float-quantized":
        return encoding.format.block[1] is None
    return encoding.layout in (PACKED_INTEGERS, "mxfp4-pack-quantized") and not encoding.zero_points


def is_predicting(model: Architecture, name: str) -> bool:
    layer = re.search(r"layers\.(\d+)\.", name)
    return "mtp" in name or (layer is not None and int(layer[1]) not in model.layers)
