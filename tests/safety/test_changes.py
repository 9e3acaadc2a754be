"""Weights that change or move are followed, memory that is not there is refused, and none leaks."""

import gc
import time
from dataclasses import replace
from functools import partial

import cases
import formulas
import numpy as np
import pytest
from support import assert_same_bits, capture, get, put, transposed

import cumoe
from cumoe import FP8_BLOCK, FP8_ROW, INT4
from cumoe.base import descriptions
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32
from cumoe.base.limits import round_up
from cumoe.base.values import arrays, map_arrays
from cumoe.interop.core.changes import Watch


def gpu_only(test):
    return pytest.mark.gpu(pytest.mark.parametrize("device", ["cuda"])(test))


def layer_of(rng, storage):
    """A GPU reads copies of its router, of its unaligned `down`, and of any 4-bit codes."""
    return cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (4, 256), FP32, 0.1), 2),
        cases.experts(rng, storage, inner=100, biases=True, act_format=None),
        shared=cases.experts(rng, count=1),
        shared_gate=cases.matrix(rng, (1, 256), FP32, 0.1),
    )


def copy_(old, new):
    old.copy_(new)


def repoint(old, new):
    old.data = new.clone()


def free_and_restore(old, new):
    """As FSDP does. The other tensor takes the memory that was freed."""
    size = old.untyped_storage().nbytes()
    old.untyped_storage().resize_(0)
    other = new.new_ones(new.shape)
    old.untyped_storage().resize_(size)
    old.copy_(new)
    return other


@pytest.mark.parametrize("storage", [BF16, FP8_BLOCK, INT4], ids=str)
@pytest.mark.parametrize("change", [copy_, repoint, free_and_restore])
def test_a_call_follows_what_torch_did(change, storage, torch, to_torch, rng):
    layer, other = (map_arrays(torch.clone, to_torch(layer_of(rng, storage))) for _ in range(2))
    x = to_torch(cases.tokens(rng, 20, 256))
    before = layer(x)
    kept = [change(*pair) for pair in zip(arrays(layer), arrays(other), strict=True)]
    assert not torch.equal(layer(x), before)
    assert torch.equal(layer(x), other(x)), len(kept)


@pytest.mark.parametrize("copied", [False, True], ids=["in place", "with copies"])
@pytest.mark.parametrize("change", [copy_, repoint, free_and_restore])
def test_a_layer_follows_each_of_its_tensors_alone(change, copied, torch, to_torch, rng):
    def new_layer():
        layer = layer_of(rng, BF16)
        router = cumoe.Router(layer.router.weight.astype(BF16), 2)
        layer = layer if copied else replace(layer, router=router, experts=cases.experts(rng))
        return map_arrays(torch.clone, to_torch(layer))

    layer, other, x = new_layer(), new_layer(), to_torch(cases.tokens(rng, 20, 256))
    for old, new in zip(arrays(layer), arrays(other), strict=True):
        layer(x)
        kept = change(old, new)
        assert torch.equal(layer(x), map_arrays(torch.clone, layer)(x)), kept


def test_a_layer_follows_a_part_that_was_packed_into_other_memory(imaginary_gpu, monkeypatch, rng):
    gpu, copies = imaginary_gpu, []

    def copy_down(self, views):
        copies.append(gpu.put(views["down"]))
        return {"down": copies[-1]}

    def is_read(copy):
        return any(copy.data.ptr in each.words for each in gpu.launches(lambda: layer(x)))

    router = cumoe.Router(cases.matrix(rng, (4, 256)), 2)
    layer, x = cumoe.MoE(router, cases.experts(rng)), gpu.put(cases.tokens(rng, 20, 256))
    monkeypatch.setattr(cumoe.Experts, "_for_kernels", copy_down)
    layer = gpu.put(layer)
    assert is_read(copies[0]) and is_read(copies[0])
    vars(layer.experts)["_packing"] = None  # as `drop_offloaded` leaves it
    layer.experts.refresh()
    assert is_read(copies[1]) and not is_read(copies[0])


def of_fp8_codes(rng, to_torch):
    q = cumoe.quantize(cases.matrix(rng, (4, 256, 256)), FP8_ROW)
    codes, scale = to_torch((q.data.view(E4M3), q.scale))
    return codes, lambda p: cumoe.Experts(*[cumoe.QArray(p, scale, FP8_ROW)] * 3)


def of_sliced_fp8_codes(rng, to_torch):
    codes, build = of_fp8_codes(rng, to_torch)
    return codes, lambda p: cumoe.Experts(None, *[build(p).up[:, :]] * 2, activation=RELU2)


def of_packed_codes(rng, to_torch):
    codes, build = of_fp8_codes(rng, to_torch)

    def packed(p):
        q = build(p).up
        return cumoe.Experts(*[replace(q, scale=q.scale.bfloat16()).packed()] * 3)

    return codes, packed


def of_converted_words(rng, to_torch):
    q = cumoe.quantize(cases.matrix(rng, (4, 256, 256)), INT4)
    words, scale = to_torch((q.data.view("i4"), q.scale))
    read = partial(cumoe.layouts.from_compressed_tensors, bits=4, columns=256, group_size=128)
    return words, lambda p: cumoe.Experts(*[read(p, scale)] * 3)


def of_slices(rng, to_torch):
    both, down = to_torch((cases.matrix(rng, (4, 256, 256)), cases.matrix(rng, (4, 256, 128))))
    return both, lambda p: cumoe.Experts(p[:, :128], p[:, 128:], down)


RELU2 = cumoe.Activation("relu2")
OF_OWN_VIEWS = [of_fp8_codes, of_sliced_fp8_codes, of_packed_codes, of_converted_words]


@pytest.mark.parametrize("make", [*OF_OWN_VIEWS, of_slices])
def test_views_follow_the_callers_own_parameter_or_are_refused(make, torch, to_torch, rng):
    (first, build), (second, _) = make(rng, to_torch), make(rng, to_torch)
    x, *routing = to_torch((cases.tokens(rng, 20, 256), *cases.routing(rng, 20, 4, 2)))
    p = torch.nn.Parameter(first.clone(), requires_grad=False)
    experts, want = build(p), cumoe.moe(x, build(second), *routing)
    watch = Watch(arrays(experts))
    assert not torch.equal(cumoe.moe(x, experts, *routing), want)
    for change in (copy_, free_and_restore):
        change(p, second)
        assert watch.changed([*arrays(experts)])
        assert torch.equal(cumoe.moe(x, experts, *routing), want)

    kept, watch = build(p.detach()), Watch(arrays(experts))
    repoint(p, first)
    assert watch.changed([*arrays(experts)])
    with pytest.raises(TypeError, match="experts cannot be read: it views a tensor that has since"):
        cumoe.moe(x, experts, *routing)
    assert torch.equal(cumoe.moe(x, kept, *routing), want)

    experts = build(p)
    p.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="experts cannot be read: its storage has been freed"):
        cumoe.moe(x, experts, *routing)


@pytest.mark.parametrize("make", OF_OWN_VIEWS)
def test_views_that_an_inference_tensor_left_behind_are_refused(make, torch, to_torch, rng):
    with torch.inference_mode():
        p, build = make(rng, to_torch)
        x, *routing = to_torch((cases.tokens(rng, 20, 256), *cases.routing(rng, 20, 4, 2)))
        experts = build(p)
        repoint(p, p)
        with pytest.raises(TypeError, match="it views a tensor that has since been given other"):
            cumoe.moe(x, experts, *routing)


def test_a_new_storage_at_an_old_address_is_a_change(torch, to_torch):
    p = to_torch(np.zeros(8, FP32))
    watch = Watch([p])
    p.data = torch.from_dlpack(p.detach())
    assert watch.changed([p])


OTHER_LAYOUTS = {
    "shape": lambda x: x[:2],
    "rank": lambda x: x[None],
    "strides": lambda x: x.T,
    "type": lambda x: x.view(x.int().dtype),
}


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "no TensorGuards"])
@pytest.mark.parametrize("other", OTHER_LAYOUTS.values(), ids=OTHER_LAYOUTS)
def test_another_layout_is_a_change_and_a_mode_is_not(other, guarded, torch, to_torch, monkeypatch):
    if not guarded:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    p = to_torch(np.zeros((4, 4), FP32))
    tensors = [np.zeros(4), p.clone(), p]
    watch = Watch(tensors)
    for mode in (torch.inference_mode(), torch.autocast(p.device.type), torch.no_grad()):
        with mode:
            assert not watch.changed(tensors)
    p.data = other(p.data)
    assert [watch.changed(tensors, in_values=False) for _ in range(2)] == [True, True]


@gpu_only
def test_reload_passes_over_a_value_that_has_left_those_addresses(torch, to_torch, rng):
    freed, source = (map_arrays(torch.clone, to_torch(layer_of(rng, INT4))) for _ in range(2))
    layer = map_arrays(torch.detach, freed)
    freed.experts.down.data.data = source.experts.down.data[:1].clone()
    cumoe.reload(layer, source)
    x = to_torch(cases.tokens(rng, 20, 256))
    assert torch.equal(layer(x), source(x))


@gpu_only
def test_reload_reaches_the_graph_of_a_value_that_came_from_the_cpu(torch, to_torch, rng):
    layer = map_arrays(torch.Tensor.cpu, to_torch(layer_of(rng, INT4)))
    for w in arrays(layer):
        w.data = w.data.cuda()
    source, x = to_torch((layer_of(rng, INT4), cases.tokens(rng, 20, 256)))
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    cumoe.reload(map_arrays(torch.detach, layer), source)
    graph.replay()
    assert torch.equal(y, source(x))


@gpu_only
def test_copies_that_a_graph_would_make_are_not_kept(torch, to_torch, rng):
    weight, x = to_torch((cases.matrix(rng, (4, 256), FP32, 0.1), cases.tokens(rng, 20, 256)))
    want = cumoe.Router(weight, 2)(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        router = cumoe.Router(weight, 2)
    assert all(map(torch.equal, router(x), want))


@gpu_only
def test_copies_stay_in_place_however_many_values_there_are(device, rng):
    experts = put(cases.experts(rng, INT4), device)
    before = experts._packing
    descriptions.interned.cache_clear()
    experts.refresh()
    assert experts._packing.addresses == before.addresses


@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_biases_of_any_type_and_strides_are_read_in_place(dtype, tokens, device, rng):
    """So a write that leaves no record reaches them. Gate and up take turns, as in GPT-OSS."""
    x, experts, *routing = cases.problem(rng, BF16, tokens, inner=136)
    both = put(np.zeros((4, 2 * 136 + 1), dtype), device)[:, 1:]
    down = transposed(np.zeros((4, 256), dtype), device)
    biases = {"gate_bias": both[:, 0::2], "up_bias": both[:, 1::2], "down_bias": down}
    there = replace(put(experts, device), **biases)
    for bias in (both, down):
        bias[...] = put(cases.matrix(rng, bias.shape, dtype), device)
    got = cumoe.moe(put(x, device), there, *put(tuple(routing), device))
    cases.assert_layer_close(got, formulas.moe(x, get(there), *routing), experts, device)


@pytest.mark.parametrize("framework", ["own", "torch"])
def test_a_call_follows_what_cumoe_wrote(framework, device, request, rng):
    place = (
        request.getfixturevalue("to_torch") if framework == "torch" else lambda x: put(x, device)
    )
    old, new = (place(cases.experts(rng)) for _ in range(2))
    x, *routing = place((cases.tokens(rng, 20, 256), *cases.routing(rng, 20, 4, 2)))

    def quantized(experts):
        return cumoe.Experts(*(cumoe.quantize(w, INT4) for w in arrays(experts)))

    experts = quantized(old)
    cumoe.moe(x, experts, *routing)
    for w, out in zip(arrays(new), (experts.gate, experts.up, experts.down), strict=True):
        cumoe.quantize(w, INT4, out=out)
    assert_same_bits(cumoe.moe(x, experts, *routing), cumoe.moe(x, quantized(new), *routing))


@gpu_only
def test_reload_reaches_the_graph_of_another_value_of_the_same_arrays(device, rng):
    layer, source = (put(layer_of(rng, INT4), device) for _ in range(2))
    alias = replace(layer, experts=replace(layer.experts), router=replace(layer.router))
    x = put(cases.tokens(rng, 20, 256), device)
    want = get(source(x))
    y, replay = capture(lambda: alias(x))
    cumoe.reload(layer, source)
    replay()
    assert_same_bits(y, want)


@gpu_only
def test_a_call_that_follows_a_change_keeps_graphs_valid(torch, to_torch, rng):
    layer, other = (to_torch(layer_of(rng, INT4)) for _ in range(2))
    x = to_torch(cases.tokens(rng, 20, 256))
    want = other(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    for old, new in zip(arrays(layer), arrays(other), strict=True):
        old.copy_(new)
    layer(x)
    graph.replay()
    assert torch.equal(y, want)


def test_a_weight_that_was_given_another_shape_is_refused(torch, to_torch, rng):
    x, experts, *routing = to_torch(cases.problem(rng, BF16))
    cumoe.moe(x, experts, *routing)
    experts.down.data = experts.down.data[:2]
    with pytest.raises(ValueError, match=r"Experts: down is \[2, 256, 128\], but must be"):
        cumoe.moe(x, experts, *routing)


@pytest.mark.parametrize("left", [0, 64])
@pytest.mark.parametrize("name", ["x", "experts"])
def test_a_storage_that_was_freed_is_refused(name, left, torch, to_torch, rng):
    x, experts, *routing = to_torch(cases.problem(rng, BF16))
    x, experts = torch.cat([x, x])[len(x) :], replace(experts, down=experts.down.clone())
    cumoe.moe(x, experts, *routing)
    (x if name == "x" else experts.down).untyped_storage().resize_(left)
    with pytest.raises(TypeError, match=f"moe: {name} cannot be read: its storage has been freed"):
        cumoe.moe(x, experts, *routing)


@pytest.mark.parametrize("first", [0, 32])
def test_a_tensor_that_only_wraps_another_is_refused(first, torch, to_torch, rng):
    """A DTensor is one. It has a plain tensor's shape, type and strides, but no memory."""

    class Wrapper(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    x, w = to_torch((cases.matrix(rng, (64, 256)), cases.matrix(rng, (8, 256))))
    cumoe.matmul(x, w)
    layout = {"dtype": x.dtype, "device": x.device, "storage_offset": first * 256}
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, x.shape, x.stride(), **layout)
    with pytest.raises(TypeError, match="matmul: a cannot be read"):
        cumoe.matmul(wrapper, w)


def test_a_producer_from_before_dlpack_1(rng):
    class Old:
        def __dlpack__(self, stream=None):
            return logits.__dlpack__()

        def __dlpack_device__(self):
            return logits.__dlpack_device__()

    logits = cases.matrix(rng, (5, 8), FP32)
    assert_same_bits(cumoe.route(Old(), 2)[0], cumoe.route(logits, 2)[0])


@gpu_only
def test_memory_goes_when_a_tensor_or_a_layer_drops_it(torch, to_torch, rng):
    x, _, *routing = to_torch(cases.problem(rng, BF16))
    gc.collect()
    gc.disable()
    try:
        base = torch.cuda.memory_allocated()
        for storage in (INT4, BF16):
            experts = to_torch(cases.experts(rng, storage, act_format=None))
            cumoe.moe(x, experts, *routing)
            if storage == INT4:
                del experts
                assert torch.cuda.memory_allocated() == base
        for w in arrays(experts):
            w.data = w.data.cpu()  # as `Module.to` does
        assert torch.cuda.memory_allocated() == base
        experts = to_torch(cases.experts(rng, INT4, act_format=None))
        for w in arrays(experts):
            w.data = w.data.cpu()
        cumoe.moe(x.cpu(), experts, *(part.cpu() for part in routing))
        assert torch.cuda.memory_allocated() == base
    finally:
        gc.enable()


@gpu_only
def test_temporaries_on_torch_tensors_go_as_they_do_on_cupy(torch, to_torch, rng):
    """Act-order columns are sorted a matrix at a time."""
    q = cumoe.quantize(cases.matrix(rng, (32, 256, 512)), cumoe.INT8_GROUP)
    groups = rng.permuted(np.tile(np.arange(512, dtype="i4") // 128, (32, 1)), axis=1)
    q = to_torch(replace(q, group_index=groups))
    base = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    q.packed()
    assert torch.cuda.max_memory_allocated() - base < 1.5 * q.data.nbytes


@gpu_only
@pytest.mark.parametrize("allocator", ["the default pool", "another pool", "a function"])
def test_the_memory_of_a_cupy_graph_goes_with_the_graph(allocator, device, rng):
    import cupy

    arguments = put(cases.problem(rng, BF16, 2000), device)
    pool = (
        cupy.get_default_memory_pool()
        if allocator == "the default pool"
        else cupy.cuda.MemoryPool()
    )
    want = get(cumoe.moe(*arguments))
    gc.collect()
    base = pool.used_bytes()
    with cupy.cuda.using_allocator(
        partial(pool.malloc) if allocator == "a function" else pool.malloc
    ):
        graphs = [capture(lambda: cumoe.moe(*arguments)) for _ in range(5)]
    assert pool.used_bytes() > base + 5 * 2 * want.nbytes
    for y, replay in graphs:
        replay()
        assert_same_bits(y, want)
    del graphs, y, replay
    deadline = time.monotonic() + 30  # The driver reports it from a thread of its own.
    while pool.used_bytes() > base and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pool.used_bytes() <= base


def test_a_graph_keeps_its_scratch_from_any_allocator(imaginary_gpu, monkeypatch, rng):
    import cupy
    from cuda.bindings import driver

    from cumoe.interop.core import captures

    arguments = imaginary_gpu.put(cases.problem(rng, BF16, 200))
    imaginary_gpu.stream.ptr, imaginary_gpu.stream.is_capturing = 7, lambda: True
    monkeypatch.setattr(driver, "cuStreamGetCaptureInfo", lambda _: (0, 0, 5, None))
    monkeypatch.setattr(captures, "_drop_pool_with", lambda *_: None)
    monkeypatch.setattr(captures, "_pools", {})
    start = imaginary_gpu.next_address
    with cupy.cuda.using_allocator(partial(imaginary_gpu.allocate)):
        y = cumoe.moe(*arguments)
    kept = sum(round_up(block.mem.size, 256) for block in captures._pools[5]._blocks)
    assert kept == imaginary_gpu.next_address - start > y.nbytes


def test_a_value_that_is_built_within_a_capture_is_packed_by_its_call(imaginary_gpu, rng):
    imaginary_gpu.stream.ptr, imaginary_gpu.stream.is_capturing = 7, lambda: True
    experts = imaginary_gpu.put(cases.experts(rng, INT4))  # Any packing here would raise.
    assert experts._packing is None
