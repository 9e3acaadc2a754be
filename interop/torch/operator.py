"""`torch.ops.cumoe.moe`: a whole layer as one operator.

An operator takes only tensors and constants, so a layer travels as its tensors and the name of its
skeleton. A layer is any dataclass that has `__call__` and `refresh`. Putting one together checks it
and may repack weights, so that is done once, and kept for as long as its first tensor lives.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..skeletons import Skeleton, join


@dataclass
class _Kept:
    layer: Any
    source: list[Any]
    versions: list[int]


_skeletons: dict[str, Skeleton] = {}
_kept = WeakTensorKeyDictionary()


def register(skeleton: Skeleton) -> str:
    """The name by which the operator knows a skeleton."""
    _skeletons[name := repr(skeleton)] = skeleton
    return name


def layer_of(parts: list[Tensor], skeleton: str, refresh: bool = False) -> Any:
    """The layer of these tensors, refreshed if asked, or if torch has seen one of them change."""
    source = [skeleton, *((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in parts)]
    versions = [0 if x.is_inference() else x._version for x in parts]
    kept = _kept.get(parts[0])
    stale = kept is not None and (refresh or kept.versions != versions)
    if kept is None or kept.source != source or (stale and parts[0].is_cpu):  # it may hold copies
        if skeleton not in _skeletons:
            raise ValueError(f"cumoe::moe: this process has built no module of {skeleton}")
        # The layer gets aliases: with the first tensor itself, it would keep its own key alive.
        layer = join(_skeletons[skeleton], (x.detach() for x in parts))
        kept = _kept[parts[0]] = _Kept(layer, source, versions)
    elif stale:
        kept.layer.refresh()
        kept.versions = versions
    return kept.layer


def _run(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    # A GPU's result is a view of bytes, and autograd lets no one change an operator's view.
    return layer_of(parts, skeleton)(*inputs).detach()


def _result_like(inputs: list[Tensor], parts: list[Tensor], skeleton: str) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape)


def _refuse_gradient(context: Any, gradient: Tensor) -> NoReturn:
    raise TypeError("cumoe is for inference and has no gradient; call it under torch.no_grad()")


moe = torch.library.custom_op("cumoe::moe", _run, mutates_args=())
moe.register_fake(_result_like)
moe.register_autograd(_refuse_gradient)
