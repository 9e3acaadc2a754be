"""Who reads each tensor of a checkpoint: cumoe, for blocks and quantized layers, or transformers.

transformers is given the rest as a state dict, and holds one of its tensors on the host at a time.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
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
        taken = {name for sources in self._moes() for name in self._take_blocks(sources)}
        rest = (n for n in checkpoint.names if n not in taken and not self._is_needless(n))
        modules = Modules(checkpoint, self.request, model, self.names, rest)
        handover = Handover(modules, device_of)
        for group in self._converted_together(modules.tensors_of):
            if linears := linear_parts(modules, group):
                self.parts += linears
            else:
                self.state.update(handover.entries(group))

    def _is_needless(self, name: str) -> bool:
        """A KV cache's scales, prediction layers and speech that is turned off change no result."""
        companion, top = self.checkpoint.model.family.companion, name.partition(".")[0]
        if companion is not None and top in companion.modules and not hasattr(self._model, top):
            return True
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

    def _moes(self) -> list[list[cumoe.Checkpoint]]:
        """Each stack of MoE layers in the model. ERNIE-4.5-VL's has two sets of experts."""
        main, companion = self.checkpoint, self.checkpoint.companion()
        if companion is None:
            return [[main]]
        if companion.model.family.expert_set is not None:
            return [[main, companion]]
        own = (name for name in main.names if name.startswith(companion.model.family.root))
        is_built = any(map(self.names.key_of, own))
        return [[main], [companion]] if is_built else [[main]]

    def _take_blocks(self, sources: list[cumoe.Checkpoint]) -> Iterator[str]:
        """Yields the names of their tensors."""
        surveys = [source.survey(self.request.format) for source in sources]
        for index in sources[0].moe_layers:
            self._take_block(sources, index, sum(survey[index].nbytes for survey in surveys))
            yield from (name for source in sources for name in source.layer_names(index))

    def _take_block(self, sources: list[cumoe.Checkpoint], index: int, nbytes: int) -> None:
        family = sources[0].model.family
        path = self._block_path(sources[0], index)
        block = self._model.get_submodule(path)
        paths = self.names.tied_to(path)
        for layer in (each.rpartition(".")[0] for each in paths):
            for child in BESIDE.keys() & family.beside:
                if getattr(self._model.get_submodule(layer), child, None) is not None:
                    self.absorbed[f"{layer}.{child}"] = BESIDE[child]()
        self.parts.append(Part(paths, partial(self._read_block, sources, index, block), nbytes))

    def _read_block(
        self, sources: list[cumoe.Checkpoint], index: int, replaces: Module, device: str
    ) -> Module:
        formats: Any = {"format": self.request.format, "act_format": self.request.act_format}
        layer, *others = (source.layer(index, device=device, **formats) for source in sources)
        made: Module
        if others:
            from .ernie import TextAndImages  # It imports that model, which takes a while.

            made = TextAndImages(layer, others[0], replaces, index)
        else:
            made = Block(layer, replaces, index)
        blocks = (module for module in made.modules() if isinstance(module, Block))
        for block, source in zip(blocks, sources, strict=True):
            block.source = str(source.files.path.absolute())
            block.stored_as = source.layer_names(index)
            block.is_companion = source is not self.checkpoint
        return made.to(self._model.config.dtype)

    def _block_path(self, source: cumoe.Checkpoint, index: int) -> str:
        """The child of the decoder layer that holds the router, or else its bare experts."""
        beside, experts = source.model.family.beside, set(source.expert_names(index))
        for name in (name for name in source.layer_names(index) if name not in experts):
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
