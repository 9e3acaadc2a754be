"""`quantize(search=True)`: of a few candidates, each block takes the scale that errs least.

Each step is one float32 operation, and errors are summed in the order of a GPU's lanes, so
kernels_cu/rowwise/search_scales.cu gives the same bits.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..base.dtypes import FP16, FP32, DType
from ..base.limits import ceil_div
from ..formats import Format, block_shape
from ..interop.core.dlpack import Array
from ..packing.rows import pack_codes
from ..qarray import QArray, Static
from .quantize import (
    AMAX_FLOOR,
    decode_scale,
    encode,
    encode_scale,
    outer_scale,
    quantize,
    with_nan,
)

TARGETS = {
    "int4": (7, 7.5, 7.75, 8, 8.3, 8.6, 9, 9.5, 10.1, 11),
    "int8": (127, 126, 128, 130),
    "e2m1": (6, 6.4, 6.9, 5.6, 5.2, 4.5, 4.2, 3.9),
    "e4m3": (448, 416, 384, 352),
    "e5m2": (57344, 49152, 40960, 32768),
}
"""What the candidates map a block's largest magnitude to. The first is the default rule's.

A target past the largest code clips a few weights, to give all the others finer steps. One short of
it moves the steps. On Granite's weights in groups of 128, the ten of INT4 come within 0.3% of the
error that 66 reach, and in NVFP4 the eight of E2M1 are as near to what 40 reach.
"""

IMPORTANCE_FLOOR = 2.0**-100
"""A block with no importance at all thus counts its columns alike."""

CHUNK = 2**17
"""The weights that are searched at a time, so that each candidate's passes stay in the cache."""


def targets(format: Format) -> tuple[float, ...]:
    """Those of a format, or none where the default rule is as good as any.

    FP8 errs by the same fraction under any scale. Only luck tells its candidates apart, which
    averages out over many rows, and does not differ between powers of two.
    """
    own = TARGETS[format.element]
    if format.code.has_nan and (format.block[0] != 1 or format.scale == "e8m0"):
        return ()
    return (own[0], 2 * own[0]) if format.scale == "e8m0" else own


def has_signed_scales(q: QArray) -> bool:
    """Whether a scale's sign sends the largest weight to INT4's longer side, which ends at -8."""
    return q.format.element == "int4" and q.format.scale == "float32" and q.zero is None


class Block(NamedTuple):
    """The weights that share a scale, as vectors of eight columns that are dealt out to lanes."""

    rows: int
    columns: int

    @classmethod
    def of(cls, q: QArray) -> "Block":
        sides = zip(block_shape(q.format, q.shape), q.shape[-2:], strict=True)
        return cls(*(min(side, max(whole, 1)) for side, whole in sides))

    @property
    def row_vectors(self) -> int:
        return ceil_div(self.columns, 8)

    @property
    def vectors(self) -> int:
        return self.rows * self.row_vectors

    @property
    def lanes(self) -> int:
        """Enough that each has about four vectors, within a warp.

        There are at least two, since NumPy would sum a lone column pairwise and not in order.
        """
        return next((lanes for lanes in (2, 4, 8, 16) if 4 * lanes >= self.vectors), 32)

    def deal(self, x: Array, down: int, across: int) -> Array:
        """A matrix of so many blocks as float32 `[weights of a lane, lanes, blocks]`."""
        x = _padded(x, (down * self.rows, across * self.columns))
        x = x.reshape(down, self.rows, across, self.columns).swapaxes(1, 2)
        x = _padded(x, (down, across, self.rows, 8 * self.row_vectors))
        x = x.reshape(down * across, self.vectors, 8)
        x = _padded(x, (len(x), ceil_div(self.vectors, self.lanes) * self.lanes, 8))
        x = x.astype(FP32).reshape(len(x), -1, self.lanes, 8)
        return x.transpose(1, 3, 2, 0).copy().reshape(-1, self.lanes, len(x))

    def collect(self, x: Array, down: int, across: int) -> Array:
        """The inverse of `deal`, but that blocks at the matrix's edges stay whole."""
        x = x.reshape(-1, 8, self.lanes, down * across).transpose(3, 0, 2, 1)
        x = x.reshape(down * across, -1, 8)[:, : self.vectors]
        x = x.reshape(down, across, self.rows, -1)[..., : self.columns]
        return x.swapaxes(1, 2).reshape(down * self.rows, -1)


@np.errstate(all="ignore")
def search(x: Array, out: QArray, static: Static, importance: Array | None) -> QArray:
    """See `cumoe.quantize`. It finds zero points if `out` has them."""
    leading = x.shape[:-2]
    for i in np.ndindex(leading):
        given = None if static is None else np.broadcast_to(static, (*leading, 1, 1))[i]
        if not targets(out.format):
            quantize(x[i], out[i], given)
        elif importance is None:
            _search_matrix(x[i], out[i], given, None)
        else:
            columns = np.broadcast_to(importance, (*leading, x.shape[-1]))[i]
            _search_matrix(x[i], out[i], given, columns)
    return out


def _search_matrix(x: Array, out: QArray, static: Static, importance: Array | None) -> None:
    format, block, outer = out.format, Block.of(out), np.ones((1, 1), FP32)
    if out.outer_scale is not None:
        outer[...] = outer_scale(x.astype(FP32), format, static)
        if static is None:  # Some checkpoints store its reciprocal, which not every float has.
            outer = 1 / (1 / outer)
        out.outer_scale[...] = outer
    if not out.scale.size:
        return
    all_down, across = out.scale.shape
    step = min(ceil_div(CHUNK, block.rows * block.columns * across), all_down)
    if importance is not None:
        repeated = np.broadcast_to(importance, (step * block.rows, len(importance)))
        importance = np.fmax(block.deal(repeated, step, across), np.float32(IMPORTANCE_FLOOR))
        importance *= 1 / importance.max((0, 1))

    for top in range(0, all_down, step):
        down = min(step, all_down - top)
        blocks, rows = slice(top, top + down), slice(top * block.rows, (top + down) * block.rows)
        values = block.deal(x[rows], down, across)
        own = None if importance is None else importance[..., : down * across]
        stored, inverse, zero = _best(values, own, _candidates(values, out, outer), format)
        out.scale[blocks] = stored.reshape(down, across)
        if out.zero is not None and zero is not None:
            out.zero[blocks] = zero.reshape(down, across) + format.code.zero
        codes = block.collect(encode(values * inverse, format, zero), down, across)
        out.data[rows] = pack_codes(codes[: len(x[rows]), : x.shape[1]], format.bits)


class Candidates(NamedTuple):
    """Each part is `[candidates, blocks]`.

    Attributes:
        stored: The scale as the result would hold it.
        scale: Its value, with any outer scale.
        zero: The zero point, less the default one.
    """

    stored: Array
    scale: Array
    zero: Array | None


def _candidates(values: Array, out: QArray, outer: Array) -> Candidates:
    """With zero points, a block's magnitude is measured from the middle of its range."""
    format, floor, half = out.format, np.float32(AMAX_FLOOR), np.float32(0.5)
    larger = np.fmax if format.code.has_nan else np.maximum
    high, low = (end.reduce(end.reduce(values), initial=0) for end in (larger, np.fmin))
    amax = np.fmax(high, -low) if out.zero is None else high * half - low * half
    units = 1 / np.array(targets(format), FP32)[:, None]
    stored = encode_scale(np.fmax(amax, floor) * units * (1 / outer), format)
    if format.scale == "float32":
        stored = _rounded(stored, out.scale.dtype)
    if has_signed_scales(out):
        stored = np.where(high > np.fmax(-low, floor), -stored, stored)
    stored = with_nan(stored, np.isnan(high), format)
    scale = decode_scale(stored, format) * outer
    if out.zero is None:
        return Candidates(stored, scale, None)
    middle, largest = high * half + low * half, format.code.largest
    zero = np.rint(-half - middle * (1 / scale))  # the middle of the codes is -0.5
    return Candidates(stored, scale, np.fmin(np.fmax(zero, -largest - 1), largest))


def _rounded(scale: Array, dtype: DType) -> Array:
    """FP16's subnormals are so coarse that rounding down would clip much, or give 0."""
    if dtype == FP16:
        scale = np.where(scale < 2.0**-14, scale + np.float32(2.0**-24), scale)
    return scale.astype(dtype)


def _best(
    values: Array, importance: Array | None, candidates: Candidates, format: Format
) -> tuple[Array, Array, Array | None]:
    """The stored scale, inverse scale and zero point of each block's first best candidate."""
    stored, scale, zero = candidates
    inverse, errors = 1 / scale, np.empty((len(scale), *values.shape[1:]), FP32)
    if format.code.zero is None:
        values = np.abs(values)
    scaled, error = np.empty_like(values), np.empty_like(values)
    for i in range(len(scale)):
        np.multiply(values, inverse[i], out=scaled)
        _nearest(scaled, format, None if zero is None else zero[i], error)
        error -= scaled
        error *= error
        if importance is not None:
            error *= importance
        error.sum(0, out=errors[i])
    while errors.shape[1] > 1:  # as lanes exchange their sums
        errors = np.add(*np.split(errors, 2, 1))
    errors = errors[:, 0] * np.square(scale * inverse[0])  # in one unit, which cannot overflow
    best = np.fmin(errors, np.inf).argmin(0), np.arange(values.shape[-1])
    return stored[best], inverse[best], None if zero is None else zero[best]


def _nearest(x: Array, format: Format, zero: Array | None, out: Array) -> None:
    """The value of the nearest code. For float codes, `x` holds magnitudes."""
    largest = np.float32(format.code.largest)
    if format.code.zero is not None:
        if zero is None:
            x.clip(-largest - 1, largest, out=out)
        else:  # `clip` is slow with arrays for bounds
            np.minimum(np.maximum(x, -largest - 1 - zero, out=out), largest - zero, out=out)
        np.rint(out, out=out)
        return
    # Taken from a large multiple of itself, a float keeps only the first bits of its mantissa. The
    # floor keeps the steps from getting finer than those of the code's subnormals.
    code = ml_dtypes.finfo(format.code.dtype)
    x.clip(np.float32(0), largest, out=out)
    large = out.clip(1.5 * np.float32(code.smallest_normal), largest)
    large *= np.float32(2.0 ** (23 - code.nmant))
    np.subtract(large, np.subtract(large, out, out=out), out=out)


def _padded(x: Array, shape: tuple[int, ...]) -> Array:
    """`x`, with zeros after it on each axis."""
    if x.shape == shape:
        return x
    padded = np.zeros(shape, x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded
