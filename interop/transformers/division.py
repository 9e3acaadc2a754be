"""Who reads each tensor of a checkpoint: cumoe, for blocks and quantized layers, or transformers.

transformers is given the rest as a state dict, and holds one of its tensors on the host at a time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

import cumoe

from ...checkpoints.request import Request
from .handed import Handover, Unread
from .linears import linear_parts
from .modules import BESIDE, Block
from .names import Names
from .other_experts import are_experts, expert_parts
from .parts import Modules, Part

_KV_CACHE = (
    r"\.([qkv]|kv|prob)_(scale|zero_point)$|_proj\.output_scale$|_fake_quantizer\.qscale_act$"
)
_PREDICTION = r"(^|\.)(mtp|nextn)[._]"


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

    def divide(self, model: PreTrainedModel, device_of: Callable[[str], torch.device]) -> None:
        """`device_of` says where a key of the model goes. It is asked only as tensors are read."""
        checkpoint = self.checkpoint
        self._model, self.names = model, Names(model, self.key_mapping)
        self._surveys = checkpoint.survey(self.request.format)
        # ERNIE-4.5-VL keeps its blocks, which have a second router and experts for images.
        layers = [] if checkpoint.model.family.is_text_only else checkpoint.moe_layers
        taken = {name for index in layers for name in self._take_block(index)}
        rest = (n for n in checkpoint.names if n not in taken and not self._is_needless(n))
        modules = Modules(checkpoint, self.request, model, self.names, rest)
        experts, handover = [], Handover(modules, device_of)
        for group in self._converted_together(modules.tensors_of):
            if are_experts(modules, group):
                experts.append(group)
            elif linears := linear_parts(modules, group):
                self.parts += linears
            else:
                self.state.update(handover.entries(group))
        self.parts += expert_parts(modules, experts)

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

    # Other modules.

    def _converted_together(self, modules: Iterable[str]) -> Iterable[list[str]]:
        """Those that transformers makes one weight of, and each of the others by itself."""
        groups = defaultdict(list)
        for module in modules:
            weight = f"{module}.weight"
            is_converted = self.names.is_converted(weight)
            groups[is_converted, self.names.key_of(weight) if is_converted else module].append(
                module
            )
        return groups.values()


def _weight_beside(name: str) -> str:
    """The name that a quantized module's weight would have, from that of its codes or scales."""
    return f"{name.rpartition('.')[0]}.weight"
