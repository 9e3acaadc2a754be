"""The quantized linear layers outside the MoE blocks, which stay quantized.

transformers splits, joins or reorders some weights as it loads them, such as a fused QKV. Rows are
quantized apart from one another but for their scales, so the same is done here to the codes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import Module

import cumoe

from ...base.values import move
from ...checkpoints.schemes import shape_of
from ...checkpoints.slicing import take_rows
from .modules import Float32Linear, Joined, Linear
from .parts import Modules, Part

_KINDS = {
    "Linear.forward": Linear,
    "DeepseekV4GroupedLinear.forward": Linear,
    "ErgoLinearWithFP32Output.forward": Float32Linear,
}
"""What takes the place of a `torch.nn.Linear` or of a subclass, by the method that it runs.

`make census` checks that no family has another.
"""


class Piece(NamedTuple):
    """These `rows` of one of the checkpoint's modules, which has `height` of them in all."""

    module: str
    height: int
    rows: NDArray[Any]


def linear_parts(modules: Modules, group: list[str]) -> list[Part]:
    """Those made of a group that is converted together: none, unless it is linear and has codes."""
    names, weight = modules.names, f"{group[0]}.weight"
    if not any(map(modules.is_quantized, group)):
        return []
    owner = modules.owner_of(group[0])
    if not isinstance(owner, torch.nn.Linear) or type(owner).forward.__qualname__ not in _KINDS:
        return []
    if not names.is_converted(weight):
        height = len(owner.weight)
        pieces = {str(names.key_of(weight)): [Piece(group[0], height, np.arange(height))]}
    elif names.keeps_rows(weight):
        pieces = dict(_traced(modules, group))
    else:
        return []

    parts = []
    for key, own in pieces.items():
        paths = names.tied_to(key.removesuffix(".weight"))
        replaces, *tied = map(modules.model.get_submodule, paths)
        if any(type(other) is not type(owner) for other in (replaces, *tied)):
            return []
        is_wide = names.is_kept_in_float32(key)
        kind = Float32Linear if is_wide else _KINDS[type(owner).forward.__qualname__]
        nbytes = sum(modules.nbytes(p.module) * len(p.rows) // p.height for p in own)
        parts.append(Part(paths, partial(_read, modules, own, kind, replaces), nbytes))
    return parts


def _traced(modules: Modules, group: list[str]) -> Iterator[tuple[str, list[Piece]]]:
    """Each weight that transformers would make of the group, and its runs of rows."""
    heights = [shape_of(modules.tensors, each, modules.checkpoint.method)[0] for each in group]
    starts = np.cumsum([0, *heights])
    traced = modules.names.trace({f"{m}.weight": n for m, n in zip(group, heights, strict=True)})
    for key, numbers in traced.items():
        if len(numbers) != (wanted := modules.names.shape_of(key)[0]):
            raise ValueError(
                f"{modules.checkpoint.source}: {key} gets {len(numbers)} rows from "
                f"{' and '.join(group)}, but the model needs {wanted}"
            )
        owners = np.searchsorted(starts, numbers, "right") - 1
        cuts = np.flatnonzero(np.diff(owners)) + 1
        runs = zip(owners[[0, *cuts]], np.split(numbers, cuts), strict=True)
        yield key, [Piece(group[i], heights[i], run - starts[i]) for i, run in runs]


def _read(
    modules: Modules, pieces: list[Piece], kind: type[Linear], replaces: Module, device: str
) -> Module:
    linears = [_read_piece(modules, piece, kind, replaces, device) for piece in pieces]
    return Joined(linears) if linears[1:] else linears[0]


def _read_piece(
    modules: Modules, piece: Piece, kind: type[Linear], replaces: Module, device: str
) -> Linear:
    module, height, rows = piece
    stored = modules.read(module, replaces.bias is not None, (height, replaces.weight.shape[1]))
    if not modules.request.keeps_activations:
        stored = stored._replace(act_format=None, input_scale=None)
    if hasattr(replaces, "n_groups"):  # DeepSeek-V4 has a matrix for each group of heads.
        rows = rows.reshape(replaces.n_groups, -1)
    is_whole = np.array_equal(rows, np.arange(height))
    weight: Any
    weight, bias = (stored.weight, stored.bias) if is_whole else rows_of(stored, rows)
    dtype, is_quantized = modules.model.config.dtype, modules.is_quantized(module)
    if not is_quantized:  # It is joined to a layer that is quantized.
        weight = weight.astype(move(torch.empty(0, dtype=dtype), "cpu").dtype, copy=False)
    weight, bias, scale = move((weight, bias, stored.input_scale), device)
    projection = cumoe.Projection(
        weight.packed() if is_quantized else weight,
        bias=bias,
        act_format=stored.act_format,
        input_scale=scale,
    )
    made = kind(projection, dtype)
    made.source, made.stored_as = modules.folder, modules.tensors_of[module]
    made.rows = None if is_whole else rows
    return made


def rows_of(stored: Any, rows: NDArray[Any]) -> tuple[cumoe.QArray, NDArray[Any] | None]:
    """Those of a linear layer's weight and bias."""
    return take_rows(stored.weight, rows), None if stored.bias is None else stored.bias[rows]
