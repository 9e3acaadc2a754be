"""The `cumoe` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Literal, NoReturn

from .. import __version__
from ..formats import PRESETS, Format
from .info import info
from .ranks import ALL, run_on_ranks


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
        print("cumoe:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _format(name: str, *others: str) -> Format:
    if (format := PRESETS.get(name.upper().replace("-", "_"))) is None:
        known = ", ".join([*map(str.lower, PRESETS), *others])
        raise argparse.ArgumentTypeError(f"{name!r} is not a format; known: {known}")
    return format


def _act_format(name: str) -> Format | Literal["checkpoint"] | None:
    if name.lower() == "checkpoint":
        return "checkpoint"
    return None if name.lower() == "none" else _format(name, "none", "checkpoint")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cumoe", description="Quantized Mixture-of-Experts inference.")
    parser.add_argument("--version", action="version", version=f"cumoe {__version__}")
    commands = parser.add_subparsers(required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    runner = command("run", "Run one MoE layer on random tokens, time it and check its output.")
    runner.set_defaults(command=run_on_ranks)
    runner.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a folder or a name on Hugging Face (default: a random DeepSeek-shaped FP8 layer)",
    )
    runner.add_argument(
        "--layer", type=int, metavar="N", help="the checkpoint's layer (default: its first MoE one)"
    )
    runner.add_argument(
        "--tokens", type=int, default=256, metavar="T", help="the batch size (default: %(default)s)"
    )
    runner.add_argument(
        "--expert-parallel",
        action="store_true",
        help="under mpiexec, divide the experts and the tokens among the ranks",
    )
    runner.add_argument(
        "--tensor-parallel",
        type=int,
        nargs="?",
        const=ALL,
        metavar="N",
        help="under mpiexec, slice each expert among all ranks, or with --expert-parallel among N",
    )
    runner.add_argument(
        "--format",
        type=_format,
        metavar="NAME",
        help=f"quantize unquantized weights to one of: {', '.join(map(str.lower, PRESETS))}",
    )
    runner.add_argument(
        "--act-format",
        type=_act_format,
        default="checkpoint",
        metavar="NAME",
        help="quantize activations to one of those, or none "
        "(default: as the checkpoint does; with --format, none)",
    )
    runner.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one is usable)")
    command("info", "Say what is installed, what is missing and how to get it.").set_defaults(
        command=info
    )
    return parser
