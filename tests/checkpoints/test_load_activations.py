"""A checkpoint's scales for activations: kept if all experts have the same, else never worse."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import writers as w
from refusals import assert_refused
from support import assert_same_bits, get, put, relative_error
from synthetic import EXPERTS, LAYER, Model
from test_load_schemes import UP, quantized

import cumoe
from cumoe import FP8_ROW, FP8_TENSOR, INT8_ROW, NVFP4, Format
from cumoe.parallel import Share

INT8_STATIC = w.compressed(
    "int-quantized",
    w.arguments("int", 8, "channel"),
    w.arguments("int", 8, "tensor", dynamic=False),
    partial(w.by_row, dtype=np.int8, static=True),
)
FP4_GROUPS = Format("e2m1", (1, 16))

# Each writer, the format that it asks for, and the one that has scales for each token.
STATIC = {
    "int8": (INT8_STATIC, Format("int8", (None, None)), INT8_ROW),
    "fp8": (w.FP8_STATIC, FP8_TENSOR, FP8_ROW),
    "w4afp8": (w.W4AFP8, FP8_TENSOR, FP8_ROW),
    "modelopt nvfp4": (w.MODELOPT_NVFP4, NVFP4, FP4_GROUPS),
    "ct nvfp4": (w.COMPRESSED_NVFP4, NVFP4, FP4_GROUPS),
}
every_scheme = pytest.mark.parametrize("name", STATIC)


def set_scale(model, expert, projection, scale):
    """Under whichever name the writer gave it."""
    names = projection, {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[projection]
    starts = tuple(f"{model.prefix}experts.{expert}.{name}.input_" for name in names)
    (key,) = (key for key in model.tensors if key.startswith(starts))
    with np.errstate(divide="ignore"):
        model.tensors[key][...] = 1 / np.float32(scale) if "global" in key else scale


def activations_of(experts):
    return experts.act_format, experts.input_scale, experts.hidden_scale


@every_scheme
def test_scales_that_all_experts_share_stay_static(name, tmp_path):
    writer, format, _ = STATIC[name]
    experts = cumoe.load(quantized(writer).save(tmp_path), LAYER).experts
    largest = format.code.largest * (448 if format == NVFP4 else 1)
    assert activations_of(experts) == (
        format,
        pytest.approx([5.5 / largest]),
        pytest.approx([33 / largest]),
    )


@every_scheme
@pytest.mark.parametrize(
    ("projection", "scale"), [("gate_proj", 1), ("up_proj", 1), ("down_proj", 1), ("down_proj", 0)]
)
def test_every_rank_sees_that_one_expert_differs(name, projection, scale, tmp_path):
    """An expert that was never calibrated has a scale of 1 or of 0."""
    writer, _, by_token = STATIC[name]
    model = Model("qwen3_moe", quantization=writer)
    set_scale(model, 7, projection, scale)
    model.save(tmp_path)
    for share in (None, Share(0, 8), Share(7, 8), Share(1, 4, tensor_parallel=2)):
        experts = cumoe.load(tmp_path, LAYER, share=share).experts
        assert activations_of(experts) == (by_token, None, None)


def test_no_expert_was_calibrated(tmp_path):
    model = Model("qwen3_moe", quantization=w.FP8_STATIC)
    for expert in range(EXPERTS):
        set_scale(model, expert, "down_proj", 0)
    assert activations_of(cumoe.load(model.save(tmp_path), LAYER).experts) == (FP8_ROW, None, None)


@every_scheme
def test_no_worse_than_each_experts_own_scales(name, device, tmp_path):
    """Each scale is calibrated on the very tokens that it meets, which is as good as it can be."""
    writer, format, _ = STATIC[name]
    model = quantized(writer)
    model.x = model.rng.normal(size=(128, model.hidden)).astype(w.BF16).astype(np.float32)
    largest = format.code.largest * (448 if format == NVFP4 else 1)
    exact = cumoe.load(model.save(tmp_path), LAYER, act_format=None)
    (ids, weights), theirs = exact.route(model.x), 0
    for e in range(EXPERTS):
        x = model.x[(ids == e).any(1)]
        hidden = cumoe.activate(x @ model.gate[e].T, x @ model.up[e].T, exact.experts.activation)
        first, second = (abs(seen).max() / largest for seen in (x, hidden))
        for projection, scale in ("gate_proj", first), ("up_proj", first), ("down_proj", second):
            set_scale(model, e, projection, scale)
        own = replace(exact.experts, act_format=format, input_scale=first, hidden_scale=second)
        theirs += cumoe.moe(model.x, own, np.where(ids == e, e, -1), weights)

    layer = replace(cumoe.load(model.save(tmp_path), LAYER, device=device), batch_invariant=True)
    x, want = put(model.x if device == "cpu" else model.x.astype(w.BF16), device), model.output()
    y = get(layer(x))
    assert relative_error(y, want) < 1.05 * relative_error(theirs, want)
    assert_same_bits(get(layer(x[5:6])), y[5:6])


def test_a_dynamic_scale_by_tensor_is_not_shared_between_experts(tmp_path):
    inputs = w.arguments("int", 8, "tensor", dynamic=True)
    weights = w.arguments("int", 8, "channel")
    writer = w.compressed("int-quantized", weights, inputs, partial(w.by_row, dtype=np.int8))
    experts = cumoe.load(quantized(writer).save(tmp_path), LAYER).experts
    assert activations_of(experts) == (INT8_ROW, None, None)


def test_a_zero_point_contradicts_symmetric_activations(tmp_path):
    model = quantized(w.Writer(INT8_STATIC.config, partial(INT8_STATIC.draw, input_zero=True)))
    assert_refused(model.save(tmp_path), ValueError, "input_zero_point", "says symmetric")
    model.tensors |= {name: 0 * x for name, x in model.tensors.items() if "input_zero" in name}
    assert cumoe.load(model.save(tmp_path), LAYER).experts.input_scale is not None


def test_a_given_act_format_is_dynamic_and_needs_no_static_scales(tmp_path):
    model = quantized(w.FP8_STATIC)
    del model.tensors[f"{UP}.input_scale"]
    assert_refused(model.save(tmp_path), ValueError, f"has no tensor {UP}.input_scale")
    experts = cumoe.load(tmp_path, LAYER, act_format=FP8_TENSOR).experts
    assert activations_of(experts) == (FP8_TENSOR, None, None)


def test_a_scale_calibrated_on_weighted_tokens_is_not_used(tmp_path):
    layer = cumoe.load(quantized(w.FP8_STATIC, "llama4_text").save(tmp_path), LAYER)
    assert activations_of(layer.experts) == (FP8_ROW, None, None)
    assert layer.shared.act_format == FP8_TENSOR
    assert layer.shared.input_scale is not None
