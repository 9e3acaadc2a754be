"""The `cumoe` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..formats import PRESETS, Format
from .bench import bench
from .compare import compare
from .info import info
from .models import MODELS
from .ranks import ALL, run_on_ranks
from .sources import ActFormat


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # while `main` can still see that a pipe is closed
        super().exit(status, message)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure prints one line."""
    try:
        options = vars(_parser().parse_args(argv))
        options.pop("command")(**options)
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


def _format(name: str, *others: str) -> Format:
    if (format := PRESETS.get(name.upper().replace("-", "_"))) is None:
        known = ", ".join([*map(str.lower, PRESETS), *others])
        raise argparse.ArgumentTypeError(f"{name!r} is not a format; known: {known}")
    return format


def _act_format(name: str) -> ActFormat:
    if name.lower() == "checkpoint":
        return "checkpoint"
    return None if name.lower() == "none" else _format(name, "none", "checkpoint")


def _format_or_none(name: str) -> Format | None:
    return None if name.lower() == "none" else _format(name, "none")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=compare)
    add, batch = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("checkpoint", metavar="CHECKPOINT", help="an unquantized one's folder or Hugging Face name")
    batch("--tokens", type=int, default=256, metavar="T", help="random tokens (default: 256)")
    batch("--input", type=Path, metavar="FILE", help="your own tokens: floats [..., H] in a .npy")
    add(
        "--format",
        type=_format,
        nargs="+",
        default=list(PRESETS.values()),
        metavar="NAME",
        help=f"the weights' formats (default: {' '.join(map(str.lower, PRESETS))})",
    )
    add(
        "--act-format",
        type=_format_or_none,
        nargs="+",
        default=[None],
        metavar="NAME",
        help="the activations' formats to pair each with, or none (default: none)",
    )
    _add_measuring(parser)


def _add_bench(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=bench)
    add = parser.add_argument
    add("model", metavar="MODEL", help=f"a checkpoint, or the shape of: {', '.join(MODELS)}")
    add(
        "--tokens",
        type=int,
        nargs="+",
        default=[1, 16, 64, 256, 1024, 4096],
        metavar="T",
        help="the batch sizes (default: 1 16 64 256 1024 4096)",
    )
    _add_formats(parser)
    _add_measuring(parser)


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run_on_ranks)
    add = parser.add_argument
    add(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a folder or a name on Hugging Face (default: a random DeepSeek-shaped FP8 layer)",
    )
    add("--tokens", type=int, default=256, metavar="T", help="the batch size (default: 256)")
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
    _add_formats(parser)
    _add_layer(parser)


def _add_formats(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        type=_format,
        metavar="NAME",
        help=f"quantize unquantized weights to one of: {', '.join(map(str.lower, PRESETS))}",
    )
    parser.add_argument(
        "--act-format",
        type=_act_format,
        default="checkpoint",
        metavar="NAME",
        help="quantize activations to one of those, or none "
        "(default: as the checkpoint does; with --format, none)",
    )


def _add_layer(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layer", type=int, metavar="N", help="a checkpoint's layer (default: its first MoE one)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if one is usable)")


def _add_measuring(parser: argparse.ArgumentParser) -> None:
    _add_layer(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cumoe", description="Quantized Mixture-of-Experts inference.")
    parser.add_argument("--version", action="version", version=f"cumoe {__version__}")
    commands = parser.add_subparsers(required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_run(command("run", "Run one MoE layer on random tokens, time it and check its output."))
    _add_compare(command("compare", "Give a layer's memory, output error and time in each format."))
    _add_bench(command("bench", "Time a layer at several batch sizes, beside the measured floor."))
    command("info", "Say what is installed, what is missing and how to get it.").set_defaults(
        command=info
    )
    return parser
