"""Who reads each tensor of a checkpoint: cumoe, for blocks and quantized layers, or transformers.

transformers is given the rest as a state dict whose tensors are read when it asks for them. So it
never sees a quantized tensor, and holds one tensor on the host at a time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

import cumoe

from ...base.dtypes import FP32
from ...base.values import move
from ...checkpoints.request import Request
from ...checkpoints.schemes import is_quantized, read_linear
from ...checkpoints.storage.tensors import STATIC_INPUT_SUFFIXES
from ..core import dlpack
from .modules import BESIDE, Block, Linear
from .names import Names

_KV_CACHE = (
    r"\.([qkv]|kv|prob)_(scale|zero_point)$|_proj\.output_scale$|_fake_quantizer\.qscale_act$"
)
_PREDICTION = r"(^|\.)(mtp|nextn)[._]"


@dataclass
class Part:
    """A module of the model that cumoe reads.

    Attributes:
        paths: Where it goes in the model: in several places, if their weights are tied.
        read: Gives it on a device.
        nbytes: About what it will take there.
    """

    paths: list[str]
    read: Callable[[str], Block | Linear]
    nbytes: int


@dataclass
class Unread:
    """A tensor of the state dict. transformers reads it by indexing it, as it does a file's."""

    read: Callable[[], Any]

    def __getitem__(self, index: Any) -> Tensor:
        return dlpack.export(self.read(), like=torch.empty(0, device="cpu"))[index]


@dataclass
class Division:
    """A checkpoint's tensors, divided for one model, which is still on the meta device.

    Attributes:
        request: The formats that were asked for.
        parts: What cumoe reads.
        absorbed: The modules beside the blocks that need no weights any more, by their paths.
        state: What transformers reads.
    """

    checkpoint: cumoe.Checkpoint
    request: Request
    key_mapping: dict[str, str] | None
    parts: list[Part] = field(default_factory=list)
    absorbed: dict[str, Module] = field(default_factory=dict)
    state: dict[str, Unread] = field(default_factory=dict)

    def divide(self, model: PreTrainedModel) -> None:
        checkpoint = self.checkpoint
        self._model, self.names = model, Names(model, self.key_mapping)
        self._tensors, self._surveys = (
            checkpoint.tensors(""),
            checkpoint.survey(self.request.format),
        )
        # ERNIE-4.5-VL keeps its blocks, since a `MoE` does not cover its experts for images.
        layers = [] if checkpoint.model.family.is_text_only else checkpoint.moe_layers
        taken = {name for index in layers for name in self._take_block(index)}
        modules = defaultdict(list)
        for name in checkpoint.names:
            if name not in taken and not self._is_needless(name):
                modules[name.rpartition(".")[0]].append(name)
        for module, names in modules.items():
            if checkpoint.is_quantized and is_quantized(self._tensors, module):
                self._take_quantized(module, names)
            else:
                self.state |= {name: Unread(partial(checkpoint.read, name)) for name in names}

    def _is_needless(self, name: str) -> bool:
        """The scales of a quantized KV cache and the prediction layers change no result."""
        is_spare = name.startswith(self._predictors) or re.search(
            f"{_KV_CACHE}|{_PREDICTION}", name
        )
        return bool(is_spare) and self.names.key_of(name) is None

    @cached_property
    def _predictors(self) -> tuple[str, ...]:
        """The prefixes of prediction layers that are numbered on from the decoder's layers.

        Each joins a token's embedding to the hidden state, which no mere spare layer does.
        """
        joins = (re.match(r"(.*layers\.\d+\.)(eh_proj|enorm)\.", n) for n in self.checkpoint.names)
        return tuple({found[1] for found in joins if found})

    # The blocks.

    def _take_block(self, index: int) -> list[str]:
        """Returns the names of its tensors."""
        names, family = self.checkpoint.layer_names(index), self.checkpoint.model.family
        experts = set(self.checkpoint.expert_names(index))
        path = self._block_path(index, (name for name in names if name not in experts))
        block = self._model.get_submodule(path)
        paths = self.names.tied_to(path)
        for layer in (each.rpartition(".")[0] for each in paths):
            for child in BESIDE.keys() & family.beside:
                if getattr(self._model.get_submodule(layer), child, None) is not None:
                    self.absorbed[f"{layer}.{child}"] = BESIDE[child]()

        def read(device: str) -> Block:
            formats: Any = {"format": self.request.format, "act_format": self.request.act_format}
            layer = self.checkpoint.layer(index, device=device, **formats)
            made = Block(layer, block, index)
            made.to(self._model.config.dtype)
            made.stored_as, made.source = names, str(self.checkpoint.files.path.absolute())
            return made

        self.parts.append(Part(paths, read, self._surveys[index].nbytes))
        return names

    def _block_path(self, index: int, router_names: Iterable[str]) -> str:
        """The child of the decoder layer that holds the router, or else its bare experts."""
        beside = self.checkpoint.model.family.beside
        for name in router_names:
            key = self.names.key_of(name) or self.names.key_of(_weight_beside(name))
            if found := re.match(rf"(.*?\.{index})\.(\w+)\.", key or ""):
                return f"{found[1]}.{'experts' if found[2] in beside else found[2]}"
        raise ValueError(
            f"{self.checkpoint.source}: the MoE block of layer {index} has no place in the "
            f"{type(self._model).__name__} that its config describes"
        )

    # Other quantized modules.

    def _take_quantized(self, module: str, names: list[str]) -> None:
        """A plain linear layer stays quantized. Anything else is decoded for transformers."""
        weight, bias = f"{module}.weight", f"{module}.bias"
        has_bias = self.names.key_of(bias) is not None
        if paths := self._plain_linears(weight):
            shape: Any = self.names.shape_of(f"{paths[0]}.weight")
            read = partial(self._linear, module, names, has_bias, shape)
            nbytes = sum(self.checkpoint.entry(name).span.size for name in names)
            self.parts.append(Part(paths, read, nbytes))
            return
        self.state[weight] = Unread(
            lambda: cumoe.dequantize(self._read(module, names, has_bias).weight)
        )
        if has_bias and bias in names:
            self.state[bias] = Unread(partial(self.checkpoint.read, bias))

    def _plain_linears(self, weight: str) -> list[str]:
        """The paths of the `nn.Linear` that take this weight as it is, in the model's own type."""
        key = self.names.key_of(weight)
        if key is None or self.names.is_converted(weight) or self.names.is_kept_in_float32(key):
            return []
        paths = self.names.tied_to(key.removesuffix(".weight"))
        are_plain = (type(self._model.get_submodule(path)) is torch.nn.Linear for path in paths)
        return paths if key.endswith(".weight") and all(are_plain) else []

    def _linear(
        self, module: str, names: list[str], has_bias: bool, shape: tuple[int, int], device: str
    ) -> Linear:
        stored = self._read(module, names, has_bias, shape)
        if not self.request.keeps_activations:
            stored = stored._replace(act_format=None, input_scale=None)
        weight, bias, scale = move((stored.weight, stored.bias, stored.input_scale), device)
        projection = cumoe.Projection(
            weight.packed(), bias=bias, act_format=stored.act_format, input_scale=scale
        )
        made = Linear(projection, self._model.config.dtype)
        made.stored_as = names
        return made

    def _read(
        self, module: str, names: list[str], has_bias: bool, shape: tuple[int, int] | None = None
    ) -> Any:
        source = self.checkpoint.source
        stored = read_linear(self._tensors, module, self.checkpoint.method, shape)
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


def _weight_beside(name: str) -> str:
    """The name that a quantized module's weight would have, from that of its codes or scales."""
    return f"{name.rpartition('.')[0]}.weight"
