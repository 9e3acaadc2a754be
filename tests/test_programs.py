"""What a prepared call hands the driver. This needs CuPy, but no GPU."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier

import cases
import numpy as np
import pytest

pytest.importorskip("cupy")

import cupy

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, NVFP4
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64, UINT8
from cumoe.base.values import arrays
from cumoe.interop.core.spans import span
from cumoe.runtime import sources
from cumoe.runtime.architecture import ARCHITECTURES, Gpu
from cumoe.verbs.boundary import prepare


@pytest.fixture
def gpu(imaginary_gpu):
    return imaginary_gpu


@pytest.fixture
def experts(gpu, rng):
    return gpu.put(cases.experts(rng))


def inputs(tokens=3):
    """New `x`, `ids` and `weights`."""
    layouts = (256, BF16), (2, INT32), (2, FP32)
    return [cupy.empty((tokens, width), dtype) for width, dtype in layouts]


def moe(experts, x, ids, weights, **options):
    return cumoe.moe(x, experts, ids, weights, **options)


def new_workspace(experts, tokens=3):
    return cupy.empty(cumoe.workspace_size(experts, tokens, 2) + 1, UINT8)[1:]


def programs():
    return prepare.cache_info().misses


def assert_moves_with_its_arrays(gpu, new_call):
    """Calls on arrays a distance apart launch the same words, or words that distance apart."""
    distance, found = 2**36, []
    for start in (2**41, 2**41 + distance):
        gpu.next_address = start
        call, before = new_call(), programs()
        found.append(gpu.launches(call))
    assert programs() == before
    for first, second in zip(*found, strict=True):
        is_address = (first.words >= 2**41) & (first.words < 2**41 + 2**32)
        assert is_address.any()
        np.testing.assert_array_equal(second.words, first.words + distance * is_address)


LAYERS = {
    "bf16": (BF16, {}),
    "fp16 weights": (FP16, {"biases": True}),
    "ungated, weighted": (BF16, {"gated": False, "weight_on_input": True}),
    "fp8 by group": (FP8_BLOCK, {}),
    "fp8 by row": (FP8_ROW, {"act_format": FP8_ROW}),
    "fp8 by tensor": (FP8_TENSOR, {"act_format": FP8_TENSOR}),
    "static": (FP8_TENSOR, {"act_format": FP8_TENSOR, "input_scale": 0.1, "hidden_scale": 0.2}),
    "dequantized mxfp8": (BF16, {"act_format": MXFP8}),
    "dequantized nvfp4": (BF16, {"act_format": NVFP4}),
}
every_layer = pytest.mark.parametrize(("storage", "options"), LAYERS.values(), ids=LAYERS)


@every_layer
@pytest.mark.parametrize("tokens", [0, 1, 20, 3000])
@pytest.mark.parametrize("own_memory", [False, True], ids=["allocated", "given"])
def test_layers_of_one_shape_share_a_program(own_memory, tokens, storage, options, gpu, rng):
    model = cases.experts(rng, storage, **options)

    def new_call():
        experts, memory = gpu.put(model), {}
        if own_memory:
            memory = {"out": inputs(tokens)[0], "workspace": new_workspace(experts, tokens)}
        return partial(moe, experts, *inputs(tokens), **memory)

    assert_moves_with_its_arrays(gpu, new_call)


@pytest.mark.parametrize("tokens", [1, 300])
def test_so_do_the_other_verbs(tokens, gpu, rng):
    fp8, router = cases.experts(rng, FP8_BLOCK), cumoe.Router(cases.matrix(rng, (6, 256)), 2)
    plain = cumoe.MoE(router, fp8, shared=cases.experts(rng, count=1), identity_experts=2)
    gated = replace(plain, shared_gate=cases.matrix(rng, (1, 256)))
    x, logits = cases.matrix(rng, (tokens, 256)), cases.matrix(rng, (tokens, 8))
    q, w = cases.matrix(rng, (tokens, 256), FP8_GROUP), cases.matrix(rng, (4, 64, 256), FP8_BLOCK)
    ids, weights = cases.routing(rng, tokens, 4, 2)
    calls = [
        (cumoe.moe, q, fp8, ids, weights),
        (cumoe.moe, x, fp8, ids.astype(INT64), weights.astype(BF16)),
        (cumoe.matmul, x, x.astype(FP16)),
        (cumoe.matmul, q, w, cases.groups([tokens, 0, 0, 0])[0]),
        (cumoe.route, logits, 2),
        (cumoe.plan, ids, 4),
        (cumoe.quantize, x, NVFP4),
        (cumoe.MoE.__call__, plain, x),
        (cumoe.MoE.__call__, gated, x[None]),
    ]
    for verb, *arguments in calls:
        assert_moves_with_its_arrays(gpu, lambda: partial(verb, *gpu.put(tuple(arguments))))  # noqa: B023


@every_layer
@pytest.mark.parametrize("tokens", [1, 20, 3000])
def test_with_a_workspace_and_an_out_nothing_is_allocated(tokens, storage, options, gpu, rng):
    experts = gpu.put(cases.experts(rng, storage, **options))
    given = *inputs(tokens), inputs(tokens)[0], new_workspace(experts, tokens)
    end = gpu.next_address
    started = gpu.launches(lambda: moe(experts, *given[:3], out=given[3], workspace=given[4]))
    words = np.concatenate([launch.words for launch in started])
    addresses = words[(words >= 2**40) & (words < 2**40 + 2**32)].tolist()
    spans = [span(x) for x in arrays((experts, *given))]
    assert all(any(address in own for own in spans) for address in addresses)
    assert gpu.next_address == end


def test_a_call_that_differs_in_any_way_is_not_taken_for_another(experts, gpu):
    x, ids, weights = inputs()
    padded, wide_ids = cupy.empty((3, 512), BF16), cupy.empty((3, 2), INT64)
    shifted_ids = cupy.empty(7, INT32)[1:].reshape(3, 2)

    def limited():
        with cumoe.limited_to(80):
            return moe(experts, x, ids, weights, batch_invariant=True)

    calls = (
        lambda: moe(experts, x, ids, weights),
        lambda: moe(replace(experts, activation=cumoe.GEGLU), x, ids, weights),
        lambda: moe(experts, x[:2], ids[:2], weights[:2]),
        lambda: moe(experts, padded[:, :256], ids, weights),
        lambda: moe(experts, x, wide_ids, weights),
        lambda: moe(experts, x, shifted_ids, weights),
        lambda: moe(experts, x, ids, weights, expert_offset=1),
        lambda: moe(experts, x, ids, weights, dtype=FP16),
        lambda: moe(experts, x, ids, weights, batch_invariant=True),
        limited,
    )
    for call in calls * 2:
        call()
    assert programs() == len(calls)


def test_threads_that_first_ask_at_once_get_one_type_for_a_struct(monkeypatch):
    both = Barrier(2, timeout=10)

    def declaration(name):
        both.wait()
        return [("int", "count", "")]

    monkeypatch.setattr(sources, "_declaration", declaration)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(sources.struct, ["AskedTwice"] * 2)
    assert first is second is sources.struct("AskedTwice")


def test_streams_and_threads_share_a_program(experts, gpu):
    call = partial(moe, experts, *inputs())
    call()
    gpu.stream.ptr = 7
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(gpu.launches, call).result()
    assert ({launch.stream for launch in started}, programs()) == ({7}, 1)


def test_a_dry_run_names_the_kernels_and_starts_none(experts, gpu):
    call = partial(moe, experts, *inputs())
    kernels = [str(launch.kernel) for launch in gpu.launches(call)]
    with cumoe.trace(dry_run=True) as lines:
        assert gpu.launches(call) == []
    assert lines == kernels


def test_a_layer_that_is_refused_launches_nothing(gpu, rng):
    router = cumoe.Router(cases.matrix(rng, (4, 256)), 2)
    layer = gpu.put(cumoe.MoE(router, cases.experts(rng, FP32)))
    with pytest.raises(TypeError, match="which the GPU does not multiply"):
        layer(inputs()[0])
    assert gpu.started == []


def test_options_that_are_equal_but_wrong_still_raise(experts):
    moe(experts, *inputs(), expert_offset=1)
    for wrong in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="must be an integer"):
            moe(experts, *inputs(), expert_offset=wrong)


def test_arguments_that_do_not_fit_the_signature_get_pythons_own_error(experts):
    x, ids, weights = inputs()
    cumoe.moe(x, experts, ids, weights)
    cumoe.moe(x, experts, ids, weights=weights)
    assert programs() == 1
    with pytest.raises(TypeError, match="positional arguments but 5 were given"):
        cumoe.moe(x, experts, ids, weights, weights)
    with pytest.raises(TypeError, match="multiple values for argument 'ids'"):
        cumoe.moe(x, experts, ids, weights, ids=ids)
    with pytest.raises(TypeError, match="unexpected keyword argument 'output'"):
        cumoe.moe(x, experts, ids, weights, output=x)


def test_overlap_is_checked_in_every_call(experts, gpu):
    def rows(x, start):
        return cupy.ndarray((3, 256), BF16, x.data + start)

    (x, *routing), workspace = inputs(), new_workspace(experts)
    x = rows(cupy.empty(8192, UINT8), 2048)
    for apart in (inputs()[0], rows(x, -x.nbytes), rows(x, x.nbytes)):
        moe(experts, x, *routing, out=apart, workspace=workspace)
    overlapping = {
        "out overlaps x": (
            x,
            rows(x, 16 - x.nbytes),
            rows(x, x.nbytes - 16),
            rows(x, 2 - x.nbytes),
        ),
        "out overlaps experts": (rows(experts.down, 512),),
        "out overlaps workspace": (rows(workspace, 255),),
    }
    for message, outs in overlapping.items():
        for out in outs:
            with pytest.raises(ValueError, match=message):
                moe(experts, x, *routing, out=out, workspace=workspace)


def test_inputs_may_share_memory(experts, gpu):
    """A call on shared memory must not teach the program that two of its arrays are one."""
    x, ids, weights = inputs()
    moe(experts, experts.up[0, :3], ids, ids.view(FP32))
    started = gpu.launches(lambda: moe(experts, x, ids, weights))
    words = np.concatenate([launch.words for launch in started])
    assert {part.data.ptr for part in (x, ids, weights)} <= set(words.tolist())
    assert programs() == 1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("count", [8, 724, 4096])
def test_every_launch_fits_the_card(count, architecture, gpu):
    weights = [cupy.empty((count, 256, 256), BF16)] * 3
    layer = cumoe.MoE(cumoe.Router(cupy.empty((count, 256), BF16), 8), cumoe.Experts(*weights))
    with cumoe.limited_to(architecture):
        for tokens in (1, 20, 9000):
            cumoe.plan(layer.route(x := inputs(tokens)[0])[0], count)
            layer(x)
    most = Gpu.of(architecture).shared_bytes
    assert most / 2 <= max(launch.grid.shared_bytes for launch in gpu.started) <= most


def test_a_program_keeps_nothing_alive(experts):
    experts, given = replace(experts), inputs()
    watched = [weakref.ref(x) for x in (experts, *given, moe(experts, *given))]
    del experts, given
    assert [ref() for ref in watched] == [None] * 5
