"""The torch modules give the bits of the verbs, however torch calls, moves or stores them."""

import copy
import gc
import io
import json
import subprocess
import sys
import weakref
from dataclasses import replace

import cases
import composed
import numpy as np
import pytest
from support import ROOT, assert_same_bits, put

import cumoe
from cumoe import FP8_BLOCK, INT4, MXFP4, qarray
from cumoe.base.dtypes import BF16, FP32, INT32
from cumoe.base.values import map_arrays
from cumoe.experts import matrices

pytest.importorskip("torch")

from cumoe.interop.torch import Experts, Linear, MoE, operator, settings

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
    """A weak reference to each layer that the operator puts together."""
    layers, join = [], operator.join

    def counted(*arguments):
        layers.append(weakref.ref(layer := join(*arguments)))
        return layer

    monkeypatch.setattr(operator, "join", counted)
    return layers


@pytest.fixture
def no_collector():
    """Memory must go with its last reference, which a cycle would prevent."""
    gc.disable()
    yield
    gc.enable()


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


@pytest.mark.parametrize("name", composed.NAMES)
def test_a_state_dict_carries_every_optional_part(name, device, torch, to_torch):
    source, inputs = composed.layer(name, seed=1), to_torch(composed.inputs(20))
    torch.save(MoE(source).state_dict(), file := io.BytesIO())
    module = MoE(composed.layer(name)).to(device)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_bits(module(*inputs), source.to(device)(*inputs))


def test_token_ids_and_logits_under_the_compiler(device, torch, to_torch, compiled):
    layer, (x, token_ids) = composed.layer("by token id"), to_torch(composed.inputs(20))
    module, x, token_ids = MoE(layer).to(device), x.view(4, 5, -1), token_ids.view(4, 5).long()
    want = layer.to(device)(x, token_ids), layer.to(device).logits(x)
    run = compiled(lambda x, ids: (module(x, ids), module.logits(x)), backend="aot_eager")
    for got, own in zip(run(x.clone().requires_grad_(), token_ids), want, strict=True):
        assert torch.equal(got, own)
    arguments = [x], list(module.buffers()), module.extra_repr()
    assert set(torch.library.opcheck(operator.logits, arguments).values()) == {"SUCCESS"}


@every_storage
def test_a_projection_is_a_linear_layer(storage, x, device, torch, rng):
    """40 features are five tiles of 4-bit codes, so their number is not a side of the buffer."""
    weight, bias = cases.matrix(rng, (40, 256)), cases.matrix(rng, (1, 40), FP32)[0]
    weight = weight if storage == BF16 else put(cumoe.quantize(weight, storage), device).packed()
    module = Linear(cumoe.Projection(put(weight, device), bias=put(bias, device)))
    assert_same_bits(module(x[None])[0], cumoe.matmul(x, module.value.weight, bias=module.bias))
    arguments = [x[None]], list(module.buffers()), module.extra_repr()
    torch.library.opcheck(operator.linear, arguments, test_utils="test_faketensor")
    torch.library.opcheck(operator.linear_to_float32, arguments, test_utils="test_faketensor")
    assert (next(module.half().buffers()).dtype == torch.float16) == (storage == BF16)


def test_a_cast_changes_projections_but_no_norm(torch):
    buffers = MoE(composed.layer("normed outputs")).half().named_buffers()
    matrices = ["experts__gate", "experts__up", "experts__down"]
    halves = [name for name, part in buffers if part.dtype == torch.float16]
    assert halves == [*matrices, "input_proj__weight", "output_proj__weight"]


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


@gpu_only
def test_inductor_builds_no_layer_again(x, device, torch, compiled, builds, rng):
    module = MoE(a_layer(rng, FP8_BLOCK)).to(device)
    builds.clear()
    with torch.inference_mode():
        assert torch.equal(compiled(module)(x), module(x))
    assert not builds


def test_new_views_of_the_same_memory_find_the_layer(x, device, torch, builds, rng):
    module = MoE(a_layer(rng, FP8_BLOCK)).to(device)
    builds.clear()
    views = {name: part.view_as(part) for name, part in module.named_buffers()}
    assert torch.equal(torch.func.functional_call(module, views, x), module(x))
    assert not builds


def test_an_exported_program_runs_in_a_new_process(x, device, torch, rng, tmp_path):
    module = MoE(a_layer(rng, MXFP4)).to(device)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "layer.pt2")
    torch.save((x, module(x)), tmp_path / "case.pt")
    code = (
        "import gc; gc.disable()\n"  # for speed
        "import sys, torch, cumoe.interop.torch\n"
        "x, want = torch.load(sys.argv[1] + '/case.pt')\n"
        "assert torch.equal(torch.export.load(sys.argv[1] + '/layer.pt2').module()(x), want)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)


def test_the_operator_has_the_schema_that_exported_programs_store(torch):
    schema = "cumoe::moe(Tensor[] inputs, Tensor[] parts, str skeleton) -> Tensor"
    assert str(torch.ops.cumoe.moe.default._schema) == schema


def test_settings_are_versioned_json(rng):
    router = cumoe.Router(cases.matrix(rng, (4, 256)), np.int64(2))
    text = bytes(MoE(cumoe.MoE(router, cases.experts(rng))).state_dict()["_extra_state"].tolist())
    assert json.loads(text)["version"] == 2
    assert json.loads(text)["layer"]["router"] == {"class": "Router", "weight": "<array>", "k": 2}


def test_settings_of_version_1_with_numpys_numbers():
    text = "Router(weight, k=np.int64(2), bias, normalize=np.False_, scale=np.float32(0.1))"
    arrays = {"weight": "<array>", "bias": "<array>"}
    numbers = {"k": 2, "normalize": False, "scale": float(np.float32(0.1))}
    assert settings.loads(text) == {"class": "Router", **arrays, **numbers}


BAD_SETTINGS = {
    "Other(weight)": "name the class 'Other'",
    '{"version": 2, "layer": {"class": "print", "end": "<array>"}}': "name the class 'print'",
    '{"version": 3, "layer": {}}': "did a newer cumoe write it",
    "Router(weight, k=int('2'))": "cannot read a module's settings",
    "Router(weight": "cannot read a module's settings",
    "Router(weight, k=2, bias)": "name 2 tensors, but 1 came",
}


@pytest.mark.parametrize("text", BAD_SETTINGS)
def test_settings_build_only_cumoes_own_classes(text, x, torch):
    with pytest.raises(ValueError, match=BAD_SETTINGS[text]):
        torch.ops.cumoe.moe([x], [x], text)


def test_only_a_gradient_is_refused(x, device, torch, compiled, rng):
    module = MoE(a_layer(rng)).to(device)
    want = module(x)
    for run in (module, compiled(module, backend="aot_eager")):
        y = run(x.requires_grad_())
        assert torch.equal(y, want)
        with pytest.raises(TypeError, match="no gradient"):
            y.sum().backward()


@every_storage
@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(assign, storage, x, device, torch, rng):
    source, target = (MoE(a_layer(rng, storage)).to(device) for _ in range(2))
    assert not torch.equal(target(x), source(x))
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    assert torch.equal(target(x), source(x))


WEIGHTS = {
    **cases.FORMAT_ROWS,
    "int4_in_blocks": cases.Row(cumoe.Format("int4", (16, 96)), BF16),
    "int8_by_tensor": cases.Row(cumoe.Format("int8", (None, None)), BF16, "whole"),
}


@pytest.mark.parametrize("into", ["packed", "rows"])
@pytest.mark.parametrize("row", WEIGHTS)
def test_a_state_in_the_other_layout_is_repacked_in_place(row, into, device, torch, rng):
    def module_of(w, is_packed):
        w = qarray.packed(w.to(device)) if is_packed else w.to(device)
        return Experts(cumoe.Experts(None, w, put(np.ones((2, 256, 24), BF16), device)))

    old, new = (cases.weights(rng, (2, 24, 256), WEIGHTS[row]) for _ in range(2))
    module, twin = (module_of(w, into == "packed") for w in (old, new))
    addresses = [part.data_ptr() for part in module.buffers()]
    module.load_state_dict(module_of(new, into != "packed").state_dict())
    assert [part.data_ptr() for part in module.buffers()] == addresses
    for got, want in zip(module.buffers(), twin.buffers(), strict=True):
        assert torch.equal(got, want)


def changed(experts, **changes):
    return replace(experts, down=replace(experts.down, **changes))


OTHER_STATES = {
    "INT8_GROUP, .* but this is INT4": lambda e, w: replace(e, down=w(cumoe.INT8_GROUP)),
    "down__scale the state is of finer values": lambda e, w: replace(
        e, down=w(cumoe.Format("int4", (1, 64)))
    ),
    "of <array>, but this is .*QArray": lambda e, w: replace(e, down=w(BF16)),
    "with zero points": lambda e, w: changed(e, zero=e.down.scale),
    "finer values, but this is bfloat16": lambda e, w: changed(e, scale=w(INT4).scale),
    r"\[2, 128, 256\] codes": lambda e, w: replace(
        e, gate=e.gate[:2], up=e.up[:2], down=e.down[:2]
    ),
    "activation the state is of .*relu2": lambda e, w: replace(e, activation=cumoe.RELU2),
    "the state is of .*down_bias": lambda e, w: replace(e, down_bias=w(FP32)[..., 0]),
}


@pytest.mark.parametrize("message", OTHER_STATES)
def test_any_other_state_is_refused_before_anything_is_copied(message, rng):
    own, other = (cases.experts(rng, INT4, act_format=None) for _ in range(2))
    own, other = (changed(e, scale=e.down.scale.astype(BF16)) for e in (own, other))
    other = OTHER_STATES[message](other, lambda storage: cases.matrix(rng, (4, 256, 128), storage))
    before = copy.deepcopy((module := Experts(own)).state_dict())
    with pytest.raises(ValueError, match=message):
        module.load_state_dict(Experts(other).state_dict())
    assert all(part.equal(before[name]) for name, part in module.state_dict().items())


def test_a_scale_that_gate_and_up_share_cannot_take_two(torch, x, device, to_torch, rng):
    def halves():
        both = cases.matrix(rng, (4, 256, 256), cumoe.FP8_TENSOR, 0.1).to(device)
        down = put(cases.matrix(rng, (4, 256, 128), BF16, 0.1), device)
        return cumoe.Experts(both[:, :128], both[:, 128:], down)

    module, same = Experts(halves()), Experts(halves())
    other = Experts(replace(halves(), up=halves().up))
    tokens = x, *to_torch(cases.routing(rng, 37, 4, 2))
    module.load_state_dict(same.state_dict())
    with pytest.raises(ValueError, match="experts__up__scale shares its memory"):
        module.load_state_dict(other.state_dict())
    assert torch.equal(module(*tokens), same(*tokens))
    module.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(module(*tokens), other(*tokens))


def test_a_module_on_the_meta_device_runs_only_once_it_is_loaded(x, device, torch, rng):
    source, module = MoE(a_layer(rng, MXFP4)).to(device), MoE(a_layer(rng, MXFP4)).to("meta")
    with pytest.raises(ValueError, match=r"'meta'.*move them to one device"):
        module(x)
    module.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(module(x), source(x))


@pytest.mark.parametrize("arrays", ["own", "torch"])
def test_reload_of_its_layer_reaches_a_module(arrays, x, device, to_torch, rng):
    convert = to_torch if arrays == "torch" else lambda layer: layer.to(device)
    layer, source = (convert(a_layer(rng, MXFP4)) for _ in range(2))
    (module := MoE(layer))(x)
    cumoe.reload(layer, source)
    assert_same_bits(module(x), source(x))


def test_a_buffer_that_moves_is_followed_and_a_freed_one_refused(x, device, torch, rng):
    module, other = (MoE(a_layer(rng, MXFP4)).to(device) for _ in range(2))
    for part, new in zip(module.buffers(), other.buffers(), strict=True):
        part.data = new.clone()
    assert torch.equal(module(x), other(x))
    storage = module.shared__down.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    with pytest.raises(TypeError, match="cannot be read"):
        module(x)
    storage.resize_(size)
    module.shared__down.copy_(other.shared__down)
    assert torch.equal(module(x), other(x))


@pytest.mark.parametrize("built_in_inference_mode", [False, True])
def test_the_kept_layer_sees_torchs_record_of_changes(built_in_inference_mode, torch, device):
    weight = torch.zeros(4, 8, device=device)[1:, ::2]
    with torch.inference_mode(built_in_inference_mode):
        alias = operator._borrowed(weight)
    version = alias._version
    weight.add_(1)
    assert alias._version > version and torch.equal(alias, weight)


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


@pytest.mark.parametrize("how", ["moved", "dropped", "replaced"])
def test_memory_is_freed_at_once(how, x, to_torch, builds, no_collector, rng):
    module = MoE(to_torch(a_layer(rng, MXFP4)))
    module(x)
    memory = weakref.ref(module.shared__down.untyped_storage())
    (layer,) = builds
    assert memory() is not None and layer() is not None
    if how == "moved":
        module.to("meta")
    elif how == "replaced":
        module.shared__down = module.shared__down.clone()
    else:
        del module
    assert memory() is None and layer() is None


def test_the_first_module_that_a_process_calls_is_freed_at_once():
    """What torch imports during a first call can leave a cycle that holds that call's frames."""
    code = (
        "import gc; gc.disable()\n"
        "import weakref, torch, cumoe, cumoe.interop.torch\n"
        "router, weights = cumoe.Router(torch.ones(2, 8), 1), torch.ones(3, 2, 8, 8)\n"
        "module = cumoe.interop.torch.MoE(cumoe.MoE(router, cumoe.Experts(*weights)))\n"
        "memory = weakref.ref(weights.untyped_storage())\n"
        "module(torch.ones(1, 8))\n"
        "del weights, module\n"
        "assert memory() is None"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_layer_goes_with_the_last_module_of_it(to_torch, builds, no_collector, rng):
    """It may hold packed copies of tensors that outlive the modules."""
    tensors = to_torch(a_layer(rng, MXFP4))
    modules = [MoE(tensors), MoE(tensors)]
    (layer,) = builds
    modules.pop(0)
    assert layer() is not None
    modules.pop()
    assert layer() is None


@gpu_only
def test_a_gpus_memory_is_free_once_the_module_has_left(x, device, torch, no_collector, rng):
    MoE(a_layer(rng, MXFP4)).to(device)(x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    module = MoE(a_layer(rng, MXFP4)).to(device)
    module(x)
    module.to("cpu")
    assert torch.cuda.memory_allocated() == before
    module.to(device)(x)
    del module
    assert torch.cuda.memory_allocated() == before


def test_bad_arguments(x, device, torch, rng):
    layer = a_layer(rng)
    with pytest.raises(TypeError, match=r"layer is a Experts, but must be a cumoe\.MoE"):
        MoE(layer.experts)
    with pytest.raises(TypeError, match=r"experts is a MoE, but must be a cumoe\.Experts"):
        Experts(layer)
    with pytest.raises(ValueError, match=r"x is \[37, 8\], but must be \[\.\.\., H=256\]"):
        MoE(layer).to(device)(x[:, :8])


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
@pytest.mark.parametrize("into", ["packed", "rows"])
def test_a_cuda_graph_follows_a_state_in_the_other_layout(into, x, device, torch, to_torch, rng):
    def module_of(is_packed):
        weights = (w.to(device) for w in matrices(cases.experts(rng, MXFP4)))
        return Experts(cumoe.Experts(*(w.packed() if is_packed else w for w in weights)))

    module, other = module_of(into == "packed"), module_of(into != "packed")
    tokens = x, *to_torch(cases.routing(rng, 37, 4, 2))
    module(*tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(*tokens)
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other(*tokens))


@gpu_only
def test_a_cuda_graph_follows_a_reload_of_the_modules_layer(x, device, torch, rng):
    layer, source = (a_layer(rng, MXFP4).to(device) for _ in range(2))
    (module := MoE(layer))(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    cumoe.reload(layer, source)
    graph.replay()
    assert torch.equal(y, source(x))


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


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_eager_inference_skips_the_dispatcher_unless_it_is_traced(
    torch, device, rng, x, monkeypatch
):
    from torch.fx.experimental.proxy_tensor import make_fx

    module = MoE(a_layer(rng)).to(device)
    want = module(x)
    with torch.no_grad():
        assert "cumoe.moe" in make_fx(module)(x).code
        assert "cumoe::moe" in str(torch.jit.trace(lambda x: module(x), x).graph)
        monkeypatch.setattr(operator, "moe", None)
        assert torch.equal(module(x), want)
