"""A replay hands the driver the same bytes as a call made in full. This needs CuPy, but no GPU."""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import cases
import numpy as np
import pytest

pytest.importorskip("cupy")

import cupy

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, MXFP8, NVFP4
from cumoe.base.dtypes import BF16, FP16, FP32, INT32, INT64, UINT8
from cumoe.runtime import launch, recorder
from cumoe.verbs.replay import replayed_verb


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


def record(*arguments, **options):
    for _ in range(2):
        moe(*arguments, **options)


def new_workspace(experts, tokens=3):
    return cupy.empty(cumoe.workspace_size(experts, tokens, 2) + 1, UINT8)[1:]


LAYERS = {
    "bf16": (BF16, {}),
    "ungated, weighted": (BF16, {"gated": False, "weight_on_input": True}),
    "fp8 by group": (FP8_BLOCK, {}),
    "fp8 by row": (FP8_ROW, {"act_format": FP8_ROW}),
    "fp8 by tensor": (FP8_TENSOR, {"act_format": FP8_TENSOR}),
    "static": (FP8_TENSOR, {"act_format": FP8_TENSOR, "input_scale": 0.1, "hidden_scale": 0.2}),
    "dequantized mxfp8": (BF16, {"act_format": MXFP8}),
    "dequantized nvfp4": (BF16, {"act_format": NVFP4}),
}


@pytest.mark.parametrize(("storage", "options"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("tokens", [0, 1, 20, 3000])
@pytest.mark.parametrize("own_memory", [False, True], ids=["allocated", "given"])
def test_moe_on_new_arrays(own_memory, tokens, storage, options, gpu, rng):
    experts = gpu.put(cases.experts(rng, storage, **options))

    def new_call():
        arrays, memory = inputs(tokens), {}
        if own_memory:
            memory = {"out": inputs(tokens)[0], "workspace": new_workspace(experts, tokens)}
        return lambda: moe(experts, *arrays, **memory)

    assert [gpu.replays_exactly(new_call()) for _ in range(4)] == [False, False, True, True]


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_other_verbs_on_new_arrays(tokens, gpu, rng):
    fp8, router = cases.experts(rng, FP8_BLOCK), cumoe.Router(cases.matrix(rng, (6, 256)), 2)
    shared = {"shared": cases.experts(rng, count=1), "shared_gate": cases.matrix(rng, (1, 256))}
    layer, fp8 = gpu.put((cumoe.MoE(router, fp8, identity_experts=2, **shared), fp8))
    q, w = cases.matrix(rng, (tokens, 256), FP8_GROUP), cases.matrix(rng, (4, 64, 256), FP8_BLOCK)
    parts = q, w, cases.groups([tokens, 0, 0, 0])[0], cases.matrix(rng, (tokens, 8))

    def new_calls():
        (x, ids, weights), out = inputs(tokens), inputs(tokens)[0]
        q, w, groups, logits = gpu.put(parts)
        dense = cupy.empty((64, 256), BF16)
        return (
            lambda: moe(fp8, q, ids, weights),
            lambda: cumoe.matmul(x, dense, dtype=np.float32),
            lambda: cumoe.matmul(q, w, groups),
            lambda: cumoe.route(logits, 2, scale=2.5),
            lambda: cumoe.route(logits, 2, out=(ids, weights)),
            lambda: layer(x, out=out),
        )

    assert not any([gpu.replays_exactly(call) for call in (*new_calls(), *new_calls())])
    assert all([gpu.replays_exactly(call) for call in new_calls()])


def test_a_call_that_differs_in_any_way_is_not_taken_for_another(experts, gpu):
    x, ids, weights = inputs()
    other = gpu.put(experts)
    padded, wide_ids = cupy.empty((3, 512), BF16), cupy.empty((3, 2), INT64)
    shifted_ids = cupy.empty(7, INT32)[1:].reshape(3, 2)

    def limited():
        with cumoe.limited_to(80):
            return moe(experts, x, ids, weights, batch_invariant=True)

    calls = (
        lambda: moe(experts, x, ids, weights),
        lambda: moe(other, x, ids, weights),
        lambda: moe(experts, x[:2], ids[:2], weights[:2]),
        lambda: moe(experts, padded[:, :256], ids, weights),
        lambda: moe(experts, x, wide_ids, weights),
        lambda: moe(experts, x, shifted_ids, weights),
        lambda: moe(experts, x, ids, weights, expert_offset=1),
        lambda: moe(experts, x, ids, weights, dtype=FP16),
        lambda: moe(experts, x, ids, weights, batch_invariant=True),
        limited,
    )
    assert not any([gpu.replays_exactly(call) for call in calls for _ in range(2)])
    assert all([gpu.replays_exactly(call) for call in calls])


def test_a_replay_follows_the_stream(experts, gpu):
    arrays = inputs()
    record(experts, *arrays)
    gpu.stream.ptr = 7
    assert gpu.replays_exactly(lambda: moe(experts, *arrays))


def test_a_cupy_capture_is_not_replayed(experts, gpu):
    """Only a call in full takes its memory from a pool that stays with the graph."""
    record(experts, *inputs())
    gpu.stream = SimpleNamespace(ptr=7, is_capturing=lambda: True)
    arrays = inputs()
    assert not gpu.replays_exactly(lambda: moe(experts, *arrays))


def test_threads_share_no_recording(experts, gpu):
    record(experts, *inputs())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(moe, experts, *inputs()).result()
    assert gpu.replays == 0


def test_a_trace_sees_a_repeated_call(experts, gpu):
    record(experts, *inputs())
    kernels, gpu.started = [str(kernel) for kernel, *_ in gpu.started], []
    with cumoe.trace(dry_run=True) as lines:
        moe(experts, *inputs())
    assert (lines * 2, gpu.started) == (kernels, [])


def test_options_that_are_equal_but_wrong_still_raise(experts):
    record(experts, *inputs(), expert_offset=1)
    for wrong in (True, 1.0):
        with pytest.raises(TypeError, match="must be an integer"):
            moe(experts, *inputs(), expert_offset=wrong)


def test_overlap_still_raises(experts, gpu):
    def rows(x, start):
        return cupy.ndarray((3, 256), BF16, x.data + start)

    (x, *routing), workspace = inputs(), new_workspace(experts)
    x = rows(cupy.empty(8192, UINT8), 2048)
    record(experts, x, *routing, out=inputs()[0], workspace=workspace)
    for touching in (rows(x, -x.nbytes), rows(x, x.nbytes)):
        moe(experts, x, *routing, out=touching, workspace=workspace)
    assert gpu.replays == 2
    overlapping = {
        "out overlaps x": (x, rows(x, 256 - x.nbytes), rows(x, x.nbytes - 256)),
        "out overlaps experts": (rows(experts.down, 512),),
        "out overlaps workspace": (rows(workspace, 255),),
    }
    for message, outs in overlapping.items():
        for out in outs:
            with pytest.raises(ValueError, match=message):
                moe(experts, x, *routing, out=out, workspace=workspace)


def test_arrays_that_share_memory_are_not_recorded(experts, gpu):
    x, ids, weights = inputs()
    record(experts, experts.up[0, :3], ids, weights)
    record(experts, x, ids, ids.view(FP32))
    assert not gpu.replays_exactly(lambda: moe(experts, x, ids, weights))
    assert gpu.replays_exactly(lambda: moe(experts, experts.up[0, :3], ids, ids.view(FP32)))


UNREPEATABLE = {
    "an allocation of CuPy's": lambda x: (cupy.empty(1), recorder.empty(1, FP32))[1],
    "a result that was given": lambda x: x,
    "a part of an allocation": lambda x: recorder.empty(8, FP32)[:4],
    "an address of no array": lambda x: (launch.launch(None, 1, 32, ctypes.c_void_p(8)), ())[1],
}


@pytest.mark.parametrize("body", UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_a_call_that_launches_cannot_repeat_is_made_in_full(body, gpu):
    verb = replayed_verb(body)
    for _ in range(3):
        verb(cupy.empty(4))
    assert gpu.replays == 0


def test_a_recording_keeps_nothing_alive(experts):
    experts, arrays = replace(experts), inputs()
    results = [moe(experts, *arrays) for _ in range(3)]
    watched = [weakref.ref(x) for x in (experts, *arrays, *results)]
    del experts, arrays, results
    assert [ref() for ref in watched] == [None] * 7
