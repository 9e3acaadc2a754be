"""What a server does before its first request: compile the kernels, and size the scratch."""

from functools import partial

import cases
import numpy as np
import pytest
from paths import LOOPS, assert_layer, check, every_loop, layer_of, problem, result_type, tokens_for
from support import dirty, put

import cumoe
from cumoe import FP8_BLOCK, FP8_GROUP, FP8_ROW, FP8_TENSOR, NVFP4
from cumoe.base.dtypes import BF16, FP32, INT64, UINT8
from cumoe.verbs.ahead import Compiler

MOST = 9000
BATCHES = [*range(1, 140), *(n + step for n in range(192, MOST, 64) for step in (0, 1)), MOST]

LAYERS = {
    "bf16": (BF16, None, 384, 8),
    "fp8 by group": (FP8_BLOCK, FP8_GROUP, 64, 10),
    "fp8 by row": (FP8_ROW, FP8_ROW, 8, 1),
    "fp8 by tensor": (FP8_TENSOR, FP8_TENSOR, 8, 2),
    "nvfp4 activations": (BF16, NVFP4, 8, 2),
}
"""The weights, the activations, the router's outputs and k."""


def kernels_of(call):
    with cumoe.trace() as lines:
        call()
    return set(lines)


def compiled_ahead(gpu, monkeypatch, layer, token=(2048,), **rows):
    """What a `Compiler` loads. It must load each kernel once, and neither allocate nor launch."""
    from cumoe.runtime import launch

    loaded, before = [], (gpu.next_address, len(gpu.started))
    monkeypatch.setattr(launch, "loaded", lambda kernel, device: loaded.append(str(kernel)))
    with Compiler() as compiler:
        for _ in range(2):
            compiler.add(layer, 0, x=(token, BF16), **rows)
        assert len(list(compiler)) == 1 + len(set(loaded))
    assert (gpu.next_address, len(gpu.started)) == before
    return set(loaded)


def blank(*shape, storage=BF16):
    """Weights of any size for the imaginary GPU, which takes only shapes and types."""
    if not isinstance(storage, cumoe.Format):
        return np.broadcast_to(np.zeros((), storage), shape)
    scales = cumoe.formats.scale_shape(storage, shape)
    return cumoe.QArray(blank(*shape, storage=UINT8), blank(*scales, storage=FP32), storage)


def blank_experts(storage, act_format, count, inner, hidden):
    up, down = (blank(count, *s, storage=storage) for s in ((inner, hidden), (hidden, inner)))
    return cumoe.Experts(up, up, down, act_format=act_format)


@pytest.mark.parametrize(
    ("name", "invariant"),
    [*((name, False) for name in LAYERS), ("bf16", True), ("fp8 by group", True)],
)
def test_warm_up_finds_the_kernels_of_every_batch(name, invariant, imaginary_gpu, monkeypatch):
    storage, act_format, count, k = LAYERS[name]
    layer = cumoe.MoE(
        cumoe.Router(blank(count, 2048), k),
        blank_experts(storage, act_format, count, 768, 2048),
        shared=blank_experts(storage, act_format, 1, 1024, 2048),
        shared_gate=blank(1, 2048),
        batch_invariant=invariant,
    )
    (layer, x), batches = imaginary_gpu.put((layer, blank(MOST, 2048))), []
    warmed = cumoe.warm_up(lambda x: (batches.append(len(x)), layer(x)), x)
    assert set(warmed) == set().union(*(kernels_of(partial(layer, x[:n])) for n in BATCHES))
    assert batches[0] == MOST
    assert len(batches) < 150
    assert compiled_ahead(imaginary_gpu, monkeypatch, layer) >= set(warmed)


@pytest.mark.parametrize("shape", [(512, 2048), (8192, 2048), (8, 1024, 2048)], ids=str)
def test_every_kernel_of_a_linear_layer_is_compiled_ahead(shape, imaginary_gpu, monkeypatch):
    linear = cumoe.Projection(blank(*shape, storage=FP8_BLOCK), act_format=FP8_GROUP)
    linear, x = imaginary_gpu.put((linear, blank(MOST, *shape[:-2], 2048)))
    needed = set().union(*(kernels_of(partial(linear, x[:n])) for n in BATCHES))
    assert compiled_ahead(imaginary_gpu, monkeypatch, linear, x.shape[1:]) >= needed


def test_so_is_every_kernel_of_experts_that_are_given_their_routing(imaginary_gpu, monkeypatch):
    arrays = blank(MOST, 2048), blank(MOST, 6, storage=INT64), blank(MOST, 6)
    experts, x, ids, weights = imaginary_gpu.put(
        (blank_experts(BF16, None, 64, 512, 2048), *arrays)
    )
    calls = (partial(cumoe.moe, x[:n], experts, ids[:n], weights[:n]) for n in (1, 7, 100, MOST))
    routing = {"ids": ((6,), INT64), "weights": ((6,), BF16)}
    needed = set().union(*map(kernels_of, calls))
    assert compiled_ahead(imaginary_gpu, monkeypatch, experts, **routing) >= needed


@pytest.mark.gpu
@every_loop
def test_a_new_number_of_tokens_compiles_nothing(row, monkeypatch, rng):
    import cupy

    layer = layer_of(rng, row).to("cuda")
    x = put(tokens_for(rng, row, layer.experts, 300), "cuda")
    warmed = set(cumoe.warm_up(layer, x))
    monkeypatch.setattr(cupy, "RawModule", lambda **_: pytest.fail("a kernel was loaded"))
    assert set().union(*(kernels_of(partial(layer, x[:n])) for n in range(1, 301))) == warmed


def test_warm_up_gives_every_input_the_same_rows(device, rng):
    x, experts, ids, weights = put(problem(rng, LOOPS["promoted"], 20), device)
    q, seen = cumoe.quantize(x, FP8_GROUP), []

    def call(q, ids, weights):
        seen.append(len(cumoe.moe(q, experts, ids, weights, batch_invariant=True)))

    assert bool(cumoe.warm_up(call, q, ids, weights)) == (device == "cuda")
    assert seen[:2] == [20, 1]


WRONG = {
    "function is a Experts": (TypeError, lambda x, experts: (experts, x)),
    r"inputs\[1\] is a Experts": (TypeError, lambda x, experts: (cumoe.moe, x, experts)),
    r"inputs are \[\]": (ValueError, lambda x, experts: (print,)),
    r"inputs are \[\[0, 256\]\]": (ValueError, lambda x, experts: (print, x[:0])),
    r"inputs are \[\[3, 256\], \[2, 256\]\]": (ValueError, lambda x, experts: (print, x, x[1:])),
}


@pytest.mark.parametrize("phrase", WRONG)
def test_wrong_arguments(phrase, rng):
    kind, arguments = WRONG[phrase]
    with pytest.raises(kind, match=f"warm_up: {phrase}"):
        cumoe.warm_up(*arguments(cases.tokens(rng, 3, 256), cases.experts(rng)))


@pytest.mark.parametrize(("storage", "act_format"), [v[:2] for v in LAYERS.values()], ids=LAYERS)
@pytest.mark.parametrize(
    ("count", "k", "inner"), [(8, 2, 14336), (4096, 1, 128), (128, 128, 16384)], ids=str
)
def test_more_tokens_never_need_less_workspace(count, k, inner, storage, act_format, imaginary_gpu):
    experts = imaginary_gpu.put(blank_experts(storage, act_format, count, inner, 1024))
    last = {0, 2, 4, 32, 65536, *(rows * count // k for rows in (16, 24, 32))}  # of a tile's range
    sizes = [cumoe.workspace_size(experts, n, k) for n in sorted(last | {n + 1 for n in last})]
    assert sizes == sorted(sizes)


@every_loop
def test_one_workspace_serves_every_smaller_batch_in_turn(row, device, rng):
    x, experts, ids, weights = problem(rng, row, 300)
    want = check(device, x, experts, ids, weights)
    x, experts, ids, weights = put((x, experts, ids, weights), device)
    options = {
        "workspace": dirty(cumoe.workspace_size(experts, 300, 2), UINT8, device),
        "dtype": result_type(device, x),
    }
    for n in (300, 1, 20, 4, 299, 2):
        got = cumoe.moe(x[:n], experts, ids[:n], weights[:n], **options)
        assert_layer(got, want[:n], row.act_format)
