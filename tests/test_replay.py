"""A call like an earlier one repeats its launches, and gives the bits of a call made in full."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cases
import pytest
from support import assert_same_bits, dirty, get, put, strided, transposed

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP
from cumoe.base.dtypes import BF16, UINT8
from cumoe.base.values import arrays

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


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each call that is replayed."""
    from cumoe.runtime.recording import Recording

    made, replay = [], Recording.replay

    def counted(self, addresses):
        if (results := replay(self, addresses)) is not None:
            made.append(addresses)
        return results

    monkeypatch.setattr(Recording, "replay", counted)
    return made


def in_full(call, *args, **kwargs):
    with cumoe.trace():
        return call(*args, **kwargs)


def check(call, *args):
    got = call(*args)
    for part, want in zip(arrays(got), arrays(in_full(call, *args)), strict=True):
        assert (type(part), part.dtype) == (type(want), want.dtype)
        assert_same_bits(part, want)
    return got


def batch(rng, tokens):
    return cases.tokens(rng, tokens, 256), *cases.routing(rng, tokens, 4, 2)


@bf16_and_fp8
@few_and_many
def test_new_arrays(tokens, storage, place, replays, rng):
    experts = place(cases.experts(rng, storage))
    batches = [place(batch(rng, tokens)) for _ in range(4)]
    results = [check(cumoe.moe, x, experts, *routing) for x, *routing in batches]
    assert len(replays) == len(results) - 2


@bf16_and_fp8
@few_and_many
def test_new_out_and_workspace(tokens, storage, place, replays, rng):
    experts, kept = place(cases.experts(rng, storage)), []
    size = cumoe.workspace_size(experts, tokens, 2)
    for shift in (0, 0, 0, 3, 3, 3):
        x, *routing = place(batch(rng, tokens))
        out, workspace = place((dirty(x.shape, BF16, "cpu"), dirty(size + 3, UINT8, "cpu")))
        workspace = workspace[shift : shift + size]
        assert cumoe.moe(x, experts, *routing, out=out, workspace=workspace) is out
        assert_same_bits(out, in_full(cumoe.moe, x, experts, *routing))
        kept.append((out, workspace))
    assert len(replays) == 2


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
        want = in_full(cumoe.moe, put(x, device), experts, *put((ids, weights), device))
        padded = dirty((37, 512), BF16, device)[:, 256:]
        padded[...] = put(x, device)
        for layout in (put, strided, transposed):
            for there in (padded, layout(x, device)):
                routing = layout(ids, device), layout(weights, device)
                assert_same_bits(cumoe.moe(there, experts, *routing), want)
        check(cumoe.moe, put(x, device), experts, *put((ids, weights.astype(BF16)), device))


@few_and_many
def test_quantized_inputs(tokens, place, replays, rng):
    experts = place(cases.experts(rng, FP8_BLOCK))
    batches = [place(batch(rng, tokens)) for _ in range(4)]
    for x, *routing in [(cumoe.quantize(x, FP8_GROUP), *routing) for x, *routing in batches]:
        check(cumoe.moe, x, experts, *routing)
    assert len(replays) == 2


@few_and_many
def test_route_matmul_and_a_layer(tokens, place, replays, rng):
    router = cumoe.Router(cases.matrix(rng, (4, 256), BF16, 0.1), 2)
    layer = place(cumoe.MoE(router, cases.experts(rng)))
    shapes = (1, tokens, 256), (tokens, 4), (64, 256)
    for x, logits, w in [place(tuple(cases.matrix(rng, s) for s in shapes)) for _ in range(4)]:
        check(cumoe.route, logits, 2)
        check(cumoe.matmul, x[0], w)
        check(layer.route, x)
        check(layer, x)
    assert len(replays) >= 8  # an earlier test may have recorded `route` and `matmul`


@bf16_and_fp8
def test_refresh(storage, place, replays, rng):
    experts, other = place(tuple(cases.experts(rng, storage, inner=100, biases=True) for _ in "ab"))
    x, *routing = place(batch(rng, 37))
    for _ in range(2):
        cumoe.moe(x, experts, *routing)
    for target, source in zip(arrays(experts), arrays(other), strict=True):
        target[...] = source
    experts.refresh()
    replays.clear()
    assert_same_bits(cumoe.moe(x, experts, *routing), in_full(cumoe.moe, x, other, *routing))
    assert replays


def test_a_replay_runs_on_cupys_stream(device, cupy, replays, rng):
    experts, (x, *routing) = put((cases.experts(rng), batch(rng, 37)), device)
    want = get([cumoe.moe(x, experts, *routing) for _ in range(2)][-1])
    late, ballast = cupy.zeros_like(x), cupy.empty(2**26, UINT8)
    cupy.cuda.Device().synchronize()
    replays.clear()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(200):  # Work on any other stream would read the zeros.
            ballast.fill(0)
        late[...] = x
        assert_same_bits(cumoe.moe(late, experts, *routing), want)
    assert replays


def test_a_replay_runs_on_torchs_stream(torch, to_torch, replays, rng):
    experts, (x, *routing) = to_torch((cases.experts(rng), batch(rng, 37)))
    want = [cumoe.moe(x, experts, *routing) for _ in range(2)][-1]
    torch.cuda.synchronize()
    replays.clear()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(100_000_000)  # Work on any other stream would read the zeros.
        late.copy_(x)
        got = cumoe.moe(late, experts, *routing)
    torch.cuda.synchronize()
    assert replays
    assert torch.equal(got, want)


def test_threads(place, replays, rng):
    experts = place(cases.experts(rng))
    batches = [place(batch(rng, 37)) for _ in range(4)]
    wanted = [in_full(cumoe.moe, x, experts, *routing) for x, *routing in batches]

    def repeat(x, *routing):
        return [cumoe.moe(x, experts, *routing) for _ in range(50)]

    with ThreadPoolExecutor(len(batches)) as pool:
        futures = [pool.submit(repeat, *arguments) for arguments in batches]
    for future, want in zip(futures, wanted, strict=True):
        for got in future.result():
            assert_same_bits(got, want)
    assert len(replays) >= 4 * 48  # more, if one thread took two batches


def test_weights_and_tensors_are_freed(place, rng):
    x, experts, ids, weights = place(cases.problem(rng, BF16))
    results = [cumoe.moe(x, experts, ids, weights) for _ in range(3)]
    watched = [weakref.ref(part) for part in (x, experts, ids, weights, *results)]
    del x, experts, ids, weights, results
    gc.collect()
    assert not any(ref() is not None for ref in watched)


@pytest.mark.parametrize("row", cases.FORMAT_ROWS.values(), ids=cases.FORMAT_ROWS)
def test_a_layer_gives_cupy_no_work(row, device, cupy, rng):
    """A replay would miss such work, if it allocated nothing. A dry run leaves only that work."""
    from cuda.bindings import driver

    scales = {"input_scale": 0.1, "hidden_scale": 0.1} if row.static else {}
    parts = (cases.weights(rng, (4, 256, 256), row) for _ in range(3))
    experts = put(cumoe.Experts(*parts, act_format=row.act_format, **scales), device)
    dtype = BF16 if row.act_format else row.activations
    batches = [batch(rng, tokens) for tokens in (1, 20, 300)]
    batches = [put((x.astype(dtype), *routing), device) for x, *routing in batches]
    marker = cupy.ones(1, UINT8)
    with cupy.cuda.Stream(non_blocking=True) as stream, cumoe.trace(dry_run=True):
        stream.begin_capture()
        try:
            marker.fill(1)  # the one node
            for x, *routing in batches:
                cumoe.moe(x, experts, *routing)
        finally:
            graph = stream.end_capture()
    status, _, nodes = driver.cuGraphGetNodes(driver.CUgraph(graph.graph))
    assert (status, nodes) == (driver.CUresult.CUDA_SUCCESS, 1)
