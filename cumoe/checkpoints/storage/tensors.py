"""The tensors of one block of a checkpoint, read straight into the caller's arrays."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .folder import Folder, Span
from .safetensors import Entry, locate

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


class Tensors:
    """The tensors under the first of `prefixes` that the checkpoint uses, named without it.

    Only the shards that hold them are opened.
    """

    def __init__(self, files: Folder, prefixes: Sequence[str]) -> None:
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

    def read_into(self, name: str, out: NDArray[Any], expert: int = 0) -> None:
        """Fills `out`, of the shape that passed `check`, and of any type and strides.

        Of a stack, `out` is one `expert`.
        """
        entry, out = self[name], np.atleast_1d(out)
        dtype = DTYPES[entry.dtype]
        direct = out.dtype == dtype and out.flags.c_contiguous
        stored = out if direct else np.empty(out.shape, dtype)
        start = entry.span.start + expert * stored.nbytes
        span = Span(entry.span.file, start, start + stored.nbytes)
        self._files.read_into(span, stored.reshape(-1).view(np.uint8).data)
        if not direct:
            copy_in_bands(stored, out)
        self._bar.update(span.size)
        self._unread.discard(name)


def without_last_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape


@np.errstate(over="ignore")  # What float32 cannot hold is refused later, as an infinity.
def copy_in_bands(source: NDArray[Any], out: NDArray[Any]) -> None:
    """`out[...] = source`. A band stays in cache, which makes transposing four times as fast."""
    for row in range(0, len(source), BAND_ROWS):
        out[row : row + BAND_ROWS] = source[row : row + BAND_ROWS]
