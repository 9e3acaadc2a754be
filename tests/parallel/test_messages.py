"""What a rank sends, and how it adds up what comes back."""

from dataclasses import replace

import layers
import numpy as np
import pytest
from support import assert_same_bits, dirty, get, put

import cumoe
from cumoe.base.dtypes import BF16, FP32, INT32
from cumoe.parallel.messages import Batch, as_sent, pack, plan_ranks, sum_ranks


@pytest.mark.parametrize(("ranks", "copies"), [(1, 1), (3, 1), (64, 1), (70, 5)])
def test_a_token_goes_once_to_each_rank_with_one_of_its_experts(ranks, copies, device, rng):
    ids = rng.integers(-1, 40, (70, 8), INT32)
    holds = rng.permuted(np.tile(np.arange(ranks) < copies, (40, 1)), axis=1)
    holds[1::3] = False  # as for identity experts
    x, weights = layers.tokens(70), rng.random(ids.shape, FP32)
    wanted = [
        [t for t in range(70) if any(holds[e, r] for e in ids[t] if e >= 0)] for r in range(ranks)
    ]
    batch, table = Batch(*put((x, ids, weights), device)), put(holds, device)

    tokens = [t for own in wanted for t in own]
    order = plan_ranks(batch.ids, table, copies, None)
    assert get(order.groups.counts).tolist() == [len(own) for own in wanted]
    for rows in get(order.rows):  # so that sums come back in rank order
        assert (np.diff(rows[rows >= 0]) > 0).all()
    for got, source in zip(pack(batch, order, len(tokens)), (x, ids, weights), strict=True):
        assert_same_bits(got, source[tokens])

    rows = np.array([t for own in wanted for t in own + [-1] * (80 - len(own))])
    padded = pack(batch, plan_ranks(batch.ids, table, copies, 80))
    assert_same_bits(padded.ids, np.append(ids, np.full((1, 8), -1, INT32), 0)[rows])
    assert_same_bits(get(padded.x)[rows >= 0], x[rows[rows >= 0]])
    assert_same_bits(get(padded.weights)[rows >= 0], weights[tokens])


@pytest.mark.parametrize(
    ("format", "static", "row_bytes"),
    [
        (None, None, 512),
        (cumoe.FP8_GROUP, None, 256 + 8),
        (cumoe.INT8_ROW, None, 256 + 4),
        (cumoe.MXFP4, None, 128 + 8),
        (cumoe.FP8_TENSOR, 0.5, 256),
        (cumoe.FP8_TENSOR, None, 512),
        (cumoe.NVFP4, 0.5, 128 + 16),
        (cumoe.NVFP4, None, 512),
        (cumoe.FP8_BLOCK, 0.5, 512),
    ],
    ids=str,
)
def test_tokens_travel_quantized_unless_scales_span_them(format, static, row_bytes):
    layer, x = layers.whole("mxfp4"), layers.tokens(5)
    experts = replace(layer.experts, act_format=format, input_scale=static)
    batch = Batch(as_sent(x, experts), *layer.route(x))
    assert sum(part.nbytes for part in batch.arrays()) == 5 * (row_bytes + 8 * layers.K)


def test_sums_are_added_in_rank_order(device):
    """In float32, 1 is lost beside 2^30, unless that has been cancelled first."""
    y = np.array([2.0**30, -(2.0**30), 1]).repeat(256).reshape(3, 256).astype(BF16)
    rows = np.array([[0, 1, 2], [2, 1, 0], [-1, 2, -1], [-1, -1, -1]], INT32)
    out = dirty((4, 256), BF16, device)
    sum_ranks(*put((y, rows), device), out=out)
    assert get(out).tolist() == [[total] * 256 for total in (1, 0, 1, 0)]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_identity_experts_have_a_k_that_is_not_the_number_of_ranks(ranks, device):
    y, x = np.full((1, 256), 64, BF16), np.ones((3, 256), BF16)
    rows = np.pad(np.zeros((3, 1), INT32), ((0, 0), (0, ranks - 1)), constant_values=-1)
    ids = np.array([[0, 1, 9], [9, 8, 2], [3, 4, 5]], INT32)
    weights = np.array([[1, 2, 4], [8, 16, 32], [1, 1, 1]], FP32)
    experts = cumoe.Experts(*np.zeros((3, 8, 256, 256), BF16))
    layer = cumoe.MoE(cumoe.Router(x[:1].repeat(10, 0), 3), experts, identity_experts=2)
    out = dirty((3, 256), BF16, device)
    sum_ranks(*put((y, rows, layer, (x, ids, weights), x), device), out=out)
    assert get(out).tolist() == [[total] * 256 for total in (68, 88, 64)]
