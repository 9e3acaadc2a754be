"""New weights in place, with what is derived from them, under a captured graph."""

from dataclasses import replace
from functools import partial

import cases
import numpy as np
import pytest
from paths import LOOPS, every_format, every_loop, experts_of, layer_of, tokens_for
from support import VECTORS, assert_same_bits, capture, get, put

import cumoe
from cumoe import FP8_TENSOR
from cumoe.base.dtypes import BF16, FP32, UINT8
from cumoe.base.values import arrays, map_arrays
from cumoe.interop.core import dlpack


def assert_reloads(layer, source, run, device):
    """`run(layer)` becomes `run(source)`: in a graph on a GPU, and in a new call anywhere."""
    before, want = (get(run(each)) for each in (layer, source))
    assert before.tobytes() != want.tobytes()
    if device == "cuda":
        y, replay = capture(partial(run, layer))
    cumoe.reload(layer, source)
    for part in arrays(source):  # The layer must have kept none of them.
        part[...] = put(np.zeros(part.shape, part.dtype), device)
    if device == "cuda":
        replay()
        assert_same_bits(y, want)
    assert_same_bits(run(layer), want)


@every_format
def test_experts(row, device, rng):
    """A GPU reads a copy of `down`, whose rows are not aligned, and of most scales."""
    old, new = (experts_of(rng, row, inner=132) for _ in range(2))
    x, *routing = put((tokens_for(rng, row, old, 20), *cases.routing(rng, 20, 4, 2)), device)
    assert_reloads(*put((old, new), device), lambda each: cumoe.moe(x, each, *routing), device)


@every_loop
def test_a_layer_with_a_float32_router(row, device, rng):
    routers = (cumoe.Router(cases.matrix(rng, (4, 256), FP32, 1 / 16), 2) for _ in range(2))
    old, new = (replace(layer_of(rng, row), router=router) for router in routers)
    x = put(tokens_for(rng, row, old.experts, 20), device)
    assert_reloads(*put((old, new), device), lambda each: each(x), device)


def test_a_checkpoint_with_other_static_scales(device, rng):
    def with_scale(scale):
        layer = cumoe.load(VECTORS / "checkpoints/mixtral_fp8_static", 1, act_format=FP8_TENSOR)
        scales = {name: np.full(1, scale, FP32) for name in ("input_scale", "hidden_scale")}
        return put(replace(layer, experts=replace(layer.experts, **scales)), device)

    old, new = with_scale(0.04), with_scale(0.005)
    x = put(cases.tokens(rng, 20, old.router.weight.shape[1]), device)
    assert_reloads(old, new, lambda each: each(x), device)


def test_a_source_made_of_the_layers_own_arrays(device, rng):
    before = experts_of(rng, LOOPS["promoted"])
    layer = put(map_arrays(np.copy, before), device)
    cumoe.reload(layer, replace(layer, gate=layer.up, up=layer.gate))
    swapped = replace(before, gate=before.up, up=before.gate)
    for got, want in zip(arrays(layer), arrays(swapped), strict=True):
        assert_same_bits(got, want)


def test_an_invariant_layer_takes_the_weights_of_one_that_is_not(rng):
    layer, source = (layer_of(rng, LOOPS["shared"], batch_invariant=on) for on in (True, False))
    x = cases.tokens(rng, 3, 256)
    cumoe.reload(layer, source)
    assert layer.batch_invariant
    assert_same_bits(layer(x), replace(source, batch_invariant=True)(x))


def test_a_broadcast_array_cannot_take_other_values(device):
    row, weight = put((np.zeros(16, BF16), np.eye(4, 16).astype(BF16)), device)
    layer = cumoe.Router(dlpack.namespace(row).broadcast_to(row, (4, 16)), 2)
    with pytest.raises(ValueError, match=r"layer\.weight is read-only or broadcast"):
        cumoe.reload(layer, cumoe.Router(weight, 2))


def test_torch_tensors(torch, to_torch, rng):
    old, new = to_torch(tuple(layer_of(rng, LOOPS["promoted"]) for _ in range(2)))
    x = to_torch(cases.tokens(rng, 20, 256))
    assert not torch.equal(old(x), new(x))
    cumoe.reload(old, new)
    assert torch.equal(old(x), new(x))


def with_experts(layer, **changes):
    return replace(layer, experts=replace(layer.experts, **changes))


DIFFERENCES = {
    r"layer.experts.hidden_scale is None, but source.experts.hidden_scale is 0.5": (
        lambda layer: with_experts(layer, hidden_scale=0.5)
    ),
    r"layer.experts.down is QArray.*, but source.experts.down is bfloat16 \[4, 256, 128\]": (
        lambda layer: with_experts(layer, down=cumoe.dequantize(layer.experts.down, BF16))
    ),
    r"layer.experts.activation.limit is inf, but": (
        lambda layer: with_experts(layer, activation=cumoe.Activation(limit=7))
    ),
    r"layer.router.k is 2, but source.router.k is 3": (
        lambda layer: replace(layer, router=replace(layer.router, k=3))
    ),
    r"layer.shared_gate is bfloat16 \[1, 256\], but source.shared_gate is None": (
        lambda layer: replace(layer, shared_gate=None)
    ),
    r"layer is MoE.*, but source is Experts": lambda layer: layer.experts,
}


@pytest.mark.parametrize("message", DIFFERENCES)
def test_a_source_that_differs_otherwise_changes_nothing(message, rng):
    layer, source = (layer_of(rng, LOOPS["promoted"]) for _ in range(2))
    before = map_arrays(np.copy, layer)
    with pytest.raises(ValueError, match=f"(?s)reload: {message}"):
        cumoe.reload(layer, DIFFERENCES[message](source))
    for got, want in zip(arrays(layer), arrays(before), strict=True):
        assert_same_bits(got, want)


def test_one_scale_for_gate_and_up_cannot_take_two(rng):
    def halves():
        both, down = (cases.matrix(rng, (2, n, 32), FP8_TENSOR) for n in (64, 32))
        return cumoe.Experts(both[:, :32], both[:, 32:], down)

    experts, source = halves(), halves()
    with pytest.raises(ValueError, match=r"layer\.gate\.scale and layer\.up\.scale are the same"):
        cumoe.reload(experts, map_arrays(np.copy, source))
    cumoe.reload(experts, source)
    assert_same_bits(cumoe.dequantize(experts.up), cumoe.dequantize(source.up))


def test_wrong_arguments():
    frozen = cumoe.Router(np.frombuffer(bytes(256), FP32).reshape(4, 16), 2)
    with pytest.raises(ValueError, match=r"reload: layer\.weight is read-only"):
        cumoe.reload(frozen, frozen)
    with pytest.raises(TypeError, match="reload: layer is a ndarray"):
        cumoe.reload(np.zeros(1, UINT8), frozen)
    with pytest.raises(TypeError, match="reload: source is a str"):
        cumoe.reload(frozen, "a/folder")
