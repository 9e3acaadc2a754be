"""`fused_marlin_moe` and SGLang's runners, against float64 on the same quantized operands."""

from types import SimpleNamespace

import cases
import formulas
import numpy as np
import pytest
from exchange import as_experts, assert_layer, blank, fetch, marlin, swizzle
from routed import INNER, E, H, T, expected, layer
from support import assert_same_bits

import cumoe
from cumoe.base.dtypes import BF16, E4M3, FP32, INT32, UINT8
from cumoe.interop import flashinfer, sglang


def config(**settings):
    usual = {"activation": "silu", "inplace": False, "routed_scaling_factor": 2.5}
    return SimpleNamespace(**usual | settings)


def dispatched(to, x, ids, weights, **more):
    ids, weights, logits = to((ids, weights, np.zeros((len(x), 2), FP32)))
    routing = SimpleNamespace(topk_weights=weights, topk_ids=ids, router_logits=logits)
    return SimpleNamespace(hidden_states=to(x), topk_output=routing, **more)


def marlin_layer(rng, shards=1, **options):
    """Two experts' tensors, tokens with skipped slots, and the result with no routed factor."""
    first, w13 = marlin(rng, 2 * INNER, H, dtype=BF16, **options)
    second, w2 = marlin(rng, H, INNER, shards=shards, dtype=BF16, **options)
    w2 = w2.astype(BF16) if shards > 1 else w2  # as upstream rounds them
    x, (ids, weights) = cases.tokens(rng, T, H), cases.routing(rng, T, 2, 2)
    ids[::3, 0], ids[6], weights[6] = -1, -1, np.nan
    return first, second, (x, ids, weights), formulas.moe(x, as_experts(w13, w2), ids, weights)


def test_fused_marlin_moe_by_default_has_8_bits_and_leaves_its_input(to, device, rng):
    first, second, (x, ids, weights), want = marlin_layer(rng, bits=8)
    given = to((x, first[0], second[0], first[1], second[1], weights, weights, ids))
    assert_layer(sglang.fused_marlin_moe(*given), want, device)
    assert_same_bits(fetch(given[0]), x)
    unread = to(np.array([-1, 1, 0, -1], INT32))
    assert_layer(sglang.fused_marlin_moe(*given, 4, unread), want, device)


@pytest.mark.parametrize(
    "options",
    [{}, {"zeros": True}, {"act_order": True}, {"act_order": True, "shards": 3}],
    ids=["gptq", "awq", "act-order", "k-shard"],
)
def test_the_marlin_runner_in_place(options, to, device, rng):
    first, second, tokens, want = marlin_layer(rng, **options)
    none = np.empty((2, 0), INT32)
    first, second = (to(tuple(none if x is None else x for x in w)) for w in (first, second))
    qweights, scales, zeros, g_idx, perms = zip(first, second, strict=True)
    is_k_full = "shards" not in options
    info = sglang.MarlinMoeQuantInfo(*qweights, *scales, *perms, 4, *g_idx, is_k_full, *zeros)
    given = dispatched(to, *tokens)
    result = sglang.fused_experts_none_to_marlin(given, info, config(inplace=True))
    assert result.hidden_states is given.hidden_states
    assert_layer(result.hidden_states, 2.5 * want, device)


def test_the_marlin_records():
    assert vars(sglang.MarlinRunnerInput(1, 2, 3, 4)) == dict(
        hidden_states=1, topk_weights=2, topk_ids=3, router_logits=4
    )
    assert vars(sglang.MarlinRunnerOutput(1)) == {"hidden_states": 1}


def cutlass_info(to, case, mode, **options):
    tensors, scales = case.tensors, case.scales
    if mode == "fp4":  # SGLang keeps these in their own types.
        tensors = tuple(w.view(UINT8) for w in tensors)
        scales = tuple(x.view(E4M3) if x.dtype == INT32 else x for x in scales)
    return sglang.FlashInferCutlassMoeQuantInfo(
        mode, *to(tensors), list(to(scales)) or None, **options
    )


@pytest.mark.parametrize(
    ("mode", "applies", "factor"),
    [("bf16", True, 2.5), ("bf16", False, 1), ("fp8", True, 2.5), ("fp4", True, 1)],
)
def test_the_cutlass_runners_apply_the_factor_as_upstream(mode, applies, factor, to, device, rng):
    case = layer(rng, mode)
    case.ids += E
    options = {"moe_ep_size": 2, "moe_ep_rank": 1, "apply_routed_scaling_factor": applies}
    info, out = cutlass_info(to, case, mode, **options), to(blank((T, H), BF16))
    given = dispatched(to, case.x, case.ids, case.weights, hidden_states_scale=None, moe_output=out)
    got = sglang.fused_experts_none_to_flashinfer_cutlass(given, info, config()).hidden_states
    assert_layer(got, factor * expected(case, offset=E), device, case.element)
    result = sglang.fused_experts_flashinfer_to_flashinfer_cutlass(given, info, config())
    assert result.hidden_states is out
    assert_same_bits(fetch(out), fetch(got))


def test_packed_input_without_a_gate_gives_whole_rows(to, device, rng):
    case = layer(rng, "fp4")
    up = case.experts.up
    case.experts = cumoe.Experts(None, up, case.experts.down, act_format=cumoe.NVFP4)
    case.tensors = up.data, case.tensors[1]
    case.scales = case.scales[0], swizzle(up.scale), *case.scales[2:]
    q = cumoe.quantize(case.x, cumoe.NVFP4, outer_scale=float(case.static["input_scale"]))
    given = dispatched(to, q.data, case.ids, case.weights, hidden_states_scale=to(swizzle(q.scale)))
    (got,) = sglang.fused_experts_none_to_flashinfer_cutlass(
        given, cutlass_info(to, case, "fp4"), config(activation="relu2", is_gated=False)
    )
    assert_layer(got, expected(case, q, activation=cumoe.RELU2), device, "e2m1")


@pytest.mark.parametrize("hidden", [H, H - 64], ids=["whole", "padded"])
def test_the_mxfp4_runner(hidden, to, device, rng):
    case, bias = layer(rng, "mxfp4"), cases.matrix(rng, (E, H), BF16)
    case.x[:, hidden:] = 0
    swiglu = (np.full(E, value, FP32) for value in (1.702, 1, 0.75))
    info = sglang.FlashInferCutlassMxfp4MoeQuantInfo(
        *map(flashinfer.interleave_moe_weights_for_sm90_mixed_gemm, to(case.tensors)),
        *(
            flashinfer.interleave_moe_scales_for_sm90_mixed_gemm(to(x.view(UINT8)))
            for x in case.scales
        ),
        *to((None, bias, *swiglu)),
        padded_hidden=H,
    )
    given = dispatched(to, case.x[:, :hidden], case.ids, case.weights)
    routing = given.topk_output
    given.topk_output = SimpleNamespace(to_standard=lambda: routing)
    settings = config(gemm1_alpha=1.702, gemm1_clamp_limit=0.75)
    got = sglang.fused_experts_none_to_flashinfer_mxfp4(given, info, settings).hidden_states
    want = expected(case, down_bias=bias, activation=cases.ACTIVATIONS["clamped"])
    assert_layer(got, want[:, :hidden], device)
