"""A shared expert overlaps the routed experts' kernels, in any pair of formats and any batch."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from cases import FORMAT_ROWS, Row
from paths import assert_layer, experts_of
from support import assert_same_bits, capture, get, put

import cumoe
from cumoe.base.dtypes import BF16, FP16, FP32

ROWS = FORMAT_ROWS | {"bf16": Row(BF16, BF16), "fp16": Row(FP16, FP16)}
ROWS["mxfp4_x_ue8m0group"] = Row(cumoe.MXFP4, cases.UE8M0_GROUP)

PAIRS = [
    ("fp8block_x_fp8group", "fp8block_x_fp8group"),
    ("int4g128_x_bf16", "bf16"),
    ("mxfp4_x_ue8m0group", "ue8m0block_x_ue8m0group"),
    ("bf16", "int4g128_x_bf16"),
    ("int8row_x_int8row", "fp8row_x_fp8row"),
    ("nvfp4_x_bf16", "fp8tensor_x_fp8tensor_static"),
    ("int4g32_zero_x_fp16", "fp16"),
    ("bf16", "int4g64_zero_order_x_bf16"),
]
"""The routed experts' formats and the shared one's. Only the first five can share launches."""

HIDDEN = 2048
"""Long enough for cluster split-K, and for the first GEMM to hand its tiles to the second."""


def layer_of(rng, routed, shared, count=4, k=2, inner=256):
    dtype = cases.activation_type(ROWS[routed].activations)
    layer = cumoe.MoE(
        cumoe.Router(cases.matrix(rng, (count, HIDDEN), dtype, HIDDEN**-0.5), k),
        experts_of(rng, ROWS[routed], count, 128, HIDDEN),
        shared=experts_of(rng, ROWS[shared], 1, inner, HIDDEN),
        shared_gate=cases.matrix(rng, (1, HIDDEN), dtype, HIDDEN**-0.5),
    )
    return layer, dtype


def check(layer, x, device):
    there, tokens = layer.to(device), put(x, device)
    want = formulas.layer(x, layer, *get(there.route(tokens)))
    assert_layer(get(there(tokens)), want, layer.experts.act_format or layer.shared.act_format)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 13, 50, 700])
@pytest.mark.parametrize(("routed", "shared"), PAIRS)
def test_any_formats_and_batch(routed, shared, tokens, rng):
    layer, dtype = layer_of(rng, routed, shared)
    check(layer, cases.matrix(rng, (tokens, HIDDEN), dtype), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("k", [10, 16, 18], ids=["two rounds", "two full rounds", "a plan"])
@pytest.mark.parametrize("pair", PAIRS[:2], ids=str)
def test_a_few_tokens_with_many_slots(pair, k, rng):
    layer, dtype = layer_of(rng, *pair, count=20, k=k)
    check(layer, cases.matrix(rng, (4, HIDDEN), dtype), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [80, 86])
@pytest.mark.parametrize("tokens", [3, 200])
def test_older_gpus(tokens, architecture, rng):
    layer, dtype = layer_of(rng, *PAIRS[1])
    with cumoe.limited_to(architecture):
        check(layer, cases.matrix(rng, (tokens, HIDDEN), dtype), "cuda")


@pytest.mark.parametrize("tokens", [2, 20])
def test_the_gate_may_weigh_the_input(tokens, device, rng):
    layer, dtype = layer_of(rng, "bf16", "bf16")
    layer = replace(layer, shared=replace(layer.shared, weight_on_input=True))
    check(layer, cases.matrix(rng, (tokens, HIDDEN), dtype), device)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 13, 50, 700])
@pytest.mark.parametrize("pair", PAIRS[:2], ids=str)
def test_no_kernel_reads_what_an_earlier_one_has_yet_to_write(pair, tokens, rng):
    """Each layer takes the last one's output, and its scratch, with nothing between them."""
    import cupy

    layer, dtype = layer_of(rng, *pair)
    layer, x = put((layer, cases.matrix(rng, (tokens, HIDDEN), dtype)), "cuda")
    layer = replace(layer, output_norm=cumoe.RMSNorm())  # or the values would fade

    def chain(wait):
        y = x
        for _ in range(12):
            y = layer(y)
            wait()
        return y

    want = get(chain(cupy.cuda.Device().synchronize))
    assert np.isfinite(want.astype(FP32)).all()
    got, replay = capture(lambda: chain(lambda: None))
    for _ in range(20):
        replay()
        assert_same_bits(got, want)


def launches(gpu, layer, tokens):
    layer, x = gpu.put((layer, np.zeros((tokens, HIDDEN), BF16)))
    with cumoe.trace() as lines:
        layer(x)
    return [line.split()[0] for line in lines]


def test_with_a_few_tokens_it_adds_no_launch(imaginary_gpu, rng):
    layer, _ = layer_of(rng, "fp8block_x_fp8group", "bf16")
    for tokens in (1, 4):
        assert launches(imaginary_gpu, layer, tokens) == [
            "gemv",
            "route",
            "gemv",
            "gemv",
            "combine",
        ]


@pytest.mark.parametrize("scale", ["float32", "e8m0"])
def test_with_more_it_shares_the_quantized_input(scale, imaginary_gpu, rng):
    layer, _ = layer_of(rng, *PAIRS[0])
    format = replace(cumoe.FP8_GROUP, scale=scale)
    experts, shared = (replace(each, act_format=format) for each in (layer.experts, layer.shared))
    found = launches(imaginary_gpu, replace(layer, experts=experts, shared=shared), 100)
    assert found == ["gemm", "route", "plan", *["gemm"] * 4, "combine"]
