"""`cumoe compare`."""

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
from ..formats import Format
from ..interop.core.dlpack import Array
from ..layer import MoE
from ..qarray import storage
from ..router import as_tokens
from . import accuracy, machine
from .models import random_tokens, token_type
from .report import progress, say, say_json, say_table
from .sources import from_checkpoint
from .timing import compile_together, measure

CHECKED_TOKENS = 256
"""The reference runs on NumPy, so of a larger batch it gets a sample."""


def compare(
    checkpoint: str,
    layer: int | None,
    tokens: int,
    input: Path | None,
    device: str | None,
    format: list[Format],
    act_format: list[Format | None],
    json: bool,
) -> None:
    """Report a layer's memory, error and time as it is, and in each pair of formats."""
    checks.integer("compare", "--tokens", tokens, 1)
    given = None if input is None else _read_tokens(input)
    device, about_device = machine.choose(device)
    source = from_checkpoint(checkpoint, layer)
    # This comes first, so that a quantized checkpoint is refused before it is downloaded.
    first = source.open(device=device, format=format[0])
    x = random_tokens(first, tokens, "cpu") if given is None else _fitted(given, first)

    def layers() -> Iterator[MoE]:
        yield source.open(device=device)
        for index, weights in enumerate(format):
            moe = source.open(device=device, format=weights) if index else first
            yield from (_with_activations(moe, each) for each in act_format)

    rows, sample = [], accuracy.sample(len(x), CHECKED_TOKENS)
    steps = 2 + len(format) * len(act_format)
    with progress(steps, "Computing the reference") as step, np.errstate(all="ignore"):
        want = source.unquantized()(x[sample].astype(FP32))
        x = move(x, device)
        for moe in layers():
            step(f"Timing {storage(moe.experts.up)}")
            compile_together(moe, [partial(moe, x)])
            result = measure(moe, x, cold=True)
            y = move(result.output, "cpu")
            accuracy.check_finite("compare", y)
            error = accuracy.relative_error(y[sample], want)
            rows.append({**_size(moe), "error": error, "us": result.seconds * 1e6})

    name, method = source.name, result.method
    if json:
        say_json(device=about_device[0], layer=name, tokens=len(x), method=method, rows=rows)
        return
    say("Device", *about_device)
    say("Layer", name)
    say("Tokens", f"{len(x)}, {'random' if input is None else f'from {input}'}")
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


def _size(moe: MoE) -> dict[str, Any]:
    return {
        "format": storage(moe.experts.up),
        "act_format": moe.experts.act_format,
        "bytes": nbytes(moe),
        "bits_per_weight": bits_per_weight(matrices(moe.experts)),
    }


def _with_activations(moe: MoE, act_format: Format | None) -> MoE:
    shared = None if moe.shared is None else replace(moe.shared, act_format=act_format)
    return replace(moe, experts=replace(moe.experts, act_format=act_format), shared=shared)


def _read_tokens(path: Path) -> Array:
    with path.open("rb") as file:
        try:
            x = np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"compare: {path} is not what numpy.save writes: {error}") from error
    if x.dtype == "V2":  # what numpy.save makes of bfloat16
        x = x.view(BF16)
    checks.array("compare", str(path), x)
    if not x.size:
        raise ValueError(f"compare: {path} must hold at least one token")
    return x


def _fitted(x: Array, moe: MoE) -> Array:
    """As `[T, H]`, in the layer's type."""
    with np.errstate(all="ignore"):
        x = as_tokens("compare --input", x, moe.router).astype(token_type(moe))
    if not np.isfinite(x).all():
        raise ValueError(f"compare: --input must hold only numbers that are finite in {x.dtype}")
    return x
