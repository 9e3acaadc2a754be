"""Routed experts outside the blocks that `cumoe.load` reads, which keep the model's own routers.

They are ERNIE-4.5-VL's, and those of Qwen3-Omni's talker. transformers' rules for stacking them say
which of the checkpoint's modules each expert is made of.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.nn import Module

import cumoe

from ...checkpoints.block import alike, outlines
from ...checkpoints.experts import check_types, read_activations, read_biases, read_weights
from ...checkpoints.linear import Linear
from ...checkpoints.survey import searched_bytes
from ...shares import WHOLE
from .experts import fused, is_experts, parameter_names
from .modules import Experts
from .parts import Modules, Part, refuse_left_over


def are_experts(modules: Modules, group: list[str]) -> bool:
    """Whether transformers would stack these modules' weights for a module of routed experts."""
    owner = modules.owner_of(group[0])
    return owner is not None and is_experts(owner)


def expert_parts(modules: Modules, groups: list[list[str]]) -> list[Part]:
    """One for each module of experts that these groups make up."""
    stacks: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    for group in groups:
        for key, numbers in modules.names.trace({f"{m}.weight": 1 for m in group}).items():
            path, _, parameter = key.rpartition(".")
            stacks[path][parameter] = np.array(group)[numbers]

    parts = []
    for path, own in stacks.items():
        replaces = modules.model.get_submodule(path)
        count, hidden, width = replaces.down_proj.shape
        first, down = parameter_names(replaces)[:2]
        for name, matrices in (first, 1 + replaces.has_gate), (down, 1):
            if name not in own or own[name].shape != (count, matrices):
                raise ValueError(
                    f"{modules.checkpoint.source} does not have the {count} experts of the "
                    f"model's {path}.{name}"
                )
        table, format = np.hstack([own[first], own[down]]), modules.request.format
        if format is None:
            nbytes = sum(map(modules.nbytes, table.flat))
        else:
            nbytes = table.size * searched_bytes(format, (width, hidden))
        read = partial(_read, modules, table.tolist(), replaces)
        parts.append(Part(modules.names.tied_to(path), read, nbytes))
    return parts


def _read(modules: Modules, modules_of: list[list[str]], replaces: Module, device: str) -> Experts:
    checkpoint, request = modules.checkpoint, replace(modules.request, device=device)
    count, hidden, width = replaces.down_proj.shape
    projections = []
    for i, outline in enumerate(outlines(len(modules_of[0]), replaces.has_gate, hidden, width)):
        linears = [Linear(modules.tensors, own[i], outline.shape) for own in modules_of]
        projections.append(alike(linears, outline, checkpoint.method, routed=True))
    if request.format is None:
        check_types(projections)

    biases = read_biases(projections, range(count), replaces.has_bias)
    experts = cumoe.Experts(
        **read_weights(projections, biases, WHOLE, request),
        **read_activations(projections, request, checkpoint.is_quantized, is_weighted=False),
        activation=fused(replaces).arguments()["activation"],
    )
    names = [name for own in modules_of for module in own for name in modules.tensors_of[module]]
    refuse_left_over(checkpoint.source, {*names} - modules.tensors.used)

    made = Experts(experts, modules_of, replaces.config.num_experts_per_tok)
    made.to(modules.model.config.dtype)
    made.source, made.stored_as = modules.folder, names
    return made
