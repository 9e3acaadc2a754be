"""From the names of a checkpoint's tensors to those of a model's, by transformers' own rules."""

import copy
import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

_MOVE_ROWS = ("Chunk", "Concatenate", "Inkling2UnpadVocab", "Interleave", "PermuteForRope", "Split")
"""The operations that change no row of a matrix, if their `dim` is 0."""


class Names:
    """Those of a model as it was built, before cumoe's modules are put into it.

    Attributes:
        converted: The rules that cumoe has applied for transformers, which must undo them to save.
    """

    def __init__(self, model: PreTrainedModel, key_mapping: dict[str, str] | None) -> None:
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._model, self._prefix = model, model.base_model_prefix
        self._keys = model.state_dict()
        self._ties = dict(model.all_tied_weights_keys)
        self._float32 = list(model._get_dtype_plan(model.config.dtype))
        self.converted: list[WeightConverter] = []

    def replace(self, path: str, module: Module) -> None:
        """Put another module of transformers' into the model, for it to load."""
        self._model.set_submodule(path, module)
        self._keys.update(module.state_dict(prefix=f"{path}."))

    def note_converted(self, name: str) -> None:
        """Its target ends the name, or transformers 5.17 would undo it for `weight_scale` too."""
        rule = self._converter_of(name)
        targets = [f"{target}$" for target in rule.target_patterns]
        self.converted.append(WeightConverter(rule.source_patterns, targets, rule.operations))

    def key_of(self, name: str) -> str | None:
        """The key in the model's state dict that a tensor is loaded into, if there is one."""
        return next((key for key in (self._renamed(name)[0], name) if key in self._keys), None)

    def is_converted(self, name: str) -> bool:
        """Whether transformers splits, joins or reorders the tensor on the way."""
        key, pattern = self._renamed(name)
        return pattern is not None and key in self._keys

    def keeps_rows(self, name: str) -> bool:
        """Whether a converted matrix's rows all arrive as they are, wherever they go."""
        operations = self._converter_of(name).operations
        return all(type(op).__name__ in _MOVE_ROWS and not vars(op).get("dim") for op in operations)

    def trace(self, rows: dict[str, int]) -> dict[str, NDArray[Any]]:
        """Where the rows of matrices go, which transformers converts together.

        It converts stand-ins for them, in which each row holds its own number. That is spelled in
        four bytes, which a cast to the model's type leaves exact.

        Args:
            rows: How many each has, by its name. They are numbered on from one to the next.

        Returns:
            For each key that they fill, the numbers of its rows: its shape without the last axis.
        """
        counts = [*rows.values()]
        numbers = np.arange(sum(counts), dtype=np.int32)[:, None].view(np.uint8)
        stand_ins = dict(zip(rows, torch.from_numpy(numbers).split(counts), strict=True))
        converter = copy.deepcopy(self._converter_of(next(iter(rows))))
        for name in sorted(rows, key=dot_natural_key):
            key, pattern = self._renamed(name)
            converter.add_tensor(key, name, pattern, stand_ins[name])
        try:
            converted = converter.convert(key, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{name} and its like do not make up the model's {key}") from error
        # An operation leaves in a list what it has not touched.
        matrices = {key: x[0] if isinstance(x, list) else x for key, x in converted.items()}
        as_bytes = {key: x.to(torch.uint8).contiguous().numpy() for key, x in matrices.items()}
        return {key: x.view(np.int32)[..., 0] for key, x in as_bytes.items()}

    def shape_of(self, key: str) -> tuple[int, ...]:
        return tuple(self._keys[key].shape)

    def check_shape(self, source: str, key: str, shape: tuple[int, ...]) -> None:
        if tuple(shape) != (wanted := self.shape_of(key)):
            raise ValueError(
                f"{source}: {key} is {list(shape)}, but the model needs {list(wanted)}"
            )

    def dtype_of(self, name: str) -> torch.dtype:
        """The type that transformers casts a tensor to, if the model has a place for it."""
        key = str(self.key_of(name))
        return torch.float32 if self.is_kept_in_float32(key) else self._keys[key].dtype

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

    def _converter_of(self, name: str) -> Any:
        pattern = self._renamed(name)[1]
        return [rule for rule in self._converters if pattern in rule.source_patterns][-1]

    def _renamed(self, name: str) -> Any:
        """The new name, and the pattern of the converter that takes it, if any."""
        return rename_source_key(name, self._renamings, self._converters, self._prefix, self._keys)
