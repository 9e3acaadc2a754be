"""What the tests of the stand-ins share: buffers to fill, results of any type, and packers."""

import numpy as np
import support
from test_layouts import marlin_scales, marlin_words, words_of

import cumoe
from cumoe.base.dtypes import FP16, INT32, UINT8
from cumoe.interop.core import dlpack


def fetch(x):
    """A result in NumPy, even if it is a strided view of FP8, which CuPy does not copy."""
    x = dlpack.view(x)
    return support.get(x.view(f"u{x.itemsize}")).view(x.dtype)


def codes_of(x):
    return fetch(x).view(UINT8)


def blank(shape, dtype):
    """A NumPy buffer whose bits are all set."""
    return support.dirty(shape, dtype, "cpu")


def by_column(to, x):
    """`x` on the device, with its last two axes stored in the other order."""
    return to(np.ascontiguousarray(x.swapaxes(-1, -2))).swapaxes(-1, -2)


def live(mask, rows):
    return np.arange(rows) < np.array(mask)[:, None]


def swizzled_places(rows, columns):
    """The byte of each scale in a swizzled matrix."""
    r, c = np.ogrid[:rows, :columns]
    return 512 * (r // 128 * -(-columns // 4) + c // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4


def swizzle(scales):
    *leading, rows, columns = scales.shape
    shape = -(-rows // 128) * 128, -(-columns // 4) * 4
    flat = np.zeros((*leading, shape[0] * shape[1]), UINT8)
    flat[..., swizzled_places(rows, columns)] = scales
    return flat.reshape(*leading, *shape)


def marlin(rng, rows, columns, bits=4, zeros=False, act_order=False, shards=1, dtype=FP16):
    """Two matrices in groups of 64, as Marlin's five tensors and as values.

    With `shards`, they are the first of so many K-shards, and have the scales of all.
    """
    groups = columns * shards // 64
    codes = rng.integers(0, 2**bits, (2, rows, columns))
    scale = (rng.uniform(0.5, 2, (2, rows, groups)) * 2.0 ** (2 - bits) / columns**0.5).astype(
        dtype
    )
    zero = rng.integers(0, 2**bits, scale.shape) if zeros else np.full(scale.shape, 2 ** (bits - 1))
    g_idx = np.stack([np.arange(columns * shards) // 64] * 2)
    g_idx = (rng.permuted(g_idx, axis=1) if act_order else g_idx)[:, :columns]
    own_zero, own_scale = (np.take_along_axis(x, g_idx[:, None], -1) for x in (zero, scale))
    values = (codes - own_zero) * own_scale.astype(float)

    perm = np.argsort(g_idx).astype(INT32)
    qweight = marlin_words(np.take_along_axis(codes, perm[:, None], -1), bits)
    evens_first = marlin_scales(zero).reshape(-1, 16 // bits, 2).mT.reshape(2, groups, rows)
    qzeros = words_of(evens_first, bits) if zeros else None
    order = (np.sort(g_idx).astype(INT32), perm) if act_order else (None, None)
    return (qweight, marlin_scales(scale), qzeros, *order), values


def as_experts(w13, w2, up_first=False, **options):
    """What `formulas.moe` takes, from fused weights."""
    halves = w13[:, : w13.shape[1] // 2], w13[:, w13.shape[1] // 2 :]
    return cumoe.Experts(*(halves[::-1] if up_first else halves), w2, **options)


def assert_layer(got, want, device, element=None):
    """The limits of tests/verbs/test_formats.py, for a result in 16 bits.

    `element` is the type that activations are quantized to.
    """
    got = fetch(got)
    rounding = support.ROUNDOFF[got.dtype] * (1.01 if device == "cpu" else 3 + 6**0.5)
    step = {None: 0, "e4m3": 2**-3, "e2m1": 2**-1}[element]
    moved = ((2.0**-19 if device == "cpu" else 3 * 2.0**-8) * step) ** 0.5
    support.assert_rows_close(got, want, np.hypot(rounding, 3 * moved))
    assert support.relative_error(got, want) < np.hypot(rounding, moved)
