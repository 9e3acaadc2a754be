"""`cumoe bench`."""

import os
from argparse import Namespace
from functools import partial

from ..base import checks
from ..qarray import storage
from . import floor, machine
from .models import MODELS, Source, from_checkpoint, from_shape, random_ids
from .report import progress, say, say_json, say_table
from .timing import compile_together, measure
from .tokens import Tokens

SIZES = (1, 16, 64, 256, 1024, 4096)


def bench(args: Namespace) -> None:
    """Time a layer at each batch size, beside the floor."""
    tokens = Tokens("bench", args.input)
    sizes = _sizes(args.tokens, tokens.count)
    device, about_device = machine.choose(args.device)
    source = _find(args.model, args.layer, device)
    with progress(len(sizes) + 3, "Making the layer") as step:
        moe = source.open(device=device, format=args.format, act_format=args.act_format)
        batches = [tokens.first(count, moe, device) for count in sizes]

        step("Compiling")
        compile_together(moe, *batches)

        rows = []
        for x in batches:
            step(f"Timing {len(x)} tokens")
            result = measure(partial(moe, token_ids=random_ids(moe, x)), x, cold=True)
            rows.append({"tokens": len(x), **floor.least_work(moe, x), "us": result.seconds * 1e6})

        step("Measuring the floor")  # last, since its GEMMs heat a GPU
        ceilings = floor.measure_ceilings(moe.experts.act_format, device)
    for row in rows:
        row["floor_us"] = ceilings.floor_us(row["bytes"], row["flops"])

    if args.json:
        return say_json(
            device=about_device[0],
            layer=source.name,
            format=storage(moe.experts.up),
            act_format=moe.experts.act_format,
            method=result.method,
            **ceilings._asdict(),
            rows=rows,
        )
    say("Device", *about_device)
    say("Layer", source.name, repr(moe))
    say("Tokens", str(tokens))
    say("Time", result.method)
    say("Floor", f"{ceilings.read_gb_s:.4g} GB/s of reads, {ceilings.tflops:.4g} TFLOP/s of GEMM")
    say_table(
        {
            "tokens": f"{row['tokens']}",
            "active experts": f"{row['active_experts']}",
            "time, us": f"{row['us']:,.1f}",
            "floor, us": f"{row['floor_us']:,.1f}",
            "time / floor": f"{row['us'] / row['floor_us']:.2f}",
            "GB/s": f"{row['bytes'] / row['us'] / 1e3:,.2f}",
            "TFLOP/s": f"{row['flops'] / row['us'] / 1e6:,.3f}",
        }
        for row in rows
    )


def _sizes(asked: list[int] | None, held: int | None) -> list[int]:
    """The batch sizes. A file's tokens are not repeated, since that would change the routing."""
    if asked is None:
        return list(SIZES) if held is None else [*(size for size in SIZES if size < held), held]
    checks.integer("bench", "--tokens", min(asked), 1)
    if held is not None and max(asked) > held:
        raise ValueError(f"bench: --tokens has {max(asked)}, but --input holds only {held}")
    return asked


def _find(name: str, layer: int | None, device: str) -> Source:
    if name in MODELS:
        if layer is not None:
            raise ValueError(f"bench: --layer picks a layer of a checkpoint, and {name} is a shape")
        return from_shape(name, MODELS[name], device)
    if "/" not in name and not os.path.exists(name):
        raise ValueError(
            f"bench: {name!r} is no folder, no owner/name on Hugging Face and none of "
            f"{checks.one_of(MODELS)}"
        )
    return from_checkpoint(name, layer)
