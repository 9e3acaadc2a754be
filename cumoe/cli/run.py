"""`cumoe run`."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

import numpy as np

from ..base import checks
from ..base.dtypes import FP32
from ..base.values import move
from ..experts import Experts
from ..interop.core.dlpack import Array
from ..layer import MoE
from . import accuracy, machine
from .models import checkpoint_or_demo, random_ids
from .ranks import run_on_ranks
from .report import say
from .timing import measure
from .tokens import Tokens

CHECKED_TOKENS = 16
"""The reference decodes every expert that a token uses, so it gets a sample."""


def run(args: Namespace) -> None:
    """Run a layer and report on it. Raises if an error is over its bound."""
    checks.integer("run", "--tokens", args.tokens, 1)
    tokens = Tokens("run", args.input)
    if args.expert_parallel or args.tensor_parallel is not None:
        return run_on_ranks(args, tokens)
    device, about_device = machine.choose(args.device)
    say("Device", *about_device)
    source = checkpoint_or_demo(args, device)
    moe = source.open(device=device, format=args.format, act_format=args.act_format)
    static = [] if moe.experts.hidden_scale is None else ["Its activations have static scales"]
    say("Layer", source.name, repr(moe), *static)
    x = tokens.first(tokens.count or args.tokens, moe, device)
    ids = random_ids(moe, x)

    result = measure(partial(moe, token_ids=ids), x)
    say("Kernels", *result.kernels)
    _say_load(moe, x, ids)
    rate = len(x) / result.seconds
    say("Time", f"{result.seconds * 1e3:.3f} ms, {rate:,.0f} tokens/s ({result.method})")

    rows = accuracy.sample(len(x), CHECKED_TOKENS)
    y, x = accuracy.finite("run", result.output)[rows], move(x, "cpu")[rows].astype(FP32)
    ids = move(ids, "cpu")[rows]
    want = accuracy.with_experts(moe.to("cpu"), _exact)(x, ids)
    bound = max(accuracy.bound(own.act_format) for own in (moe.experts, moe.shared) if own)
    accuracy.check("Error", y, want, bound, f"the float32 reference on {len(rows)} tokens")
    if format := args.format:
        before = source.unquantized()(x, ids)
        accuracy.check("Loss", want, before, accuracy.bound(format), f"the weights before {format}")


def _exact(experts: Experts) -> Experts:
    """With unquantized activations, unless their scales are static.

    Those were calibrated on other tokens than ours, and the values that they clip are no error.
    """
    is_dynamic = experts.input_scale is experts.hidden_scale is None
    return replace(experts, act_format=None) if is_dynamic else experts


def _say_load(moe: MoE, x: Array, token_ids: Array) -> None:
    counts = np.bincount(move(moe.route(x, token_ids)[0], "cpu").ravel(), minlength=len(moe.router))
    width = len(str(counts.max()))
    cells = [f"{count:>{width}}" for count in counts]
    say(
        "Load",
        f"{len(x)} tokens; from {counts.min()} to {counts.max()} on each expert:",
        *(" ".join(cells[first : first + 16]) for first in range(0, len(cells), 16)),
    )
