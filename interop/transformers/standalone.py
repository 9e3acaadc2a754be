"""Opens this checkpoint in transformers, which by itself would misread its quantized experts.

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

It decodes the weights with the `compressed-tensors` package, and returns transformers' own class
of model, unquantized. cumoe copies this file into the checkpoints that need it, and it imports
nothing of cumoe.
"""

import copy
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

HUB_KEYWORDS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)
SUFFIXES = (
    *("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point"),
    *("weight_global_scale", "input_scale", "input_global_scale"),
)


class CompressedExpertsModel:
    """What the config's `auto_map` names. It only builds a model, and is none itself."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any) -> None:
        """transformers calls this. The model that is returned needs no code of its own."""

    @classmethod
    def from_pretrained(cls, source: str, *args: Any, config: Any, **keywords: Any) -> Any:
        hub = {name: keywords.pop(name) for name in HUB_KEYWORDS if name in keywords}
        find = partial(cached_file, source, **hub)
        stored = read_json(find("config.json"))
        kind = getattr(transformers, stored["architectures"][0])
        config = plain_config(kind, config)
        dtype = keywords.get("dtype") or keywords.get("torch_dtype") or "auto"
        dtype = (config.dtype or "bfloat16") if dtype == "auto" else dtype
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype

        state = read_tensors(find)
        decode(state, stored["quantization_config"]["config_groups"], dtype)
        decode_tables(state, dtype)
        for name, recipe in read_json(find("expert_stacks.json")).items():
            state[name] = stack(state, **recipe)

        if file := find("generation_config.json", _raise_exceptions_for_missing_entries=False):
            settings = getattr(kind, "generation_config_class", transformers.GenerationConfig)
            keywords.setdefault("generation_config", settings.from_dict(read_json(file)))
        for name in ("quantization_config", "adapter_kwargs", "trust_remote_code"):
            keywords.pop(name, None)
        result = kind.from_pretrained(None, *args, config=config, state_dict=state, **keywords)
        model = result[0] if keywords.get("output_loading_info") else result
        model.name_or_path = model.config.name_or_path = str(source)
        return result


def plain_config(kind: Any, config: Any) -> Any:
    """A copy that describes the decoded model."""
    is_own = isinstance(config, kind.config_class)
    config = copy.deepcopy(config) if is_own else kind.config_class.from_dict(config.to_dict())
    for name in ("quantization_config", "transformers_weights", "auto_map"):
        vars(config).pop(name, None)
    return config


def read_json(file: str) -> Any:
    with open(file, "rb") as stream:
        return json.load(stream)


def read_tensors(find: Callable[[str], str]) -> dict[str, Tensor]:
    shards = set(read_json(find("model.safetensors.index.json"))["weight_map"].values())
    return {name: tensor for shard in shards for name, tensor in load_file(find(shard)).items()}


def decode(state: dict[str, Tensor], groups: dict[str, Any], dtype: torch.dtype) -> None:
    """Replaces the tensors of each quantized module by its `weight`."""
    modules = [
        name.removesuffix(".weight_scale") for name in state if name.endswith(".weight_scale")
    ]
    for group in groups.values():
        scheme = QuantizationScheme.model_validate(group)
        compressor = BaseCompressor.get_value_from_registry(group["format"])
        targets = re.compile("|".join(target.removeprefix("re:") for target in group["targets"]))
        for module in filter(targets.match, modules):
            own = {s: state.pop(f"{module}.{s}") for s in SUFFIXES if f"{module}.{s}" in state}
            # The package rounds its result to the scales' type, or to BF16. This way that is exact.
            divisor = own.pop("weight_global_scale", torch.ones(1))
            if own["weight_scale"].itemsize > 1:
                own["weight_scale"] = own["weight_scale"].float()
            weight = compressor.decompress(own, scheme)["weight"].float()
            state[f"{module}.weight"] = (weight * (1 / divisor).float()).to(dtype)


def decode_tables(state: dict[str, Tensor], dtype: torch.dtype) -> None:
    """The FP8 shards of an embedding, such as Qwen4's n-grams, have one scale between them."""
    shards = filter(None, (re.fullmatch(r"(.*)\.shard_\d+\.weight", name) for name in state))
    scale_of = {shard[0]: f"{shard[1]}.weight_scale" for shard in shards}
    scales = {name: state.pop(name) for name in {*scale_of.values()} & state.keys()}
    for shard, name in scale_of.items():
        if name in scales:
            state[shard] = state[shard].to(dtype) * scales[name].to(dtype)


def stack(
    state: dict[str, Tensor],
    parts: list[str],
    experts: int,
    interleaved: bool,
    transposed: bool,
    flat: bool,
) -> Tensor:
    """One tensor of all the experts, whose own tensors are taken out of `state`.

    Args:
        parts: Their names, with `{}` for the expert. The rows of two are joined.
        interleaved: Those rows alternate.
        transposed: Each matrix is.
        flat: The experts follow one another, with no axis of their own.
    """
    each = [torch.stack([state.pop(part.format(e)) for e in range(experts)]) for part in parts]
    whole = torch.stack(each, 2 if interleaved else 1).flatten(1, 2)
    whole = whole.mT if transposed else whole
    return (whole.flatten(0, 1) if flat else whole).contiguous()
