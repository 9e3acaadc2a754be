"""The same input gives the same bits, and with `batch_invariant` so does the same token."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from paths import (
    LOOPS,
    assert_layer,
    assert_product,
    every_format,
    every_loop,
    every_size,
    experts_of,
    problem,
    result_type,
    stepwise,
    tokens_for,
    weights_of,
)
from support import assert_same_bits, get, put, wide

import cumoe
from cumoe.formats import BF16, FP32

HIDDEN = 2048
"""Long enough that without invariance a GPU splits K, in ways that depend on the batch."""


def batches(device):
    """Batches that have token 3, for each kind of tile."""
    return [slice(3, 4), slice(1, 4), slice(0, 9), *[slice(0, 301)] * (device == "cuda")]


def assert_invariant(call, x, device):
    """Token 3 gets the same bits in every batch, though token 2 is 1000 times as large."""
    first, *others = (get(call(put(x[own], device)))[3 - own.start] for own in batches(device))
    assert np.isfinite(wide(first)).all()
    assert wide(first).any()
    for other in others:
        assert_same_bits(other, first)


def uneven(x):
    x[2] = wide(x[2]) * 1000
    return x


@every_loop
@every_size
def test_a_repeated_call_gives_the_same_bits(tokens, row, device, rng):
    runs, hidden = (3, 256) if device == "cpu" else (100, 4096)
    arguments = put(problem(rng, row, tokens, 8, count=8, hidden=hidden), device)
    first, by_steps = get(cumoe.moe(*arguments)), stepwise(device, *arguments)
    assert np.isfinite(wide(first)).all()
    for _ in range(runs):
        assert_same_bits(cumoe.moe(*arguments), first)
    for _ in range(3):
        assert_same_bits(stepwise(device, *arguments), by_steps)


@every_format
def test_a_layer_gives_a_token_the_same_bits_in_any_batch(row, device, rng):
    hidden, dtype = 256 if device == "cpu" else HIDDEN, cases.activation_type(row.activations)
    layer = cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (4, hidden), dtype, hidden**-0.5), 2),
        experts_of(rng, row, hidden=hidden, inner=hidden // 4),
        shared=experts_of(rng, row, count=1, hidden=hidden),
        shared_gate=cases.matrix(rng, (1, hidden), dtype, hidden**-0.5),
    )
    format = row.act_format
    if format and not row.static and (format.block[0] is None or format.scale == "e4m3"):
        with pytest.raises(ValueError, match="MoE: tokens share dynamic scales"):
            replace(layer, batch_invariant=True)
        return
    x = uneven(tokens_for(rng, row, layer.experts, 301))
    x, there = x.astype(result_type(device, x)), replace(layer, batch_invariant=True).to(device)
    assert_invariant(there, x, device)

    x = x[3:9]
    want = formulas.moe(x, layer.experts, *get(there.route(put(x, device))))
    gates = formulas.sigmoid(wide(x) @ wide(layer.shared_gate).T)
    want += formulas.moe(x, layer.shared, np.zeros((len(x), 1)), gates)
    assert_layer(there(put(x, device)), want, format)


def test_a_shared_expert_with_a_dynamic_scale_is_refused_too(rng):
    experts = experts_of(rng, LOOPS["shared"], count=1)
    shared = replace(experts, act_format=cumoe.FP8_TENSOR)
    with pytest.raises(ValueError, match="batch_invariant cannot hold"):
        cumoe.MoE(cumoe.Router(experts.up[0, :1], 1), experts, shared=shared, batch_invariant=True)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_router_gives_a_token_the_same_bits_in_any_batch(dtype, device, rng):
    router = cumoe.Router(cases.matrix(rng, (60, HIDDEN), dtype, HIDDEN**-0.5), 6).to(device)
    x = uneven(cases.tokens(rng, 301, HIDDEN))
    assert_invariant(lambda x: router(x, batch_invariant=True)[1], x, device)


@every_loop
@pytest.mark.parametrize("kind", ["dense", "batched", "grouped"])
def test_matmul_gives_a_row_the_same_bits_in_any_batch(kind, row, device, rng):
    w = weights_of(rng, row, (1, 328, HIDDEN))
    there = put(w, device)

    def operand(x):
        return x if row.act_format is None else cumoe.quantize(x, row.act_format)

    def call(x):
        arguments = {
            "dense": (operand(x), there[0]),
            "batched": (operand(x[None]), there),
            "grouped": (operand(x), there, put(cases.groups([len(x)])[0], device)),
        }[kind]
        y = cumoe.matmul(*arguments, dtype=result_type(device, x), batch_invariant=True)
        return y.reshape(len(x), -1)

    x = uneven(cases.tokens(rng, 301, HIDDEN, row.activations))
    assert_invariant(call, x, device)
    x = put(x[:9], device)
    assert_product(get(call(x)), get(operand(x)), w[0])
