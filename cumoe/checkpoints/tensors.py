"""The tensors of one block of a safetensors checkpoint, read straight into the caller's arrays.

A safetensors file is the length of its header (8 bytes, little-endian), the header (JSON, with each
tensor's type, shape and offsets into the data), then the data.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .files import LFS_POINTER, Files, Runs, Span, parse_object, reject_lfs_pointer

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = "model-*.safetensors"
PICKLES = ("*model*.bin", "*.pt", "*.pth", "*.ckpt")
LONGEST_HEADER = 100_000_000  # The format's own limit.
BAND_ROWS = 256

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "U8": np.dtype(np.uint8),
}
FLOATS = ("BF16", "F16", "F32")
ALL_FLOATS = (*FLOATS, "F64", "F8_E4M3", "F8_E5M2", "F8_E8M0")
STATIC_INPUT_SUFFIXES = ("input_scale", "input_global_scale", "input_zero_point")


Window = Sequence[tuple[range, range]]
"""A part of a matrix, as the rows and columns of some rectangles."""


class Entry(NamedTuple):
    """What a header says of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    span: Span


class Tensors:
    """The tensors under the first of `prefixes` that the checkpoint uses, named without it.

    Only the shards that hold them are opened.
    """

    def __init__(self, files: Files, prefixes: Sequence[str]) -> None:
        self._files, self.source = files, files.source
        self.prefix, self._entries = locate(files, prefixes)
        self._unread = set(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise ValueError(f"{self.source} has no tensor {self.prefix}{name}")
        return self._entries[name]

    def where(self, name: str) -> str:
        """What messages call a tensor."""
        return f"{self.source}/{self[name].span.file}: {self.prefix}{name}"

    def type_of(self, name: str, dtypes: Collection[str]) -> str:
        """The safetensors type of a tensor, which must be one of `dtypes`."""
        dtype = self[name].dtype
        if dtype not in dtypes:
            raise ValueError(f"{self.where(name)} is {dtype}, but should be {' or '.join(dtypes)}")
        return dtype

    def check(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> None:
        """Raises unless the tensor is there, with this shape and one of these types.

        Writers differ on whether a scale is [] or [1], and [N] or [N, 1], so those are alike.
        """
        entry, where = self[name], self.where(name)
        dtype = DTYPES[self.type_of(name, dtypes)]
        if without_last_ones(entry.shape) != without_last_ones(shape):
            raise ValueError(
                f"{where} is {list(entry.shape)}, but config.json implies {list(shape)}"
            )
        size = math.prod(shape) * dtype.itemsize
        if entry.span.size != size:
            raise ValueError(f"{where} has {entry.span.size} bytes, but its shape needs {size}")

    @contextmanager
    def reading(self, parts: Mapping[str, Sequence[Span]]) -> Iterator[None]:
        """Fetches the block for `read_into`, and on the way out checks that all of it was used.

        Of the tensors that `parts` names, only those spans are fetched, which may be none.
        """
        from tqdm.auto import tqdm

        spans = [span for name in self for span in parts.get(name, [self[name].span])]
        self._unread -= {name for name, own in parts.items() if not own}
        self._files.prefetch(spans)
        total = sum(span.size for span in spans)
        self._bar = tqdm(
            desc="Reading", total=total, unit="B", unit_scale=True, delay=1, leave=False
        )
        with self._bar:
            yield
        # A tensor left over would be a bias or a scale missing from the result, unless it is a
        # static activation scale, which computing the scales at run time replaces.
        unread = sorted(name for name in self._unread if not name.endswith(STATIC_INPUT_SUFFIXES))
        if unread:
            raise ValueError(
                f"{self.where(unread[0])} has no place in the layer that config.json describes"
            )

    def read_into(
        self, name: str, out: NDArray[Any], expert: int = 0, window: Window | None = None
    ) -> None:
        """Fills `out`, of the shape that passed `check`, and of any type and strides.

        Of a stack, `out` is one `expert`. With a `window` on its first two axes, only that is read,
        and `out` must come as zeros.
        """
        entry, out = self[name], np.atleast_1d(out)
        dtype = DTYPES[entry.dtype]
        direct = out.dtype == dtype and out.flags.c_contiguous
        stored = out if direct else np.zeros(out.shape, dtype)
        start = entry.span.start + expert * stored.nbytes
        span = Span(entry.span.file, start, start + stored.nbytes)
        runs = None if window is None else runs_of(window, stored)
        self._files.read_into(span, stored.reshape(-1).view(np.uint8).data, runs)
        if not direct:
            copy_in_bands(stored, out)
        self._bar.update(span.size)
        self._unread.discard(name)


def runs_of(window: Window, matrix: NDArray[Any]) -> Runs:
    """The bytes of a window on a C-contiguous matrix. Whole rows make one run."""
    item = matrix.itemsize * math.prod(matrix.shape[2:])
    pitch = matrix.shape[1] * item
    runs = []
    for rows, columns in window:
        left, right = columns.start * item, columns.stop * item
        if right - left == pitch:
            runs.append((rows.start * pitch, rows.stop * pitch))
        else:
            runs += [(row * pitch + left, row * pitch + right) for row in rows]
    return runs


def without_last_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape


@np.errstate(over="ignore")  # What float32 cannot hold is refused later, as an infinity.
def copy_in_bands(source: NDArray[Any], out: NDArray[Any]) -> None:
    """`out[...] = source`. A band stays in cache, which makes transposing four times as fast."""
    for row in range(0, len(source), BAND_ROWS):
        out[row : row + BAND_ROWS] = source[row : row + BAND_ROWS]


def locate(files: Files, prefixes: Sequence[str]) -> tuple[str, dict[str, Entry]]:
    """The first of the prefixes that is in use, and the entries under it."""
    headers = {}
    if find_weights(files) == SINGLE_FILE:
        headers[SINGLE_FILE] = read_header(files, SINGLE_FILE)
        shards = dict.fromkeys(headers[SINGLE_FILE], SINGLE_FILE)
    else:
        shards = read_index(files)

    for prefix in prefixes:
        if names := [name for name in shards if name.startswith(prefix)]:
            break
    else:
        raise ValueError(f"{files.source} has no tensors named {prefixes[0]}*")

    entries = {}
    for name in names:
        shard = shards[name]
        if shard not in headers:
            headers[shard] = read_header(files, shard)
        if name not in headers[shard]:
            raise ValueError(f"{files.source}/{shard} lacks {name}, which {INDEX} puts there")
        entries[name.removeprefix(prefix)] = headers[shard][name]
    return prefix, entries


def find_weights(files: Files) -> str:
    """The file that names the tensors. Any other safetensors file is not the model's."""
    if file := files.find(SINGLE_FILE, INDEX):
        return file
    if not files.find(SHARDS) and (pickle := files.find(*PICKLES)):
        raise ValueError(
            f"{files.source} has only pickled weights ({pickle}), which can run code when "
            "loaded: convert them to safetensors"
        )
    raise FileNotFoundError(f"{files.source} has neither {SINGLE_FILE} nor {INDEX}")


def read_index(files: Files) -> dict[str, str]:
    """The shard of each tensor."""
    where = f"{files.source}/{INDEX}"
    shards = parse_object(files.read(INDEX), where).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(file, str) for file in shards.values()):
        raise ValueError(f"{where} has no weight_map from tensors to files")
    for name in (*shards, *set(shards.values())):
        if not (name and name.isprintable()):
            raise ValueError(f"{where} has {name!r} for the name of a tensor or a file")
    for shard in set(shards.values()):
        # Judged by name, since a Hub cache's files are all links to elsewhere. The Windows rules
        # cover both kinds of slash.
        path = PureWindowsPath(shard)
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{where} points outside the checkpoint, to {shard}")
    return shards


def read_header(files: Files, file: str) -> dict[str, Entry]:
    """The entry of each tensor in a file, which is checked to hold them all."""
    where = f"{files.source}/{file}"
    size = files.size(file)

    def read(start: int, stop: int) -> bytes:
        if stop > size:
            raise ValueError(
                f"{where} is truncated or not safetensors: it has {size} bytes, "
                f"and its header needs {stop}"
            )
        buffer = bytearray(stop - start)
        files.read_into(Span(file, start, stop), memoryview(buffer))
        return bytes(buffer)

    head = read(0, len(LFS_POINTER))
    reject_lfs_pointer(head, where)
    length = int.from_bytes(head[:8], "little")
    if not 0 < length <= LONGEST_HEADER:
        raise ValueError(f"{where} is not safetensors: it claims a header of {length} bytes")
    data = 8 + length
    header = parse_object(read(8, data), f"the header of {where}")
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
                and all(type(side) is int for side in shape)
                and (name + dtype).isprintable()
            ):
                entries[name] = Entry(dtype, tuple(shape), Span(file, data + start, data + stop))
            case _:
                raise ValueError(f"the header of {where} has a malformed entry for {name!r}")
    check_spans(entries, Span(file, data, size), where)
    return entries


def check_spans(entries: dict[str, Entry], data: Span, where: str) -> None:
    """The tensors must fill `data` exactly. Otherwise some would be read from the wrong bytes."""
    end = max((entry.span.stop for entry in entries.values()), default=data.start)
    if end > data.stop:
        raise ValueError(
            f"{where} is truncated: it has {data.stop} of its {end} bytes; download it again"
        )
    position = data.start
    for name, entry in sorted(entries.items(), key=lambda item: item[1].span):
        if entry.span.start != position:
            fault = "overlaps another tensor" if entry.span.start < position else "follows a gap"
            raise ValueError(f"the header of {where} has wrong offsets: {name} {fault}")
        position = entry.span.stop
    if end < data.stop:
        raise ValueError(
            f"{where} has {data.stop} bytes, but its header accounts for {end}; download it again"
        )
