"""`Checkpoint`: a published model, opened once for all its layers and tensors."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from ..base import checks
from ..calibration import Importance
from ..formats import Format
from ..layer import MoE
from ..shares import Share
from .assembly import Assembly
from .block import Block
from .families import Architecture
from .places import find_place, later_layers
from .request import ActFormat, Request
from .schemes import Method, find_method
from .sources import Source, open_config, open_files
from .storage.folder import Folder
from .storage.safetensors import Entry, Shards
from .storage.tensors import Tensors
from .survey import LayerSurvey, survey

MAX_MESSAGE = 1000

# The configs, and the files of a tokenizer and of its chat template.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")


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


class Checkpoint:
    """A folder with a config and safetensors files, or a model's name on Hugging Face.

    Opening it reads the config alone, and refuses a family or a method that cumoe does not know.
    The index and each shard's header are read once, when they are first needed.

    Args:
        revision: A branch, tag or commit on Hugging Face.

    Attributes:
        source: The folder or the name.
        config: `config.json` as it was parsed, or Mistral's `params.json`.
    """

    @short_errors()
    def __init__(self, source: Source, *, revision: str | None = None) -> None:
        self.files = open_files(source, revision)
        self._config, self._stem = open_config(self.files)
        self.source, self.config = self.files.source, self._config.values
        self.model = Architecture(self._config)
        self._stated_method = find_method(self.files, self._config, names=())

    def __repr__(self) -> str:
        layers = as_ranges(self.moe_layers)
        return f"Checkpoint({self.source!r}: {self.model.model_type}, MoE layers {layers})"

    @property
    def moe_layers(self) -> list[int]:
        """The decoder layers that are MoE."""
        return list(self.model.moe_layers)

    @property
    def prediction_layers(self) -> list[int]:
        """The multi-token prediction layers that are MoE, numbered on from the last layer."""
        return [layer for layer, is_moe in self._later_layers.items() if is_moe]

    @property
    def is_quantized(self) -> bool:
        return self.method is not None

    @short_errors()
    def layer(
        self,
        layer: int,
        *,
        device: str = "cpu",
        format: Format | None = None,
        act_format: ActFormat = "checkpoint",
        share: Share | None = None,
        importance: Importance | None = None,
    ) -> MoE:
        """One MoE layer. The arguments are those of `load`."""
        request = Request(device, format, act_format, share, importance)
        block = self.block(layer, request.for_gpu)
        self.check_format(format)
        return Assembly(block, request).moe()

    @short_errors()
    def download(self) -> Path:
        """Fetch the whole model into the Hugging Face cache, and give its folder.

        That is its weights, configs and tokenizer. Reads then need no network.
        """
        with suppress(ConnectionError):  # Offline, a cached model may lack a file that none reads.
            self.files.download(SMALL_FILES)
        # Nothing large is fetched of a model that cannot be loaded.
        self._survey(Folder(self.files.path), None)
        self.files.download([f"{self._stem}.safetensors", f"{self._stem}.safetensors.index.json"])
        self.files.download(self._shards.shard_files)
        return self.files.path

    # Tensors, by their whole names.

    @property
    def names(self) -> Collection[str]:
        """Those of all the tensors."""
        return self._shards.keys()

    def layer_names(self, layer: int) -> list[str]:
        """Those of the tensors that make up `layer(layer)`."""
        tensors = self.block(layer).tensors
        return [tensors.prefix + name for name in tensors]

    def expert_names(self, layer: int) -> list[str]:
        """Those of them that are the routed and shared experts' weights, scales and biases."""
        return self.block(layer).expert_names()

    @short_errors()
    def entry(self, name: str) -> Entry:
        """A tensor's `dtype`, as safetensors names it, and its `shape`."""
        checks.instance("Checkpoint", "name", name, str)
        if name not in self._shards:
            raise ValueError(f"{self.source} has no tensor {name}")
        return self._shards[name]

    @short_errors()
    def read(self, name: str) -> NDArray[Any]:
        """A tensor, in the shape and the type that it is stored in."""
        self.entry(name)
        return Tensors(self._shards, [name], lambda rest: not rest).array("")

    # For the adapters and the commands.

    @cached_property
    def method(self) -> Method | None:
        """How it is quantized. ModelOpt may say so only in a file of its own."""
        return self._stated_method or find_method(self.files, self._config, self.names)

    @short_errors()
    def companion(self) -> Self | None:
        """The same files, with the layers of the model's second MoE, if it has one."""
        if (model := self.model.companion()) is None:
            return None
        other = copy.copy(self)
        other.model, other._later_layers = model, {}
        return other

    def check_format(self, format: Format | None) -> None:
        """Only an unquantized checkpoint takes one."""
        if format is not None and self.is_quantized:
            raise ValueError(
                f"{self.source} is quantized already, and format={format} is for checkpoints that "
                "are not: leave it out, or load the unquantized model"
            )

    def check_whole_model(self) -> None:
        """Raises if, by the config, a part outside the MoE layers needs a step that cumoe lacks."""
        if self._stated_method is not None:
            self._stated_method.check_whole_model()
        if (companion := self.companion()) is not None:
            companion.survey()

    @short_errors()
    def survey(self, format: Format | None = None) -> dict[int, LayerSurvey]:
        """The schemes and the size of each MoE layer, by the configs alone."""
        return self._survey(self.files, format)

    def _survey(self, files: Folder, format: Format | None) -> dict[int, LayerSurvey]:
        method = self._stated_method = self._stated_method or find_method(files, self._config)
        if method is not None:
            self.check_format(format)
        return {layer: survey(self.model, layer, method, format) for layer in self.moe_layers}

    @property
    def stored_bytes(self) -> int:
        """The size of the files of weights: 0 if a folder has none."""
        return sum(self.files.sizes(f"{self._stem}*.safetensors").values())

    def tensors(self, prefix: str) -> Tensors:
        return Tensors(self._shards, [prefix])

    @short_errors()
    def block(self, layer: int, for_gpu: bool = False) -> Block:
        """Where a layer's tensors are, and in what schemes. No weight is read."""
        layer = checks.integer("load", "layer", layer, -(2**31))  # The config decides the range.
        model = self.model
        later = self._later_layers if layer >= len(model.layers) else {}
        if layer not in model.moe_layers and not later.get(layer):
            problem = "is dense" if layer in model.layers or layer in later else "does not exist"
            others = [other for other, is_moe in later.items() if is_moe]
            raise ValueError(
                f"{self.source}: layer {layer} {problem}; "
                f"the MoE layers are {as_ranges(model.moe_layers + others)}"
            )
        settings = model.settings(layer, for_gpu)
        return Block(self._shards, find_place(model, self._shards, layer), settings, self.method)

    @cached_property
    @short_errors()
    def _shards(self) -> Shards:
        return Shards(self.files, self._stem)

    @cached_property
    def _later_layers(self) -> dict[int, bool]:
        return later_layers(self.model, self._shards)


def as_ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    present = set(numbers)
    firsts = [n for n in numbers if n - 1 not in present]
    lasts = [n for n in numbers if n + 1 not in present]
    runs = (f"{a}-{b}" if a < b else f"{a}" for a, b in zip(firsts, lasts, strict=True))
    return ", ".join(runs) or "none"
