"""`load`: from a checkpoint's name to a `MoE`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ..base import checks
from ..base.values import check_device
from ..formats import Format
from ..layer import MoE
from ..shares import WHOLE, Share
from .block import Block
from .config import Config
from .families import Architecture
from .schemes import find_method
from .storage.documents import read_object
from .storage.folder import Folder, snapshot_of
from .storage.safetensors import Shards
from .storage.tensors import Tensors

Source = str | os.PathLike[str]

MAX_MESSAGE = 1000


@contextmanager
def short_errors() -> Iterator[None]:
    """Cuts the middle out of a message that quotes a huge name or value from a file."""
    try:
        yield
    except (ValueError, OSError) as error:
        if len(text := str(error)) <= MAX_MESSAGE:
            raise
        kind, half = ValueError if isinstance(error, ValueError) else OSError, MAX_MESSAGE // 2
        raise kind(f"{text[: half - 5]} ... {text[-half:]}") from None


@short_errors()
def load(
    source: Source,
    layer: int,
    *,
    device: str = "cpu",
    format: Format | None = None,
    act_format: Format | Literal["checkpoint"] | None = "checkpoint",
    revision: str | None = None,
    share: Share | None = None,
) -> MoE:
    """One MoE layer of a checkpoint. Only that layer's tensors are downloaded and read.

    Args:
        source: A folder with `config.json` and safetensors files, or a name on Hugging Face.
        layer: The index of a decoder layer, from 0.
        device: "cpu", "cuda" or "cuda:N". On a GPU, float32 weights are rounded to BF16.
        format: What to quantize the experts of an unquantized checkpoint to, as they are read.
        act_format: What the experts' inputs are quantized to: a `Format`, with dynamic scales;
            None for nothing; or "checkpoint" for what the model was published with. Its static
            scales are kept if all experts have the same, and otherwise each token gets its own.
            Experts that a quantized checkpoint left unquantized take unquantized inputs.
        revision: A branch, tag or commit on Hugging Face.
        share: Read only one rank's experts, and only its slice of them: see `cumoe.parallel`.
    """
    checks.integer("load", "layer", layer, -(2**31))  # Any integer: the config decides the range.
    is_checkpoints = isinstance(act_format, str) and act_format == "checkpoint"
    if not (is_checkpoints or isinstance(act_format, Format | None)):
        raise TypeError(
            f"load: act_format is {act_format!r}, but must be a Format, None or 'checkpoint'"
        )
    if format is not None:
        checks.instance("load", "format", format, Format)
    if not isinstance(share, Share | None):
        raise TypeError(f"load: share is {share!r}, but must be a cumoe.parallel.Share or None")
    for_gpu = check_device(device) is not None

    files = open_files(source, revision)
    config = read_config(files, "config.json")
    model = Architecture(config, for_gpu)
    if layer not in model.moe_layers:
        problem = "is dense" if layer in model.layers else "does not exist"
        raise ValueError(
            f"{files.source}: layer {layer} {problem}; "
            f"the MoE layers are {as_ranges(model.moe_layers)}"
        )
    tensors = Tensors(Shards(files), model.family.prefixes(layer))
    method = find_method(files, config, tensors)
    if method is not None and format is not None:
        raise ValueError(
            f"{files.source} is quantized already, and format={format} is for checkpoints that "
            "are not: leave it out, or load the unquantized model"
        )
    return Block(model, tensors, method, format, act_format, device).moe(share or WHOLE)


@short_errors()
def moe_layers(source: Source, *, revision: str | None = None) -> list[int]:
    """The layers of a checkpoint that `load` accepts. Only `config.json` is downloaded and read."""
    return Architecture(read_config(open_files(source, revision), "config.json")).moe_layers


def open_files(source: Source, revision: str | None) -> Folder:
    """The folder that `source` names if there is one, and otherwise the model on Hugging Face."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"load: source is {source!r}, but must be a folder or a model's name")
    if not isinstance(revision, str | None):
        raise TypeError(f"load: revision is {revision!r}, but must be a string or None")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"{source} is a folder, and revision is for Hugging Face names only")
        return Folder(snapshot_of(path))
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the folder that holds config.json")
    if not isinstance(source, str):
        raise FileNotFoundError(f"{source}: no such folder")

    from .storage.hub import Hub  # Slow to import.

    return Hub(source, revision)


def read_config(files: Folder, file: str) -> Config:
    return Config(read_object(files, file), f"{files.source}/{file}")


def as_ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    present = set(numbers)
    firsts = [n for n in numbers if n - 1 not in present]
    lasts = [n for n in numbers if n + 1 not in present]
    runs = (f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True))
    return ", ".join(runs) or "none"
