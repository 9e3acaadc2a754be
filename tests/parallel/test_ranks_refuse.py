"""Mistakes raise on every rank."""

import sys
from dataclasses import replace

import composed
import layers
import numpy as np
import pytest
from jobs import on_ranks

import cumoe
from cumoe.base.dtypes import FP16, FP32
from cumoe.parallel import ParallelMoE, Share, connect, cut


def with_experts(layer, **changes):
    return replace(layer, experts=replace(layer.experts, **changes))


def with_router(layer, **changes):
    return replace(layer, router=replace(layer.router, **changes))


def mistakes(engine):
    """Calls that must raise, by the message. Rank 1 is the odd one out."""
    whole, odd = layers.whole("fp8"), engine.rank == 1
    local = cut(whole, Share(engine.rank, engine.size))
    sliced = cut(whole, Share(engine.rank, engine.size, tensor_parallel=engine.size))
    experts, x = local.experts, layers.tokens(5)

    def build(other=local, **options):
        return lambda: ParallelMoE(other, engine, **options) if odd else ParallelMoE(local, engine)

    def resized(inner, hidden):
        up, down = experts.up[:, :inner, :hidden], experts.down[:, :hidden, :inner]
        router = replace(local.router, weight=local.router.weight[:, :hidden])
        smaller = cumoe.Experts(up, up, down, act_format=experts.act_format)
        return replace(local, router=router, experts=smaller)

    by_row = cumoe.quantize(cumoe.dequantize(experts.down), cumoe.FP8_ROW)
    fp4 = cumoe.quantize(cumoe.dequantize(sliced.experts.down), cumoe.NVFP4 if odd else cumoe.MXFP4)
    shared = cumoe.Experts(experts.gate[:1], experts.up[:1], experts.down[:1])
    decoded = replace(shared, up=cumoe.dequantize(shared.up))
    biased = with_experts(sliced, down_bias=whole.experts.down_bias)
    plain = ParallelMoE(local, engine, capacity=4)
    latent = cut(composed.layer("latent", seed=0), Share(engine.rank, engine.size))
    other_projection = composed.layer("latent", seed=engine.rank).output_proj
    by_id = cut(composed.layer("by token id"), Share(engine.rank, engine.size))
    by_id = ParallelMoE(by_id, engine, replicated=True)
    return {
        "disagree on output_proj": lambda: ParallelMoE(
            replace(latent, output_proj=other_projection), engine
        ),
        "divide it by experts alone": lambda: ParallelMoE(
            replace(sliced, sum_norm=cumoe.RMSNorm()), engine, tensor_parallel=3
        ),
        "pass token_ids": lambda: by_id(x),
        "the ranks passed different tokens": lambda: by_id(x, np.arange(5) + odd),
        "disagree on H: rank 0 has 256, but rank 1 has 128": build(resized(640, 128)),
        "disagree on I: expert 0 has 640, but expert 3 has 128": build(resized(128, 256)),
        "format of down: rank 0 has FP8_BLOCK, but rank 1 has FP8_ROW": build(
            with_experts(local, down=by_row)
        ),
        "act_format: rank 0 has FP8_GROUP, but rank 1 has None": build(
            with_experts(local, act_format=None)
        ),
        "disagree on input_scale": build(with_experts(local, input_scale=0.5)),
        "the router's k: rank 0 has 3, but rank 1 has 2": build(with_router(local, k=2)),
        "disagree on the router's weight": build(with_router(local, weight=-local.router.weight)),
        "capacity: rank 0 has None, but rank 1 has 8": build(capacity=8),
        "dtype: rank 0 has bfloat16, but rank 1 has float16": build(dtype=FP16),
        "disagree on replicated": build(replicated=True),
        "batch_invariant: rank 0 has False, but rank 1 has True": build(
            replace(local, batch_invariant=True)
        ),
        "the shared expert's shape: rank 0 has None": build(replace(local, shared=shared)),
        "up, in the shared expert: rank 0 has FP8_BLOCK, but rank 1 has float32": lambda: (
            ParallelMoE(replace(local, shared=decoded if odd else shared), engine)
        ),
        "down: rank 0 has e2m1 with e8m0 scales, but rank 1 has e2m1 with e4m3": lambda: (
            ParallelMoE(with_experts(sliced, down=fp4), engine, tensor_parallel=3)
        ),
        "expert 3 is on ranks []": build(replace(local, expert_offset=4)),
        "expert 0 is on ranks [0, 1, 2]": lambda: ParallelMoE(whole, engine),
        "with tensor_parallel=1 it must be on exactly 1": lambda: ParallelMoE(sliced, engine),
        "would each add the down_bias": lambda: ParallelMoE(biased, engine, tensor_parallel=3),
        "capacity is 0, but must be from 1": lambda: ParallelMoE(local, engine, capacity=0),
        "x has 5 tokens, over the capacity of 4": lambda: plain(x),
        "x is float32, but the ranks agreed on bfloat16": lambda: plain(x.astype(FP32)),
        "x is [5, 8], but must be [..., H=256]": lambda: plain(x[:, :8]),
        "x is a list": lambda: plain([1.0]),
        "out is [1, 256], but the result is [2, 256]": lambda: plain(x[:2], out=x[4:]),
        "out overlaps x": lambda: plain(x[:2], out=x[:2]),
        "comm is 3, but must be a communicator": lambda: connect("mpi", 3).__enter__(),
    }


def make_mistakes(engine):
    from mpi4py import MPI

    messages = {}
    for expected, call in mistakes(engine).items():
        with pytest.raises((ValueError, TypeError)) as caught:
            call()
        messages[expected] = str(caught.value)
    with connect("mpi", MPI.COMM_WORLD.Split(engine.rank % 2)) as half:
        return messages, (half.rank, half.gather(engine.rank))


def test_every_rank_gets_the_error_and_can_go_on_with_a_communicator_of_its_choice():
    results, halves = zip(*on_ranks(3, make_mistakes), strict=True)
    for messages in results:
        assert {want: got for want, got in messages.items() if want not in got} == {}
    assert halves == ((0, [0, 2]), (0, [1]), (1, [0, 2]))


def test_bad_arguments_need_no_job():
    layer = layers.whole("mxfp4")
    with pytest.raises(ValueError, match="engine is 'gloo'; known: mpi, nccl"), connect("gloo"):
        pass
    with pytest.raises(ValueError, match="timeout is 0"), connect("mpi", timeout=0):
        pass
    with pytest.raises(TypeError, match=r"must come from `with connect"):
        ParallelMoE(layer, connect("mpi"))
    with pytest.raises(TypeError, match="local is a ndarray"):
        ParallelMoE(np.ones(1), None)


def test_missing_mpi_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(OSError, match="parallel extra"), connect("mpi"):
        pass
