"""`from_pretrained`: a whole model, in the format that it was published in."""

import os
from functools import partial
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

import cumoe

from ...base.dtypes import BF16, FP16, FP32, INT64
from ...checkpoints.checkpoint import SMALL_FILES
from ...checkpoints.request import ActFormat, Request
from ...checkpoints.sources import Source
from ...verbs.ahead import Compiler, Row
from ..core.scopes import scope
from .configs import configure, generation_config, model_class, stored_dtype, with_towers
from .division import Division
from .logits import record_router_logits
from .modules import Block, Float32Linear, Stored
from .parts import Part, listed, refuse_left_over
from .quantizer import Quantizer, Settings

_ADAPTER = "adapter_config.json"
_HUB_KEYWORDS = ("token", "cache_dir", "local_files_only", "force_download")
_REFUSED_KEYWORDS = (
    *("quantization_config", "experts_implementation", "ignore_mismatched_sizes", "state_dict"),
    *("gguf_file", "subfolder", "variant", "distributed_config", "tp_plan", "tp_size"),
)


def from_pretrained(
    source: Source,
    *,
    format: cumoe.Format | None = None,
    act_format: ActFormat = "checkpoint",
    **keywords: Any,
) -> Any:
    """A transformers model whose MoE blocks and quantized linear layers run on cumoe.

    Weights stay in the checkpoint's format. A tensor that is missing, or left over and able to
    change the result, raises `ValueError`. On a GPU the kernels are compiled while it reads.

    Args:
        source: A folder, or a name on Hugging Face, which is downloaded into the Hub's cache.
        format: What to quantize the experts of an unquantized checkpoint to, as they are read.
        act_format: As in `cumoe.load`. The inputs of linear layers are quantized as published,
            unless it is given.
        keywords: Those of transformers' `from_pretrained`, such as `device_map` and `dtype`.
    """
    for name in _REFUSED_KEYWORDS:
        if keywords.pop(name, None) not in (None, False, "", "cumoe"):
            raise TypeError(f"from_pretrained: cumoe reads the weights itself, and takes no {name}")
    request = Request(format=format, act_format=act_format)
    wants_report = keywords.pop("output_loading_info", False)
    hub = {name: keywords.pop(name) for name in _HUB_KEYWORDS if name in keywords}
    checkpoint, kind = _open(source, request, keywords.pop("revision", None), hub)
    division = Division(checkpoint, request, keywords.get("key_mapping"))

    try:
        model, report = _load_the_rest(kind, division, keywords)
        _refuse_gaps(model, division, report)
        _read_parts(model, division.parts, model.hf_quantizer)
    finally:  # It and its parts refer to each other, so the model would wait for the collector.
        division.parts.clear()
        division.state.clear()

    model._weight_conversions += division.names.converted
    model.hf_quantizer.remove_quantization_config(model)
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    if "quantization_config" in checkpoint.config:
        model.config.quantization_config = checkpoint.config["quantization_config"]
    record_router_logits(model)
    return (model.eval(), report) if wants_report else model.eval()


def _open(
    source: Source, request: Request, revision: str | None, hub: dict[str, Any]
) -> tuple[cumoe.Checkpoint, Any]:
    """The checkpoint and its model's class. What the config rules out is refused at once."""
    if not hub or os.path.isdir(source):
        checkpoint = cumoe.Checkpoint(source, revision=revision)
    else:  # A `Checkpoint` takes these settings only from the environment.
        fetch = partial(snapshot_download, os.fspath(source), revision=revision, **hub)
        described = cumoe.Checkpoint(fetch(allow_patterns=[*SMALL_FILES]))
        model_class(described)
        described.survey(request.format)
        described.check_whole_model()
        others = ["*/*", "consolidated*"]  # the same weights in other layouts
        checkpoint = cumoe.Checkpoint(fetch(allow_patterns="*.safetensors", ignore_patterns=others))
    kind = model_class(checkpoint)
    checkpoint.check_format(request.format)
    checkpoint.check_whole_model()
    return checkpoint, with_towers(kind, checkpoint)


def _load_the_rest(kind: Any, division: Division, keywords: dict[str, Any]) -> Any:
    """The model with all but cumoe's parts, and transformers' report on its tensors."""
    checkpoint = division.checkpoint
    if (checkpoint.download() / _ADAPTER).exists():
        raise ValueError(
            f"{checkpoint.source} has a peft adapter, which cumoe cannot apply: merge it into the "
            f"weights, or take {_ADAPTER} away to load the model without it"
        )
    dtypes = [keywords.pop(name, None) for name in ("dtype", "torch_dtype")]
    dtype = next((each for each in dtypes if each not in (None, "auto")), None)
    config, keywords = configure(kind, checkpoint, keywords)
    keywords.setdefault("generation_config", generation_config(kind, checkpoint))
    return kind.from_pretrained(
        None,
        config=config,
        state_dict=division.state,  # which the quantizer fills, once the model is built
        quantization_config=Settings(division, chooses_dtype=dtype is None),
        dtype=dtype or config.dtype or stored_dtype(checkpoint),
        ignore_mismatched_sizes=True,  # They are refused with the missing ones.
        output_loading_info=True,
        **keywords,
    )


def _refuse_gaps(model: PreTrainedModel, division: Division, report: dict[str, Any]) -> None:
    """transformers only warns of these, and makes up random weights."""
    source = division.checkpoint.source
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} has no tensor for the model's {listed(missing)}")
    # Under a quantizer, some of its releases load a tensor of any shape.
    shapes = {key: x.shape for key, x in model.state_dict().items()}
    shapes |= {key: stored for key, stored, _ in report["mismatched_keys"]}
    for key, shape in shapes.items():
        division.names.check_shape(source, key, shape)
    refuse_left_over(source, report["unexpected_keys"])


def _read_parts(model: PreTrainedModel, parts: list[Part], quantizer: Quantizer) -> None:
    """Read each straight to its device, while the kernels of those before it are compiled."""
    gpus, total = quantizer.gpus(), sum(part.nbytes for part in parts)
    with Compiler() as compiler:
        with tqdm(desc="Loading experts", total=total, unit="B", unit_scale=True) as bar:
            for part in parts:
                place = quantizer.device_of(part.paths[0])
                device = gpus[0] if gpus and place.type == "cpu" else place
                # The scope has CuPy allocate from torch, so that no second pool holds memory.
                with scope(torch.empty(0, device=device)):
                    module = part.read(str(device))
                for layer in (each for each in module.modules() if isinstance(each, Stored)):
                    if gpus:
                        compile_ahead(compiler, layer, device, model.config.dtype)
                    if device != place:
                        _offload(layer, device)
                for path in part.paths:
                    model.set_submodule(path, module)
                bar.update(part.nbytes)
        for _ in tqdm(compiler, desc="Compiling kernels", unit="", disable=not gpus):
            pass


def compile_ahead(
    compiler: Compiler, module: Module, device: torch.device, dtype: torch.dtype
) -> None:
    """Start on the kernels that a module needs, for any number of tokens."""
    layer, half = module.value, BF16 if dtype == torch.bfloat16 else FP16
    rows: dict[str, Row]
    if isinstance(module, Block):
        rows = {"x": ((layer.router.weight.shape[1],), half)}
        if layer.router.table is not None:
            rows["token_ids"] = (), INT64
    else:
        *heads, _, width = layer.weight.shape
        rows = {"x": ((*heads, width), half)}
        if isinstance(module, Float32Linear):
            rows["out"] = (module.out_features,), FP32
    compiler.add(layer, device.index, **rows)


def _offload(module: Module, device: torch.device) -> None:
    """Keep its packed weights on the host, and copy them to the GPU for each call."""
    from accelerate import cpu_offload  # Like transformers, we need it only for a device map.

    cpu_offload(module, device, offload_buffers=True)
