"""Static scales of activations that vLLM would drop, because its own kernels scale by token."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ...checkpoints.schemes.patterns import MIXTRAL_NAMES

Named = tuple[str, Tensor]

_PROJECTION = re.compile(r"(.*\bexperts\.\d+)\.(\w+)\.(\w+)")
_USUAL_NAMES = {mixtral: usual for usual, mixtral in MIXTRAL_NAMES.items()}


def add_parameters(layer: Any, suffix: str) -> None:
    """Give a `RoutedExperts` the parameters for them, if it has none. They start as NaN."""
    for prefix, projections in ("w13", layer.moe_config.w13_num_shards), ("w2", 1):
        if getattr(layer, name := f"{prefix}_{suffix}", None) is None:
            shape = layer.local_num_experts, projections
            scales = torch.nn.Parameter(torch.full(shape, torch.nan, dtype=torch.float32), False)
            scales.weight_loader = MethodType(_load, layer)
            setattr(layer, name, scales)


def _load(
    layer: Any,
    param: Tensor,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    """Like `RoutedExperts.weight_loader`, which would keep just one scale for gate and up."""
    local = layer._map_global_expert_id_to_local_expert_id(expert_id)
    if local >= 0:
        param.data[local, int(shard_id == "w3")].copy_(loaded_weight.reshape(()))
    return bool(local >= 0)


def keeping_mapper(config: Any, stock: Callable[..., Any]) -> Any:
    """vLLM's renaming of a W4AFP8 checkpoint's tensors, without the rule that drops the scales."""
    mapper = stock(config)
    return replace(
        mapper,
        orig_to_new_regex={old: new for old, new in mapper.orig_to_new_regex.items() if new},
        weights_transforms=[*mapper.weights_transforms, _named_like_weights],
    )


def _named_like_weights(tensors: Iterable[Named]) -> Iterator[Named]:
    """W4AFP8's scales may be under Mixtral's names for the projections, and its weights not.

    So scales wait until some weight has shown which names the model knows.
    """
    waiting: list[Named] = []
    renames: dict[str, str] | None = None
    for name, tensor in tensors:
        found = _PROJECTION.fullmatch(name)
        if found and found[3] == "input_scale":
            waiting.append((name, tensor.clone()))  # a loader may reuse its buffer
        else:
            yield name, tensor
            if found:
                renames = _USUAL_NAMES if found[2] in MIXTRAL_NAMES else {}
        while waiting and renames is not None:
            name, tensor = waiting.pop()
            expert, projection, suffix = name.rsplit(".", 2)
            yield f"{expert}.{renames.get(projection, projection)}.{suffix}", tensor
    yield from waiting
