"""`cumoe quantize`: quantize a model's experts, and save the whole model."""

import argparse
import codecs
from dataclasses import replace
from pathlib import Path

from ..base import checks
from ..base.display import in_bytes
from ..calibration import Importance
from ..checkpoints import Checkpoint
from ..checkpoints.writing.handover import LOADER
from ..checkpoints.writing.quantizing import plan_job
from ..formats import Format
from . import machine
from .report import say

MAX_TEXT_BYTES = 1 << 26
"""More than any calibration runs, so the rest of a huge file is not read."""


def quantize(args: argparse.Namespace) -> None:
    format = with_group_size(args.format, args.group_size)
    if args.tokens is not None and args.calibrate is None:
        raise ValueError("--tokens is for the text of --calibrate")
    tokens = 4096 if args.tokens is None else checks.integer("quantize", "--tokens", args.tokens, 1)
    text = None if args.calibrate is None else read_text(args.calibrate)
    device, lines = machine.choose(args.device)
    source = Checkpoint(args.source)
    job = plan_job(source, args.destination, format, args.act_format, args.zero_points, device)

    say("Device", *lines)
    zero_points = ", with zero points" if args.zero_points else ""
    say("Experts", f"{len(job.requests)} layers, to {format}{zero_points}")
    folder = job.run(None if text is None else calibrate(source, text, tokens))
    before, after = (in_bytes(own.stored_bytes) for own in (source, Checkpoint(folder)))
    say("Saved", f"{folder}: {after}, from {before}")
    if (folder / LOADER).exists():
        say("", "In transformers without cumoe, open it with trust_remote_code=True")


def with_group_size(format: Format, size: int | None) -> Format:
    if size is None or format.block == (1, size):
        return format
    checks.integer("quantize", "--group-size", size, 1)
    if format.scale != "float32" or format.block[0] != 1:
        raise ValueError(f"--group-size is for formats with float scales in rows, and not {format}")
    return replace(format, block=(1, size))


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows writes, which starts with a mark. A pipe will do."""
    with path.open("rb") as stream:
        content = stream.read(MAX_TEXT_BYTES)
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")()
    try:
        text = decoder.decode(content, final=len(content) < MAX_TEXT_BYTES)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8: {error}") from None
    if not text.strip():
        raise ValueError(f"{path} has no text to calibrate on")
    return text.replace("\r\n", "\n")


def calibrate(source: Checkpoint, text: str, tokens: int) -> dict[int, Importance]:
    try:
        from ..interop.transformers import importances
    except ImportError as error:
        raise OSError(
            f'--calibrate runs the model, which needs {error.name}: pip install ".[transformers]" '
            "in a clone of cumoe"
        ) from error
    say("Text", f"calibrating on up to {tokens:,} tokens")
    return importances(source.download(), text, tokens=tokens)
