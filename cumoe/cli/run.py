"""`cumoe run`."""

import numpy as np

from ..base import checks
from ..base.values import move
from ..formats import Format
from ..interop.core.dlpack import Array
from ..layer import MoE
from ..qarray import storage
from . import accuracy, machine
from .models import random_tokens
from .report import say
from .sources import ActFormat, checkpoint_or_demo
from .timing import measure


def run(
    checkpoint: str | None,
    layer: int | None,
    tokens: int,
    device: str | None,
    format: Format | None,
    act_format: ActFormat,
) -> None:
    """Run a layer on random tokens and report on it. Raises if an error is over its bound."""
    checks.integer("run", "--tokens", tokens, 1)
    device, about_device = machine.choose(device)
    say("Device", *about_device)
    source = checkpoint_or_demo(checkpoint, layer, device)
    moe = source.open(device=device, format=format, act_format=act_format)
    _say_layer(source.name, moe)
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
        accuracy.check_weights(source.unquantized(), format, x, reference)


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
