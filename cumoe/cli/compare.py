"""`cumoe compare`."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..base import checks
from ..base.display import in_bytes
from ..base.dtypes import BF16, FP32
from ..base.values import bits_per_weight, move, nbytes
from ..experts import matrices
from ..interop.core.dlpack import Array
from ..layer import MoE
from ..qarray import storage
from ..router import check_tokens
from . import accuracy, machine
from .models import from_checkpoint, random_tokens, token_type
from .report import progress, say, say_json, say_table
from .timing import compile_together, measure

CHECKED_TOKENS = 256
"""The reference runs on NumPy, so of a larger batch it gets a sample."""


def compare(args: Namespace) -> None:
    """Report a layer's memory, error and time as it is, and in each pair of formats."""
    checks.integer("compare", "--tokens", args.tokens, 1)
    given = args.input and _read_tokens(args.input)
    device, about_device = machine.choose(args.device)
    name, read, unquantized = from_checkpoint(args.checkpoint, args.layer)
    # This comes first, so that a quantized checkpoint is refused before it is downloaded.
    first = read(device=device, format=args.format[0])
    x = _fitted(given, first) if args.input else random_tokens(first, args.tokens, "cpu")

    def layers() -> Iterator[MoE]:
        yield read(device=device)
        for index, format in enumerate(args.format):
            moe = read(device=device, format=format) if index else first
            for act_format in args.act_format:
                yield accuracy.with_experts(moe, partial(replace, act_format=act_format))

    rows, sample = [], accuracy.sample(len(x), CHECKED_TOKENS)
    with progress(2 + len(args.format) * len(args.act_format), "Computing the reference") as step:
        want = unquantized()(x[sample].astype(FP32))
        x = move(x, device)
        for moe in layers():
            step(f"Timing {storage(moe.experts.up)}")
            compile_together(moe, x)
            y, _, seconds, method = measure(moe, x, cold=True)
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
    say("Tokens", f"{len(x)}, from {args.input}" if args.input else f"{len(x)}, random")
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


def _read_tokens(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            x = np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"compare: {path} is not what numpy.save writes: {error}") from error
    if not x.size:
        raise ValueError(f"compare: {path} must hold at least one token")
    return x.view(BF16) if x.dtype == "V2" else x  # V2 is what numpy.save makes of bfloat16.


def _fitted(x: Array, moe: MoE) -> Array:
    """As `[T, H]`, in the layer's type."""
    check_tokens("compare --input", x, moe.router)
    x = x.reshape(-1, x.shape[-1]).astype(token_type(moe))
    if not np.isfinite(x).all():
        raise ValueError(f"compare: --input must hold only numbers that are finite in {x.dtype}")
    return x
