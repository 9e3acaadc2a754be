"""`cutlass_fused_moe` in each mode, against float64 on the same quantized operands."""

from dataclasses import replace

import cases
import formulas
import numpy as np
import pytest
from exchange import as_experts, assert_layer, blank, fetch, swizzle
from routed import FLAGS, INNER, E, H, T, expected, layer, stacks
from support import assert_same_bits

import cumoe
from cumoe import Activation
from cumoe.base.dtypes import BF16, E4M3, FP16, FP32, UINT8
from cumoe.interop import flashinfer
from cumoe.interop.flashinfer import ActivationType, cutlass_fused_moe

SWIGLU_PARAMETERS = dict(
    zip(
        ("alpha", "beta", "limit"),
        np.linspace([0.5, -1, 0.5], [3, 1, 2], E, dtype=FP32).T,
        strict=True,
    )
)


def run(to, case, x=None, **options):
    given = to((case.x if x is None else x, case.ids, case.weights, *case.tensors))
    options = {name: to(value) for name, value in options.items()}
    [y] = cutlass_fused_moe(*given, BF16, list(to(case.scales)), **options)
    assert type(y) is type(given[0])
    return y


def biases(rng):
    """Both biases, as keywords of `cutlass_fused_moe` and of `Experts`."""
    first, second = (cases.matrix(rng, (E, width), BF16, 0.5) for width in (2 * INNER, H))
    ours = {"up_bias": first[:, :INNER], "gate_bias": first[:, INNER:], "down_bias": second}
    return {"fc1_expert_biases": first, "fc2_expert_biases": second}, ours


@pytest.mark.parametrize("mode", ["bf16", "fp8", "fp4", "mxfp4", "block"])
def test_every_mode_on_the_second_of_two_ranks(mode, to, device, rng):
    case = layer(rng, mode)
    case.ids, case.weights = cases.routing(rng, T, 2 * E, 2)
    assert (case.ids < E).all(1).any()
    got = run(to, case, ep_size=2, ep_rank=1, enable_alltoall=True, **FLAGS.get(mode, {}))
    assert_layer(got, expected(case, offset=E), device, case.element)


@pytest.mark.parametrize("mode", ["bf16", "mxfp4"])
def test_biases_and_clamps_as_in_gpt_oss(mode, to, device, rng):
    case, (theirs, ours) = layer(rng, mode), biases(rng)
    theirs |= {f"swiglu_{name}": value for name, value in SWIGLU_PARAMETERS.items()}
    ours["activation"] = Activation("swiglu", **SWIGLU_PARAMETERS)
    theirs |= FLAGS.get(mode, {}) | {"tp_size": 2}
    assert_layer(run(to, case, **theirs), expected(case, **ours), device)
    ours["down_bias"] = None
    assert_layer(run(to, case, tp_rank=1, **theirs), expected(case, **ours), device)


@pytest.mark.parametrize(
    ("kind", "activation", "gated"),
    [
        (ActivationType.SwigluBias, cumoe.SWIGLU, True),
        (ActivationType.Geglu, cumoe.GEGLU, True),
        (ActivationType.SwigluStep, Activation("swiglu_step", limit=7), True),
        (ActivationType.Relu2, cumoe.RELU2, False),
        (ActivationType.Identity, cumoe.IDENTITY, False),
        (ActivationType.Gelu, cumoe.GEGLU, False),
        (ActivationType.Silu, cumoe.SWIGLU, False),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_activations(kind, activation, gated, to, device, rng):
    case = layer(rng, "bf16")
    case.x, case.tensors = (8 * case.x.astype(FP32)).astype(BF16), stacks(rng, BF16, gated)
    case.experts = as_experts(*case.tensors, True) if gated else cumoe.Experts(None, *case.tensors)
    got = run(to, case, activation_type=int(kind))
    assert_layer(got, expected(case, activation=activation), device)


def test_an_output_to_fill_and_no_router_weights(to, device, rng):
    case = layer(rng, "bf16")
    x, ids, *tensors, out = to((case.x, case.ids, *case.tensors, blank((T, H), BF16)))
    assert cutlass_fused_moe(x, ids, None, *tensors, BF16, None, output=out)[0] is out
    case.weights[...] = 1
    assert_layer(out, expected(case), device)
    [empty] = cutlass_fused_moe(x[:0], ids[:0], None, *tensors, FP16, [])
    assert (empty.shape, fetch(empty).dtype) == ((0, H), FP16)


@pytest.mark.parametrize(
    "hidden_scale", [9.3, [9.3] * E, [9.3, 0.2, 4000]], ids=["one", "equal", "by expert"]
)
def test_fp8_tokens(hidden_scale, to, device, rng):
    case, (theirs, ours) = layer(rng, "fp8", hidden_scale=hidden_scale), biases(rng)
    q = cumoe.quantize(case.x, cumoe.FP8_TENSOR, scale=case.scales[3])
    want = expected(case, q, **ours)
    assert_layer(run(to, case, q.data.view(E4M3), **theirs), want, device, "e4m3")
    assert_layer(run(to, case, **theirs), want, device, "e4m3")


@pytest.mark.parametrize("by_expert", [False, True], ids=["shared", "by expert"])
@pytest.mark.parametrize("layout", ["unquantized", "swizzled", "linear"])
def test_nvfp4_tokens(layout, by_expert, to, device, rng):
    static = ([7.1, 7.1 / 8, 7.1 * 4], [0.4, 9.3, 50]) if by_expert else ([7.1] * E, [9.3] * E)
    case = layer(rng, "fp4", *static)
    if layout == "unquantized":
        assert_layer(run(to, case), expected(case), device, "e2m1")
        return
    outer = case.static["input_scale"]
    q = cumoe.quantize(case.x, cumoe.NVFP4, outer_scale=float(outer[0]))
    sf = swizzle(q.scale).ravel() if layout == "swizzled" else q.scale.view(E4M3)
    got = run(to, case, q.data, input_sf=sf, swizzled_input_sf=layout == "swizzled")
    ids, want = case.ids, 0
    for e in range(E):  # Each expert's product scale says what the same codes mean to it.
        case.ids = np.where(ids == e, e, -1)
        want += expected(case, replace(q, outer_scale=float(outer[e])))
    assert_layer(got, want, device, "e2m1")


@pytest.mark.parametrize("mode", ["fp8", "fp4"])
def test_an_expert_that_was_never_calibrated_spoils_no_other(mode, to, device, rng):
    inputs = 7.1 if mode == "fp8" else [7.1, 3e38, 7.1]
    case = layer(rng, mode, inputs, [9.3, 3e38, 9.3])
    case.ids[case.ids == 1] = -1
    assert_layer(run(to, case), expected(case), device, case.element)


def test_the_interleaves_copy_the_checkpoints_layout(to, rng):
    for function in (
        flashinfer.interleave_moe_weights_for_sm90_mixed_gemm,
        flashinfer.interleave_moe_scales_for_sm90_mixed_gemm,
    ):
        x = rng.integers(0, 256, (2, 64, 8), UINT8)
        given = to(x)
        got = function(given[:, ::2])
        given[...] = 0
        assert type(got) is type(given)
        assert_same_bits(fetch(got), x[:, ::2])


@pytest.mark.parametrize("tokens", [1, 40])
def test_run_on_a_small_layer(tokens, to, device, rng):
    row = cases.Row(cumoe.FP8_BLOCK, cumoe.FP8_GROUP, negative=True)
    w13 = cases.weights(rng, (8, 2 * INNER, H), row, H**-0.5)
    w2 = cases.weights(rng, (8, H, INNER), row, INNER**-0.5)
    x = cases.weights(rng, (tokens, H), replace(row, weights=cumoe.FP8_GROUP))
    logits, bias = cases.matrix(rng, (tokens, 32), FP32), cases.matrix(rng, (32,), BF16, 0.1)
    logits[0, 16:19] = 4
    parts = [part for q in (w13, w2) for part in (q.data.view(E4M3), q.scale)]
    given = to((logits, bias, x.data.view(E4M3), x.scale.T.copy(), *parts))
    got = flashinfer.run(*given, 16, 2.5)

    ids, weights, clear = formulas.route(logits, 8, "sigmoid", bias, 8, 4, scale=2.5)
    experts = as_experts(w13, w2, up_first=True, act_format=cumoe.FP8_GROUP)
    assert clear.all() and type(got) is type(given[0]) and fetch(got).dtype == BF16
    assert_layer(got, formulas.moe(x, experts, ids - 16, weights), device, "e4m3")
