"""Finds tensors in safetensors files.

A safetensors file is the length of its header (8 bytes, little-endian), the header (JSON, with each
tensor's type, shape and offsets into the data), then the data. An index names each tensor's file.
"""

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from .documents import LFS_POINTER, parse_object, read_object, reject_lfs_pointer
from .folder import Folder, Span

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = "model-*.safetensors"
PICKLES = ("*model*.bin", "*.pt", "*.pth", "*.ckpt")
# For all the headers that one layer needs. A shard of a large model has a few thousand tensors.
MAX_HEADER_BYTES = 64 << 20
MAX_TENSORS = 500_000
MAX_AXES = 64  # As in NumPy.


class Entry(NamedTuple):
    """What a header says of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    span: Span


def locate(files: Folder, prefixes: Sequence[str]) -> tuple[str, dict[str, Entry]]:
    """The first of the prefixes that is in use, and the entries under it."""
    headers = Headers(files)
    file = find_weights(files)
    shards = read_index(files) if file == INDEX else dict.fromkeys(headers[file], file)

    for prefix in prefixes:
        if names := [name for name in shards if name.startswith(prefix)]:
            break
    else:
        raise ValueError(f"{files.source} has no tensors named {prefixes[0]}*")

    entries = {}
    for name in names:
        shard = shards[name]
        if name not in headers[shard]:
            raise ValueError(f"{files.source}/{shard} lacks {name}, which {INDEX} puts there")
        entries[name.removeprefix(prefix)] = headers[shard][name]
    return prefix, entries


def find_weights(files: Folder) -> str:
    """The file that names the tensors. Any other safetensors file is not the model's."""
    if file := files.find(SINGLE_FILE, INDEX):
        return file
    if not files.find(SHARDS) and (pickle := files.find(*PICKLES)):
        raise ValueError(
            f"{files.source} has only pickled weights ({pickle}), which can run code when "
            "loaded: convert them to safetensors"
        )
    raise FileNotFoundError(f"{files.source} has neither {SINGLE_FILE} nor {INDEX}")


def read_index(files: Folder) -> dict[str, str]:
    """The shard of each tensor."""
    where = f"{files.source}/{INDEX}"
    shards = read_object(files, INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise ValueError(f"{where} has no weight_map from tensors to files")
    for name in (*shards, *set(shards.values())):
        if not (name and name.isprintable()):
            raise ValueError(f"{where} has {name!r} for the name of a tensor or a file")
    return shards


class Headers(dict[str, dict[str, Entry]]):
    """The entries of each shard, read when they are first asked for."""

    def __init__(self, files: Folder) -> None:
        self._files, self._bytes_read = files, 0

    def __missing__(self, shard: str) -> dict[str, Entry]:
        files = self._files
        # Judged by name, since a Hub cache's files are all links to elsewhere. The Windows rules
        # cover both kinds of slash.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{files.source}/{INDEX} points outside the checkpoint, to {shard}")

        where, size = f"{files.source}/{shard}", files.size(shard)
        head = files.read(Span(shard, 0, min(size, len(LFS_POINTER))))
        reject_lfs_pointer(head, where)
        length = int.from_bytes(head[:8], "little")
        if 8 + length > size:
            raise ValueError(
                f"{where} is truncated or not safetensors: it has {size} bytes, "
                f"and claims a header of {length}"
            )
        self._bytes_read += length
        if self._bytes_read > MAX_HEADER_BYTES or sum(map(len, self.values())) > MAX_TENSORS:
            raise ValueError(
                f"{where} has a header of {length} bytes, and the limit for all the headers of a "
                f"layer's shards is {MAX_HEADER_BYTES >> 20} MiB and {MAX_TENSORS:,} tensors"
            )
        text = files.read(Span(shard, 8, 8 + length))
        self[shard] = parse_header(text, Span(shard, 8 + length, size), where)
        return self[shard]


def parse_header(text: bytearray, data: Span, where: str) -> dict[str, Entry]:
    """The entry of each tensor in `data`, the bytes that follow the header."""
    header = parse_object(text, f"the header of {where}")
    header.pop("__metadata__", None)

    entries = {}
    for name, fields in header.items():
        match fields:
            case {
                "dtype": str(dtype),
                "shape": list(shape),
                "data_offsets": [int(start), int(stop)],
            } if (
                0 <= start <= stop
                and len(shape) <= MAX_AXES
                and all(type(side) is int for side in shape)
                and (name + dtype).isprintable()
            ):
                span = Span(data.file, data.start + start, data.start + stop)
                entries[name] = Entry(dtype, tuple(shape), span)
            case _:
                raise ValueError(f"the header of {where} has a malformed entry for {name!r}")
    check_spans(entries, data, where)
    return entries


def check_spans(entries: dict[str, Entry], data: Span, where: str) -> None:
    """The tensors must fill `data` exactly. Otherwise some would be read from the wrong bytes."""
    end = max((entry.span.stop for entry in entries.values()), default=data.start)
    if end != data.stop:
        raise ValueError(
            f"{where} is {'truncated' if end > data.stop else 'too long'}: it has {data.stop} "
            f"bytes, but its header accounts for {end}; download it again"
        )
    position = data.start
    for name, entry in sorted(entries.items(), key=lambda item: item[1].span):
        if entry.span.start != position:
            fault = "overlaps another tensor" if entry.span.start < position else "follows a gap"
            raise ValueError(f"the header of {where} has wrong offsets: {name} {fault}")
        position = entry.span.stop
