"""`cumoe compare`."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ..base import checks
from ..base.display import in_bytes
from ..base.dtypes import FP32
from ..base.values import bits_per_weight, move, nbytes
from ..experts import matrices
from ..layer import MoE
from ..qarray import storage
from . import accuracy, machine
from .models import from_checkpoint, random_ids
from .report import progress, say, say_json, say_table
from .timing import compile_together, measure
from .tokens import Tokens

CHECKED_TOKENS = 256
"""The reference runs on NumPy, so of a larger batch it gets a sample."""


def compare(args: Namespace) -> None:
    """Report a layer's memory, error and time as it is, and in each pair of formats."""
    checks.integer("compare", "--tokens", args.tokens, 1)
    tokens = Tokens("compare", args.input)
    device, about_device = machine.choose(args.device)
    name, read, unquantized = from_checkpoint(args.checkpoint, args.layer)
    # This comes first, so that a quantized checkpoint is refused before it is downloaded.
    first = read(device=device, format=args.format[0])
    x = tokens.first(tokens.count or args.tokens, first, "cpu")
    ids = random_ids(first, x)

    def layers() -> Iterator[MoE]:
        yield read(device=device)
        for index, format in enumerate(args.format):
            moe = read(device=device, format=format) if index else first
            for act_format in args.act_format:
                yield accuracy.with_experts(moe, partial(replace, act_format=act_format))

    rows, sample = [], accuracy.sample(len(x), CHECKED_TOKENS)
    with progress(2 + len(args.format) * len(args.act_format), "Computing the reference") as step:
        want = unquantized()(x[sample].astype(FP32), ids[sample])
        x, ids = move((x, ids), device)
        for moe in layers():
            step(f"Timing {storage(moe.experts.up)}")
            compile_together(moe, x)
            y, _, seconds, method = measure(partial(moe, token_ids=ids), x, cold=True)
            row: dict[str, Any] = {
                "format": storage(moe.experts.up),
                "act_format": moe.experts.act_format,
                "bytes": nbytes(moe),
                "bits_per_weight": bits_per_weight(matrices(moe.experts)),
                "error": accuracy.relative_error(accuracy.finite("compare", y)[sample], want),
                "us": seconds * 1e6,
            }
            rows.append(row)

    if args.json:
        return say_json(device=about_device[0], layer=name, tokens=len(x), method=method, rows=rows)
    say("Device", *about_device)
    say("Layer", name)
    say("Tokens", f"{len(x)}, {tokens}")
    say("Error", f"against the unquantized layer in float32, on {len(sample)} tokens")
    say("Time", method)
    say_table(
        {
            "weights": f"{row['format']}",
            "activations": f"{row['act_format'] or x.dtype}",
            "bits/weight": f"{row['bits_per_weight']:.2f}",
            "memory": in_bytes(row["bytes"]),
            "error": f"{row['error']:.4f}",
            "time, us": f"{row['us']:,.1f}",
        }
        for row in rows
    )
