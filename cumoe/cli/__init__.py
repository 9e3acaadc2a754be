"""The `cumoe` command: its arguments, and how it ends. Each verb has a file."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from .. import __version__
from ..formats import PRESETS
from .bench import bench
from .compare import compare
from .info import info
from .models import MODELS
from .quantize import quantize
from .ranks import ALL
from .run import run

_FORMATS = {name.lower(): format for name, format in PRESETS.items()}
_ACT_FORMATS = _FORMATS | {"none": None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # while `main` can still see that a pipe is closed
        super().exit(status, message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure prints one line."""
    try:
        args = _parser().parse_args(argv)
        with np.errstate(all="ignore"):  # The commands report a NaN themselves.
            args.command(args)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141  # as if by SIGPIPE
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        sys.stderr.write(f"cumoe: {message}\n")  # in one piece, or the lines of ranks would mix
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _add_format(
    parser: argparse.ArgumentParser, flag: str, about: str, known: Mapping[str, object], **how: Any
) -> None:
    """An option that takes names among those `known`."""

    def parse(name: str) -> object:
        if (key := name.lower().replace("-", "_")) in known:
            return known[key]
        raise argparse.ArgumentTypeError(f"{name!r} is not a format; known: {', '.join(known)}")

    parser.add_argument(flag, type=parse, metavar="NAME", help=about, **how)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cumoe", description="Quantized Mixture-of-Experts inference.")
    parser.add_argument("--version", action="version", version=f"cumoe {__version__}")
    commands = parser.add_subparsers(required=True)

    def command(name: str, function: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(command=function)
        return own

    running = command("run", run, "Run one MoE layer, time it and check it.")
    comparing = command("compare", compare, "Give a layer's memory, error and time in each format.")
    timing = command("bench", bench, "Time a layer at several batch sizes, beside the floor.")
    saving = command("quantize", quantize, "Quantize a model's experts, and save the whole model.")
    about = "Say what is installed and what is missing, or whether a checkpoint will load."
    telling = command("info", info, about)
    about = "a folder or a name on Hugging Face, of which only the config is read"
    telling.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help=about)
    _add_format(telling, "--format", "give the memory with the experts in this format", _FORMATS)

    add = running.add_argument
    add(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a folder or a name on Hugging Face (default: a random DeepSeek-shaped FP8 layer)",
    )
    add(
        "--expert-parallel",
        action="store_true",
        help="under mpiexec, divide the experts and the tokens among the ranks",
    )
    add(
        "--tensor-parallel",
        type=int,
        nargs="?",
        const=ALL,
        metavar="N",
        help="under mpiexec, slice each expert among all ranks, or with --expert-parallel among N",
    )

    own_tokens = "your own tokens: floats [..., H] in a .npy"
    for own in running, comparing:
        add = own.add_mutually_exclusive_group().add_argument
        add("--tokens", type=int, default=256, metavar="T", help="random tokens (default: 256)")
        add("--input", type=Path, metavar="FILE", help=own_tokens)

    add = comparing.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="an unquantized one's folder or Hugging Face name")
    about = f"the weights' formats (default: {' '.join(_FORMATS)})"
    _add_format(comparing, "--format", about, _FORMATS, nargs="+", default=list(PRESETS.values()))
    about = "the activations' formats to pair each with, or none (default: none)"
    _add_format(comparing, "--act-format", about, _ACT_FORMATS, nargs="+", default=[None])

    add = timing.add_argument
    add("model", metavar="MODEL", help=f"a checkpoint, or the shape of: {', '.join(MODELS)}")
    add(
        "--tokens",
        type=int,
        nargs="+",
        metavar="T",
        help="the batch sizes (default: 1 16 64 256 1024 4096, up to all of --input)",
    )
    add("--input", type=Path, metavar="FILE", help=f"{own_tokens}; a batch takes the first ones")

    add = saving.add_argument
    add("source", metavar="SOURCE", help="an unquantized model's folder or Hugging Face name")
    add("destination", metavar="DESTINATION", help="a folder that is new or empty")
    about = f"the experts' weights: one of {', '.join(_FORMATS)}"
    _add_format(saving, "--format", about, _FORMATS, required=True)
    add("--group-size", type=int, metavar="N", help="the columns that share a float scale")
    add("--zero-points", action="store_true", help="give integer codes a zero point for each scale")
    about = "what a runtime is to quantize the experts' inputs to (default: none)"
    _add_format(saving, "--act-format", about, _ACT_FORMATS)
    add("--calibrate", type=Path, metavar="FILE", help="a text like those that the model will see")
    add("--tokens", type=int, metavar="T", help="how many of its tokens to use (default: 4096)")

    for own in running, timing:
        about = f"quantize unquantized weights to one of: {', '.join(_FORMATS)}"
        _add_format(own, "--format", about, _FORMATS)
        about = (
            "quantize activations to one of those, or none "
            "(default: as the checkpoint does; with --format, none)"
        )
        known = _ACT_FORMATS | {"checkpoint": "checkpoint"}
        _add_format(own, "--act-format", about, known, default="checkpoint")
    for add in (running.add_argument, comparing.add_argument, timing.add_argument):
        add("--layer", type=int, metavar="N", help="a checkpoint's layer (default: its first MoE)")
    for add in (own.add_argument for own in (running, comparing, timing, saving)):
        add("--device", help="cpu, cuda or cuda:N (default: a GPU if one is usable)")
    for add in (comparing.add_argument, timing.add_argument):
        add("--json", action="store_true", help="print the report as JSON")
    return parser
