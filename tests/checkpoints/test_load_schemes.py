"""Every quantization scheme, as `writers` lays it out, against the formulas in `synthetic`."""

import json
import random
import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
import writers as w
from refusals import assert_refused, count_refusals, mutated
from support import assert_same_bits, get, put, relative_error
from synthetic import EXPERTS, LAYER, MODEL_TYPES, PROJECTIONS, Model
from writers import BF16, Writer, arguments, compressed, gptq_writer, packed_writer

import cumoe
from cumoe import FP8_GROUP, FP8_ROW, FP8_TENSOR, INT8_ROW, MXFP8, NVFP4, Format
from cumoe.base.values import arrays
from cumoe.calibration import importance, quantize_experts
from cumoe.checkpoints.linear import is_finite
from cumoe.checkpoints.storage.tensors import DTYPES
from cumoe.formats import PRESETS
from cumoe.parallel import Share

LIMITS = {None: 0.015, "int8": 0.03, "e4m3": 0.06, "e2m1": 0.22}
"""By the element of the activations."""

UP = "model.layers.1.mlp.experts.3.up_proj"
INT8 = {"dtype": np.int8}
UE8M0_GROUP = Format("e4m3", (1, 128), "e8m0")

# Each writer, and the activations that it asks for.
SCHEMES = {
    "fp8 block ue8m0": (w.FP8.but(scale_fmt="ue8m0"), UE8M0_GROUP),
    "fp8 tensor dynamic": (w.FP8_DYNAMIC, FP8_ROW),
    "fp8 tensor static": (w.FP8_STATIC, FP8_TENSOR),
    **{
        f"gptq v{1 + v2} {bits} bits": (gptq_writer(bits, 64, sym=False, v2=v2), None)
        for bits in (2, 3, 4, 8)
        for v2 in (False, True)
    },
    "gptq symmetric": (w.GPTQ, None),
    "gptq whole rows": (gptq_writer(group=-1), None),
    "gptq act-order": (gptq_writer(group=32, sym=False, desc_act=True), None),
    "gptq act-order 3 bits": (gptq_writer(3, 64, desc_act=True), None),
    "awq": (w.AWQ, None),
    "awq old keys": (
        Writer(
            {"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "version": "GEMM"}, w.AWQ.draw
        ),
        None,
    ),
    "modelopt fp8": (w.MODELOPT_FP8, FP8_TENSOR),
    "modelopt nvfp4": (w.MODELOPT_NVFP4, NVFP4),
    "w4afp8": (w.W4AFP8, FP8_TENSOR),
    "mixed precision": (Writer({"quant_algo": "MIXED_PRECISION"}, w.W4AFP8.draw), FP8_TENSOR),
    "ct fp8 block": (w.COMPRESSED_FP8, FP8_GROUP),
    "ct fp8 channel": (w.COMPRESSED_FP8_ROWS, FP8_ROW),
    "ct fp8 tensor static": (
        compressed(
            "float-quantized",
            arguments("float", 8, "tensor"),
            arguments("float", 8, "tensor", dynamic=False),
            partial(w.by_tensor, scale_shape=(1,), static=True),
        ),
        FP8_TENSOR,
    ),
    "ct fp8 weights only": (
        compressed(
            "naive-quantized",
            arguments("float", 8, "channel"),
            None,
            partial(w.by_row, scale_shape=(-1,)),
        ),
        None,
    ),
    "ct int8 channel": (
        compressed(
            "int-quantized",
            arguments("int", 8, "channel"),
            w.INT8_TOKENS,
            partial(w.by_row, **INT8),
        ),
        INT8_ROW,
    ),
    "ct int8 group with zeros": (
        compressed(
            "int-quantized",
            arguments("int", 8, "group", group_size=64, symmetric=False),
            None,
            partial(w.eight_bits, block=(1, 64), zero=True, **INT8),
        ),
        None,
    ),
    "ct int4 in bytes": (
        compressed(
            "naive-quantized",
            arguments("int", 4, "group", group_size=128, symmetric=False),
            w.FP8_TOKENS,
            partial(w.eight_bits, block=(1, 128), zero=True, narrow=True, **INT8),
        ),
        FP8_ROW,
    ),
    "ct int8 asymmetric activations": (
        compressed(
            "int-quantized",
            arguments("int", 8, "channel"),
            arguments("int", 8, "tensor", symmetric=False),
            partial(w.by_row, static=True, input_zero=True, **INT8),
        ),
        INT8_ROW,
    ),
    **{f"ct packed {bits} bits": (packed_writer(bits, 32, False), None) for bits in (2, 3, 4, 8)},
    "ct packed channel": (packed_writer(8, -1), None),
    "ct packed act-order": (packed_writer(group=64, act_order=True), None),
    "ct packed w4a8": (packed_writer(inputs=w.FP8_TOKENS), FP8_ROW),
    "ct nvfp4": (w.COMPRESSED_NVFP4, NVFP4),
    "ct mxfp4": (w.COMPRESSED_MXFP4, None),
    "ct mxfp8": (
        compressed(
            "mxfp8-quantized",
            arguments("float", 8, "group", group_size=32),
            arguments("float", 8, "group", group_size=32, dynamic=True, scale_dtype="torch.uint8"),
            w.mxfp8,
        ),
        MXFP8,
    ),
    "ct mxfp4 by fp8": (
        compressed(
            "mxfp4-pack-quantized",
            arguments("float", 4, "group", group_size=32, scale_dtype="torch.uint8"),
            arguments("float", 8, "group", group_size=128, dynamic=True),
            w.mxfp4,
        ),
        FP8_GROUP,
    ),
    "deepseek mxfp4": (w.deepseek_v4(expert_dtype="fp4"), UE8M0_GROUP),
    "deepseek mxfp4, blocks of 32": (w.deepseek_v4(32, expert_dtype="fp4"), MXFP8),
    "deepseek nvfp4": (
        w.deepseek_v4(routed=w.MODELOPT_NVFP4.draw, expert_dtype="fp4", moe_quant_algo="NVFP4"),
        NVFP4,
    ),
    "ling mxfp4": (
        Writer(
            w.FP8.config | {"routed_experts_quant_method": "mxfp4"},
            w.ByRole(w.respelled(w.unpacked_mxfp4, weight_scale="weight_scale_inv"), w.FP8.draw),
        ),
        FP8_GROUP,
    ),
    "transformers fp8 static": (
        Writer(
            w.FP8_STATIC.config,
            w.respelled(
                w.FP8_STATIC.draw, weight_scale="weight_scale_inv", input_scale="activation_scale"
            ),
        ),
        FP8_TENSOR,
    ),
    "modelopt w4a16 nvfp4": (w.modelopt("W4A16_NVFP4", w.MODELOPT_NVFP4.draw), None),
    "modelopt mxfp8": (w.modelopt("MXFP8", w.mxfp8), MXFP8),
    "modelopt fp8 block": (w.modelopt("fp8_pb_wo", w.modelopt_blocks), FP8_GROUP),
    "modelopt w8a16": (w.modelopt("W8A16_FP8", w.by_tensor), None),
    "minimax mxfp8": (w.MINIMAX_MXFP8, MXFP8),
    "minimax nvfp4": (w.MINIMAX_NVFP4, Format("e2m1", (1, 16))),
    "mistral block": (w.MISTRAL_BLOCKS, FP8_GROUP),
    "mistral block ue8m0": (w.MISTRAL_BLOCKS.but(use_ue8m0_for_qscales=True), UE8M0_GROUP),
    "mistral static": (w.mistral(w.FP8_STATIC.draw), FP8_TENSOR),
    "mistral dynamic": (w.mistral(w.by_tensor, qscheme_act="NO_SCALES"), FP8_ROW),
    "quark mxfp4 weights": (w.quark(w.QUARK_MXFP4, None, w.unpacked_mxfp4), None),
    "quark fp8 static": (w.quark(w.QUARK_FP8, w.QUARK_FP8, w.FP8_STATIC.draw), FP8_TENSOR),
    "auto-round": (w.AUTO_ROUND, None),
    "auto-round zeros as they are": (
        w.auto_round("auto_round", gptq_writer(sym=False, v2=True).draw, sym=False),
        None,
    ),
    "auto-round awq": (w.auto_round("auto_round:auto_awq", w.AWQ.draw, group=64, sym=False), None),
}


def quantized(writer, model_type="qwen3_moe", **keywords):
    return Model(model_type, hidden=256, quantization=writer, **keywords)


def assert_loads(model, folder, device):
    """With unquantized activations, and then with the checkpoint's. Returns the second layer."""
    x, want = put(model.x if device == "cpu" else model.x.astype(BF16), device), model.output()
    y = cumoe.load(folder, LAYER, device=device, act_format=None)(x)
    assert relative_error(y, want) < (1e-5 if device == "cpu" else LIMITS[None])
    layer = cumoe.load(folder, LAYER, device=device)
    act_format = layer.experts.act_format
    assert relative_error(layer(x), want) < LIMITS[act_format and act_format.element]
    return layer


@pytest.mark.parametrize("name", SCHEMES)
def test_scheme(name, device, tmp_path):
    writer, act_format = SCHEMES[name]
    model = quantized(writer, "glm4_moe")
    layer = assert_loads(model, model.save(tmp_path, shards=3), device)
    assert layer.experts.act_format == act_format
    assert isinstance(layer.shared.down, cumoe.QArray)


@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoe", "llama4_text"])
@pytest.mark.parametrize(
    "name", ["modelopt fp8", "modelopt nvfp4", "ct fp8 channel", "ct mxfp4", "ct packed act-order"]
)
def test_stacked_experts(model_type, name, tmp_path):
    model = quantized(SCHEMES[name][0], model_type)
    assert_loads(model, model.save(tmp_path), "cpu")


def test_gpt_oss_with_columns_that_are_no_multiple_of_128(device, tmp_path):
    model = Model("gpt_oss", hidden=192, width=192, quantization=w.MXFP4)
    assert assert_loads(model, model.save(tmp_path), device).experts.up.format == cumoe.MXFP4


def test_one_scale_for_a_whole_stack(tmp_path):
    model = quantized(w.MODELOPT_FP8, "llama4_text")
    name = model.prefix + "experts.down_proj_scale"
    model.down *= 2**-9 / model.tensors[name][:, None, None]
    model.tensors[name] = np.array(2**-9, np.float32)
    assert_loads(model, model.save(tmp_path), "cpu")


@pytest.mark.parametrize("writer", [w.MODELOPT_FP8, w.MODELOPT_NVFP4], ids=["fp8", "nvfp4"])
def test_modelopt_config_in_its_own_file(writer, tmp_path):
    model = quantized(writer)
    keys = {k: v for k, v in model.config.pop("quantization_config").items() if k != "quant_method"}
    (model.save(tmp_path) / "hf_quant_config.json").write_text(json.dumps({"quantization": keys}))
    assert_loads(model, tmp_path, "cpu")


def test_scheme_inside_text_config(tmp_path):
    model = quantized(w.COMPRESSED_FP8_ROWS, "llama4_text")
    model.save(tmp_path)
    nested = {"model_type": "llama4", "text_config": model.config}
    (tmp_path / "config.json").write_text(json.dumps(nested))
    assert_loads(model, tmp_path, "cpu")


# Modules that differ.


def by_module(default, **draws):
    def draw(rng, module, shape):
        chosen = next((draws[word] for word in draws if word in module), default)
        return chosen(rng, module, shape)

    return draw


def test_gptq_dynamic_overrides(device, tmp_path):
    dynamic = {
        r"-:.*shared_expert\.": {},
        r"+:model\.layers\.0\.": {"bits": 2},
        r"+:model\.layers\.1\..*down_proj": {"bits": 8, "group_size": 32},
        r".*_proj": {"group_size": 64},
    }
    draw = by_module(partial(w.gptq, group=64), down_proj=partial(w.gptq, bits=8, group=32))
    writer = Writer(w.GPTQ.config | {"dynamic": dynamic}, draw)
    model = quantized(writer, "qwen2_moe", unquantized="gate$|shared")
    layer = assert_loads(model, model.save(tmp_path), device)
    assert layer.experts.up.format == Format("int4", (1, 64))
    assert layer.experts.down.format == Format("int8", (1, 32))
    assert layer.shared.up.dtype == BF16


def test_only_some_experts_have_zero_points_or_act_order(device, tmp_path):
    draws = {".2.": partial(w.gptq, sym=False), ".5.": partial(w.gptq, desc_act=True)}
    model = quantized(Writer(w.GPTQ.but(sym=False).config, by_module(w.gptq, **draws)))
    assert_loads(model, model.save(tmp_path), device)


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("version", ["5.6.12", "6.0.3", "7.0.0"])
def test_3_bit_zero_points_as_each_gptqmodel_stores_them(version, sym, tmp_path):
    def until_7(zero, bits):
        stored = w.words(zero, bits, 1).view(np.uint32)
        for word, digits in enumerate(["001", "100", "010"]):
            stored[:, word::3] -= int((11 * digits)[:32], 2)
        return stored.view(np.int32)

    writer = gptq_writer(3, sym=sym).but(meta={"quantizer": ["optimum:2", f"gptqmodel:{version}"]})
    draw = partial(writer.draw, store=w.less_one if version == "7.0.0" else until_7)
    model = quantized(Writer(writer.config, draw))
    assert_loads(model, model.save(tmp_path), "cpu")


def mixed_precision(table):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in table.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize("root", ["model", "model.language_model", "language_model.model"])
@pytest.mark.parametrize("each", [False, True], ids=["all experts", "each projection"])
@pytest.mark.parametrize(
    ("routed", "routed_writer", "shared", "shared_writer"),
    [
        ("NVFP4", w.MODELOPT_NVFP4, "FP8", w.MODELOPT_FP8),
        ("W4A8_AWQ", w.W4AFP8, "FP8_BLOCK_SCALES", w.FP8),
    ],
    ids=["nvfp4", "w4afp8"],
)
def test_modelopt_table_of_layers(
    routed, routed_writer, shared, shared_writer, each, root, tmp_path
):
    experts = [f"experts.{e}.{name}" for e in range(EXPERTS) for name in PROJECTIONS]
    table = dict.fromkeys(experts if each else ["experts"], routed)
    table |= dict.fromkeys(["shared_experts.gate_up_proj", "shared_experts.down_proj"], shared)
    table = {f"{root}.layers.1.mlp.{name}": algorithm for name, algorithm in table.items()}
    table |= {f"{root}.layers.10.mlp.experts": "FP8", f"{root}.layers.1.self_attn": "unheard of"}
    draw = by_module(routed_writer.draw, shared=shared_writer.draw)
    model = Model("glm4_moe", quantization=Writer(mixed_precision(table), draw))
    assert_loads(model, model.save(tmp_path), "cpu")


@pytest.mark.parametrize("share", [None, cumoe.parallel.Share(1, 4)])
@pytest.mark.parametrize("expert", [0, 5])
def test_one_unquantized_expert_is_refused_by_every_rank(expert, share, tmp_path):
    model = quantized(w.GPTQ, unquantized=rf"gate$|\.{expert}\.")
    phrases = f"experts.{expert}.gate_proj", "not quantized as"
    assert_refused(model.save(tmp_path), ValueError, *phrases, share=share)


def test_symmetric_weights_in_order_carry_nothing_extra(tmp_path):
    up = cumoe.load(quantized(w.GPTQ).save(tmp_path), LAYER).experts.up
    assert (up.zero, up.group_index, up.scale.dtype) == (None, None, np.float16)


def test_compressed_tensors_groups(device, tmp_path):
    def group(writer, *targets):
        own = {"targets": list(targets), "format": writer.config["format"]}
        return writer.config["config_groups"]["group_0"] | own

    shared = [f"model.layers.1.mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    groups = {
        "others": group(w.COMPRESSED_FP8, "Linear"),
        "attention": {"targets": ["re:.*self_attn"], "weights": {"type": "codebook"}},
        "experts": group(w.COMPRESSED_NVFP4, "re:.*experts"),
        "shared": group(w.COMPRESSED_FP8_ROWS, *shared),
    }
    config = w.COMPRESSED_FP8.config | {"format": "mixed-precision", "config_groups": groups}
    draw = by_module(w.COMPRESSED_NVFP4.draw, shared=w.COMPRESSED_FP8_ROWS.draw)
    model = quantized(Writer(config, draw), "glm4_moe")
    layer = assert_loads(model, model.save(tmp_path), device)
    assert (layer.experts.act_format, layer.shared.act_format) == (NVFP4, FP8_ROW)


@pytest.mark.parametrize("target", ["RoutedExperts", "Glm4MoeExperts", "FusedMoE"])
def test_compressed_tensors_may_target_the_experts_class(target, tmp_path):
    def group(writer, target):
        own = {"targets": [target], "format": writer.config["format"]}
        return writer.config["config_groups"]["group_0"] | own

    routed, other = packed_writer(inputs=w.FP8_TOKENS), w.COMPRESSED_FP8_ROWS
    groups = {"others": group(other, "Linear"), "experts": group(routed, target)}
    config = other.config | {"format": "mixed-precision", "config_groups": groups}
    model = quantized(Writer(config, w.ByRole(routed.draw, other.draw)), "glm4_moe")
    assert_loads(model, model.save(tmp_path), "cpu")


def test_a_rotation_of_attention_is_no_matter_to_the_experts(tmp_path):
    uses = [{"targets": ["re:.*self_attn.*"], "location": place} for place in ("q_attn", "input")]
    writer = packed_writer().but(transform_config={"config_groups": {"R": {"apply": uses}}})
    model = quantized(writer)
    assert_loads(model, model.save(tmp_path), "cpu")


@pytest.mark.parametrize("key", [r"experts\.\d+\.down", ".*down_proj.*", "down_proj"])
def test_auto_round_overrides(key, tmp_path):
    draw = by_module(w.gptq, down_proj=partial(w.gptq, bits=8, group=32))
    config = w.AUTO_ROUND.config | {"extra_config": {key: {"bits": 8, "group_size": 32}}}
    model = quantized(Writer(config, draw))
    assert assert_loads(model, model.save(tmp_path), "cpu").experts.down.format.bits == 8


@pytest.mark.parametrize("model_type", ["gpt_oss", "granitemoe"])
@pytest.mark.parametrize(
    ("writer", "suffix"), [(w.MODELOPT_FP8, "scale"), (w.MODELOPT_NVFP4, "scale_2")]
)
def test_a_stack_with_a_scale_for_gate_and_one_for_up(writer, suffix, model_type, tmp_path):
    model = quantized(writer, model_type)
    [name] = (
        n for n in model.tensors if re.search(rf"(gate_up_proj|input_linear.weight)_{suffix}$", n)
    )
    model.tensors[name] = model.tensors[name][:, None] * np.array([1, 0.5], np.float32)
    model.up = model.up * 0.5
    assert_loads(model, model.save(tmp_path), "cpu")


def test_w4afp8_shared_expert_is_block_fp8(tmp_path):
    shared = cumoe.load(quantized(w.W4AFP8, "deepseek_v3").save(tmp_path), LAYER).shared
    assert shared.up.format == cumoe.FP8_BLOCK
    assert (shared.act_format, shared.input_scale) == (FP8_GROUP, None)


@pytest.mark.parametrize("writer", [w.AWQ, w.MODELOPT_NVFP4], ids=["awq", "nvfp4"])
def test_unquantized_shared_expert(writer, device, tmp_path):
    model = quantized(writer, "qwen2_moe", unquantized="gate$|shared")
    shared = assert_loads(model, model.save(tmp_path), device).shared
    assert (shared.up.dtype, shared.act_format, shared.input_scale) == (BF16, None, None)


def test_one_unquantized_projection(device, tmp_path):
    model = quantized(w.FP8_STATIC, unquantized="gate$|down")
    assert assert_loads(model, model.save(tmp_path), device).experts.act_format is None


def test_quantized_router(tmp_path):
    model = quantized(gptq_writer(8), unquantized="^$")
    assert model.prefix + "gate.qweight" in model.tensors
    assert_loads(model, model.save(tmp_path), "cpu")


@pytest.mark.parametrize("writer", [None, w.GPTQ], ids=["bf16", "gptq"])
def test_biases(writer, device, tmp_path):
    model = quantized(writer, "qwen2_moe", biases=True)
    assert_loads(model, model.save(tmp_path), device)


def test_biases_of_zero_are_dropped(tmp_path):
    model = quantized(w.GPTQ, biases=True)
    model.tensors |= {n: t * 0 for n, t in model.tensors.items() if n.endswith("up_proj.bias")}
    experts = cumoe.load(model.save(tmp_path), LAYER).experts
    assert experts.up_bias is None
    assert experts.gate_bias.shape == (EXPERTS, model.width)


# Quantizing while loading.


def assert_quantized_as_a_whole(folder, format, device):
    plain = cumoe.load(folder, LAYER)
    layer = cumoe.load(folder, LAYER, device=device, format=format)
    assert_same_bits(layer.router.weight, plain.router.weight)
    for got, source in [(layer.experts, plain.experts), (layer.shared, plain.shared)]:
        for name in ("gate", "up", "down") if source is not None else ():
            want = cumoe.dequantize(getattr(quantize_experts(source, format), name))
            assert getattr(got, name).format == format
            assert_same_bits(cumoe.dequantize(get(getattr(got, name))), want)


@pytest.mark.parametrize("format", PRESETS.values(), ids=str)
def test_format(format, device, tmp_path):
    assert_quantized_as_a_whole(Model("glm4_moe", hidden=256).save(tmp_path), format, device)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("format", [cumoe.FP8_BLOCK, NVFP4], ids=str)
def test_format_gives_gate_and_up_their_own_blocks(model_type, format, tmp_path):
    assert_quantized_as_a_whole(Model(model_type, width=192).save(tmp_path), format, "cpu")


def test_format_gives_gate_and_up_one_outer_scale(tmp_path):
    experts = cumoe.load(Model("mixtral").save(tmp_path), LAYER, format=NVFP4).experts
    assert_same_bits(experts.gate.outer_scale, experts.up.outer_scale)


def test_format_takes_the_importance_of_routed_and_shared_experts(tmp_path):
    model = Model("qwen2_moe")
    plain = cumoe.load(model.save(tmp_path), LAYER)
    found = importance(plain, model.x * np.geomspace(0.1, 10, model.hidden, dtype=np.float32))
    layer = cumoe.load(tmp_path, LAYER, format=cumoe.INT4, importance=found)
    for part, own in ("experts", found), ("shared", found.shared):
        want = quantize_experts(getattr(plain, part), cumoe.INT4, importance=own)
        assert_same_bits(getattr(layer, part).gate.data, want.gate.data)
        assert_same_bits(getattr(layer, part).down.data, want.down.data)


def test_format_with_act_format(tmp_path):
    folder = Model("qwen2_moe").save(tmp_path)
    assert cumoe.load(folder, LAYER, format=cumoe.INT4).experts.act_format is None
    layer = cumoe.load(folder, LAYER, format=cumoe.INT4, act_format=FP8_ROW)
    assert layer.experts.act_format == layer.shared.act_format == FP8_ROW


def test_what_threads_read_ahead_arrives_in_order(device, monkeypatch, tmp_path):
    monkeypatch.setattr("synthetic.EXPERTS", 64)
    model = Model("qwen3_moe")
    want = cumoe.load(model.save(tmp_path), LAYER, share=Share(1, 4)).experts
    monkeypatch.setattr("cumoe.checkpoints.storage.tensors.PIECE_BYTES", 50_000)
    got = cumoe.load(tmp_path, LAYER, device=device).experts
    for own, other in zip(arrays(got), arrays(want), strict=True):
        assert_same_bits(own[16:32], other)


@pytest.mark.parametrize(("writer", "format"), [(None, cumoe.INT4), (w.GPTQ, None)])
def test_experts_are_converted_one_at_a_time(writer, format, monkeypatch, tmp_path):
    monkeypatch.setattr("synthetic.EXPERTS", 64)
    model = quantized(writer, "qwen3_moe")
    cumoe.load(model.save(tmp_path), LAYER, format=format)  # Imports are not the layer's.
    tracemalloc.start()
    try:
        experts = cumoe.load(tmp_path, LAYER, format=format).experts
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * 3 * experts.up.data.nbytes


@pytest.mark.parametrize(
    ("model_type", "writer", "format"),
    [
        *(
            pytest.param("qwen2_moe", SCHEMES[name][0], None, id=name)
            for name in ("gptq v1 2 bits", "gptq act-order 3 bits", "awq", "ct int4 in bytes")
        ),
        pytest.param("deepseek_v3", w.FP8, None, id="fp8"),
        pytest.param("gpt_oss", None, None, id="transposed bf16"),
        pytest.param("llama4_text", w.MODELOPT_NVFP4, None, id="transposed nvfp4"),
        pytest.param("gpt_oss", w.MXFP4, None, id="interleaved mxfp4"),
        pytest.param("qwen2_moe", None, cumoe.MXFP4, id="quantized while loading"),
    ],
)
def test_loading_takes_under_twice_the_layer(model_type, writer, format, tmp_path):
    """Its size is that on disk or that in memory, whichever is larger. Qwen2's shared expert is
    over a quarter of it, and is converted in one piece."""
    model = quantized(writer, model_type, width=256)
    cumoe.load(model.save(tmp_path), LAYER, format=format)  # Imports are not the layer's.
    tracemalloc.start()
    try:
        layer = cumoe.load(tmp_path, LAYER, format=format)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    sizes = (sum(x.nbytes for x in parts) for parts in (model.tensors.values(), arrays(layer)))
    assert peak < 2 * max(sizes)


# Wrong configs and tensors.


def with_group(writer, **keys):
    return writer.but(config_groups={"all": writer.config["config_groups"]["group_0"] | keys})


@pytest.mark.parametrize(
    ("writer", "phrases"),
    [
        (w.GPTQ.but(quant_method="bitsandbytes"), ['"bitsandbytes"', "the nearest are"]),
        (w.GPTQ.but(quant_method="GPTQ_marlin"), ["of those 10, the nearest are gptq, "]),
        (w.GPTQ.but(quant_method=None), ["quant_method is missing", "compressed-tensors"]),
        (w.GPTQ.but(checkpoint_format="marlin"), ['"marlin"', "gptq, gptq_v2"]),
        (w.GPTQ.but(bits=5), ["bits is 5", "2, 3, 4, 8"]),
        (w.GPTQ.but(bits=8), ["qweight is [32, 128], but config.json implies [64, 128]"]),
        (w.GPTQ.but(group_size=0), ["group_size is 0"]),
        (w.GPTQ.but(dynamic={"+:(": {}}), ["dynamic", "not a regular expression"]),
        (w.GPTQ.but(dynamic={r".*\.3\.up": {"bits": 8}}), [UP, "must be alike"]),
        (gptq_writer(v2=True).but(checkpoint_format="gptq"), ["qzeros", "contradict", "sym"]),
        (w.GPTQ.but(checkpoint_format="gptq_v2"), ["qzeros", "contradict", "checkpoint_format"]),
        (gptq_writer(sym=False).but(sym=True), ["gate_proj.qzeros", "contradict", "sym"]),
        (
            Writer(mixed_precision({"model.layers.2.mlp": "FP8"}), w.MODELOPT_FP8.draw),
            ["quantized_layers does not list model.layers.1.mlp.experts.0.gate_proj"],
        ),
        (
            Writer(mixed_precision({"model.layers.1.mlp": "FP8"}), w.MODELOPT_NVFP4.draw),
            ["gate_proj.weight is U8, but should be F8_E4M3"],
        ),
        (
            Writer(mixed_precision({"model.layers.1.mlp": "NVFP4_AWQ"}), w.MODELOPT_NVFP4.draw),
            ["model.layers.1.mlp", '"NVFP4_AWQ"', "the nearest are NVFP4, "],
        ),
        (
            with_group(
                SCHEMES["ct int4 in bytes"][0],
                weights=arguments("int", 3, "group", group_size=128, symmetric=False),
            ),
            ["gate_proj.weight", "more than 3 bits"],
        ),
        (
            w.MODELOPT_NVFP4.but(weight_scale_encoding="csf"),
            ["weight_scale_encoding", "compresses"],
        ),
        (w.deepseek_v4(expert_dtype="int4"), ['expert_dtype is "int4"', "fp8, fp4, mxfp4"]),
        (w.deepseek_v4(expert_dtype="fp8"), ["gate_proj.weight is I8, but should be F8_E4M3"]),
        (w.MINIMAX_NVFP4.but(moe_quant_algo="INT4"), ['moe_quant_algo is "INT4"', "NVFP4"]),
        (w.MISTRAL_BLOCKS.but(qformat_weight="fp8_e5m2"), ['"fp8_e5m2"', "fp8_e4m3"]),
        (w.quark(w.QUARK_MXFP4 | {"dtype": "fp6_e2m3"}, None, w.mxfp8), ['"fp6_e2m3"', "fp4"]),
        (w.QUARK.but(export={"weight_format": "fake_quantized"}), ["weight_format", "real_quan"]),
        (w.QUARK.but(algo_config=[{"name": "rotation", "r4": True}]), ["r4 transforms activ"]),
        (w.AUTO_ROUND.but(data_type="mx_fp"), ['data_type is "mx_fp"', "int"]),
        (w.AUTO_ROUND.but(act_bits=4), ["act_bits is 4"]),
        (w.AUTO_ROUND.but(packing_format="auto_round"), ["qzeros", "contradict"]),
        (w.AUTO_ROUND.but(rotation_config={"block_size": 32}), ["transforms activations"]),
        (w.AWQ.but(version="gemv"), ['"gemv"', "gemm"]),
        (w.FP8.but(scale_fmt="e5m3"), ['"e5m3"', "ue8m0"]),
        (w.MODELOPT_FP8.but(quant_algo="W4A16_AWQ"), ['"W4A16_AWQ"', "the nearest are W4A8_AWQ, "]),
        (w.COMPRESSED_FP8.but(format="marlin-24"), ['"marlin-24"', "pack-quantized"]),
        (
            with_group(w.COMPRESSED_FP8, weights=arguments("float", 8, "attn_head")),
            ['"attn_head"', "tensor, channel, group, block"],
        ),
        (w.COMPRESSED_FP8.but(config_groups={}), ["no group targets", "experts.0.gate_proj"]),
        (
            w.COMPRESSED_FP8.but(
                transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}
            ),
            ["R4", "transforms activations"],
        ),
    ],
)
def test_unknown_or_wrong_scheme(writer, phrases, tmp_path):
    assert_refused(quantized(writer).save(tmp_path), ValueError, *phrases)


@pytest.mark.parametrize(
    ("name", "suffix", "value", "cause"),
    [
        ("modelopt nvfp4", "weight_scale_2", 0, "a scale of 0"),
        ("modelopt nvfp4", "weight_scale_2", np.nan, "NaN"),
        ("modelopt nvfp4", "weight_scale_2", None, "has no tensor"),
        ("modelopt nvfp4", "weight_scale", np.nan, "NaN"),
        ("ct nvfp4", "weight_global_scale", 0, "a scale of 0"),
        ("ct nvfp4", "input_global_scale", 0, "infinite"),
        ("modelopt nvfp4", "input_scale", np.inf, "infinite"),
        ("modelopt nvfp4", "input_scale", np.nan, "NaN"),
        ("fp8 tensor static", "weight_scale", 0, "a scale of 0"),
        ("fp8 tensor static", "input_scale", -1, "negative"),
        ("ct mxfp4", "weight_scale", 255, "NaN"),
        ("ct int4 in bytes", "weight", -9, "more than 4 bits"),
        ("ct int4 in bytes", "weight_zero_point", -9, "more than 4 bits"),
        ("awq", "scales", np.inf, "infinity"),
        ("ct fp8 block", "weight", np.nan, "a NaN"),
        ("ct mxfp8", "weight", -np.nan, "a NaN"),
        ("ct fp8 block", "weight_scale", -np.inf, "infinity"),
        ("fp8 tensor static", "weight_scale", np.inf, "infinity"),
        ("ct packed 4 bits", "weight_scale", np.nan, "NaN"),
        ("w4afp8", "weight_scale_inv", np.inf, "infinity"),
        ("gptq act-order", "g_idx", 8, "a group outside 0 to 7"),
        ("gptq act-order", "g_idx", None, "has no tensor"),
        ("ct packed act-order", "weight_g_idx", -1, "a group outside"),
        ("ct packed 4 bits", "weight_zero_point", None, "has no tensor"),
        ("ct packed 4 bits", "weight_shape", 255, "another shape"),
    ],
)
def test_a_broken_tensor_names_its_expert(name, suffix, value, cause, tmp_path):
    model = quantized(SCHEMES[name][0])
    if value is None:
        del model.tensors[f"{UP}.{suffix}"]
    else:
        model.tensors[f"{UP}.{suffix}"].flat[-1] = value
    assert_refused(model.save(tmp_path), ValueError, f"{UP}.{suffix}", cause)


@pytest.mark.parametrize("bits", [2, 3])
def test_gptq_columns_must_fill_their_words(bits, tmp_path):
    model = Model("qwen3_moe", width=72, quantization=gptq_writer(bits))
    assert_refused(model.save(tmp_path), ValueError, "down_proj.qweight", "72 columns", "words")


def test_the_largest_codes_and_scales_load(tmp_path):
    model = quantized(SCHEMES["ct mxfp8"][0])
    model.tensors[f"{UP}.weight"][0, :2] = 448, -448
    model.tensors[f"{UP}.weight_scale"][0, 0] = 127 + 118
    up = cumoe.dequantize(cumoe.load(model.save(tmp_path), LAYER).experts.up)
    assert up[3, 0, :2].tolist() == [448 * 2.0**118, -448 * 2.0**118]


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("format", [None, cumoe.INT4], ids=str)
@pytest.mark.parametrize("value", [np.nan, -np.nan, -np.inf])
def test_weights_that_are_not_finite_name_their_expert(value, format, dtype, tmp_path):
    model = Model("qwen3_moe", dtype=dtype)
    model.tensors[f"{UP}.weight"][5, 7] = value
    phrases = f"{UP}.weight", "a NaN or an infinity"
    assert_refused(model.save(tmp_path), ValueError, *phrases, format=format)


@pytest.mark.parametrize("name", ["F8_E4M3", "BF16", "F16"])
def test_every_float_is_seen_to_be_finite_or_not(name, rng):
    dtype = DTYPES[name]
    every = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    stack = np.stack([rng.permutation(every) for _ in range(3)], 1)
    with np.errstate(invalid="ignore"):
        want = np.isfinite(stack.astype(np.float32)).all(1)
    np.testing.assert_array_equal(list(map(is_finite, stack)), want)


def test_a_nan_among_stacked_fp8_weights_names_its_expert(tmp_path):
    model = quantized(w.COMPRESSED_FP8, "llama4_text")
    model.tensors[model.prefix + "experts.gate_up_proj"][5, 3, -1] = np.nan
    assert_refused(model.save(tmp_path), ValueError, "gate_up_proj, in expert 5,", "a NaN")


def test_a_broken_stack_names_its_expert(tmp_path):
    model = quantized(w.MODELOPT_NVFP4, "llama4_text")
    model.tensors[model.prefix + "experts.down_proj_scale_2"][5] = 0
    assert_refused(model.save(tmp_path), ValueError, "down_proj_scale_2, in expert 5,")


@pytest.mark.parametrize(
    "name",
    [
        *("gptq act-order", "awq", "modelopt nvfp4", "ct nvfp4", "ct packed w4a8", "ct mxfp8"),
        *("deepseek nvfp4", "minimax nvfp4", "mistral block", "quark mxfp4 weights", "auto-round"),
    ],
)
def test_mutated_schemes_load_or_raise_errors_of_our_own(name, monkeypatch, tmp_path):
    monkeypatch.setattr("synthetic.EXPERTS", 2)
    model, rng = Model("qwen3_moe", quantization=SCHEMES[name][0]), random.Random(0)
    changes = ({"quantization_config": mutated(model.quantization.config, rng)} for _ in range(100))
    texts = (json.dumps(model.config | change).encode() for change in changes)
    assert count_refusals(model.save(tmp_path) / "config.json", texts) > 30
