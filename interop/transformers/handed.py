"""The tensors that are handed to transformers, as a state dict that is read when it asks.

A matrix that must be decoded, cast or joined from shards is filled in where it will stay, a band of
rows at a time. So the host holds no more of it than one stored tensor.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Embedding, Linear
from transformers.core_model_loading import dot_natural_key

import cumoe

from ...checkpoints.schemes import shape_of
from ...checkpoints.slicing import take_rows
from ..core import dlpack
from .configs import DTYPES
from .parts import Modules, refuse_left_over

_BAND_ROWS = 1024


@dataclass
class Unread:
    """A tensor of the state dict. transformers reads it by indexing it, as it does a file's."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


@dataclass
class Handover:
    """`device_of` says where a key of the model goes, once transformers has placed the model."""

    modules: Modules
    device_of: Callable[[str], torch.device]

    def entries(self, group: list[str]) -> Iterator[tuple[str, Unread]]:
        """Those of modules that transformers converts together."""
        modules = self.modules
        if type(modules.owner_of(group[0])) is Embedding and group[1:]:
            yield from self._table(sorted(group, key=dot_natural_key))
            return
        for module in group:
            yield from self._beside(module)
            weight = f"{module}.weight"
            if modules.is_quantized(module) or self._is_cast(module):
                yield weight, self._filled(weight, [module])
            elif weight in modules.tensors_of[module]:
                yield weight, self._as_stored(weight)

    def _beside(self, module: str) -> Iterator[tuple[str, Unread]]:
        """Its tensors that are not its weight, nor the codes and scales that stand for that."""
        names, bias = self.modules.tensors_of[module], f"{module}.bias"
        if self.modules.is_quantized(module):
            names = [bias] if bias in names and self.modules.names.key_of(bias) else []
        return ((name, self._as_stored(name)) for name in names if name != f"{module}.weight")

    def _as_stored(self, name: str) -> Unread:
        self._check_shape(name, self.modules.checkpoint.entry(name).shape)
        return Unread(lambda: _as_tensor(self.modules.checkpoint.read(name)))

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """transformers would make up a tensor of the config's shape, however large that is."""
        names = self.modules.names
        if (key := names.key_of(name)) is not None and not names.is_converted(name):
            names.check_shape(self.modules.checkpoint.source, key, shape)

    def _is_cast(self, module: str) -> bool:
        """Of a matrix of another type, torch would make a whole second copy on the host."""
        modules, weight = self.modules, f"{module}.weight"
        has_weight = weight in modules.tensors_of[module]
        if not has_weight or not isinstance(modules.owner_of(module), Embedding | Linear):
            return False
        stored, wanted = modules.tensors[weight], modules.names.dtype_of(weight)
        return len(stored.shape) == 2 and DTYPES.get(stored.dtype, wanted) != wanted

    def _table(self, shards: list[str]) -> Iterator[tuple[str, Unread]]:
        """An embedding in shards, as Qwen4's n-grams are. Its 48 GiB of FP8 stay in FP8."""
        modules, names, table = self.modules, self.modules.names, shards[0].rpartition(".")[0]
        weights = [f"{shard}.weight" for shard in shards]
        names.note_converted(weights[0])
        if f"{table}.weight_scale" not in modules.tensors:
            yield from (entry for shard in shards for entry in self._beside(shard))
            yield f"{table}.weight", self._filled(f"{table}.weight", shards)
            return
        for weight in weights:
            modules.tensors.type_of(weight, ["F8_E4M3"])
        others = {name for shard in shards for name in modules.tensors_of[shard]} - {*weights}
        refuse_left_over(modules.checkpoint.source, others)
        path = str(names.key_of(weights[0])).removesuffix(".weight")
        names.replace(path, _fp8_embedding(modules.model.get_submodule(path)))
        yield f"{table}.weight", self._filled(f"{table}.weight", shards, decodes=False)

    def _filled(self, name: str, parts: list[str], decodes: bool = True) -> Unread:
        """The matrix that has the rows of each of these modules in turn."""
        modules, names = self.modules, self.modules.names
        method = modules.checkpoint.method if decodes else None
        shapes = [shape_of(modules.tensors, part, method) for part in parts]
        heights = [height for height, _ in shapes]
        for width in {width for _, width in shapes}:
            self._check_shape(name, (sum(heights), width))

        def read() -> Tensor:
            device = self.device_of(str(names.key_of(name)))
            out = torch.empty(sum(heights), width, dtype=names.dtype_of(name), device=device)
            for part, rows in zip(parts, out.split(heights), strict=True):
                _fill(rows, self._weight(part, decodes))
            return out

        return Unread(read)

    def _weight(self, module: str, decodes: bool) -> Any:
        modules = self.modules
        if not (decodes and modules.is_quantized(module)):
            return modules.checkpoint.read(f"{module}.weight")
        return modules.read(module, modules.names.key_of(f"{module}.bias") is not None).weight


def _fill(out: Tensor, values: Any) -> None:
    for first in range(0, len(out), _BAND_ROWS):
        last = min(first + _BAND_ROWS, len(out))
        if isinstance(values, cumoe.QArray):
            band = cumoe.dequantize(take_rows(values, np.arange(first, last)))
        else:
            band = values[first:last]
        out[first:last] = _as_tensor(band)


def _fp8_embedding(plain: Embedding) -> Embedding:
    """transformers' own, which scales the rows that it looks up. Older releases have none."""
    from transformers.integrations import FP8Embedding

    with torch.device("meta"):
        made = FP8Embedding(plain.num_embeddings, plain.embedding_dim, plain.padding_idx)
    made.weight_scale.data = made.weight_scale.to(plain.weight.dtype)
    return made


def _as_tensor(array: Any) -> Tensor:
    return dlpack.export(array, like=torch.empty(0, device="cpu"))
