"""What the tests of `quantize` and `activate` share: formats, inputs and checks of a `QArray`."""

from dataclasses import replace

import formulas
import numpy as np
from support import assert_same_bits, dirty, get

import cumoe
from cumoe import formats
from cumoe.base.dtypes import BF16, FP32, UINT8

PRESETS = list(formats.PRESETS.values())


def ue8m0(format):
    return replace(format, scale="e8m0")


def uneven(rng, shape, dtype=BF16):
    """Values whose size varies from row to row and from column to column."""
    sizes = 2 ** rng.uniform(-4, 4, (*shape[:-1], 1)) * 2 ** rng.uniform(-3, 3, shape[-1])
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def dirty_qarray(shape, format, device):
    outer = (*shape[:-2], 1, 1) if formats.has_outer_scale(format) else None
    return cumoe.QArray(
        dirty(formats.data_shape(format, shape), UINT8, device),
        dirty(formats.scale_shape(format, shape), formats.scale_dtype(format), device),
        format,
        outer_scale=None if outer is None else dirty(outer, FP32, device),
    )


def assert_same_parts(got, want):
    assert got.format == want.format
    for name in ("data", "scale", "outer_scale"):
        if getattr(want, name) is None:
            assert getattr(got, name) is None
        else:
            assert_same_bits(getattr(got, name), getattr(want, name))


def assert_follows_formulas(q, x, live=slice(None)):
    """The `live` rows of `q` have the dynamic scales of `x`, and the codes nearest to it."""
    q, format = get(q), q.format
    masked, wanted = np.zeros(x.shape), np.zeros(x.shape)
    masked[..., live, :] = formulas.values(x)[..., live, :]
    for _, block in formulas.blocks(x.shape, format):
        wanted[block] = formulas.dynamic_scale(masked[block], format.element)
    one = np.flatnonzero(formulas.CODES[format.element] == 1)[0] * (17 if format.bits == 4 else 1)
    with np.errstate(invalid="ignore", over="ignore"):  # in dead rows
        got = formulas.values(q)[..., live, :]
        scale = formulas.values(replace(q, data=np.full_like(q.data, one)))[..., live, :]
    x, wanted = masked[..., live, :], wanted[..., live, :]

    if format.scale == "e8m0":
        assert ((scale > wanted * (1 - 1e-5)) & (scale < 2 * wanted * (1 + 1e-5))).all()
    elif format.scale == "e4m3":
        outer = formulas.dynamic_scale(wanted)
        np.testing.assert_allclose(q.outer_scale, outer, rtol=1e-5)
        assert_nearest(scale / outer, np.maximum(wanted / outer, 2.0**-9), "e4m3")
    else:
        np.testing.assert_allclose(scale, wanted, rtol=1e-5)
    assert_nearest(got / scale, x / scale, format.element)


def nan_after_quantizing(x, format):
    """Where `x` has a NaN; and with codes that have none, in all of its block."""
    found = np.isnan(x.astype(FP32))
    if format.element not in ("e4m3", "e5m2"):
        for _, block in formulas.blocks(x.shape, format):
            found[block] = found[block].any((-2, -1), keepdims=True)
    return found


def assert_nearest(got, x, element):
    """No code is nearer to `x`, but for float32's error, which may decide a tie either way."""
    least = np.abs(formulas.nearest(x, element) - x)
    assert (np.abs(got - x) <= least + 2e-5 * np.abs(x)).all()


def steps(data, format):
    """Float codes as signed steps from zero, so that +0 equals -0."""
    codes = get(data).astype(int)
    if format.bits == 4:
        codes = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:-1], -1)
    sign = 2 ** (format.bits - 1)
    return np.where(codes < sign, codes, sign - codes)
