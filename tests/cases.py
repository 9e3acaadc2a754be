"""Random inputs, in NumPy, and the limits that results on them must meet."""

import formulas
import numpy as np
from support import ROUNDOFF, assert_rows_close, relative_error

import cumoe
from cumoe.formats import BF16, FP16, FP32, INT32

PRESETS = [cumoe.FP8_TENSOR, cumoe.FP8_ROW, cumoe.FP8_GROUP, cumoe.FP8_BLOCK]
STORAGES = [BF16, FP16, cumoe.FP8_BLOCK]

ACTIVATIONS = {
    "swiglu": cumoe.SWIGLU,
    "clamped": cumoe.Activation("swiglu", alpha=1.702, beta=1, limit=0.75),
    "step": cumoe.Activation("swiglu_step", limit=0.75),
    "geglu": cumoe.GEGLU,
    "relu2": cumoe.RELU2,
    "identity": cumoe.IDENTITY,
}


def per_expert_activation(count):
    alpha, beta, limit = np.linspace([0.5, -1, 0.5], [3, 1, 2], count, dtype=FP32).T
    return cumoe.Activation("swiglu", alpha=alpha, beta=beta, limit=limit)


def matrix(rng, shape, storage=BF16, size=1.0):
    """Normal values of about `size`, as an array of a dtype or a `QArray` of a format.

    Each block of a `QArray` gets a factor of its own, so that reading the wrong scale shows.
    """
    x = rng.standard_normal(shape, FP32) * np.float32(size)
    if not isinstance(storage, cumoe.Format):
        return x.astype(storage)
    q = cumoe.quantize(x, storage)
    factors = 2 ** rng.uniform(-1, 1, q.scale.shape)
    return cumoe.QArray(q.data, (q.scale * factors).astype(FP32), storage)


def tokens(rng, count, hidden, storage=BF16):
    """An input for experts in `storage`. Its size varies with the token and along each row."""
    sizes = 2 ** rng.uniform(-1, 1, (count, -(-hidden // 128))).repeat(128, 1)[:, :hidden]
    x = rng.standard_normal((count, hidden)) * sizes
    if isinstance(storage, cumoe.Format) and count:
        # Keep clear of the middle of two codes, where float32 and float64 round differently.
        x = 0.6 * x + 0.4 * formulas.round_trip(x, cumoe.FP8_GROUP)
    return x.astype(activation_type(storage))


def activation_type(storage):
    return BF16 if isinstance(storage, cumoe.Format) else storage


def experts(rng, storage=BF16, count=4, inner=128, hidden=256, gated=True, biases=False, **options):
    gate, up = (matrix(rng, (count, inner, hidden), storage, hidden**-0.5) for _ in range(2))
    down = matrix(rng, (count, hidden, inner), storage, inner**-0.5)
    if isinstance(storage, cumoe.Format):
        options.setdefault("act_format", cumoe.FP8_GROUP)
    if biases:
        options["gate_bias"] = matrix(rng, (count, inner), FP32, 0.5) if gated else None
        options["up_bias"] = matrix(rng, (count, inner), BF16, 0.5)
        options["down_bias"] = matrix(rng, (count, hidden), FP32, 0.5)
    return cumoe.Experts(gate if gated else None, up, down, **options)


def problem(rng, storage, count=37, k=2, /, **options):
    """The arguments of `moe` for `count` tokens. The options are those of `experts`."""
    local = experts(rng, storage, **options)
    x = tokens(rng, count, local.up.shape[2], storage)
    return x, local, *routing(rng, count, len(local), k)


def routing(rng, count, num_experts, k):
    """Distinct ids and positive weights for `count` tokens."""
    ids = np.argsort(rng.random((count, num_experts)))[:, :k].astype(INT32)
    return ids, rng.uniform(0.25, 1, (count, k)).astype(FP32)


def assert_layer_close(got, want, experts, device):
    """Hold a layer's output to the formulas, on the same quantized operands.

    NumPy rounds once, to the result's type. A GPU also rounds the hidden activations and each
    expert's output to 16 bits. With FP8 activations, a value near the middle of two codes may round
    the other way and move by up to an eighth: that is rare overall, but may dominate one row.
    """
    if experts.act_format is not None:
        assert_rows_close(got, want, 0.08)
        assert len(want) < 32 or relative_error(got, want) < 0.02
    elif device == "cpu":
        assert_rows_close(got, want, ROUNDOFF[got.dtype] + 1e-5)
    else:
        assert_rows_close(got, want, ROUNDOFF[got.dtype] + 2 * ROUNDOFF[experts.up.dtype])


def assert_quantized(q, x, live=None):
    """`q` has the dynamic scales of `x`, and the codes nearest to it, in the `live` rows."""
    x = formulas.values(x)
    live = np.ones((x.shape[-2], 1), bool) if live is None else live[:, None]
    x = np.where(live, x, 0)
    with np.errstate(invalid="ignore"):
        error = np.where(live, np.abs(formulas.values(q) - x), 0)
    for scale, block in formulas.blocks(x.shape, q.format):
        if live[block[-2]].any():
            want = formulas.dynamic_scale(x[block])
            np.testing.assert_allclose(q.scale[scale], want, rtol=1e-5)
            # Half a step of E4M3: it has 3 bits of mantissa, and its least exponent is -6.
            exponent = np.floor(np.log2(np.maximum(np.abs(x[block]) / want, 2.0**-6)))
            assert (error[block] <= 1.001 * want * 2 ** (exponent - 4)).all()


def assert_nearly_same_codes(got, want, share):
    """At most `share` of the E4M3 codes differ, each by one step. +0 equals -0."""
    got, want = (np.where(c < 128, c.astype(int), 128 - c.astype(int)) for c in (got, want))
    assert np.abs(got - want).max() <= 1
    assert (got != want).mean() <= share


def groups(counts, gap=0):
    """Groups with `gap` dead rows before each and at the end, and a mask of the live rows."""
    counts = np.array(counts, INT32)
    starts = (np.cumsum(counts + gap) - counts).astype(INT32)
    live = np.zeros(starts[-1] + counts[-1] + gap, bool)
    for start, count in zip(starts, counts, strict=True):
        live[start : start + count] = True
    return cumoe.Groups(starts, counts), live
