"""From the names of a checkpoint's tensors to those of a model's, by transformers' own rules."""

import re
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Names:
    """Those of a model as it was built, before any of its modules is replaced."""

    def __init__(self, model: PreTrainedModel, key_mapping: dict[str, str] | None) -> None:
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix, self._keys = model.base_model_prefix, model.state_dict()
        self._ties = dict(model.all_tied_weights_keys)
        self._float32 = list(model._get_dtype_plan(model.config.dtype))

    def key_of(self, name: str) -> str | None:
        """The key in the model's state dict that a tensor is loaded into, if there is one."""
        return next((key for key in (self._renamed(name)[0], name) if key in self._keys), None)

    def is_converted(self, name: str) -> bool:
        """Whether transformers splits, joins or reorders the tensor on the way."""
        return self._renamed(name)[1] is not None

    def shape_of(self, key: str) -> tuple[int, ...]:
        return tuple(self._keys[key].shape)

    def is_kept_in_float32(self, key: str) -> bool:
        return any(re.search(pattern.replace("*", ".*"), key) for pattern in self._float32)

    def tied_to(self, path: str) -> list[str]:
        """A module's path, and those of the modules that take their weights from it."""
        others = {
            target.removesuffix(source.removeprefix(path))
            for target, source in self._ties.items()
            if source.startswith(f"{path}.")
        }
        return [path, *sorted(others)]

    def _renamed(self, name: str) -> Any:
        """The new name, and the pattern of the converter that takes it, if any."""
        return rename_source_key(name, self._renamings, self._converters, self._prefix, self._keys)
