"""`save_pretrained`, for a model that has modules of cumoe's.

transformers saves all else, and the result is written as `cumoe quantize` writes a checkpoint.
transformers has no hook for that, so importing this module wraps the method.
"""

import inspect
import re
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.utils import cached_file
from transformers.utils.hub import convert_file_size_to_int

import cumoe

from ...base.values import move
from ...checkpoints.places import Place, places_of
from ...checkpoints.schemes import read_linear
from ...checkpoints.writing.destination import as_destination, check_destination, staged
from ...checkpoints.writing.handover import finish
from ...checkpoints.writing.loaded import LayerWriter
from ...checkpoints.writing.other_files import copy_other_files
from ...checkpoints.writing.writer import SHARD_BYTES, Writer, write_errors
from .. import torch as on_torch
from .linears import rows_of
from .modules import Block, Joined, Linear, Stored
from .names import Names

_stock = PreTrainedModel.save_pretrained
_OF_NO_EFFECT = ("token", "save_peft_format", "safe_serialization")
_LAYER = re.compile(r"(?:layers|blocks)\.(\d+)\.")
_BAND_ROWS = 1024
"""So many are decoded at once: a whole `lm_head` would take gigabytes."""


@wraps(_stock)
def save_pretrained(model: PreTrainedModel, *args: Any, **keywords: Any) -> None:
    kinds = (Block, Linear, on_torch.Experts)
    ours = {path: module for path, module in model.named_modules() if isinstance(module, kinds)}
    if not ours or getattr(model, "_hf_peft_config_loaded", False):  # Then it saves the adapter.
        _stock(model, *args, **keywords)
        return

    signature = inspect.signature(_stock)
    given = signature.bind(model, *args, **keywords).arguments
    given |= given.pop("kwargs", {})
    del given["self"]
    destination = as_destination(given.pop("save_directory"))
    shard_bytes = convert_file_size_to_int(given.pop("max_shard_size", SHARD_BYTES))
    is_writing = given.pop("is_main_process", True)
    for name, value in given.items():
        default = getattr(signature.parameters.get(name), "default", None)
        if value is not default and name not in _OF_NO_EFFECT:
            raise TypeError(f"save_pretrained: a model that has cumoe's modules takes no {name}")
    if is_writing:
        _save(model, ours, destination, shard_bytes)


PreTrainedModel.save_pretrained = save_pretrained


def _save(
    model: PreTrainedModel, ours: dict[str, Module], destination: Path, shard_bytes: int
) -> None:
    _check_layers_are_in_place(model)
    source = _source(ours)
    source_folder = source.files.path if source else _cached_folder(model)
    check_destination(destination, source_folder, must_be_empty=False)
    # A folder that is not empty may have a tokenizer, which must not be mixed with the source's.
    is_new = not destination.exists() or not any(destination.iterdir())

    with staged(destination) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        rest = _save_the_rest(model, Path(scratch))
        names = {name: name for name in rest.names} | _published_names(model, source, rest)
        writer = Writer(folder, shard_bytes)
        layers = LayerWriter(writer, move(torch.empty(0, dtype=model.dtype), "cpu").dtype)
        places: dict[int, Place] = {}
        _add_linears(layers, ours, source, names.values())
        for path, module in ours.items():
            if source is not None and isinstance(module, Block):
                block = _stored_block(path, module, source)
                _check_is_among(path, block.place, names.values())
                layers.add_block(_on_cpu(module), block)
                if not module.is_companion:  # whose modules transformers stacks itself
                    places[module.index] = block.place
                writer.end_shard()
            elif not isinstance(module, Linear):
                layer, place = _place_of(path, rest, taken=places)
                layers.add_experts(place, _on_cpu(module))
                places[layer] = place
                writer.end_shard()

        for name, new in names.items():
            writer.add(new, rest.read(name))
        copy_other_files(rest.files.path, folder)
        if is_new and source_folder is not None:
            copy_other_files(source_folder, folder)
        finish(writer, rest.config, places, any(map(_is_rearranged, model.modules())))


def _stored_block(path: str, module: Block, source: cumoe.Checkpoint) -> Any:
    if (own := source.companion() if module.is_companion else source) is None:
        raise ValueError(f"save_pretrained: the config of {source.source} turns {path} off")
    return own.block(module.index)


def _add_linears(
    layers: LayerWriter, ours: dict[str, Module], source: Any, others: Iterable[str]
) -> None:
    """Each of the source's modules once, however transformers had split or reordered it."""
    theirs, added = {name.rpartition(".")[0] for name in others}, set()
    for path, module in ours.items():
        if isinstance(module, Linear):
            name, linear = module.stored_as[0].rpartition(".")[0], _on_cpu(module)
            if module.rows is not None:
                stored = read_linear(source.tensors(""), name, source.method)
                if name in theirs or not _is_same(linear, *rows_of(stored, module.rows)):
                    raise ValueError(
                        f"save_pretrained: {path} is made of {name}, which is copied from "
                        f"{source.source}, but the model's has changed; change it there instead"
                    )
                linear = replace(linear, weight=stored.weight, bias=stored.bias)
            if name not in added:
                layers.add_linear(name, linear)
                added.add(name)


def _is_rearranged(module: Module) -> bool:
    return isinstance(module, Joined) or (isinstance(module, Linear) and module.rows is not None)


def _is_same(linear: cumoe.Projection, weight: cumoe.QArray, bias: Any) -> bool:
    """By their values, since packing may have rearranged the scales."""
    bands = (
        np.s_[..., row : row + _BAND_ROWS, :] for row in range(0, weight.shape[-2], _BAND_ROWS)
    )
    pairs = ((cumoe.dequantize(linear.weight[b]), cumoe.dequantize(weight[b])) for b in bands)
    own_bias, bias = (0 if each is None else each for each in (linear.bias, bias))
    return bool(np.all(own_bias == bias)) and all(np.array_equal(*pair) for pair in pairs)


def _check_layers_are_in_place(model: PreTrainedModel) -> None:
    """What `from_pretrained` read gets its source's names, which have the number of its layer."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Stored) and module.stored_as:
            then, now = (_LAYER.search(name) for name in (module.stored_as[0], path))
            if then and now and then[1] != now[1]:
                raise ValueError(
                    f"save_pretrained: {path} was loaded as part of layer {then[1]}, and can be "
                    "saved only there; drop, move or repeat layers in transformers' own model, "
                    "save that, and then quantize it"
                )


def _check_is_among(path: str, place: Place, others: Iterable[str]) -> None:
    """A part of a model, such as its language model, has other names for the rest of a layer."""
    if not any(name.startswith(place.prefix) for name in others):
        raise ValueError(
            f"save_pretrained: {path} is saved under its source's name, {place.prefix}*, which the "
            "rest of this model does not have; save the whole model that from_pretrained gave"
        )


def _source(ours: dict[str, Module]) -> cumoe.Checkpoint | None:
    """The checkpoint that `from_pretrained` read the modules from, if it read any."""
    folders = {module.source for module in ours.values() if isinstance(module, Stored)}
    if not folders:
        return None
    folder, *others = folders
    if folder is None or others:
        raise ValueError("save_pretrained: cumoe's modules must all come from one from_pretrained")
    if not Path(folder).is_dir():
        raise FileNotFoundError(
            f"save_pretrained: some tensors are copied from {folder}, which the model was loaded "
            "from, but that is gone"
        )
    return cumoe.Checkpoint(Path(folder))


def _cached_folder(model: PreTrainedModel) -> Path | None:
    """Where transformers loaded a model from, if it did and that is still there."""
    if model.name_or_path:
        with suppress(OSError, ValueError):
            commit = getattr(model.config, "_commit_hash", None)
            file = cached_file(
                model.name_or_path, "config.json", revision=commit, local_files_only=True
            )
            return Path(file).parent if file else None
    return None


def _save_the_rest(model: PreTrainedModel, folder: Path) -> cumoe.Checkpoint:
    """transformers unties and renames the tensors that are its own, and writes the config."""
    modules = model.named_modules(remove_duplicate=False)
    kinds = (on_torch.MoE, on_torch.Linear, on_torch.Experts)
    inside = tuple(f"{path}." for path, module in modules if isinstance(module, kinds))
    state = {key: value for key, value in model.state_dict().items() if not key.startswith(inside)}
    with write_errors(folder):
        _stock(model, folder, state_dict=state)
    return cumoe.Checkpoint(folder)


def _on_cpu(module: Module) -> Any:
    """A module's value, in NumPy."""
    context = nullcontext()
    if hasattr(module, "_hf_hook"):  # Its weights may be offloaded.
        from accelerate.utils import align_module_device

        context = align_module_device(module)
    with context:
        value = module.value
        return move(value.experts if isinstance(module, on_torch.Experts) else value, "cpu")


def _place_of(path: str, rest: cumoe.Checkpoint, taken: dict[int, Place]) -> tuple[int, Place]:
    """The layer of experts that `quantize` made, and where the rest of their block was saved."""
    for layer in {int(number) for number in re.findall(r"\.(\d+)\.", path)[-1:]} - taken.keys():
        for place in places_of(rest.model, layer) if layer in rest.moe_layers else ():
            if any(name.startswith(place.prefix + place.name("")) for name in rest.names):
                return layer, place
    raise ValueError(
        f"save_pretrained: {path.removesuffix('.quantized')} is quantized, but only the experts of "
        "the language model's own layers can be saved so"
    )


def _published_names(
    model: PreTrainedModel, source: cumoe.Checkpoint | None, rest: cumoe.Checkpoint
) -> dict[str, str]:
    """The source's names for tensors that transformers saved under others, as it does Kimi's."""
    if source is None:
        return {}
    names = Names(model, None)
    blocks = {name for layer in source.moe_layers for name in source.layer_names(layer)}
    blocks |= {name for own in model.modules() if isinstance(own, Block) for name in own.stored_as}

    def by_key(own: set[str]) -> dict[str | None, str]:
        return {names.key_of(name): name for name in own if not names.is_converted(name)}

    saved = by_key({*rest.names} - {*source.names})
    published = by_key({*source.names} - {*rest.names} - blocks)
    return {saved[key]: published[key] for key in saved.keys() & published.keys() - {None}}
