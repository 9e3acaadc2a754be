"""What cumoe reads of a model, and the checkpoint's modules that it is read from."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.nn import Module
from transformers import PreTrainedModel

import cumoe

from ...base.dtypes import FP32
from ...checkpoints.request import Request
from ...checkpoints.schemes import is_quantized, read_linear
from ...checkpoints.storage.tensors import STATIC_INPUT_SUFFIXES
from .names import Names


@dataclass
class Part:
    """A module of the model that cumoe reads.

    Attributes:
        paths: Where it goes in the model: in several places, if their weights are tied.
        read: Gives it on a device.
        nbytes: About what it will take there.
    """

    paths: list[str]
    read: Callable[[str], Module]
    nbytes: int


class Modules:
    """A checkpoint's modules outside the MoE blocks, and the model that they are for.

    Attributes:
        tensors_of: The names of each one's tensors.
        folder: The checkpoint's, wherever the working directory goes.
    """

    def __init__(
        self,
        checkpoint: cumoe.Checkpoint,
        request: Request,
        model: PreTrainedModel,
        names: Names,
        tensor_names: Iterable[str],
    ) -> None:
        self.checkpoint, self.request, self.model, self.names = checkpoint, request, model, names
        self.tensors, self.folder = checkpoint.tensors(""), str(checkpoint.files.path.absolute())
        self.tensors_of: dict[str, list[str]] = defaultdict(list)
        for name in tensor_names:
            self.tensors_of[name.rpartition(".")[0]].append(name)

    def is_quantized(self, module: str) -> bool:
        return self.checkpoint.is_quantized and is_quantized(self.tensors, module)

    def nbytes(self, module: str) -> int:
        return sum(self.tensors[name].span.size for name in self.tensors_of[module])

    def owner_of(self, module: str) -> Module | None:
        """The model's module that its weight is loaded into: the first, if it is split."""
        key = self.names.key_of(f"{module}.weight")
        return None if key is None else self.model.get_submodule(key.rpartition(".")[0])

    def read(self, module: str, has_bias: bool, shape: tuple[int, int] | None = None) -> Any:
        """A linear layer, which must have the tensors that the model needs and no others."""
        source, names = self.checkpoint.source, self.tensors_of[module]
        stored = read_linear(self.tensors, module, self.checkpoint.method, shape)
        if has_bias and f"{module}.bias" not in names:
            raise ValueError(f"{source} has no tensor {module}.bias")
        unread = [name for name in names if name not in stored.names]
        if stored.bias is not None and not has_bias:
            unread.append(f"{module}.bias")
        refuse_left_over(source, unread)
        if has_bias and stored.bias is None:  # Zeros are read as no bias, but a model may use them.
            return stored._replace(bias=np.zeros(len(stored.weight), FP32))
        return stored


def refuse_left_over(source: str, names: Iterable[str]) -> None:
    """But for static scales of inputs, which mean nothing to a layer that has no use for them."""
    if left := sorted(name for name in names if not name.endswith(STATIC_INPUT_SUFFIXES)):
        raise ValueError(f"{source}: the model has no place for the tensor {listed(left)}")


def listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
