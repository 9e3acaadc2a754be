"""The torch modules give the bits of the verbs, however torch calls, moves or stores them."""

import copy
import gc
import io
import weakref

import cases
import numpy as np
import pytest
from support import assert_same_bits, put

import cumoe
from cumoe import FP8_BLOCK, MXFP4
from cumoe.base.dtypes import BF16, FP32, INT32
from cumoe.base.values import map_arrays
from cumoe.packing import nibbles

pytest.importorskip("torch")

from cumoe.interop.torch import Experts, MoE, operator

every_storage = pytest.mark.parametrize("storage", [BF16, FP8_BLOCK, MXFP4], ids=str)
gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def a_layer(rng, storage=BF16):
    """Its router and biases are copied on a GPU, as its weights may be, so a stale copy shows."""
    options = {"act_format": None} if storage == MXFP4 else {}
    return cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (4, 256), FP32, 0.1), 2),
        cases.experts(rng, storage, biases=True, **options),
        shared=cases.experts(rng, BF16, count=1),
        shared_gate=cases.matrix(rng, (1, 256), BF16, 0.1),
    )


@pytest.fixture
def x(to_torch, rng):
    return to_torch(cases.matrix(rng, (37, 256)))


@pytest.fixture
def builds(monkeypatch):
    """Grows each time that the operator puts a layer together."""
    calls, join = [], operator.join
    monkeypatch.setattr(operator, "join", lambda *args: calls.append(None) or join(*args))
    return calls


@pytest.fixture
def compiled(torch):
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, fullgraph=True, **options)


@every_storage
def test_a_layer_from_any_arrays(storage, x, device, to_torch, rng):
    layer = a_layer(rng, storage)
    want = layer.to(device)(x)
    for module in (MoE(layer).to(device), MoE(layer.to(device)), MoE(to_torch(layer))):
        assert_same_bits(module(x), want)
        assert module(x[:0]).shape == (0, 256)
        assert module(x[None]).shape == (1, 37, 256)


@pytest.mark.parametrize("name", ["expert_offset", "expert_map", "batch_invariant"])
def test_experts_take_the_keywords_of_moe(name, x, device, to_torch, rng):
    keywords = {"expert_offset": 2, "batch_invariant": True}
    keywords["expert_map"] = to_torch(np.array([3, -1, 0, 1, -1, 2], INT32))
    option = {name: keywords[name]}
    experts, ids, weights = to_torch((cases.experts(rng), *cases.routing(rng, 37, 6, 2)))
    want = cumoe.moe(x, experts, ids, weights, **option)
    assert_same_bits(Experts(experts, **option)(x, ids, weights), want)


def test_buffers_are_the_callers_memory(to_torch, rng):
    layer = to_torch(a_layer(rng, FP8_BLOCK))
    buffers = dict(MoE(layer).named_buffers())
    assert buffers["experts__down__data"].data_ptr() == layer.experts.down.data.data_ptr()
    assert buffers["shared__gate"].data_ptr() == layer.shared.gate.data_ptr()
    assert buffers["shared_gate"].data_ptr() == layer.shared_gate.data_ptr()


def test_arrays_that_torch_cannot_view_are_copied(x, device, rng):
    def read_only(array):
        return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)

    layer = a_layer(rng)
    for awkward in (read_only, lambda array: array[::-1].copy()[::-1]):
        module = MoE(map_arrays(awkward, layer))
        module.load_state_dict(module.state_dict())
        assert_same_bits(module.to(device)(x), layer.to(device)(x))


def test_the_operator_passes_torchs_own_checks(x, device, torch, rng):
    module = MoE(a_layer(rng)).to(device)
    results = torch.library.opcheck(
        torch.ops.cumoe.moe.default, ([x], list(module.buffers()), module.extra_repr())
    )
    assert set(results.values()) == {"SUCCESS"}


def test_one_graph_of_one_operator_serves_each_layer_and_size(x, device, torch, compiled, rng):
    graphs = []
    run = compiled(
        lambda module, x: module(x), backend=lambda g, _: graphs.append(g) or g, dynamic=True
    )
    for tokens in (37, 9):
        module, own = MoE(a_layer(rng)).to(device), x[:tokens].clone()
        assert torch.equal(run(module, own), module(own))
    (graph,) = graphs
    calls = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.cumoe.moe.default]


def test_inductor_builds_no_layer_again(x, device, torch, compiled, builds, rng):
    module = MoE(a_layer(rng, FP8_BLOCK)).to(device)
    builds.clear()
    with torch.inference_mode():
        assert torch.equal(compiled(module)(x), module(x))
    assert not builds


def test_export(x, device, torch, rng):
    module = MoE(a_layer(rng)).to(device)
    assert torch.equal(torch.export.export(module, (x,)).module()(x), module(x))


def test_a_gradient_is_refused(x, device, compiled, rng):
    module = MoE(a_layer(rng)).to(device)
    y = module(x.requires_grad_())
    with pytest.raises(TypeError, match="no gradient"):
        y.sum().backward()
    with pytest.raises(Exception, match="no gradient"):  # The compiler wraps it in its own.
        compiled(module, backend="aot_eager")(x).sum().backward()


@every_storage
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(assign, storage, x, device, torch, rng):
    source, target = (MoE(a_layer(rng, storage)).to(device) for _ in range(2))
    assert not torch.equal(target(x), source(x))
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert torch.equal(target(x), source(x))


def test_a_state_of_the_same_shapes_in_another_format_is_refused(rng):
    source, target = (Experts(cases.experts(rng, f)) for f in (cumoe.FP8_ROW, cumoe.INT8_ROW))
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(ValueError, match=r"the state is of .*e4m3.* but this is .*int8"):
        target.load_state_dict(source.state_dict())
    assert all(part.equal(before[name]) for name, part in target.state_dict().items())


def test_tiled_buffers_serve_on_either_device(x, device, to_torch, rng):
    """A module that was packed on a GPU keeps its buffers' order wherever it goes."""

    def module_of(experts):
        experts = to_torch(experts)
        if device == "cuda":
            weights = (w.packed() for w in (experts.gate, experts.up, experts.down))
            return Experts(cumoe.Experts(*weights))
        for w in (experts.gate, experts.up, experts.down):  # NumPy's constructor would undo this.
            vars(w).update(tiled=w.shape[1:], data=to_torch(nibbles.tile(w.data.numpy())))
        return Experts(experts)

    old, new = (cases.experts(rng, MXFP4, act_format=None) for _ in range(2))
    tokens = x.cpu(), *(part.cpu() for part in to_torch(cases.routing(rng, 37, 4, 2)))
    module = module_of(old).cpu()
    assert module.experts__down__data.shape[-1] == nibbles.TILE_BYTES
    assert_same_bits(module(*tokens), Experts(old)(*tokens))
    module.load_state_dict(module_of(new).state_dict())
    assert_same_bits(module(*tokens), Experts(new)(*tokens))
    with pytest.raises(ValueError, match=r"the state is of .*tiled="):
        Experts(old).load_state_dict(module.state_dict())


def test_a_copy_is_independent_and_follows_changes_in_place(x, device, torch, rng):
    module = MoE(a_layer(rng)).to(device)
    want, twin = module(x), copy.deepcopy(module)
    assert torch.equal(twin(x), want)
    for name in ("experts__down", "experts__down_bias", "shared__down"):
        twin.get_buffer(name).zero_()
    assert not twin(x).any()
    assert torch.equal(module(x), want)


def test_a_cast_changes_only_unquantized_weights(torch, device, rng):
    module = MoE(a_layer(rng, FP8_BLOCK))
    before = {name: part.dtype for name, part in module.named_buffers()}
    after = dict(module.to(device, torch.float16).named_buffers())
    changed = {name for name in before if after[name].dtype != before[name]}
    assert changed == {"shared__gate", "shared__up", "shared__down"}
    assert {part.device.type for part in after.values()} == {device}


def test_memory_is_freed_when_the_module_leaves_it(x, to_torch, rng):
    module = MoE(to_torch(a_layer(rng)))
    module(x)
    memory = weakref.ref(module.experts__down.untyped_storage())
    assert memory() is not None
    module.to("meta")
    gc.collect()
    assert memory() is None


def test_bad_arguments(x, device, torch, rng):
    layer = a_layer(rng)
    with pytest.raises(TypeError, match=r"layer is a Experts, but must be a cumoe\.MoE"):
        MoE(layer.experts)
    with pytest.raises(TypeError, match=r"experts is a MoE, but must be a cumoe\.Experts"):
        Experts(layer)
    with pytest.raises(ValueError, match=r"x is \[37, 8\], but must be \[\.\.\., H=256\]"):
        MoE(layer).to(device)(x[:, :8])
    with pytest.raises(ValueError, match="has built no module of Other"):
        torch.ops.cumoe.moe([x], [x], "Other()")


@gpu_only
@every_storage
def test_a_cuda_graph_follows_new_tokens_and_weights(storage, x, device, torch, rng):
    module, other = (MoE(a_layer(rng, storage)).to(device) for _ in range(2))
    module(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    x.copy_(x.flip(0))
    graph.replay()
    assert torch.equal(y, module(x))
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(x))


@gpu_only
def test_the_compilers_own_cuda_graphs(x, device, torch, compiled, rng):
    module = MoE(a_layer(rng)).to(device)
    run = compiled(module, mode="reduce-overhead")
    with torch.no_grad():
        for shift in range(4):  # It warms up, records, and then replays.
            tokens = x.roll(shift, 0)
            assert torch.equal(run(tokens).clone(), module(tokens))


@gpu_only
def test_a_side_stream_with_scratch_from_torch(x, device, torch, rng):
    import cupy

    module = MoE(put(a_layer(rng), device))
    want = module(x)
    torch.cuda.synchronize()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(100_000_000)  # Work on any other stream would read the zeros.
        got = module(late.copy_(x))
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    assert pool.total_bytes() == before
