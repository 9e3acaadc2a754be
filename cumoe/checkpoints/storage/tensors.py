"""The tensors of one part of a checkpoint, checked and read as arrays."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.dtypes import BF16, E4M3, E5M2, E8M0, FP16, FP32, INT8, INT32, INT64, UINT8, DType
from .folder import Span
from .safetensors import Entry, Shards
from .threads import READERS, read_ahead

PIECE_BYTES = 32 << 20

DTYPES: dict[str, DType] = {
    "BF16": BF16,
    "BOOL": np.dtype(np.bool_),
    "F16": FP16,
    "F32": FP32,
    "F64": np.dtype(np.float64),
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E8M0": E8M0,
    "I8": INT8,
    "I16": np.dtype(np.int16),
    "I32": INT32,
    "I64": INT64,
    "U8": UINT8,
    "U16": np.dtype(np.uint16),
    "U32": np.dtype(np.uint32),
}
FLOATS = ("BF16", "F16", "F32")
ALL_FLOATS = (*FLOATS, "F64", "F8_E4M3", "F8_E5M2", "F8_E8M0")
STATIC_INPUT_SUFFIXES = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "input_amax",
    "activation_scale",
    "qscale_act",
)
# These may go unread: scales that are computed at run time instead, and Inkling's note of a shape.
UNNEEDED_SUFFIXES = (*STATIC_INPUT_SUFFIXES, "original_shape")


class Tensors(dict[str, Entry]):
    """The tensors under the first of `prefixes` that the checkpoint uses, named without it.

    If `keep` is given, only the names that it accepts count. Only their shards are opened.

    Attributes:
        used: The whole names of those that have been read.
    """

    def __init__(
        self, shards: Shards, prefixes: Sequence[str], keep: Callable[[str], bool] | None = None
    ) -> None:
        self._files, self.source = shards.files, shards.files.source
        for prefix in prefixes:
            names = [n for n in shards.under(prefix) if not keep or keep(n.removeprefix(prefix))]
            if names:
                break
        else:
            raise ValueError(f"{self.source} has no tensors named {prefixes[0]}*")
        super().__init__((n.removeprefix(prefix), e) for n, e in shards.entries(names).items())
        self.prefix = prefix
        self.used: set[str] = set()
        self._progress: Callable[[int], object] = lambda size: None

    def __missing__(self, name: str) -> Entry:
        raise ValueError(f"{self.source} has no tensor {self.prefix}{name}")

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

        Writers differ on whether a scale is [] or [1], and [N] or [N, 1], so those are alike. So
        are [N, K] and [N, 1, K, 1], as ModelOpt stores the scales of blocks.
        """
        entry, where = self[name], self.where(name)
        dtype = DTYPES[self.type_of(name, dtypes)]
        if simplest(entry.shape) != simplest(shape):
            raise ValueError(
                f"{where} is {list(entry.shape)}, but config.json implies {list(shape)}"
            )
        size = math.prod(shape) * dtype.itemsize
        if entry.span.size != size:
            raise ValueError(f"{where} has {entry.span.size} bytes, but its shape needs {size}")

    @contextmanager
    def reading(self, parts: Mapping[str, Sequence[Span]]) -> Iterator[None]:
        """Fetches the block for `read`, and on the way out checks that all of it was used.

        Of the tensors that `parts` names, only those spans are fetched, which may be none.
        """
        from tqdm.auto import tqdm

        spans = [span for name in self for span in parts.get(name, [self[name].span])]
        self._files.prefetch(spans)
        total = sum(span.size for span in spans)
        with tqdm(
            desc="Reading", total=total, unit="B", unit_scale=True, delay=1, leave=False
        ) as bar:
            self._progress = bar.update
            yield
        # A tensor left over would be a bias or a scale missing from the result.
        unread = [
            name
            for name in self
            if parts.get(name, True)
            and self.prefix + name not in self.used
            and not name.endswith(UNNEEDED_SUFFIXES)
        ]
        if unread:
            raise ValueError(
                f"{self.where(unread[0])} has no place in the layer that config.json describes"
            )

    def array(self, name: str) -> NDArray[Any]:
        """A whole tensor, in the shape and the type that it is stored in."""
        shape = self[name].shape
        self.check(name, shape, DTYPES)
        return self.read(name, shape, None)

    def read(
        self, name: str, shape: tuple[int, ...], dtype: DType | None, index: int = 0
    ) -> NDArray[Any]:
        """A tensor that has passed `check`, in any `dtype`.

        With an `index`, that one of its equal parts, such as an expert of a stack.
        """
        entry = self[name]
        stored = np.empty(shape, DTYPES[entry.dtype])
        start = entry.span.start + index * stored.nbytes
        self._fill(stored.reshape(-1).view(UINT8).data, entry.span.file, start)
        self.used.add(self.prefix + name)
        with np.errstate(over="ignore"):  # What it cannot hold is refused later, as an infinity.
            return stored if dtype is None else stored.astype(dtype, copy=False)

    def _fill(self, out: memoryview, file: str, start: int) -> None:
        """A large tensor, such as an embedding, is read in pieces by several threads."""

        def read(at: int) -> int:
            piece = out[at : at + PIECE_BYTES]
            self._files.read_into(Span(file, start + at, start + at + len(piece)), piece)
            return len(piece)

        pieces = range(0, len(out), PIECE_BYTES)
        for size in read_ahead(read, pieces, READERS if pieces[1:] else 0):
            self._progress(size)


def simplest(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) >= 4 and shape[-3] == shape[-1] == 1:
        shape = (*shape[:-3], shape[-2])
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape
