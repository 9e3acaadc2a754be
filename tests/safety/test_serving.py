"""Streams, threads, graphs and exhausted memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import product

import cases
import formulas
import numpy as np
import pytest
from paths import LOOPS, SIZES, assert_layer, every_loop, experts_of, layer_of, problem, tokens_for
from support import assert_same_bits, capture, dirty, get, put

import cumoe
from cumoe.base.dtypes import FP32, UINT8


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.parametrize("device", ["cuda"])(test))


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def layer_and_inputs(rng, row, *counts):
    layer = layer_of(rng, row)
    return layer, *(tokens_for(rng, row, layer.experts, count) for count in counts)


@on_gpu
@every_loop
def test_one_layer_on_two_streams_at_once(row, device, cupy, rng):
    layer, *inputs = put(layer_and_inputs(rng, row, 4096, 1), device)
    wanted = [get(layer(x)) for x in inputs]
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in inputs], []
    for _ in range(20):
        for stream, x, want in zip(streams, inputs, wanted, strict=True):
            with stream:
                results.append((layer(x), want))
    cupy.cuda.Device().synchronize()
    for got, want in results:
        assert_same_bits(got, want)


@every_loop
def test_threads_with_a_stream_and_a_workspace_each(row, device, request, rng):
    experts = experts_of(rng, row)
    counts, runs = ((1, 2, 20, 21), 3) if device == "cpu" else ((1, 2, 20, 300, 300, 4096), 30)
    batches = tuple(
        (tokens_for(rng, row, experts, n), *cases.routing(rng, n, 4, 2)) for n in counts
    )
    experts, batches = put((experts, batches), device)
    wanted = [get(cumoe.moe(x, experts, *routing)) for x, *routing in batches]
    new_stream = nullcontext
    if device == "cuda":
        new_stream = partial(request.getfixturevalue("cupy").cuda.Stream, non_blocking=True)

    def serve(batch):
        x, *routing = batch
        with new_stream():
            workspace = dirty(cumoe.workspace_size(experts, len(x), 2), UINT8, device)
            results = [cumoe.moe(x, experts, *routing, workspace=workspace) for _ in range(runs)]
            return [get(y) for y in results]

    with ThreadPoolExecutor(len(batches)) as pool:
        for results, want in zip(pool.map(serve, batches), wanted, strict=True):
            for got in results:
                assert_same_bits(got, want)


@on_gpu
@every_loop
def test_a_graph_outlives_larger_calls_and_touches_no_later_array(row, device, rng):
    layer, x, other, large = put(layer_and_inputs(rng, row, 4, 4, 4096), device)
    want = get(layer(other))
    y, replay = capture(partial(layer, x))
    layer(large)
    later = [put(np.full(1 << n, 7, np.int32), device) for n in range(4, 22) for _ in range(4)]
    x[...] = other
    replay()
    assert_same_bits(y, want)
    assert all((get(array) == 7).all() for array in later)


@on_gpu
def test_many_replays_with_changing_routing_stay_right_and_take_no_memory(device, cupy, request):
    """A graph for each loop and tile, in turn. Experts 2 to 5 of 8 are local."""
    rng, favourites = np.random.default_rng(0), ([], [2], [0, 7], [3, 4], [5, 6], [], [2, 5])

    def graph(row, tokens):
        x, experts, _, _ = problem(rng, row, tokens)
        there = put((x, experts), device)
        logits = cupy.empty((tokens, 8), FP32)

        def run():
            return cumoe.moe(*there, *cumoe.route(logits, 2), expert_offset=2)

        routings = []
        for favoured in favourites:
            drawn = rng.standard_normal(logits.shape, FP32)
            drawn[:, favoured] += 10
            logits[...] = put(drawn, device)
            ids, weights = cumoe.route(drawn, 2)
            assert_layer(want := run(), formulas.moe(x, experts, ids - 2, weights), row.act_format)
            routings.append((logits.copy(), want.view(np.uint16)))
        y, replay = capture(run)
        wrong = cupy.zeros(y.shape, bool)

        def step(turn):
            logits[...], want = routings[turn % len(routings)]
            replay()
            cupy.logical_or(wrong, y.view(np.uint16) != want, out=wrong)

        return step, wrong, there  # A graph keeps none of its inputs alive.

    def memory():
        """What the pool and the driver have given out. Other workers change the second."""
        free = 0 if "PYTEST_XDIST_WORKER" in os.environ else cupy.cuda.runtime.memGetInfo()[0]
        return cupy.get_default_memory_pool().total_bytes(), -free

    graphs = [graph(*each) for each in product(LOOPS.values(), SIZES.values())]

    def run_turns(count):
        for turn in range(count):
            graphs[turn % len(graphs)][0](turn)

    run_turns(len(graphs) * len(favourites))
    before = memory()
    run_turns(request.config.getoption("--replays"))
    assert max(np.subtract(memory(), before)) <= 0
    assert [int(wrong.sum()) for _, wrong, _ in graphs] == [0] * len(graphs)


@on_gpu
@every_loop
def test_an_input_that_torch_writes_late_and_drops_at_once(row, torch, to_torch, rng):
    layer, x, other = to_torch(layer_and_inputs(rng, row, 20, 20))
    want, want_other = layer(x), layer(other)

    def hand_over(source):
        y = layer(source.clone())
        torch.full_like(source, torch.nan)  # in the memory that the clone has just left
        return y

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):  # so that torch has memory for this stream
            hand_over(other)
        torch.cuda._sleep(500_000_000)
        got = hand_over(x)
        assert not stream.query()  # The host has not waited.
    torch.cuda.synchronize()
    assert torch.equal(got, want)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = hand_over(x)
    x.copy_(other)
    graph.replay()
    assert torch.equal(got, want_other)


@on_gpu
@every_loop
def test_a_call_after_one_that_ran_out_of_memory(row, device, cupy, rng):
    arguments = problem(rng, row, 300)
    want, there = formulas.moe(*arguments), put(arguments, device)
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=there[0].nbytes + 1024)  # enough for the result, but not for the scratch
    for failures in (2, 1, 1):
        for _ in range(failures):
            with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
                cumoe.moe(*there)
        assert_layer(cumoe.moe(*there), want, row.act_format)


@on_gpu
def test_a_call_after_the_driver_has_refused_memory(device, cupy, rng):
    arguments = problem(rng, LOOPS["shared"])
    data, scale = (cupy.ones((1, 1), dtype) for dtype in (UINT8, FP32))
    terabyte = cumoe.QArray(cupy.broadcast_to(data, (2**20, 2**20)), scale, cumoe.FP8_TENSOR)
    with pytest.raises(MemoryError):
        cumoe.dequantize(terabyte)
    assert_layer(cumoe.moe(*put(arguments, device)), formulas.moe(*arguments), None)


def test_a_failed_allocation_launches_nothing_and_spoils_no_program(imaginary_gpu, cupy, rng):
    arguments = imaginary_gpu.put(problem(rng, LOOPS["promoted"], 300))

    def allocate(size):
        if size > arguments[0].nbytes:
            raise MemoryError
        return imaginary_gpu.allocate(size)

    for _ in range(2):
        imaginary_gpu.started = []
        with cupy.cuda.using_allocator(allocate), pytest.raises(MemoryError):
            cumoe.moe(*arguments)
        assert imaginary_gpu.started == []
        assert len(imaginary_gpu.launches(partial(cumoe.moe, *arguments))) == 4
