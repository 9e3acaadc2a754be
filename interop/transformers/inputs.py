"""What the MoE layers of a transformers model take in for a text."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from transformers import AutoTokenizer, PreTrainedModel

import cumoe

from ...base import checks
from ...base.values import move
from ...calibration import Importance, importance
from ..core.dlpack import Array
from .loading import from_pretrained
from .modules import Block

Model: TypeAlias = PreTrainedModel | str | os.PathLike[str]
Text: TypeAlias = str | Sequence[int] | Array

BATCH_TOKENS = 4096

_CHARACTERS_PER_TOKEN = 64
"""Far more than any text averages, so the rest of a huge file need not be tokenized."""

_SIGNS_OF_A_BLOCK = {"experts", "router", "router_gate"}


def layer_inputs(
    model: Model, text: Text, *, tokens: int = 4096, context: int = 512, tokenizer: Any = None
) -> dict[int, Array]:
    """The input of each MoE layer, by the index of its decoder layer: `[T, H]`, in NumPy.

    That is what the layer that `cumoe.load` gives for that index takes, in the model's type.

    Args:
        model: A transformers model, on cumoe or not; or a folder or name for `from_pretrained`,
            which loads it on a GPU if there is one.
        text: A string, or its token ids.
        tokens: How many of them to run, at most.
        context: The length of the sequences that they are cut into.
        tokenizer: By default, the one that is stored with the model.
    """
    sequences = _sequences("layer_inputs", model, text, tokens, context, tokenizer)
    return _capture("layer_inputs", _opened(model), sequences)


def importances(
    model: Model, text: Text, *, tokens: int = 4096, context: int = 512, tokenizer: Any = None
) -> dict[int, Importance]:
    """`cumoe.calibration.importance` of each MoE layer, on its inputs for a text.

    The arguments are those of `layer_inputs`. The layers are read, one at a time, from the
    checkpoint that the model was loaded from, since those are the weights to be quantized.
    """
    sequences = _sequences("importances", model, text, tokens, context, tokenizer)
    model, ids = _opened(model), torch.cat(sequences).numpy()
    checkpoint = cumoe.Checkpoint(_source("importances", model, "its layers"))
    device = str(model.device) if model.device.type == "cuda" else "cpu"
    return {
        n: importance(checkpoint.layer(n, device=device), x, ids)
        for n, x in _capture("importances", model, sequences).items()
    }


def _opened(model: Model) -> PreTrainedModel:
    if isinstance(model, PreTrainedModel):
        return model
    return from_pretrained(model, device_map="auto" if torch.cuda.is_available() else None)


def _source(call: str, model: Model, wanted: str) -> str:
    """A `Block` knows the very folder that it was read from, whatever the revision."""
    if not isinstance(model, PreTrainedModel):
        return os.fspath(model)
    folders = (block.source for block in model.modules() if isinstance(block, Block))
    if not (source := next(folders, None) or model.name_or_path):
        raise ValueError(f"{call}: this model is from no checkpoint, which would have {wanted}")
    return str(source)


def _stored_tokenizer(call: str, model: Model) -> Any:
    """If its files are missing, transformers may make one up that has only special tokens."""
    source = _source(call, model, "a tokenizer; pass tokenizer= or token ids")
    tokenizer = AutoTokenizer.from_pretrained(source)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise FileNotFoundError(f"{call}: {source} has no vocabulary, such as tokenizer.json")
    return tokenizer


def _sequences(
    call: str, model: Model, text: Text, tokens: int, context: int, tokenizer: Any
) -> list[Tensor]:
    """The text's ids. Each sequence of a string starts as the tokenizer starts any text."""
    if not isinstance(model, PreTrainedModel | str | os.PathLike):
        raise TypeError(
            f"{call}: model is a {type(model).__name__}, but must be a transformers model, "
            "a folder or a name"
        )
    checks.integer(call, "tokens", tokens, 1)
    checks.integer(call, "context", context, 2)
    start: list[int] = []
    if isinstance(text, str):
        if not text.strip():
            raise ValueError(f"{call}: text is empty")
        if tokenizer is None:
            tokenizer = _stored_tokenizer(call, model)
        text = tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * tokens], verbose=False)
        if text[:1] == [tokenizer.bos_token_id]:
            start, text = text[:1], text[1:]
    try:
        ids = torch.as_tensor(text).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{call}: text must be one string, or a sequence of token ids") from None
    if not ids.numel():
        raise ValueError(f"{call}: text is empty")
    if ids.is_floating_point() or ids.ndim not in (1, 2):
        raise TypeError(f"{call}: text is {ids.dtype} {list(ids.shape)}, but ids are integers [T]")
    pieces = (part for row in torch.atleast_2d(ids) for part in row.split(context - len(start)))
    sequences = []
    for piece in pieces:
        sequences.append(torch.cat([torch.tensor(start).long(), piece.long()])[:tokens])
        if not (tokens := tokens - len(sequences[-1])):
            break
    return sequences


def _capture(call: str, model: PreTrainedModel, sequences: list[Tensor]) -> dict[int, Array]:
    """Run all but the model's head. It is left as it was found."""
    model = getattr(model, "thinker", model)  # Qwen3-Omni's language model
    blocks, seen = dict(_blocks(model)), defaultdict(list)
    refusal = f"{call}: {type(model).__name__} is not one stack of layers with experts"
    if not blocks or model.config.is_encoder_decoder:
        raise ValueError(refusal)
    embedding, ids = model.get_input_embeddings(), torch.cat(sequences)
    if ids.min() < 0 or ids.max() >= len(embedding.weight):
        raise ValueError(f"{call}: token ids must be from 0 to {len(embedding.weight) - 1}")

    def keep(block: Module, args: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        x = args[0] if args else keywords["hidden_states"]
        seen[block].append(x.flatten(0, -2).to("cpu", copy=True))

    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for block in blocks:
            undo.enter_context(block.register_forward_pre_hook(keep, with_kwargs=True))
        for batch in _batches(sequences):
            model.base_model(input_ids=batch.to(model.device), use_cache=False)
    # The blocks of a vision tower or of a prediction layer are not called, and so are left out.
    if not seen or len({blocks[block] for block in seen}) < len(seen):
        raise ValueError(refusal)
    return {blocks[block]: move(torch.cat(seen.pop(block)), "cpu") for block in list(seen)}


def _blocks(model: PreTrainedModel) -> Iterator[tuple[Module, int]]:
    """Each module whose first argument is a MoE layer's input, with the index of its layer."""
    for layers in model.modules():
        for index, layer in enumerate(layers) if isinstance(layers, ModuleList) else ():
            children = dict(layer.named_children())
            if "router" in children and not isinstance(children.get("experts"), Block | None):
                yield children["router"], index  # Gemma 4 has no block around these two.
            for name, child in children.items():
                within = {path.rpartition(".")[2] for path, _ in child.named_modules()}
                has_experts = within & _SIGNS_OF_A_BLOCK and "attention" not in name
                if has_experts or any(isinstance(each, Block) for each in child.modules()):
                    yield child, index


def _batches(sequences: list[Tensor]) -> Iterator[Tensor]:
    """Neighbours of one length run together, so that each layer's weights are read less often."""
    for length, alike in groupby(sequences, len):
        yield from torch.stack(list(alike)).split(max(BATCH_TOKENS // length, 1))
