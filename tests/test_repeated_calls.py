"""A call like an earlier one reuses its program, and gives the bits of one prepared anew."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import cases
import pytest
from support import assert_same_bits, dirty, get, put, strided, transposed

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP
from cumoe.base.dtypes import BF16, UINT8
from cumoe.base.values import arrays
from cumoe.verbs import boundary

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["cuda"])]
bf16_and_fp8 = pytest.mark.parametrize("storage", [BF16, FP8_BLOCK], ids=str)
few_and_many = pytest.mark.parametrize("tokens", [1, 37])


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["cupy", "torch"])
def place(request, device):
    if request.param == "cupy":
        return partial(put, device=device)
    return request.getfixturevalue("to_torch")


def afresh(call, *args, **kwargs):
    """A call with a program of its own, which no other call has used or will."""
    with mock.patch.object(boundary, "prepare", boundary.prepare.__wrapped__):
        return call(*args, **kwargs)


def check(call, *args):
    got = call(*args)
    for part, want in zip(arrays(got), arrays(afresh(call, *args)), strict=True):
        assert (type(part), part.dtype) == (type(want), want.dtype)
        assert_same_bits(part, want)
    return got


def batch(rng, tokens):
    return cases.tokens(rng, tokens, 256), *cases.routing(rng, tokens, 4, 2)


@bf16_and_fp8
@few_and_many
def test_new_arrays(tokens, storage, place, rng):
    experts = place(cases.experts(rng, storage))
    batches = [place(batch(rng, tokens)) for _ in range(4)]
    for x, *routing in batches:
        check(cumoe.moe, x, experts, *routing)


@bf16_and_fp8
@few_and_many
def test_new_out_and_workspace(tokens, storage, place, rng):
    experts, kept = place(cases.experts(rng, storage)), []
    size = cumoe.workspace_size(experts, tokens, 2)
    for shift in (0, 0, 0, 3, 3, 3):
        x, *routing = place(batch(rng, tokens))
        out, workspace = place((dirty(x.shape, BF16, "cpu"), dirty(size + 3, UINT8, "cpu")))
        workspace = workspace[shift : shift + size]
        assert cumoe.moe(x, experts, *routing, out=out, workspace=workspace) is out
        assert_same_bits(out, afresh(cumoe.moe, x, experts, *routing))
        kept.append((out, workspace))


def test_an_out_that_overlaps_a_later_input(place, rng):
    experts, (x, *routing) = place((cases.experts(rng), batch(rng, 37)))
    rows = place(cases.tokens(rng, 74, 256))
    for _ in range(2):
        cumoe.moe(x, experts, *routing, out=rows[37:])
    with pytest.raises(ValueError, match="moe: out overlaps x"):
        cumoe.moe(rows[1:38], experts, *routing, out=rows[37:])


@bf16_and_fp8
def test_other_strides_and_inputs_that_are_copied(storage, device, rng):
    experts = put(cases.experts(rng, storage), device)
    for _ in range(4):
        x, ids, weights = batch(rng, 37)
        want = afresh(cumoe.moe, put(x, device), experts, *put((ids, weights), device))
        padded = dirty((37, 512), BF16, device)[:, 256:]
        padded[...] = put(x, device)
        for layout in (put, strided, transposed):
            for there in (padded, layout(x, device)):
                routing = layout(ids, device), layout(weights, device)
                assert_same_bits(cumoe.moe(there, experts, *routing), want)
        check(cumoe.moe, put(x, device), experts, *put((ids, weights.astype(BF16)), device))


@few_and_many
def test_quantized_inputs(tokens, place, rng):
    experts = place(cases.experts(rng, FP8_BLOCK))
    batches = [place(batch(rng, tokens)) for _ in range(4)]
    for x, *routing in [(cumoe.quantize(x, FP8_GROUP), *routing) for x, *routing in batches]:
        check(cumoe.moe, x, experts, *routing)


@few_and_many
def test_route_matmul_and_a_layer(tokens, place, rng):
    router = cumoe.Router(cases.matrix(rng, (4, 256), BF16, 0.1), 2)
    layer = place(cumoe.MoE(router, cases.experts(rng)))
    shapes = (1, tokens, 256), (tokens, 4), (64, 256)
    for x, logits, w in [place(tuple(cases.matrix(rng, s) for s in shapes)) for _ in range(4)]:
        check(cumoe.route, logits, 2)
        check(cumoe.matmul, x[0], w)
        check(layer.route, x)
        check(layer, x)


@bf16_and_fp8
def test_refresh(storage, place, rng):
    experts, other = place(tuple(cases.experts(rng, storage, inner=100, biases=True) for _ in "ab"))
    x, *routing = place(batch(rng, 37))
    for _ in range(2):
        cumoe.moe(x, experts, *routing)
    for target, source in zip(arrays(experts), arrays(other), strict=True):
        target[...] = source
    experts.refresh()
    assert_same_bits(cumoe.moe(x, experts, *routing), afresh(cumoe.moe, x, other, *routing))


def test_a_call_runs_on_cupys_stream(device, cupy, rng):
    experts, (x, *routing) = put((cases.experts(rng), batch(rng, 37)), device)
    want = get([cumoe.moe(x, experts, *routing) for _ in range(2)][-1])
    late, ballast = cupy.zeros_like(x), cupy.empty(2**26, UINT8)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):  # Work on any other stream would read the zeros.
            ballast.fill(0)
        late[...] = x
        assert_same_bits(cumoe.moe(late, experts, *routing), want)


def test_a_call_runs_on_torchs_stream(torch, to_torch, rng):
    experts, (x, *routing) = to_torch((cases.experts(rng), batch(rng, 37)))
    want = [cumoe.moe(x, experts, *routing) for _ in range(2)][-1]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(100_000_000)  # Work on any other stream would read the zeros.
        late.copy_(x)
        got = cumoe.moe(late, experts, *routing)
    torch.cuda.synchronize()
    assert torch.equal(got, want)


def test_threads(place, rng):
    experts = place(cases.experts(rng))
    batches = [place(batch(rng, 37)) for _ in range(4)]
    wanted = [afresh(cumoe.moe, x, experts, *routing) for x, *routing in batches]

    def repeat(x, *routing):
        return [cumoe.moe(x, experts, *routing) for _ in range(50)]

    with ThreadPoolExecutor(len(batches)) as pool:
        futures = [pool.submit(repeat, *arguments) for arguments in batches]
    for future, want in zip(futures, wanted, strict=True):
        for got in future.result():
            assert_same_bits(got, want)


def test_weights_and_tensors_are_freed(place, rng):
    x, experts, ids, weights = place(cases.problem(rng, BF16))
    results = [cumoe.moe(x, experts, ids, weights) for _ in range(3)]
    watched = [weakref.ref(part) for part in (x, experts, ids, weights, *results)]
    del x, experts, ids, weights, results
    gc.collect()
    assert not any(ref() is not None for ref in watched)
