"""The hot path never waits for the host: a CUDA graph replays it, and streams share nothing."""

import cases
import numpy as np
import pytest
from support import assert_same_bits, capture, get, put

import cumoe
from cumoe import FP8_BLOCK
from cumoe.base.dtypes import BF16, FP32
from cumoe.base.values import arrays

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]
bf16_and_fp8 = pytest.mark.parametrize("storage", [BF16, FP8_BLOCK], ids=str)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["cupy", "torch"])
def framework(request, device):
    """`place` moves NumPy to the GPU. `capture(run)` returns a graph's output and its replay."""
    if request.param == "cupy":
        return Cupy()
    return Torch(request.getfixturevalue("torch"), request.getfixturevalue("to_torch"))


class Cupy:
    def place(self, x):
        return put(x, "cuda")

    def capture(self, run):
        run()
        return capture(run)


class Torch:
    def __init__(self, torch, to_torch):
        self.cuda, self.place = torch.cuda, to_torch

    def capture(self, run):
        run()
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            output = run()
        return output, graph.replay


def overwrite(targets, sources):
    for target, source in zip(arrays(targets), arrays(sources), strict=True):
        target[...] = source


def full_layer(rng, storage, gated=True):
    """Its router and its down weights are read from copies, which `refresh` must update."""
    return cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (10, 256), FP32, 0.1), 3),
        cases.experts(rng, storage, count=8, inner=100, biases=True),
        shared=cases.experts(rng, storage, count=1),
        shared_gate=cases.matrix(rng, (1, 256), BF16, 0.1) if gated else None,
        identity_experts=2,
    )


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [1, 300])
def test_replay_with_new_routing(tokens, storage, framework, rng):
    experts = framework.place(cases.experts(rng, storage, count=8))

    def inputs(favoured):
        logits = cases.matrix(rng, (tokens, 16), FP32)
        logits[:, favoured] += 10
        return framework.place((cases.tokens(rng, tokens, 256), logits))

    def run():
        return cumoe.moe(x, experts, *cumoe.route(logits, 3), expert_offset=4)

    x, logits = inputs([])
    y, replay = framework.capture(run)
    for favoured in ([], [5, 6, 11], [0, 1, 15], [4]):  # The third leaves this rank nothing.
        overwrite((x, logits), inputs(favoured))
        replay()
        assert_same_bits(y, run())


@bf16_and_fp8
@pytest.mark.parametrize("gated", [True, False], ids=["gated shared", "shared"])
def test_replay_a_layer_with_new_input_and_weights(gated, storage, framework, rng):
    def new():
        return framework.place((full_layer(rng, storage, gated), cases.tokens(rng, 37, 256)))

    layer, x = new()
    y, replay = framework.capture(lambda: layer(x))
    other, other_x = new()
    overwrite((layer, x), (other, other_x))
    layer.refresh()
    replay()
    assert_same_bits(y, other(other_x))


def test_capture_a_call_that_was_prepared_already(framework, rng):
    x, *rest = framework.place(cases.problem(rng, BF16))
    for _ in range(3):
        cumoe.moe(x, *rest)
    y, replay = framework.capture(lambda: cumoe.moe(x, *rest))
    other = framework.place(cases.tokens(rng, *x.shape))
    overwrite(x, other)
    want = cumoe.moe(other, *rest)  # with the same program, at other addresses
    replay()
    assert_same_bits(y, want)


def test_replay_touches_nothing_allocated_since(framework, rng):
    layer, x = framework.place((full_layer(rng, BF16), cases.tokens(rng, 4, 256)))
    y, replay = framework.capture(lambda: layer(x))
    layer(framework.place(cases.tokens(rng, 4096, 256)))
    later = [framework.place(np.full(1 << n, 7, np.int32)) for n in range(4, 20) for _ in range(4)]
    replay()
    assert_same_bits(y, layer(x))
    assert all((get(array) == 7).all() for array in later)


@bf16_and_fp8
@pytest.mark.parametrize("tokens", [1, 3000])
def test_from_logits_to_output_in_few_launches(tokens, storage, device, rng):
    from cumoe.runtime.trace import collecting as trace

    x, experts, _, _ = put(cases.problem(rng, storage, tokens), device)
    logits = put(cases.matrix(rng, (tokens, 4), FP32), device)
    with trace() as launches:
        cumoe.moe(x, experts, *cumoe.route(logits, 2))
    lone_pass = tokens == 1 and storage != BF16  # no block of gemv has a whole group to quantize
    assert 0 < len(launches) <= 5 + lone_pass, [str(launch) for launch in launches]
