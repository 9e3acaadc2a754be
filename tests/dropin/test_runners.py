"""`fused_marlin_moe` and SGLang's runners, against float64 on the same quantized operands."""

from collections import namedtuple
from dataclasses import make_dataclass, replace
from types import SimpleNamespace

import cases
import formulas
import numpy as np
import pytest
import test_layouts as packers
from exchange import as_experts, assert_layer, blank, fetch, marlin, swizzle
from routed import INNER, E, H, T, expected, layer
from support import assert_same_bits

import cumoe
from cumoe.base.dtypes import BF16, E4M3, E8M0, FP16, FP32, INT32, UINT8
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
    assert sglang.fused_marlin_moe(*given, inplace=True) is given[0]
    assert_layer(given[0], want, device)


@pytest.mark.parametrize(
    "options",
    [{}, {"zeros": True}, {"act_order": True}, {"act_order": True, "shards": 3}],
    ids=["gptq", "awq", "act-order", "k-shard"],
)
def test_the_marlin_runner_leaves_its_input(options, to, device, rng):
    first, second, tokens, want = marlin_layer(rng, **options)
    none = np.empty((2, 0), INT32)
    first, second = (to(tuple(none if x is None else x for x in w)) for w in (first, second))
    qweights, scales, zeros, g_idx, perms = zip(first, second, strict=True)
    is_k_full = "shards" not in options
    info = sglang.MarlinMoeQuantInfo(*qweights, *scales, *perms, 4, *g_idx, is_k_full, *zeros)
    given = dispatched(to, *tokens)
    result = sglang.fused_experts_none_to_marlin(given, info, config(inplace=True))
    assert_same_bits(fetch(given.hidden_states), tokens[0])
    assert_layer(result.hidden_states, 2.5 * want, device)


def marlin_bias(rng, width):
    """A bias for two experts, and the same in the order of Marlin's scales of one group."""
    bias = cases.matrix(rng, (2, width), BF16)
    return bias, packers.marlin_scales(bias[..., None])[:, 0]


def float_codes(rng, kind, rows, columns):
    """Two matrices as Marlin's codes, scales and global scales, and as values."""
    if kind == "float8_e4m3fn":
        w = cases.matrix(rng, (2, rows, columns), cumoe.Format("e4m3", (1, 64)), columns**-0.5)
        w = cumoe.QArray(w.data, w.scale.astype(BF16), w.format)
        scales = packers.marlin_scales((w.scale.astype(FP32) * 2.0**120).astype(BF16))
        return (packers.marlin_words(w.data, 8), scales, None), formulas.values(w)
    codes, outer = rng.integers(0, 16, (2, rows, columns)), np.array([3, 5]) * 2.0**-7
    scale = rng.integers(40, 62, (2, rows, columns // 16)).astype(UINT8)
    stored = ((scale.view(E4M3).astype(FP16) * 128).view(np.uint16) >> 7).astype(UINT8)
    parts = packers.marlin_words(codes, 4), packers.marlin_scales(stored, True).view(E4M3)
    w = formulas.CODES["e2m1"][codes] * formulas.CODES["e4m3"][scale].repeat(16, -1)
    return (*parts, (outer * 2.0**119).astype(BF16)), w * outer[:, None, None]


def type_id(exponent, mantissa, bias=0, nan=1):
    """sgl-kernel's `ScalarType.id`. Its floats here are signed and finite."""
    is_float = exponent > 0
    return exponent | mantissa << 8 | is_float << 16 | bias << 17 | is_float << 49 | nan << 50


@pytest.mark.parametrize(
    ("kind", "bits", "id"),
    [
        ("uint4", 4, type_id(0, 4)),
        ("uint4b8", 4, type_id(0, 4, 8)),
        ("uint8", 8, type_id(0, 8)),
        ("uint8b128", 8, type_id(0, 8, 128)),
        ("float8_e4m3fn", 8, type_id(4, 3, nan=2)),
        ("float4_e2m1f", 4, type_id(2, 1, nan=0)),
        ("float4_e2m1f", 4, None),
    ],
)
def test_the_marlin_runner_with_biases_in_every_type(kind, bits, id, to, device, rng):
    fields, matrices, biases = {"weight_bits": bits, "quant_type_id": id}, [], []
    for name, shape in (("w13", (2 * INNER, H)), ("w2", (H, INNER))):
        if kind.startswith("float"):
            parts, w = float_codes(rng, kind, *shape)
        else:
            parts, w = marlin(rng, *shape, bits, zeros="b" not in kind, dtype=BF16)
        bias, stored = marlin_bias(rng, shape[0])
        names = "qweight", "scales", "global_scale" if kind.startswith("float") else "qzeros"
        given = dict(zip(names, parts, strict=False), bias=stored, g_idx_sort_indices=None)
        fields |= {f"{name}_{part}": to(x) for part, x in given.items()}
        matrices, biases = [*matrices, w], [*biases, bias]
    x, routing = cases.tokens(rng, T, H), cases.routing(rng, T, 2, 2)
    info = sglang.MarlinMoeQuantInfo(**fields)
    (got,) = sglang.fused_experts_none_to_marlin(dispatched(to, x, *routing), info, config())
    gate_bias, up_bias = np.split(biases[0], 2, 1)
    experts = as_experts(*matrices, gate_bias=gate_bias, up_bias=up_bias, down_bias=biases[1])
    assert_layer(got, 2.5 * formulas.moe(x, experts, *routing), device)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"quant_type_id": 7}, "quant_type_id is 7, but with 4 bits"),
        ({"quant_type_id": type_id(0, 8, 128)}, "must be that of uint4, uint4b8 or float4_e2m1f"),
        ({"quant_type_id": type_id(0, 4)}, "quant_type_id is uint4, which needs w1_zeros"),
        ({"w2_global_scale": np.ones(2, BF16)}, "takes no w2_global_scale"),
        ({"w2_scales": np.ones((2, 4, H), E8M0)}, "w2_scale is E8M0"),
        ({"w2_bias": np.ones((2, 64), BF16)}, "w2_bias is .2, 64."),
    ],
)
def test_a_marlin_record_that_cannot_be_used(fields, phrase, runners):
    function, (tokens, info, settings) = runners["marlin"]
    with pytest.raises(ValueError, match=phrase):
        function(tokens, replace(info, **fields), settings)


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
    given = dispatched(to, case.x, case.ids, case.weights, hidden_states_scale=None)
    got = sglang.fused_experts_none_to_flashinfer_cutlass(given, info, config()).hidden_states
    assert_layer(got, factor * expected(case, offset=E), device, case.element)
    given.moe_output = out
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


def test_ranks_and_swiglu_where_sglang_1_has_them(to, device, rng):
    case, limit = layer(rng, "bf16"), to(np.full(E, 0.5, FP32))
    case.ids += E
    w13, w2 = to(case.tensors)
    info = SimpleNamespace(quant_type="bf16", w13_weight=w13, w2_weight=w2, swiglu_limit=limit)
    given = dispatched(to, case.x, case.ids, case.weights, output_dtype=FP32)
    settings = config(moe_ep_size=2, moe_ep_rank=1, swiglu_limit=0.5)
    (got,) = sglang.fused_experts_flashinfer_to_flashinfer_cutlass(given, info, settings)
    assert fetch(got).dtype == FP32
    want = 2.5 * expected(case, offset=E, activation=cumoe.Activation(limit=0.5))
    assert_layer(fetch(got).astype(BF16), want, device)
    settings.swiglu_limit = 7
    with pytest.raises(ValueError, match="swiglu_limit is 7, but must be None unless"):
        sglang.fused_experts_flashinfer_to_flashinfer_cutlass(given, info, settings)


def test_the_mxfp4_runner_clamps_after_silu_if_asked(to, device, rng):
    case, limit = layer(rng, "mxfp4"), np.full(E, 0.25, FP32)
    info = sglang.FlashInferCutlassMxfp4MoeQuantInfo(
        *to((*case.tensors, *case.scales)), swiglu_limit=to(limit), use_swiglu_step=True
    )
    given = dispatched(to, case.x, case.ids, case.weights)
    (got,) = sglang.fused_experts_none_to_flashinfer_mxfp4(given, info, config())
    assert_layer(
        got, expected(case, activation=cumoe.Activation("swiglu_step", limit=0.25)), device
    )


@pytest.fixture(scope="module")
def runners():
    """Each runner, with records on NumPy that it accepts."""
    rng = np.random.default_rng(0)
    first, second, tokens, _ = marlin_layer(rng)
    plain, mxfp4 = layer(rng, "bf16"), layer(rng, "mxfp4")
    infos = {
        "marlin": sglang.MarlinMoeQuantInfo(
            first[0], second[0], first[1], second[1], None, None, 4
        ),
        "flashinfer_cutlass": sglang.FlashInferCutlassMoeQuantInfo("bf16", *plain.tensors),
        "flashinfer_mxfp4": sglang.FlashInferCutlassMxfp4MoeQuantInfo(
            *mxfp4.tensors, *mxfp4.scales
        ),
    }
    given = dispatched(lambda x: x, *tokens)
    return {
        name: (getattr(sglang, f"fused_experts_none_to_{name}"), (given, info, config()))
        for name, info in infos.items()
    }


def with_field(records, where, field, value, kind=SimpleNamespace):
    """A runner's arguments, of which one record has another field and is made by `kind`."""
    names = ["dispatch_output", "quant_info", "runner_config"]
    if where == "topk_output":
        routing = kind(**vars(records[0].topk_output), **{field: value})
        return with_field(records, "dispatch_output", where, routing)
    return [
        kind(**vars(record) | {field: value}) if name == where else record
        for name, record in zip(names, records, strict=True)
    ]


KINDS = {
    "namespace": SimpleNamespace,
    "tuple": lambda **fields: namedtuple("Record", fields)(**fields),
    "slots": lambda **fields: make_dataclass("Record", fields, slots=True)(**fields),
    "properties": lambda **fields: type(
        "Record", (), {name: property(lambda _, x=x: x) for name, x in fields.items()}
    )(),
}


@pytest.mark.parametrize("where", ["dispatch_output", "topk_output", "quant_info", "runner_config"])
@pytest.mark.parametrize("name", ["marlin", "flashinfer_cutlass", "flashinfer_mxfp4"])
def test_an_unknown_field_is_refused_by_name_if_it_is_set(name, where, runners):
    function, records = runners[name]
    for kind in KINDS.values():
        for value in (True, 0, "", np.zeros(3), np.tanh):
            with pytest.raises(ValueError, match=f"{where}.novelty is"):
                function(*with_field(records, where, "novelty", value, kind))


@pytest.mark.parametrize(
    ("name", "where", "field"),
    [
        ("marlin", "dispatch_output", "hidden_states_scale"),
        ("marlin", "runner_config", "swiglu_limit"),
        ("flashinfer_cutlass", "quant_info", "pair_w2_weight"),
        ("flashinfer_cutlass", "runner_config", "no_combine_rows"),
        ("flashinfer_mxfp4", "dispatch_output", "hidden_states_scale"),
        ("flashinfer_mxfp4", "quant_info", "mxfp4_weight_global_scale"),
        ("flashinfer_mxfp4", "runner_config", "gemm1_alpha"),
    ],
)
def test_upstreams_fields_that_a_runner_lacks_are_refused(name, where, field, runners):
    function, records = runners[name]
    with pytest.raises(ValueError, match=f"{where}.{field} is 1.0, but must be None"):
        function(*with_field(records, where, field, 1.0))


def test_turning_off_what_is_on_by_default_counts_as_set(runners):
    function, (tokens, info, settings) = runners["marlin"]
    kind = make_dataclass("Config", [*vars(settings), ("normalize", bool, True)])
    with pytest.raises(ValueError, match="normalize is False"):
        function(tokens, info, kind(**vars(settings), normalize=False))


@pytest.mark.parametrize(
    ("kind", "unset"), [*zip(KINDS, (None, False, np.empty(0), None), strict=True)]
)
def test_an_unknown_field_that_is_not_set_is_accepted(kind, unset, runners):
    function, records = runners["flashinfer_cutlass"]
    want = function(*records).hidden_states
    for where in ("topk_output", "dispatch_output", "quant_info", "runner_config"):
        records = with_field(records, where, "novelty", unset, KINDS[kind])
    assert_same_bits(function(*records).hidden_states, want)


def test_fields_that_only_describe_the_layer_are_accepted(runners):
    function, (tokens, info, settings) = runners["marlin"]
    described = config(top_k=2, layer=object(), gate_up_interleaved=True, moe_ep_size=2)
    assert_same_bits(function(tokens, info, described)[0], function(tokens, info, settings)[0])
