"""`quantize_checkpoint`: from an unquantized checkpoint to a quantized one, a layer at a time."""

import glob
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...base import checks
from ...base.values import move
from ...calibration import Importance
from ...formats import Format
from ...projection import Projection
from ...verbs.quantize import check_searchable
from ..block import Block
from ..checkpoint import Checkpoint, as_ranges, short_errors
from ..experts import Projections, gemms_of, read_matrices
from ..request import Request
from ..sources import Source
from ..storage.tensors import FLOATS
from .destination import as_destination, check_destination, staged
from .encoding import Encoding
from .handover import finish
from .naming import check_joinable, named
from .other_files import copy_other_files, download_other_files
from .writer import Writer

CALL = "quantize_checkpoint"

Formats = Format | Mapping[int, Format | None]


@short_errors()
def quantize_checkpoint(
    source: Source,
    destination: str | os.PathLike[str],
    format: Formats,
    *,
    act_format: Format | None = None,
    zero_points: bool = False,
    importances: Mapping[int, Importance] | None = None,
    device: str = "cpu",
    revision: str | None = None,
) -> Path:
    """Quantize a model's experts, and save the whole model in the compressed-tensors format.

    Routed and shared experts get the bits that `load` would give them. All other tensors and
    files are copied. If it raises or is interrupted, it leaves nothing behind.

    Args:
        source: An unquantized model's folder, or its name on Hugging Face.
        destination: A folder that is new or empty, which is returned.
        format: That of the weights. Or one for each MoE layer, by its index, where None leaves
            that layer as it is.
        act_format: What a runtime is to quantize the experts' inputs to, with dynamic scales.
        zero_points: Give integer codes a zero point for each scale.
        importances: Each layer's, such as `cumoe.interop.transformers.importances` measures.
        device: Where to search for the scales: "cpu", "cuda" or "cuda:N". The bits are the same.
        revision: A branch, tag or commit on Hugging Face.
    """
    checkpoint = Checkpoint(source, revision=revision)
    job = plan_job(checkpoint, destination, format, act_format, zero_points, device)
    return job.run(importances)


@dataclass(frozen=True)
class Job:
    """What `plan_job` has checked. `requests` has those of the layers that are to be quantized."""

    source: Checkpoint
    destination: Path
    requests: Mapping[int, Request]

    def run(self, importances: Mapping[int, Importance] | None) -> Path:
        from tqdm.auto import tqdm

        source, requests = self.source, self._with_importances(importances)
        source.download()
        # This reads every header, so a file that is damaged or missing is found at once.
        sizes = {name: source.entry(name).span.size for name in source.names}
        shards = {glob.escape(source.entry(name).span.file) for name in source.names}
        download_other_files(source.files, shards)
        blocks = {layer: source.block(layer) for layer in requests}
        experts = {layer: source.expert_names(layer) for layer in requests}

        bar = tqdm(desc="Quantizing", total=sum(sizes.values()), unit="B", unit_scale=True)
        with staged(self.destination) as folder, bar:
            copy_other_files(source.files.path, folder, shards)
            writer = Writer(folder)
            for layer, block in blocks.items():
                size = sum(sizes[name] for name in experts[layer])
                for share in write_experts(writer, block, requests[layer]):
                    bar.update(int(share * size))
                writer.end_shard()
                for name in block.tensors.used:
                    del sizes[name]
            for name, size in sizes.items():
                writer.add(name, source.read(name))
                bar.update(size)
            finish(writer, source.config, {layer: block.place for layer, block in blocks.items()})
        return self.destination

    def _with_importances(
        self, importances: Mapping[int, Importance] | None
    ) -> Mapping[int, Request]:
        if importances is None:
            return self.requests
        checks.instance(CALL, "importances", importances, Mapping)
        if missing := [layer for layer in self.requests if importances.get(layer) is None]:
            raise ValueError(f"{CALL}: importances lacks the layers {as_ranges(missing)}")
        requests = {n: replace(own, importance=importances[n]) for n, own in self.requests.items()}
        for layer, request in requests.items():
            request.check_importance(self.source.model.settings(layer))
        return requests


def plan_job(
    source: Checkpoint,
    destination: str | os.PathLike[str],
    format: Formats,
    act_format: Format | None,
    zero_points: bool,
    device: str,
) -> Job:
    """Raises for all that can be known before a weight is downloaded."""
    folder = as_destination(destination)
    formats = formats_by_layer(source, format)
    if act_format is not None:
        checks.instance(CALL, "act_format", act_format, Format)
    integers = [layer for layer, own in formats.items() if own.code.zero is not None]
    if checks.flag(CALL, "zero_points", zero_points) and not integers:
        raise ValueError("zero points are for integer codes, such as those of INT4 or INT8_GROUP")

    encodings = {
        layer: Encoding(own, zero_points and layer in integers, act_format)
        for layer, own in formats.items()
    }
    check_destination(folder, source.files.path, must_be_empty=True)
    if "model_type" not in source.config:
        raise ValueError(f"{source.source} is in Mistral's own layout; give one with a config.json")
    if source.is_quantized:
        raise ValueError(f"{source.source} is quantized already; give the unquantized model")

    requests = {}
    for layer, encoding in encodings.items():
        settings = source.model.settings(layer)
        shared = (settings.hidden, settings.shared_width) if settings.shared_width else ()
        encoding.check_columns(
            f"an expert of layer {layer}", settings.latent, settings.width, *shared
        )
        check_joinable(source.model.family, settings, encoding.format)
        requests[layer] = Request(
            device, encoding.format, act_format, zero_points=encoding.zero_points
        )
    for own in set(formats.values()):
        check_searchable(CALL, own)
    move(np.zeros(1), device)  # It raises if there is no such GPU.
    return Job(source, folder, requests)


def formats_by_layer(source: Checkpoint, format: Formats) -> dict[int, Format]:
    """Those of the layers that are to be quantized."""
    layers = source.moe_layers
    if not isinstance(format, Format | Mapping):
        raise TypeError(
            f"{CALL}: format is {format!r}, but must be a Format, or one for each layer"
        )
    given = dict.fromkeys(layers, format) if isinstance(format, Format) else format
    if odd := given.keys() ^ layers:
        raise ValueError(
            f"{CALL}: format must have just the MoE layers, {as_ranges(layers)}, but differs in "
            f"{min(odd, key=str)!r}; None leaves a layer as it is"
        )
    formats = {layer: own for layer in layers if (own := given[layer]) is not None}
    for layer, own in formats.items():
        checks.instance(CALL, f"format[{layer}]", own, Format)
    if not formats:
        raise ValueError(f"{source.source}: there is no MoE layer to quantize")
    return formats


def write_experts(writer: Writer, block: Block, request: Request) -> Iterator[float]:
    """After each expert, this yields the share of the layer that it was."""
    routed, shared = (len(own[0].linears) if own else 0 for own in (block.routed, block.shared))
    for is_shared, count in (False, routed), (True, shared):
        stored = block.shared if is_shared else block.routed
        importance = request.shared_importance if is_shared else request.importance
        for expert in range(count):
            projections = [*quantized(stored, expert, request, importance)]
            for module, linear in named(block.place, expert, is_shared, projections):
                writer.add_linear(module, linear)
            yield 1 / (routed + shared)


def quantized(
    stored: Projections, expert: int, request: Request, importance: Importance | None
) -> Iterator[Projection]:
    """One expert's gate, up and down. Their biases stay as they are stored."""
    assert not isinstance(request.act_format, str)
    for gemm in gemms_of(stored):
        matrices = read_matrices(gemm, expert, request, importance)
        for projection in gemm:
            linear = projection.linears[expert]
            bias = linear.read("bias", linear.shape[:1], FLOATS) if linear.has("bias") else None
            for rows in projection.rows:
                own = None if bias is None else linear.finite("bias", bias)[rows]
                yield Projection(next(matrices), bias=own, act_format=request.act_format)
