"""What transformers makes of a checkpoint's configs: a model's class, its settings and its type."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

import cumoe

from ...checkpoints.checkpoint import short_errors
from ...checkpoints.config import Config
from ...checkpoints.families import Architecture
from ...checkpoints.sources import read_config
from ...checkpoints.storage.folder import CONFIG

_GENERATION = "generation_config.json"
_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM")
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def model_class(checkpoint: cumoe.Checkpoint) -> Any:
    """The class that the config names, or else the language model of its type."""
    config = read_config(checkpoint.files, CONFIG)  # even if cumoe reads Mistral's params.json
    model_type = config.text("model_type")
    by_type = (_class_names(head).get(model_type, "") for head in _HEADS)
    for name in (*config.texts("architectures", []), *by_type):
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel):
            return kind
    raise ValueError(
        f"{checkpoint.source}: transformers {transformers.__version__} has no model of type "
        f"{model_type}. Upgrade it, or read the MoE layers alone with cumoe.load"
    )


def with_towers(kind: Any, checkpoint: cumoe.Checkpoint) -> Any:
    """dots3's config names its language model, though its files hold the multimodal one."""
    if (companion := checkpoint.companion()) is None:
        return kind
    alone, *others = (_class_names(head).get(checkpoint.config["model_type"]) for head in _HEADS)
    whole, root = next(filter(None, others), None), companion.model.family.root
    if kind.__name__ == alone and whole and any(n.startswith(root) for n in checkpoint.names):
        return getattr(transformers, whole)
    return kind


def _class_names(head: str) -> Mapping[str, str]:
    """Those of the models with this head, by their types."""
    names: Mapping[str, str] = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
    return names


def configure(
    kind: Any, checkpoint: cumoe.Checkpoint, keywords: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The model's config, and the keywords that are not its own. The blocks follow any change."""
    given = keywords.pop("config", None)
    if not isinstance(given, PreTrainedConfig | None):
        raise TypeError(f"from_pretrained: config is {given!r}, but must be a PreTrainedConfig")
    # transformers reads only plain UTF-8, and only from a file does it find a nested config.
    with TemporaryDirectory() as folder:
        file = read_config(checkpoint.files, CONFIG)
        Path(folder, CONFIG).write_text(json.dumps(file.values))
        read = _config_class(kind, file.text("model_type")).from_pretrained
        with _refused_briefly(checkpoint):
            stored = read(folder)
        config = copy.deepcopy(given)
        if config is None:
            config, keywords = read(folder, return_unused_kwargs=True, **keywords)
    if config.to_dict() != stored.to_dict():
        checkpoint.model = Architecture(Config(config.to_dict(), f"{checkpoint.source}'s config"))
    # transformers would act on these, but it is to see only unquantized tensors, and no file.
    for holder in (config, config.get_text_config(decoder=True)):
        for name in ("quantization_config", "transformers_weights"):
            vars(holder).pop(name, None)
    return config, keywords


@contextmanager
def _refused_briefly(checkpoint: cumoe.Checkpoint) -> Iterator[None]:
    """transformers refuses a value with an error of its own, which quotes all of it."""
    with short_errors():
        try:
            yield
        except StrictDataclassError as error:
            raise ValueError(f"{checkpoint.source}/{CONFIG}: {error}") from None


def _config_class(kind: Any, model_type: str) -> Any:
    """A type may run on another's model with defaults of its own, as Sarvam does on GLM-4's.

    But a model that is only the language model of its type takes just that part of the config.
    """
    classes = transformers.CONFIG_MAPPING
    is_own = model_type in classes and not classes[model_type].sub_configs
    return classes[model_type] if is_own else kind.config_class


def generation_config(kind: Any, checkpoint: cumoe.Checkpoint) -> GenerationConfig | None:
    """None if the checkpoint has none, and transformers is to derive one from the config."""
    if not (checkpoint.files.path / _GENERATION).exists():
        return None
    settings = getattr(kind, "generation_config_class", GenerationConfig)
    return settings.from_dict(read_config(checkpoint.files, _GENERATION).values)


def stored_dtype(checkpoint: cumoe.Checkpoint) -> torch.dtype:
    """That of the largest unquantized tensor, which is usually the embedding."""
    floats = (e for e in map(checkpoint.entry, checkpoint.names) if e.dtype in DTYPES)
    largest = max(floats, key=lambda entry: entry.span.size, default=None)
    return DTYPES["BF16" if largest is None else largest.dtype]
