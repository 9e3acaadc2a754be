"""Every way through a layer's experts, and the error that each may have."""

from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS, Row
from support import ROUNDOFF, assert_rows_close, forget_programs, get, put, relative_error, wide

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32, UINT8
from cumoe.base.values import map_arrays
from cumoe.formats import static_keyword

LOOPS = {
    "shared": Row(BF16, BF16),
    "promoted": FORMAT_ROWS["fp8block_x_fp8group"],
    "registers": FORMAT_ROWS["int4g128_x_bf16"],
}
"""A pair of formats for each main loop. Other pairs would compile kernels of their own."""

every_loop = pytest.mark.parametrize("row", LOOPS.values(), ids=LOOPS)

SIZES = {"gemv": 2, "narrow": 20, "wide": 300}
"""The tokens that get each kind of tile, with 2 of 4 experts for each."""

every_size = pytest.mark.parametrize("tokens", SIZES.values(), ids=SIZES)

STEPS = {"e4m3": 2**-3, "int8": 2**-3, "e5m2": 2**-2, "e2m1": 2**-1}
"""The gap between the codes of hidden values, over the size of a value."""


def formats_on_gpu():
    """A GPU takes the pairs of `LOOPS`, and the others with `--exhaustive`."""
    rows = {"bf16": LOOPS["shared"], "fp16": Row(FP16, FP16)} | FORMAT_ROWS
    marks = pytest.mark.gpu, pytest.mark.exhaustive
    return [
        pytest.param(row, id=name, marks=marks[: 1 if row in LOOPS.values() else 2])
        for name, row in rows.items()
    ]


def every_format(test):
    """Those, and every pair on NumPy."""
    found = []
    for (row,), marks, name in formats_on_gpu():
        found.append(pytest.param(row, "cpu", id=f"{name}-cpu"))
        found.append(pytest.param(row, "cuda", id=f"{name}-cuda", marks=marks))
    return pytest.mark.parametrize(("row", "device"), found)(test)


def shares_scales(row):
    """Whether a token's scale depends on the batch, so that `batch_invariant` is refused."""
    format = row.act_format
    return format and not row.static and (format.block[0] is None or format.scale == "e4m3")


# Inputs.


def weights_of(rng, row, shape, size=None):
    """Random weights, which by default keep the size of what they multiply."""
    size = size or shape[-1] ** -0.5
    if isinstance(row.weights, cumoe.Format):
        return cases.weights(rng, shape, row, size)
    return cases.matrix(rng, shape, row.weights, size)


def encode(values, storage, scales=FP32):
    """Given values in a type or a format."""
    if not isinstance(storage, cumoe.Format):
        return values.astype(storage)
    q = cumoe.quantize(values, storage)
    return replace(q, scale=q.scale.astype(scales)) if q.scale.dtype == FP32 else q


def experts_of(rng, row, count=4, inner=128, hidden=256, **options):
    gate, up = (weights_of(rng, row, (count, inner, hidden)) for _ in range(2))
    if row.static:
        top = formulas.largest(row.act_format.element)
        top *= 448 if row.act_format.scale == "e4m3" else 1
        options |= {"input_scale": 8.1 / top, "hidden_scale": 32.1 / top}
    down = weights_of(rng, row, (count, hidden, inner))
    return cumoe.Experts(gate, up, down, act_format=row.act_format, **options)


def tokens_for(rng, row, experts, count):
    hidden = experts.up.shape[2]
    return cases.tokens(rng, count, hidden, row.activations, row.act_format, experts.input_scale)


def problem(rng, row, tokens=20, k=2, **options):
    """The arguments of `moe`. The options are those of `experts_of`."""
    experts = experts_of(rng, row, **options)
    x = tokens_for(rng, row, experts, tokens)
    return x, experts, *cases.routing(rng, tokens, len(experts), k)


def layer_of(rng, row, **options):
    """A router, 2 of 4 experts and a gated shared one."""
    dtype = cases.activation_type(row.activations)
    return cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (4, 256), dtype, 1 / 16), 2),
        experts_of(rng, row),
        shared=experts_of(rng, row, count=1),
        shared_gate=cases.matrix(rng, (1, 256), dtype, 1 / 16),
        **options,
    )


# The paths. All memory that they hand to a verb is filled first, by default with NaN.


def filled(shape, dtype, device, fill):
    return put(np.full(shape, fill, f"i{dtype.itemsize}").view(dtype), device)


def result_type(device, x):
    """float32 on NumPy, to keep its bound tight. On a GPU it would take other kernels."""
    return FP32 if device == "cpu" else x.dtype


def fused(device, *arguments, fill=-1, **options):
    """`moe`, with just the scratch that it asks for, between bytes that it must leave alone."""
    x, experts, ids, weights = put(arguments, device)
    size = cumoe.workspace_size(experts, *ids.shape)
    scratch = filled((size + 512,), UINT8, device, fill)
    out = filled(x.shape, result_type(device, x), device, fill)
    options = {name: put(value, device) for name, value in options.items()}
    cumoe.moe(x, experts, ids, weights, workspace=scratch[256:-256], out=out, **options)
    for guard in (scratch[:256], scratch[-256:]):
        assert (get(guard).view(np.int8) == fill).all()
    return get(out)


class Stages(NamedTuple):
    plan: cumoe.Plan
    rows: Any
    hidden: Any
    y: Any
    result: Any


def stages(device, *arguments, fill=-1, **layout):
    """The verbs that `moe` fuses, one by one."""
    x, experts, ids, weights = put(arguments, device)
    format, dtype = experts.act_format, result_type(device, x)

    def call(verb, *args, **kwargs):
        like = verb(*args, **kwargs)
        out = map_arrays(lambda part: filled(part.shape, part.dtype, device, fill), like)
        return verb(*args, **kwargs, out=out)

    def static(scale):
        return {} if scale is None else {static_keyword(format): scale}

    def linear(a, w, bias):
        return call(cumoe.matmul, a, w, plan.groups, bias=bias, dtype=dtype)

    plan = cumoe.plan(ids, len(experts), **{k: put(v, device) for k, v in layout.items()})
    if format is not None:
        x = call(cumoe.quantize, x, format, **static(experts.input_scale))
    rows = call(cumoe.dispatch, x, plan)
    gate = linear(rows, experts.gate, experts.gate_bias)
    up = linear(rows, experts.up, experts.up_bias)
    options = {"groups": plan.groups, "format": format, **static(experts.hidden_scale)}
    hidden = call(cumoe.activate, gate, up, experts.activation, **options)
    y = linear(hidden, experts.down, experts.down_bias)
    return Stages(*get((plan, rows, hidden, y, call(cumoe.combine, y, plan, weights))))


def stepwise(device, *arguments, **layout):
    return stages(device, *arguments, **layout).result


def as_on_ampere(device, *arguments, **options):
    """The `mma.sync` loops, even for so few tokens that a GEMV would take them."""
    no_gemv = mock.patch("cumoe.gpu.gemm.choice.FEW_ROWS", 0)
    with cumoe.limited_to(80), no_gemv, forget_programs():
        return fused(device, *arguments, batch_invariant=True, **options)


NATIVE = fused, stepwise
"""For tests whose formats or biases would have the older loops compiled again."""


def results(device, *arguments, paths=None, **placement):
    paths = paths or (NATIVE if device == "cpu" else (*NATIVE, as_on_ampere))
    return [path(device, *arguments, **placement) for path in paths]


# The bounds of docs/guarantees.md.


def check(device, x, experts, ids, weights, *, local=None, paths=None, **placement):
    """Hold each path to the formulas, whose result is returned. `local` are the placed ids."""
    want = formulas.moe(*get((x, experts, ids if local is None else local, weights)))
    for got in results(device, x, experts, ids, weights, paths=paths, **placement):
        assert_layer(got, want, experts.act_format)
    return want


def assert_layer(got, want, act_format, dtype=None):
    """`dtype` is the `result_type`, if `got` has left it.

    Three roundings of scales may each be common to a matrix, and six others add in squares. If the
    hidden values are quantized, an error of `e` before that moves a share `e / step` of them by a
    step: `sqrt(e * step)` in all. A few large values may dominate a row, and triple that.
    """
    dtype = dtype or got.dtype
    rounding = 1e-5 if dtype == FP32 else (3 + 6**0.5) * ROUNDOFF[dtype]
    moved = 0 if act_format is None else (3 * ROUNDOFF[BF16] * STEPS[act_format.element]) ** 0.5
    assert_rows_close(got, want, np.hypot(rounding, 3 * moved))
    if want.any(-1).sum() >= 32:
        assert relative_error(got, want) < np.hypot(rounding, moved)


def assert_product(got, a, w, dtype=None):
    """Each sum errs by the rounding of the result, and by a share of its terms' magnitudes.

    `dtype` is the `result_type`, if `got` has another.
    """
    dtype = dtype or got.dtype
    is_exact = dtype == FP32 or not any(isinstance(x, cumoe.QArray) for x in (a, w))
    a, w = formulas.values(a), formulas.values(w)
    want, share = a @ w.mT, 2.0**-19 if is_exact else 3 * ROUNDOFF[dtype]
    limit = ROUNDOFF[got.dtype] * np.abs(want) + share * (np.abs(a) @ np.abs(w).mT)
    if got.dtype == FP16:  # whose subnormals are so far apart
        limit += 2.0**-24
    assert got.shape == want.shape
    wrong = ~(np.abs(wide(got) - want) <= limit)
    assert not wrong.any(), f"{wrong.sum()} are wrong, first {np.argwhere(wrong)[:8].tolist()}"


def product(device, a, w):
    """`a @ w[0].T`, as a grouped `matmul`, which has the kernels of the second GEMM of `moe`."""
    groups, _ = cases.groups([len(a)])
    return get(cumoe.matmul(*put((a, w, groups), device), dtype=FP32 if device == "cpu" else BF16))
