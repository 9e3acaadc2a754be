"""Drawn shapes, strides, formats and routings. `--cases` sets their number, and the seed is fixed.

NumPy draws from every pair of formats. A GPU compiles kernels for each, so it takes five unless
`--exhaustive` is given, each in a test of its own, which parallel workers can share out.
"""

from functools import partial
from zlib import crc32

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS, Row
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from paths import (
    LOOPS,
    assert_layer,
    assert_product,
    experts_of,
    filled,
    fused,
    shares_scales,
    stepwise,
    tokens_for,
    weights_of,
)
from support import assert_same_bits, get, is_dirty, put, strided, transposed, wide

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64
from cumoe.base.values import arrays, map_arrays

ALL_ROWS = LOOPS | {"fp16": Row(FP16, FP16)} | FORMAT_ROWS
FEW_ROWS = [*LOOPS, "mxfp4_x_bf16", "int8row_x_int8row"]

by_formats = pytest.mark.parametrize(
    ("device", "rows"),
    [
        pytest.param("cpu", list(ALL_ROWS), id="cpu"),
        *(pytest.param("cuda", [r], id=f"cuda-{r}", marks=pytest.mark.gpu) for r in FEW_ROWS),
        pytest.param(
            "cuda", list(ALL_ROWS), id="cuda-all", marks=[pytest.mark.gpu, pytest.mark.exhaustive]
        ),
    ],
)


def padded(x, device):
    """A view that equals `x`, with aligned rows and dirt between them."""
    buffer = filled((*x.shape[:-1], x.shape[-1] // 16 * 16 + 32), x.dtype, "cpu", -1)
    buffer[..., : x.shape[-1]] = x
    return put(buffer, device)[..., : x.shape[-1]]


LAYOUTS = {"plain": put, "padded": padded, "misaligned": strided, "transposed": transposed}


class Draw:
    """One case. Hypothesis chooses its outline, and a generator that it seeds fills the arrays."""

    def __init__(self, data, device, rows):
        self._data, self.device, self._rows = data, device, rows
        self.rng = np.random.default_rng(self.integer("seed", 0, 2**32))

    def integer(self, name, low, high):
        return self._data.draw(st.integers(low, high), label=name)

    def choice(self, name, options):
        return self._data.draw(st.sampled_from(list(options)), label=name)

    def size(self, name, low, high, step=1):
        """Often at a multiple of 32 or beside one, where tiles and blocks end."""
        edges = [n + d for n in range(0, high, 32) for d in (-step, 0, step) if n + d >= low]
        anywhere = st.integers(-(-low // step), high // step).map(lambda n: n * step)
        return self._data.draw(st.sampled_from(edges) | anywhere, label=name)

    def tokens(self, most):
        """As often gemv as narrow or wide. Hypothesis favours the least, so 0 stands apart."""
        low, high = self.choice("tile", [(1, 4), (5, 32), (33, most)] * 5 + [(0, 0)])
        return self.integer("tokens", low, high)

    def step(self, row, tokens):
        """Of K. GEMVs take only multiples of 32, which few tokens therefore mostly get."""
        is_gemv = tokens <= 4 and self.choice("gemv", [True, True, True, False])
        return 32 if is_gemv else step_of(row.weights, row.activations)

    def row(self):
        return ALL_ROWS[self.choice("formats", self._rows)]

    def placed(self, name, x):
        """An array or a `QArray` on the device, with drawn strides."""
        layout = LAYOUTS[self.choice(f"layout of {name}", LAYOUTS)]
        return map_arrays(lambda part: (layout if part.ndim > 1 else put)(part, self.device), x)

    def ids(self, tokens, k, count):
        """An expert may be busy or idle, repeated for a token, or not there at all."""
        odds = self.rng.random(count + 2) ** self.choice("skew", [0, 4, 64])
        odds[[0, -1]] *= self.choice("ids of no expert", [0, 1])
        odds[1] += 1e-9
        return (self.rng.choice(count + 2, (tokens, k), p=odds / odds.sum()) - 1).astype(INT32)

    def plan_layout(self, slots):
        """Any that drops no slot."""
        name = self.choice("plan", ["align", "capacity"])
        if name == "align":
            return {name: self.choice(name, [1, 3, 128])}
        return {name: max(slots, 1) + self.integer("spare rows", 0, 3)}


@pytest.fixture
def for_all(device, request):
    """`for_all(share, check)` calls `check` with that share of the cases, or a lone row's part."""

    def run(share, check, rows=ALL_ROWS):
        share /= len(FEW_ROWS) if len(rows) == 1 else 1

        @seed(crc32(request.node.name.encode()))
        @settings(
            max_examples=max(round(share * request.config.getoption("--cases")), 1),
            deadline=None,
            database=None,
            phases=[Phase.generate],  # Shrinking would compile, and a fault may end the context.
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def each(data):
            check(Draw(data, device, rows))

        each()

    return run


def step_of(*storages):
    """4-bit codes come in pairs."""
    return 2 if any(getattr(storage, "bits", 8) == 4 for storage in storages) else 1


@by_formats
def test_moe_matches_the_formulas_and_the_verbs(rows, for_all):
    def check(draw):
        row, rng, device = draw.row(), draw.rng, draw.device
        step = draw.step(row, tokens := draw.tokens(150))
        # Below 64, a row's own norm is too erratic a measure. `matmul` is drawn from 1 up.
        inner, hidden = (draw.size(name, 64, 300, step) for name in "IH")
        count, k = draw.integer("E", 1, 9), draw.choice("k", [1, 2, 3, 9])
        experts = experts_of(rng, row, count, inner, hidden)
        x, ids = tokens_for(rng, row, experts, tokens), draw.ids(tokens, k, count)
        weights = rng.uniform(0.25, 1, ids.shape).astype(FP32)
        want, offset = formulas.moe(x, experts, ids, weights), draw.choice("offset", [0, 5])

        given = {"x": x, "experts": experts, "ids": ids + offset, "weights": weights}
        arguments = [draw.placed(name, part) for name, part in given.items()]
        at_once = fused(device, *arguments, expert_offset=offset)
        by_steps = stepwise(device, *arguments, expert_offset=offset, **draw.plan_layout(ids.size))
        assert_layer(at_once, want, row.act_format)
        assert_layer(by_steps, want, row.act_format)
        assert_layer(at_once, wide(by_steps), row.act_format)
        if tokens > 1 and not shares_scales(row):
            options = {"expert_offset": offset, "batch_invariant": True}
            alone = fused(device, x[-1:], experts, ids[-1:] + offset, weights[-1:], **options)
            assert_same_bits(alone, fused(device, *arguments, **options)[-1:])

    for_all(0.4, check, rows)


@by_formats
def test_matmul_matches_the_formulas(rows, for_all):
    def check(draw):
        row, rng, device = draw.row(), draw.rng, draw.device
        step = draw.step(row, height := draw.tokens(300))
        n, k, count = draw.size("N", 1, 600), draw.size("K", 1, 380, step), draw.integer("E", 1, 4)
        w = weights_of(rng, row, (count, n, k), 1)
        dtype = FP32 if device == "cpu" else cases.activation_type(row.activations)
        if (kind := draw.choice("kind", ["grouped", "dense", "batched"])) != "grouped":
            w = w[0] if kind == "dense" else w
            a = cases.matrix(rng, (*w.shape[:-2], height, k), row.activations)
            out = filled((*a.shape[:-1], n), dtype, device, -1)
            cumoe.matmul(draw.placed("a", a), draw.placed("w", w), out=out)
            assert_product(get(out), a, w)
            return
        counts = np.bincount(draw.ids(height, 1, count).ravel().clip(0, count - 1), minlength=count)
        groups, live = cases.groups(counts, draw.choice("dead rows", [0, 1, 40]))
        a = cases.matrix(rng, (len(live), k), row.activations)
        out = filled((len(live), n), dtype, device, -1)
        cumoe.matmul(draw.placed("a", a), draw.placed("w", w), put(groups, device), out=out)
        for expert, start in enumerate(groups.starts.tolist()):
            own = slice(start, start + int(counts[expert]))
            assert_product(get(out)[own], formulas.values(a)[own], w[expert])
        assert is_dirty(get(out)[~live])

    for_all(0.3, check, rows)


def test_quantizing_matches_the_reference_and_dequantizing_the_formulas(for_all):
    def check(draw):
        format = draw.choice("format", cumoe.formats.PRESETS.values())
        shape = draw.tokens(300), draw.size("K", 1, 1100, step_of(format))
        x = cases.matrix(draw.rng, shape, BF16, 2.0 ** draw.integer("exponent", -20, 20))
        got, want = cumoe.quantize(draw.placed("x", x), format), cumoe.quantize(x, format)
        for part, wanted in zip(arrays(got), arrays(want), strict=True):
            assert_same_bits(part, wanted)
        values = get(cumoe.dequantize(draw.placed("q", want)))
        np.testing.assert_allclose(values, formulas.values(want), rtol=2.0**-23)

    for_all(0.15, check)


def test_plan_dispatch_and_combine_match_the_reference(for_all):
    def check(draw):
        rng, device = draw.rng, draw.device
        count, k, tokens = draw.size("E", 1, 300), draw.integer("k", 1, 40), draw.tokens(300)
        ids = draw.ids(tokens, k, count).astype(draw.choice("type of ids", [INT32, INT64]))
        layout = {draw.choice("plan", ["align", "capacity"]): draw.integer("its rows", 1, 40)}
        plan, want = (cumoe.plan(part, count, **layout) for part in (draw.placed("ids", ids), ids))
        for part, wanted in zip(arrays(plan), arrays(want), strict=True):
            assert_same_bits(part, wanted)
        local = (ids >= 0) & (ids < count)
        assert (want.rows >= 0).sum() + want.overflow.sum() == local.sum()

        # Whole numbers, whose sums are exact.
        whole = partial(rng.integers, -8, 9)
        x, weights = whole((tokens, draw.size("H", 1, 300))).astype(BF16), whole(ids.shape)
        rows = filled((len(want.slots), x.shape[1]), BF16, device, -1)
        cumoe.dispatch(draw.placed("x", x), plan, out=rows)
        got = cumoe.combine(rows, plan, draw.placed("weights", weights.astype(FP32)), dtype=FP32)
        total = (weights * (want.rows >= 0)).sum(1, keepdims=True)
        np.testing.assert_array_equal(get(got), total * wide(x))

    for_all(0.15, check)
