"""`cumoe run`."""

from dataclasses import replace

import numpy as np

from .. import checks
from ..checkpoints import load, moe_layers
from ..formats import BF16, FP16, FP32
from ..interop.dlpack import Array
from ..layer import MoE
from ..qarray import storage
from ..values import check_device, move
from . import demo, machine
from .report import say
from .timing import measure

CHECKED_TOKENS = 16
"""The reference decodes every expert that a token uses, so it gets a sample."""

ROUNDED_BOUND, QUANTIZED_BOUND = 0.015, 0.06
"""Rounding the activations to BF16 errs by about 0.005, and quantizing them to FP8 by 0.04."""


def run(checkpoint: str | None, layer: int | None, tokens: int, device: str | None) -> None:
    """Run a layer on random tokens and report on it. Raises if its error is over the bound."""
    checks.integer("run", "--tokens", tokens, 1)
    if checkpoint is None and layer is not None:
        raise ValueError("run: --layer picks a layer of a checkpoint, so name one too")
    device = _choose_device(device)
    moe = _open_layer(checkpoint, layer, device)
    hidden = moe.experts.up.shape[2]
    dtype = FP16 if storage(moe.experts.up) == FP16 else BF16
    x = move(np.random.default_rng(0).standard_normal((tokens, hidden), FP32).astype(dtype), device)

    result = measure(moe, x)
    say("Kernels", *result.kernels)
    _say_load(moe, x)
    rate = tokens / result.seconds
    say("Time", f"{result.seconds * 1e3:.3f} ms, {rate:,.0f} tokens/s ({result.method})")
    _check(moe, move(x, "cpu"), move(result.output, "cpu"))


def _choose_device(device: str | None) -> str:
    problems = [] if device else machine.gpu_problems()
    device = device or ("cpu" if problems else "cuda")
    say("Device", machine.describe(device), *(f"No GPU: {problem}" for problem in problems[:1]))
    return device


def _open_layer(checkpoint: str | None, layer: int | None, device: str) -> MoE:
    if checkpoint is None:
        size = demo.CPU_SIZE if check_device(device) is None else demo.FULL_SIZE
        name, moe = "DeepSeek-shaped, with random weights", demo.deepseek_layer(*size).to(device)
    else:
        if layer is None:
            layer = min(moe_layers(checkpoint), default=0)
        name, moe = f"{checkpoint}, layer {layer}", load(checkpoint, layer, device=device)
    experts = moe.experts
    count, inner, hidden = experts.up.shape
    shared = "" if moe.shared is None else ", and a shared expert"
    say(
        "Layer",
        name,
        f"top {moe.router.k} of {count} experts{shared}; H = {hidden}, I = {inner}",
        f"{storage(experts.up)} weights, {experts.act_format or 'unquantized'} activations",
    )
    return moe


def _say_load(moe: MoE, x: Array) -> None:
    counts = np.bincount(move(moe.route(x)[0], "cpu").ravel(), minlength=len(moe.router))
    width = len(str(counts.max()))
    cells = [f"{count:>{width}}" for count in counts]
    say(
        "Load",
        f"{len(x)} tokens; from {counts.min()} to {counts.max()} on each expert:",
        *(" ".join(cells[first : first + 16]) for first in range(0, len(cells), 16)),
    )


def _check(moe: MoE, x: Array, y: Array) -> None:
    """Compare with the same weights in float32, on NumPy, with the activations unquantized."""
    host = moe.to("cpu")
    exact = replace(
        host,
        experts=replace(host.experts, act_format=None),
        shared=None if host.shared is None else replace(host.shared, act_format=None),
    )
    sample = np.linspace(0, len(x) - 1, min(len(x), CHECKED_TOKENS)).round().astype(int)
    want = exact(x[sample].astype(FP32)).astype(np.float64)
    distance = np.linalg.norm(y[sample].astype(np.float64) - want)
    error = distance and distance / np.linalg.norm(want)
    bound = ROUNDED_BOUND if moe.experts.act_format is None else QUANTIZED_BOUND
    say(
        "Error", f"{error:.4f} against the float32 reference on {len(sample)} tokens; bound {bound}"
    )
    if not error <= bound:
        raise ValueError(f"run: the error, {error:.4f}, is over the bound of {bound}")
    if not np.isfinite(y.astype(FP32)).all():
        raise ValueError("run: the output holds a NaN or an infinity")
