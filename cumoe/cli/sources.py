"""The layer that a command line names: a checkpoint's, or a shape with random weights."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..checkpoints import load, moe_layers
from ..layer import MoE
from .models import MODELS, Model, random_layer

DEMO = MODELS["deepseek-v3"]._replace(experts=32, shared=True)
"""As many experts as one of eight ranks holds: 1.5 GB in FP8 at full size, with the shared one."""


class Source(NamedTuple):
    """A layer that has not been read yet.

    Attributes:
        open: Gives the layer, for the `device`, `format`, `act_format` and `share` of `load`.
        unquantized: Gives the weights that a `format` is applied to, in NumPy.
    """

    name: str
    open: Callable[..., MoE]
    unquantized: Callable[[], MoE]


def from_checkpoint(checkpoint: str, layer: int | None) -> Source:
    """By default, its first MoE layer."""
    layer = min(moe_layers(checkpoint), default=0) if layer is None else layer
    read = partial(load, checkpoint, layer)
    return Source(f"{checkpoint}, layer {layer}", read, read)


def from_shape(name: str, model: Model, device: str) -> Source:
    """With an eighth of H and I for NumPy, which would take minutes over the full size."""
    name = f"{name}, with random weights"
    if device == "cpu":
        name = f"{name} and an eighth of H and I"
        model = model._replace(hidden=model.hidden // 8, inner=model.inner // 8)
    plain = model._replace(format=None, act_format=None)
    return Source(name, partial(random_layer, model), partial(random_layer, plain))


def checkpoint_or_demo(args: Namespace, device: str) -> Source:
    """The layer of `cumoe run`."""
    if args.checkpoint is not None:
        return from_checkpoint(args.checkpoint, args.layer)
    if args.layer is not None:
        raise ValueError("run: --layer picks a layer of a checkpoint, so name one too")
    return from_shape("DeepSeek-shaped", DEMO, device)
