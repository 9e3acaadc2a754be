"""A checkpoint's JSON: configs, the index and headers."""

import json
from typing import Any

from .folder import Folder, Span

LFS_POINTER = b"version https://git-lfs"

# The index of a trillion-parameter model has about 300,000 values in 30 MB. Parsing takes time and
# memory for each value, however short it is, so the bytes alone would be too loose a limit.
MAX_BYTES = 256 << 20
MAX_VALUES = 2_000_000


def read_object(files: Folder, file: str) -> dict[str, Any]:
    """The JSON object that a file holds."""
    where, size = f"{files.source}/{file}", files.size(file)
    check_size(size, where)
    return parse_object(files.read(Span(file, 0, size)), where)


def check_size(size: int, where: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{where} has {size} bytes, over the limit of {MAX_BYTES >> 20} MiB")


def parse_object(text: bytearray, where: str) -> dict[str, Any]:
    """The JSON object in `text`, which messages say came from `where`."""
    reject_lfs_pointer(text, where)
    if not text.strip():
        raise ValueError(f"{where} is empty")
    if sum(map(text.count, b",[{")) > MAX_VALUES:  # Every value follows one of these.
        raise ValueError(f"{where} has over {MAX_VALUES:,} values, which is the limit")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{where} is not a JSON object")
    return value


def reject_lfs_pointer(head: bytearray, where: str) -> None:
    """Raises if a file that starts with `head` is what Git checks out without Git LFS."""
    if head.startswith(LFS_POINTER):
        raise ValueError(f"{where} is a Git LFS pointer, not the data: run `git lfs pull`")
