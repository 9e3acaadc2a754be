"""`cumoe info`: of this machine, or of a checkpoint."""

import platform
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress

from .. import __version__
from ..base.display import in_bytes
from ..checkpoints.checkpoint import Checkpoint, as_ranges
from ..checkpoints.survey import Part
from ..formats import Format
from ..runtime.architecture import ARCHITECTURES
from . import machine
from .report import say

PACKAGES = {
    "Core": ("numpy", "ml_dtypes", "huggingface_hub"),
    "CUDA": (*machine.CUPY, "numba-cuda", "cuda-bindings"),
    "NVRTC": ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"),
    "Optional": ("torch", "jax"),
}


def info(args: Namespace) -> None:
    if args.checkpoint is not None:
        describe_checkpoint(Checkpoint(args.checkpoint), args.format)
    elif args.format is not None:
        raise ValueError("info: --format is for the experts of a checkpoint, so name one too")
    else:
        describe_machine()


def describe_machine() -> None:
    """Print what is installed, what is missing and how to get it."""
    say("cumoe", f"{__version__}, on Python {platform.python_version()}")
    for label, names in PACKAGES.items():
        found = [f"{name} {version}" for name in names if (version := machine.version(name))]
        say(label, ", ".join(found) or "none")
    driver = machine.driver_version()
    say("Driver", f"for CUDA {driver}" if driver else "none")
    problems = machine.gpu_problems()
    say("Device", machine.describe("cpu" if problems else "cuda"))
    say("Supports", ", ".join(f"sm_{number}" for number in ARCHITECTURES))
    say("Missing", *problems or ["nothing"])


def describe_checkpoint(checkpoint: Checkpoint, format: Format | None) -> None:
    """Print what `load` would give, and its memory on a GPU. No file of weights is opened."""
    model, layers = checkpoint.model, checkpoint.survey(format)
    if not layers:
        raise ValueError(f"{checkpoint.source} is a dense model: none of its layers is MoE")
    first = model.settings(min(layers))
    for layer in layers:
        model.settings(layer, for_gpu=True)
    say("Model", f"{checkpoint.source}, of type {model.model_type}")
    say("Loads", verdict(checkpoint))
    say("Layers", f"{as_ranges([*layers])} of {len(model.layers)} are MoE")
    sizes = {"H": first.hidden, "I": first.width, "shared I": first.shared_width}
    sizes["latent"] = first.latent * first.is_projected
    routing = f"top {first.k} of {first.outputs} by {first.routing.get('score', 'softmax')}"
    say("Shape", ", ".join([routing, *(f"{name}={n}" for name, n in sizes.items() if n)]))
    say("Experts", *schemes({layer: own.routed for layer, own in layers.items()}))
    if first.shared_width:
        say("Shared", *schemes({layer: own.shared for layer, own in layers.items()}))

    each = [own.nbytes for own in layers.values()]
    lines = [f"{in_bytes(max(each))} for one MoE layer", f"{in_bytes(sum(each))} for all of them"]
    if stored := checkpoint.stored_bytes:
        configs = checkpoint.config, model.config.values
        if "float32" in (own.get(key) for own in configs for key in ("dtype", "torch_dtype")):
            stored //= 2  # A GPU takes it as BF16.
        rest = stored - moe_bytes(checkpoint, None)
        if rest >= 0:  # Otherwise the folder has only some of the files.
            whole = moe_bytes(checkpoint, format) + rest
            lines.append(f"{in_bytes(whole)} with all the other weights of its files")
    say("Memory", *lines)


def moe_bytes(checkpoint: Checkpoint, format: Format | None) -> int:
    """Those of all its MoE layers, with any for images or speech, which a whole model has too."""
    layers = [*checkpoint.survey(format).values()]
    with suppress(ValueError):  # which `verdict` reports
        if (companion := checkpoint.companion()) is not None:
            layers += companion.survey(format).values()
    return sum(layer.nbytes for layer in layers)


def verdict(checkpoint: Checkpoint) -> str:
    try:
        checkpoint.check_whole_model()
    except ValueError as error:
        return f"its MoE layers, but not as a whole model: {error}"
    return "yes, as far as its config tells"


def schemes(layers: dict[int, list[Part]]) -> list[str]:
    """A line for each way in which layers store their experts."""
    kinds = defaultdict(list)
    for layer, parts in layers.items():
        weights = " / ".join(dict.fromkeys(part.weights for part in parts))
        act_format, *others = {part.act_format for part in parts}
        inputs = act_format if act_format and not others else "unquantized"
        kinds[f"{weights} weights, {inputs} activations"].append(layer)
    if len(kinds) == 1:
        return [*kinds]
    return [f"{kind}, in layers {as_ranges(own)}" for kind, own in kinds.items()]
