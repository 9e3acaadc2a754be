"""What a scheme gives with no MoE block: its description, one linear layer, an engine's stacks."""

import json
import tracemalloc

import numpy as np
import pytest
import writers as w
from safetensors.numpy import save_file
from support import assert_same_bits, get, put, relative_error
from test_load_schemes import SCHEMES, mixed_precision, with_group
from writers import BF16, Writer

import cumoe
from cumoe.base.values import arrays
from cumoe.checkpoints.config import Config
from cumoe.checkpoints.schemes import find_method, is_quantized, method_of, read_linear, words
from cumoe.checkpoints.storage.folder import Folder
from cumoe.checkpoints.storage.safetensors import Shards
from cumoe.checkpoints.storage.tensors import Tensors
from cumoe.formats import static_keyword

LAYER = "model.layers.1."
QUERY, EXPERT = LAYER + "self_attn.q_proj", LAYER + "mlp.experts.0.up_proj"
SHAPE = (96, 256)

# Those whose routed experts differ from their other modules.
MIXED = [name for name, (writer, _) in SCHEMES.items() if isinstance(writer.draw, w.ByRole)]
UNIFORM = [name for name in SCHEMES if name not in MIXED]


def method(config, **model):
    return method_of(Config(config, "quantization_config"), Config(model, "config.json"))


def saved(folder, module, own, **others):
    tensors = {f"{module}.{suffix}": x for suffix, x in own.items()} | others
    save_file(tensors, folder / "model.safetensors")
    return Tensors(Shards(Folder(folder)), [LAYER])


# One linear layer.


@pytest.mark.parametrize("name", UNIFORM)
def test_a_linear_layer_by_its_name_alone(name, rng, tmp_path):
    writer, act_format = SCHEMES[name]
    own, values = writer.draw(rng, QUERY, SHAPE)
    own["bias"] = rng.normal(size=SHAPE[0]).astype(BF16)
    tensors = saved(tmp_path, QUERY, own, **{f"{QUERY}.k_scale": np.ones(1, np.float32)})
    assert is_quantized(tensors, "self_attn.q_proj")
    layer = read_linear(tensors, "self_attn.q_proj", method(writer.config))
    assert relative_error(cumoe.dequantize(layer.weight), values) < 1e-6
    np.testing.assert_array_equal(layer.bias, own["bias"].astype(np.float32))
    assert layer.names == {f"{QUERY}.{suffix}" for suffix in own}
    assert layer.act_format == act_format
    assert (layer.input_scale is not None) == (act_format in (cumoe.FP8_TENSOR, cumoe.NVFP4))
    if layer.input_scale is not None:  # The writers calibrate for values of up to 5.5.
        x = np.full((1, 16), 5.5, np.float32)
        q = cumoe.quantize(x, act_format, **{static_keyword(act_format): layer.input_scale})
        np.testing.assert_array_equal(q.data, cumoe.quantize(x, act_format).data)
        np.testing.assert_allclose(cumoe.dequantize(q), x, rtol=1e-6)


@pytest.mark.parametrize("name", UNIFORM)
def test_a_tall_matrix_is_the_same_by_bands(name, rng, tmp_path, monkeypatch):
    writer, _ = SCHEMES[name]
    tensors = saved(tmp_path, QUERY, writer.draw(rng, QUERY, (160, 256))[0])
    whole = read_linear(tensors, "self_attn.q_proj", method(writer.config)).weight
    for limit in "TALL_ROWS", "BAND_ROWS":
        monkeypatch.setattr(words, limit, 64)
    banded = read_linear(tensors, "self_attn.q_proj", method(writer.config)).weight
    assert banded.format == whole.format
    for got, want in zip(arrays(banded), arrays(whole), strict=True):
        assert_same_bits(got, want)


def read_with_peak(tensors, writer):
    tracemalloc.start()
    try:
        weight = read_linear(tensors, "self_attn.q_proj", method(writer.config)).weight
        return weight, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("writer", [w.gptq_writer(8), w.packed_writer(8)], ids=["gptq", "packed"])
def test_the_codes_of_an_8_bit_lm_head_take_the_place_of_its_words(writer, rng, tmp_path):
    own, values = writer.draw(rng, QUERY, (words.TALL_ROWS + 64, 256))
    got, peak = read_with_peak(saved(tmp_path, QUERY, own), writer)
    assert peak < 0.7 * values.size * BF16(0).itemsize
    assert relative_error(cumoe.dequantize(got), values) < 1e-6


def test_an_lm_head_is_converted_in_less_than_its_unquantized_size(rng, tmp_path):
    """Only its first rows have other zero points than the default."""
    own, _ = w.AWQ.draw(rng, QUERY, (words.TALL_ROWS + 64, 256))
    own["qzeros"].view(np.uint32)[:, 1:] = 0x88888888
    tensors = saved(tmp_path, QUERY, own)
    got, peak = read_with_peak(tensors, w.AWQ)
    assert peak < 0.7 * np.prod(got.shape) * BF16(0).itemsize
    want = cumoe.layouts.from_awq(own["qweight"], own["qzeros"], own["scales"])
    assert_same_bits(cumoe.dequantize(got), cumoe.dequantize(want))


@pytest.mark.parametrize("writer", [None, w.GPTQ], ids=["no method", "left out"])
def test_an_unquantized_linear_layer(writer, rng, tmp_path):
    weight = rng.normal(size=SHAPE).astype(np.float32)
    tensors = saved(tmp_path, QUERY, {"weight": weight})
    assert not is_quantized(tensors, "self_attn.q_proj")
    assert not is_quantized(tensors, "self_attn.absent")
    layer = read_linear(tensors, "self_attn.q_proj", writer and method(writer.config), for_gpu=True)
    np.testing.assert_array_equal(layer.weight, weight.astype(BF16))
    assert layer[1:] == (None, None, None, {f"{QUERY}.weight"})


def test_a_linear_layer_of_another_shape_or_without_its_scale(rng, tmp_path):
    own, _ = w.FP8.draw(rng, QUERY, SHAPE)
    tensors = saved(tmp_path, QUERY, {"weight": own["weight"]})
    with pytest.raises(ValueError, match=r"q_proj.weight is \[96, 256\].*\[96, 128\]"):
        read_linear(tensors, "self_attn.q_proj", method(w.FP8.config), (96, 128))
    with pytest.raises(ValueError, match=r"has no tensor .*q_proj.weight_scale_inv"):
        read_linear(tensors, "self_attn.q_proj", method(w.FP8.config))
    with pytest.raises(ValueError, match=r"q_proj\.weight is F8_E4M3, but should be BF16"):
        read_linear(tensors, "self_attn.q_proj", None)


# The config alone.


@pytest.mark.parametrize("name", UNIFORM)
def test_a_scheme_foretells_the_format_and_the_memory(name, rng, tmp_path):
    writer, _ = SCHEMES[name]
    tensors = saved(tmp_path, QUERY, writer.draw(rng, QUERY, (256, 256))[0])
    weight = read_linear(tensors, "self_attn.q_proj", method(writer.config)).weight
    scheme = method(writer.config).stated(QUERY)
    assert scheme.format == weight.format
    assert scheme.nbytes((256, 256)) == pytest.approx(sum(x.nbytes for x in arrays(weight)), 0.04)


@pytest.mark.parametrize(
    ("writer", "text", "bits"),
    [
        (w.MODELOPT_NVFP4, "NVFP4", 4),
        (w.FP8, "FP8_BLOCK", 8),
        (w.gptq_writer(3), "INT4 of 3 bits", 3),
        (w.AWQ, "Format('int4', (1, 64)) with zero points", 4),
    ],
)
def test_a_scheme_describes_itself(writer, text, bits):
    scheme = method(writer.config).stated(EXPERT, routed=True)
    assert (str(scheme), scheme.bits) == (text, bits)


@pytest.mark.parametrize(
    "writer",
    [
        w.FP8.but(modules_to_not_convert=[QUERY]),
        w.FP8.but(ignored_layers=["self_attn"]),
        w.AWQ.but(modules_to_not_convert=["q_proj", "mlp.gate", "up"]),
        w.GPTQ.but(dynamic={"+:.*experts": {}, "-:.*layers": {}}),
        w.MODELOPT_NVFP4.but(exclude_modules=["model.layers.*.self_attn*", "model.layers.10"]),
        Writer(mixed_precision({LAYER + "mlp.experts": "NVFP4"}), None),
        w.COMPRESSED_FP8.but(ignore=["re:.*self_attn", "re:.*mlp.gate$"]),
        with_group(w.COMPRESSED_FP8, targets=["RoutedExperts"]),
        w.MXFP4,
        w.QUARK.but(exclude=["*self_attn*"]),
        w.AUTO_ROUND.but(extra_config={QUERY: {"bits": 16, "data_type": "fp"}}),
        w.AUTO_ROUND.but(extra_config={r"\.self_attn\.": {"bits": 16}}),
    ],
)
def test_the_config_says_what_is_left_unquantized(writer):
    assert method(writer.config).stated(QUERY) is None
    assert method(writer.config).stated(EXPERT, routed=True) is not None


def rotating(location, *targets, **keys):
    use = {"targets": list(targets), "location": location} | keys
    return w.COMPRESSED_FP8.but(transform_config={"config_groups": {"R": {"apply": [use]}}})


@pytest.mark.parametrize(
    ("writer", "refused"),
    [
        (rotating("q_attn", "re:.*self_attn$"), []),
        (rotating("input", r"re:.*\.q_proj$"), [QUERY]),
        (rotating("output", "Linear", ignore=["re:.*self_attn"]), [EXPERT, "experts.0.w2"]),
        (rotating("input", "re:.*down_proj$"), ["experts.0.w2"]),
        (w.QUARK.but(algo_config=[{"name": "rotation", "r3": True}]), []),
    ],
)
def test_a_rotation_refuses_its_own_modules_and_the_whole_model(writer, refused):
    found = method(writer.config)
    for module in (QUERY, EXPERT, "experts.0.w2"):
        if module in refused:
            with pytest.raises(ValueError, match="transforms activations"):
                found.stated(module)
        else:
            assert found.stated(module) is not None
    with pytest.raises(ValueError, match="transforms activations"):
        found.check_whole_model()


def test_a_rotation_that_is_folded_into_the_weights_needs_nothing():
    found = method(rotating("weight_input", "Linear").config)
    found.check_whole_model()
    assert found.stated(QUERY).format == cumoe.FP8_BLOCK


@pytest.mark.parametrize(
    ("stated", "beside", "format"),
    [
        (None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, None),
        (None, {"quant_algo": "fp8_pb_wo"}, cumoe.FP8_BLOCK),
        ({"quant_algo": "MIXED_PRECISION"}, mixed_precision({EXPERT: "MXFP8"}), cumoe.MXFP8),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}}, {}, cumoe.NVFP4),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, {}, cumoe.NVFP4),
    ],
)
def test_where_modelopt_keeps_its_config(stated, beside, format, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    found = find_method(Folder(tmp_path), Config({"quantization_config": stated}, "config.json"))
    assert (found and found.stated(EXPERT, routed=True).format) == format


def test_patterns_have_time_for_every_module_of_a_large_model(monkeypatch):
    monkeypatch.setattr("cumoe.checkpoints.schemes.patterns.MAX_SECONDS", 0.05)
    found = method(w.GPTQ.but(dynamic={f".*layers.{n}.gate$": {} for n in range(20)}).config)
    assert {found(f"{LAYER}mlp.experts.{e}.up_proj").bits for e in range(3000)} == {4}


# Tensors that an engine has stacked.


def stacked(writer, rng, shape):
    """Three experts' gate and up, with the suffixes and the shapes that vLLM gives them."""
    experts, values = [], []
    for _ in range(3):
        (gate, first), (up, second) = (writer.draw(rng, EXPERT, shape) for _ in range(2))
        experts.append({})
        for suffix in gate.keys() - {"g_idx", "weight_shape"}:
            axis = 1 if suffix in ("qweight", "qzeros", "scales") else 0
            pair = np.atleast_1d(gate[suffix], up[suffix])
            both = np.concatenate(pair, axis)
            experts[-1][suffix] = both.view(np.uint8) if both.dtype == w.E8M0 else both
        values.append([first, second])
    return {suffix: np.stack([e[suffix] for e in experts]) for suffix in experts[0]}, values


@pytest.mark.parametrize("name", [name for name in SCHEMES if "act-order" not in name])
def test_an_engines_stacks(name, device, rng):
    writer, _ = SCHEMES[name]
    parts, values = stacked(writer, rng, (128, 256))
    read = method(writer.config)(EXPERT, routed=True).read
    parts = {s: put(x.view(np.uint8) if x.dtype == w.E4M3 else x, device) for s, x in parts.items()}
    for which, matrix in enumerate(read.assemble(parts, np.s_[:128, 128:])):
        assert matrix.format == read.format
        assert relative_error(cumoe.dequantize(get(matrix)), np.array(values)[:, which]) < 1e-6


@pytest.mark.parametrize("name", ["modelopt nvfp4", "deepseek mxfp4", "gptq v1 4 bits", "ct nvfp4"])
def test_an_engines_stacks_in_torch(name, to_torch, rng):
    parts, values = stacked(SCHEMES[name][0], rng, (128, 256))
    read = method(SCHEMES[name][0].config)(EXPERT, routed=True).read
    _, up = read.assemble({suffix: to_torch(x) for suffix, x in parts.items()}, np.s_[:128, 128:])
    assert relative_error(cumoe.dequantize(get(up)), np.array(values)[:, 1]) < 1e-6


def test_an_engines_stacks_without_a_scale(rng):
    parts, _ = stacked(w.MODELOPT_NVFP4, rng, (128, 256))
    del parts["weight_scale_2"]
    with pytest.raises(ValueError, match="needs weight_scale_2, but the tensors are"):
        method(w.MODELOPT_NVFP4.config)(EXPERT).read.assemble(parts)
