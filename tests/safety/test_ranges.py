"""Values far from 1 stay within the error bounds, and spoil no others."""

import cases
import formulas
import numpy as np
import pytest
from support import assert_rows_close, assert_same_bits, get, put

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_TENSOR, NVFP4, Format
from cumoe.base.dtypes import BF16, FP16, FP32
from cumoe.base.values import arrays


@pytest.mark.parametrize("format", [FP8_TENSOR, NVFP4, FP8_BLOCK], ids=str)
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_token_that_no_expert_takes_counts_towards_no_scale(tokens, format, device, rng):
    x, experts, ids, weights = cases.problem(rng, BF16, tokens, act_format=format)
    ids[-1], ids[0], results = -1, 4, []
    for padding in (0, 1e30, np.inf, np.nan):
        x[[0, -1]] = padding
        results.append(get(cumoe.moe(*put((x, experts, ids, weights), device))))
        assert_same_bits(results[-1], results[0])
    assert results[0][1:-1].any(1).all()


@pytest.mark.parametrize("tokens", [1, 20, 300])
def test_an_experts_output_may_pass_the_range_of_fp16(tokens, device, rng):
    x, experts, ids, weights = cases.problem(rng, FP16, tokens)
    ids[:], weights[:] = (0, 1), (0.95, 0.01)
    for w, factor in zip(arrays(experts), (20, 20, 400), strict=True):
        w[1] *= factor
    want = formulas.moe(x, experts, ids, weights)
    assert 65504 * 0.01 < np.abs(want).max() < 65504
    assert_rows_close(cumoe.moe(*put((x, experts, ids, weights), device)), want, 0.0027)


@pytest.mark.parametrize("tokens", [2, 20, 300])
@pytest.mark.parametrize("storage", [BF16, FP8_GROUP, Format("int8", (1, 32))], ids=str)
def test_tokens_may_pass_the_range_of_fp16_weights(storage, tokens, device, rng):
    sizes = 10.0 ** rng.choice([-9, 0, 6], (tokens, 1))
    sizes[:2] = [[1e6], [1e-9]]
    x = (cases.matrix(rng, (tokens, 256), FP32) * sizes).astype(BF16)
    x = x if storage == BF16 else cumoe.quantize(x, storage)
    experts = cases.experts(rng, FP16, gated=False, activation=cumoe.IDENTITY, weight_on_input=True)
    got = cumoe.matmul(*put((x, experts.up[0]), device), dtype=FP32)
    assert_rows_close(got, formulas.values(x) @ formulas.values(experts.up[0]).T, 2.0**-8)
    arguments = x, experts, *cases.routing(rng, tokens, 4, 2)
    assert_rows_close(
        cumoe.moe(*put(arguments, device), dtype=FP32), formulas.moe(*arguments), 2.0**-8
    )


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_shared_experts_output_may_pass_the_range_of_fp16(tokens, device, rng):
    x, experts, _, _ = cases.problem(rng, FP16, tokens)
    shared, router = cases.experts(rng, FP16, count=1), cases.matrix(rng, (4, 256), FP16, 0.1)
    for w, factor in zip(arrays(shared), (20, 20, 400), strict=True):
        w *= factor
    layer = cumoe.MoE(cumoe.Router(router, 2), experts, shared=shared)
    want = layer(x, out=np.empty(x.shape, FP32))
    assert np.abs(want).max() > 65504
    got = put(layer, device)(put(x, device), out=put(np.empty(x.shape, FP32), device))
    assert_rows_close(got, want, 0.0027)
