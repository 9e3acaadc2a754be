"""ERNIE-4.5-VL's block, which has a router and experts for text, and others for images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import Module
from transformers.models.ernie4_5_vl_moe.modeling_ernie4_5_vl_moe import Ernie4_5_VLMoeMoeBlock

import cumoe

from .. import torch as on_torch
from .modules import Block


class OneModality(Block):
    """It returns any logits that are wanted, since transformers records those of its parent."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        logits = self.logits(x).flatten(0, -2) if self.router_logits.are_wanted() else None
        return on_torch.MoE.forward(self, x), logits


class TextAndImages(Ernie4_5_VLMoeMoeBlock):
    """One operator for each kind of token. Both have the shared expert, in the same memory.

    It has transformers' class because the decoder layer asks for that.
    """

    def __init__(self, text: cumoe.MoE, images: cumoe.MoE, replaces: Module, index: int) -> None:
        Module.__init__(self)
        self.text_moe = OneModality(text, replaces, index)
        self.vision_moe = OneModality(replace(images, shared=text.shared), replaces, index)
        self._share()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and `half`, which give each module new tensors of its own."""
        Module._apply(self, fn, recurse)
        self._share()
        return self

    def _share(self) -> None:
        for name, part in self.text_moe.named_buffers(remove_duplicate=False):
            if name.startswith("shared"):
                setattr(self.vision_moe, name, part)
        self.vision_moe.refresh()

    def forward(self, x: Tensor, token_types: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The type of a token is 0 for text, and more for images and video."""
        if token_types is None or not token_types.any():
            return self.text_moe(x)  # type: ignore[no-any-return]
        is_image = token_types.to(x.device, torch.bool)
        text, text_logits = self.text_moe(x[~is_image])
        images, image_logits = self.vision_moe(x[is_image])
        y = _merged(text, images, is_image)
        if text_logits is None:
            return y, None
        return y, _merged(text_logits, image_logits, is_image.flatten())


def _merged(text: Tensor, images: Tensor, is_image: Tensor) -> Tensor:
    """The rows of both, each in the place of its token."""
    whole = text.new_empty(*is_image.shape, text.shape[-1])
    whole[~is_image], whole[is_image] = text, images
    return whole
