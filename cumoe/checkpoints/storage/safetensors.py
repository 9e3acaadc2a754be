"""Finds tensors in safetensors files.

A safetensors file is the length of its header (8 bytes, little-endian), the header (JSON, with each
tensor's type, shape and offsets into the data), then the data. An index names each tensor's file.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from .documents import LFS_POINTER, parse_object, read_object, reject_lfs_pointer
from .folder import Folder, Span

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


class Shards(Mapping[str, Entry]):
    """Every tensor of a checkpoint, by its whole name.

    The files are `<stem>.safetensors`, or else those that `<stem>.safetensors.index.json` names.
    The index is read at once, and each shard's header when one of its tensors is first asked for.
    """

    def __init__(self, files: Folder, stem: str = "model") -> None:
        self.files, self._index = files, find_weights(files, stem)
        self._headers: dict[str, dict[str, Entry]] = {}
        self._lengths: dict[str, int] = {}
        if self._index.endswith(".json"):
            self._shards = read_index(files, self._index)
        else:
            self._open([self._index])
            self._shards = dict.fromkeys(self._headers[self._index], self._index)
        self._sorted = sorted(self._shards)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __getitem__(self, name: str) -> Entry:
        return self.entries([name])[name]

    @property
    def shard_files(self) -> list[str]:
        return sorted(set(self._shards.values()))

    def under(self, prefix: str) -> list[str]:
        """The names that start with `prefix`, sorted."""
        start = bisect_left(self._sorted, prefix)
        stop = bisect_left(self._sorted, True, start, key=lambda name: not name.startswith(prefix))
        return self._sorted[start:stop]

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        """Those of tensors that are needed together, whose shards' headers share the limits."""
        self._open(sorted({self._shards[name] for name in names}))
        for name in names:
            if name not in self._headers[shard := self._shards[name]]:
                raise ValueError(
                    f"{self.files.source}/{shard} lacks {name}, which {self._index} puts there"
                )
        return {name: self._headers[self._shards[name]][name] for name in names}

    def _open(self, shards: Iterable[str]) -> None:
        files, total_bytes, total_tensors = self.files, 0, 0
        for shard in shards:
            where = f"{files.source}/{shard}"
            if shard not in self._lengths:
                self._lengths[shard] = self._header_length(shard, where)
            length = self._lengths[shard]
            total_bytes += length
            if total_bytes > MAX_HEADER_BYTES or total_tensors > MAX_TENSORS:
                raise ValueError(
                    f"{where} has a header of {length} bytes, and the limit for all the headers "
                    f"of a layer's shards is {MAX_HEADER_BYTES >> 20} MiB and {MAX_TENSORS:,} "
                    "tensors"
                )
            if shard not in self._headers:
                text = files.read(Span(shard, 8, 8 + length))
                data = Span(shard, 8 + length, files.size(shard))
                self._headers[shard] = parse_header(text, data, where)
            total_tensors += len(self._headers[shard])

    def _header_length(self, shard: str, where: str) -> int:
        # Judged by name, since a Hub cache's files are all links to elsewhere. The Windows rules
        # cover both kinds of slash.
        files, path = self.files, PureWindowsPath(shard)
        if path.anchor or ".." in path.parts:
            raise ValueError(
                f"{files.source}/{self._index} points outside the checkpoint, to {shard}"
            )
        size = files.size(shard)
        head = files.read(Span(shard, 0, min(size, len(LFS_POINTER))))
        reject_lfs_pointer(head, where)
        length = int.from_bytes(head[:8], "little")
        if 8 + length > size:
            raise ValueError(
                f"{where} is truncated or not safetensors: it has {size} bytes, "
                f"and claims a header of {length}"
            )
        return length


def find_weights(files: Folder, stem: str) -> str:
    """The file that names the tensors. Any other safetensors file is not the model's."""
    single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    if file := files.find(single, index):
        return file
    if not files.find(f"{stem}-*.safetensors") and (pickle := files.find(*PICKLES)):
        raise ValueError(
            f"{files.source} has only pickled weights ({pickle}), which can run code when "
            "loaded: convert them to safetensors"
        )
    raise FileNotFoundError(f"{files.source} has neither {single} nor {index}")


def read_index(files: Folder, index: str) -> dict[str, str]:
    """The shard of each tensor."""
    where = f"{files.source}/{index}"
    shards = read_object(files, index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise ValueError(f"{where} has no weight_map from tensors to files")
    for name in (*shards, *set(shards.values())):
        if not (name and name.isprintable()):
            raise ValueError(f"{where} has {name!r} for the name of a tensor or a file")
    return shards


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
                and all(type(side) is int and side >= 0 for side in shape)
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
