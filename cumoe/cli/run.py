"""`cumoe run`."""

from functools import partial
from typing import Literal

import numpy as np

from .. import checks
from ..checkpoints import load, moe_layers
from ..formats import FP8_BLOCK, FP8_GROUP, Format
from ..interop.dlpack import Array
from ..layer import MoE
from ..qarray import storage
from ..values import check_device, move
from . import accuracy, demo, machine
from .models import random_tokens
from .report import say
from .timing import measure


def run(
    checkpoint: str | None,
    layer: int | None,
    tokens: int,
    device: str | None,
    format: Format | None,
    act_format: Format | Literal["checkpoint"] | None,
) -> None:
    """Run a layer on random tokens and report on it. Raises if an error is over its bound."""
    checks.integer("run", "--tokens", tokens, 1)
    if checkpoint is None and layer is not None:
        raise ValueError("run: --layer picks a layer of a checkpoint, so name one too")
    device = _choose_device(device)
    if checkpoint is None:
        name = "DeepSeek-shaped, with random weights"
        size = demo.CPU_SIZE if check_device(device) is None else demo.FULL_SIZE
        if isinstance(act_format, str):
            act_format = None if format else FP8_GROUP
        moe = demo.deepseek_layer(*size, device, format or FP8_BLOCK, act_format)
        unquantized = partial(demo.deepseek_layer, *size, "cpu", None, None)
    else:
        if layer is None:
            layer = min(moe_layers(checkpoint), default=0)
        name = f"{checkpoint}, layer {layer}"
        moe = load(checkpoint, layer, device=device, format=format, act_format=act_format)
        unquantized = partial(load, checkpoint, layer)
    _say_layer(name, moe)
    x = random_tokens(moe, tokens, device)

    with np.errstate(all="ignore"):  # check_output reports a NaN
        result = measure(moe, x)
    say("Kernels", *result.kernels)
    _say_load(moe, x)
    rate = tokens / result.seconds
    say("Time", f"{result.seconds * 1e3:.3f} ms, {rate:,.0f} tokens/s ({result.method})")
    host, x = moe.to("cpu"), move(x, "cpu")
    reference = accuracy.check_output(host, x, move(result.output, "cpu"))
    if format is not None:
        accuracy.check_weights(unquantized(), format, x, reference)


def _choose_device(device: str | None) -> str:
    device, lines = machine.choose(device)
    say("Device", *lines)
    return device


def _say_layer(name: str, moe: MoE) -> None:
    experts = moe.experts
    count, inner, hidden = experts.up.shape
    static = "" if experts.hidden_scale is None else " with static scales"
    shared = "" if moe.shared is None else ", and a shared expert"
    say(
        "Layer",
        name,
        f"top {moe.router.k} of {count} experts{shared}; H = {hidden}, I = {inner}",
        f"{storage(experts.up)} weights, {experts.act_format or 'unquantized'} activations{static}",
    )


def _say_load(moe: MoE, x: Array) -> None:
    counts = np.bincount(move(moe.route(x)[0], "cpu").ravel(), minlength=len(moe.router))
    width = len(str(counts.max()))
    cells = [f"{count:>{width}}" for count in counts]
    say(
        "Load",
        f"{len(x)} tokens; from {counts.min()} to {counts.max()} on each expert:",
        *(" ".join(cells[first : first + 16]) for first in range(0, len(cells), 16)),
    )
