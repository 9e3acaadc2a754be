"""Collects a checkpoint's tensors into shards, and ends with their index and config.json."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.dtypes import FP32
from ...projection import Projection
from ...qarray import QArray
from ..storage.folder import CONFIG
from .encoding import Encoding

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 1 << 30
"""A shard is held in memory until it is written."""


class Writer:
    """Fills `folder` with a checkpoint.

    Attributes:
        names: Those of the tensors so far.
        modules: The quantized ones, by their encoding.
    """

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self.folder, self._shard_bytes = folder, shard_bytes
        self.names: set[str] = set()
        self.modules: dict[Encoding, list[str]] = defaultdict(list)
        self._shards: list[list[str]] = []
        self._pending: dict[str, NDArray[Any]] = {}
        self._pending_bytes = self._total_bytes = 0

    def add(self, name: str, tensor: NDArray[Any]) -> None:
        if self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self.end_shard()
        # safetensors writes an array's memory as it lies, whatever its strides.
        self._pending[name] = np.asarray(tensor, order="C")
        self._pending_bytes += tensor.nbytes
        self.names.add(name)

    def add_linear(self, module: str, linear: Projection) -> None:
        """A linear layer that is on the CPU, quantized or not."""
        tensors: dict[str, Any] = {"weight": linear.weight}
        if isinstance(q := linear.weight, QArray):
            scale = linear.input_scale
            encoding = Encoding(q.format, q.zero is not None, linear.act_format, scale is not None)
            encoding.check_columns(module, q.shape[1])
            self.modules[encoding].append(module)
            tensors = encoding.tensors(q, None if scale is None else np.asarray(scale, FP32))
        if linear.bias is not None:
            tensors["bias"] = linear.bias
        for suffix, tensor in tensors.items():
            self.add(f"{module}.{suffix}", tensor)

    def end_shard(self) -> None:
        """Writes what has been added, and frees it."""
        from safetensors.numpy import save_file

        if not self._pending:
            return
        with write_errors(self.folder):
            save_file(self._pending, self._part(len(self._shards)), {"format": "pt"})
        self._shards.append(list(self._pending))
        self._total_bytes += self._pending_bytes
        self._pending, self._pending_bytes = {}, 0

    def quantization_config(self) -> dict[str, Any]:
        layouts = {encoding.layout for encoding in self.modules}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "config_groups": {
                f"group_{i}": encoding.config_group(targets(modules))
                for i, (encoding, modules) in enumerate(self.modules.items())
            },
            "ignore": [],
        }

    def finish(self, config: dict[str, Any]) -> None:
        """Names the shards, now that their number is known, and writes the index and `config`."""
        self.end_shard()
        weight_map: dict[str, str] = {}
        index = self.folder / INDEX
        index.touch()
        for i, names in enumerate(self._shards):
            file = f"model-{i + 1:05}-of-{len(self._shards):05}.safetensors"
            # safetensors makes its files private, where others get what the umask allows.
            self._part(i).rename(self.folder / file).chmod(index.stat().st_mode)
            weight_map |= dict.fromkeys(names, file)
        write_json(index, {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map})
        write_json(self.folder / CONFIG, config)

    def _part(self, shard: int) -> Path:
        return self.folder / f"shard-{shard}.part"


@contextmanager
def write_errors(folder: Path) -> Iterator[None]:
    """safetensors has an error of its own, even for a full disk."""
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write to {folder}: {error}") from error


def targets(modules: list[str]) -> list[str]:
    """Patterns for these modules: one for each projection, over its layers and any expert.

    A name's first number is taken for its layer's.
    """
    layers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    patterns = []
    for module in map(re.escape, modules):
        if found := re.fullmatch(r"(.*?\.)(\d+)(\\\..*)", module):
            head, layer, tail = found.groups()
            layers[head, re.sub(r"(?<=experts\\\.)\d+", r"\\d+", tail)][layer] = None
        else:
            patterns.append(module)
    patterns += [f"{head}({'|'.join(own)}){tail}" for (head, tail), own in layers.items()]
    return [f"re:{pattern}$" for pattern in patterns]


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
