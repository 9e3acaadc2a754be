"""`matmul`, against float64 on the same quantized operands."""

import cases
import formulas
import numpy as np
import pytest
from support import ROUNDOFF, assert_same_bits, dirty, get, is_dirty, put, strided, transposed, wide

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP
from cumoe.base.dtypes import BF16, FP16, FP32

PAIRS = {"bf16": (BF16, BF16), "fp16": (FP16, FP16), "fp8": (FP8_GROUP, FP8_BLOCK)}
every_pair = pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)

COUNTS = {
    "empty experts": [0, 5, 0, 0, 1, 0],
    "all on one expert": [0, 700, 0],
    "around each tile": [7, 8, 9, 16, 17, 127, 128, 129, 160, 161, 255, 256, 257, 300],
}


def assert_product(got, a, w, bias=0.0):
    """Each sum is right to within the rounding of the result and of the accumulator.

    The accumulator errs in proportion to the sum of the terms' magnitudes. It is float32, except
    that Hopper keeps about 13 bits while it sums FP8 products.
    """
    is_fp8_gpu = isinstance(w, cumoe.QArray) and not isinstance(got, np.ndarray)
    a, w = formulas.values(a), formulas.values(w)
    want, magnitude = a @ w.mT + bias, np.abs(a) @ np.abs(w).mT + np.abs(bias)
    limit = ROUNDOFF[got.dtype] * np.abs(want) + 2.0 ** (-10 if is_fp8_gpu else -19) * magnitude
    assert got.shape == want.shape
    wrong = ~(np.abs(wide(got) - want) <= limit)
    assert not wrong.any(), f"{wrong.sum()} are wrong, first {np.argwhere(wrong)[:8].tolist()}"


def operands(rng, pair, a_shape, w_shape):
    return cases.matrix(rng, a_shape, pair[0]), cases.matrix(rng, w_shape, pair[1])


@every_pair
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(0, 64, 128), (1, 256, 512), (5, 1, 128), (17, 60, 100), (129, 100, 328), (300, 392, 1152)],
)
def test_dense(m, n, k, pair, device, rng):
    a, w = operands(rng, pair, (m, k), (n, k))
    got = cumoe.matmul(put(a, device), put(w, device))
    assert got.dtype == cases.activation_type(pair[0])
    assert_product(got, a, w)


@every_pair
@pytest.mark.parametrize("n", [5, 256])
def test_dense_with_a_bias_into_float32(n, pair, device, rng):
    a, w = operands(rng, pair, (33, 256), (n, 256))
    bias, out = cases.matrix(rng, (n,), BF16, 16), dirty((33, n), FP32, device)
    assert cumoe.matmul(put(a, device), put(w, device), bias=put(bias, device), out=out) is out
    assert_product(out, a, w, wide(bias))


@every_pair
@pytest.mark.parametrize(
    ("m", "n", "k"), [(100, 8, 512), (100, 2112, 2048), (3000, 128, 512), (5000, 384, 512)]
)
def test_a_subtile_past_the_last_feature_leaves_no_trace(m, n, k, pair, device, rng):
    """A GPU does not load it, so it holds what an earlier kernel left there: here, NaNs."""
    a, w = operands(rng, pair, (m, k), (n, k))
    there, nans = put((a, w), device), put(np.full((2048, 512), np.nan, BF16), device)
    cumoe.matmul(nans, nans)
    assert_product(cumoe.matmul(*there), a, w)


@every_pair
@pytest.mark.parametrize("m", [1, 130])
def test_batched(m, pair, device, rng):
    a, w = operands(rng, pair, (3, m, 328), (3, 136, 328))
    bias = cases.matrix(rng, (3, 136), FP32, 16)
    got = cumoe.matmul(put(a, device), put(w, device), bias=put(bias, device))
    assert_product(got, a, w, wide(bias)[:, None])


@every_pair
@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
@pytest.mark.parametrize("gap", [0, 3], ids=["compact", "dead rows"])
def test_grouped(gap, counts, pair, device, rng):
    groups, live = cases.groups(counts, gap)
    a, w = operands(rng, pair, (len(live), 328), (len(counts), 200, 328))
    for part in (a.data, a.scale) if isinstance(a, cumoe.QArray) else (a,):
        part[~live] = dirty((), part.dtype, "cpu")
    bias = cases.matrix(rng, (len(counts), 200), FP32, 16)
    out = dirty((len(live), 200), cases.activation_type(pair[0]), device)
    cumoe.matmul(*put((a, w, groups), device), bias=put(bias, device), out=out)
    for expert, (start, count) in enumerate(zip(groups.starts, counts, strict=True)):
        rows = slice(int(start), int(start) + count)
        assert_product(out[rows], a[rows], w[expert], wide(bias[expert]))
    assert is_dirty(get(out)[~live])


@pytest.mark.parametrize("a_format", cases.PRESETS[:3], ids=str)
@pytest.mark.parametrize("w_format", cases.PRESETS, ids=str)
def test_every_pair_of_fp8_formats(a_format, w_format, device, rng):
    a, w = operands(rng, (a_format, w_format), (2, 37, 328), (2, 200, 328))
    assert_product(cumoe.matmul(put(a, device), put(w, device)), a, w)


def test_a_long_fp8_sum_does_not_stall(device, rng):
    a, w = (
        cumoe.quantize(rng.uniform(0.5, 1, (rows, 16384)), cumoe.FP8_TENSOR) for rows in (8, 64)
    )
    got = cumoe.matmul(put(a, device), put(w, device), dtype=FP32)
    np.testing.assert_allclose(get(got), formulas.values(a) @ formulas.values(w).T, rtol=2.0**-8)


def test_two_16_bit_types(device, rng):
    a = rng.integers(-64, 64, (9, 128)).astype(FP16)  # Exact in both.
    w = cases.matrix(rng, (64, 128), BF16)
    assert_product(cumoe.matmul(put(a, device), put(w, device), dtype="float32"), a, w)


@pytest.mark.parametrize("layout", [strided, transposed])
def test_strided_operands(layout, device, rng):
    a, w = operands(rng, PAIRS["bf16"], (19, 128), (72, 128))
    got = cumoe.matmul(layout(a, device), layout(w, device))
    assert_product(got, a, w)


def test_packing_changes_no_result(device, rng):
    a, w = put(operands(rng, PAIRS["fp8"], (9, 100), (72, 100)), device)
    packed = w.packed()
    assert packed.packed() is packed
    assert_same_bits(cumoe.matmul(a, packed), cumoe.matmul(a, w))


@pytest.mark.parametrize("pair", [(FP32, FP8_BLOCK), (cumoe.FP8_ROW, FP32)], ids=str)
def test_numpy_takes_any_pair(pair, rng):
    a, w = operands(rng, pair, (9, 200), (130, 200))
    assert_product(cumoe.matmul(a, w, dtype=FP32), a, w)
