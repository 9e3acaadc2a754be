"""Every family in every layout, against the formulas in `synthetic`."""

import tracemalloc

import numpy as np
import pytest
from support import get, put, relative_error
from synthetic import LAYER, MODEL_TYPES, Model
from writers import BF16, COMPRESSED_FP8, FP8

import cumoe
from cumoe.checkpoints import moe_layers


def assert_loads(model, folder, device):
    """On NumPy, in float32. On a GPU, with the activations that the checkpoint asks for."""
    if device == "cpu":
        y, limit = cumoe.load(folder, LAYER, act_format=None)(model.x), 1e-5
    else:
        y = cumoe.load(folder, LAYER, device=device)(put(model.x.astype(BF16), device))
        limit = 0.06 if model.quantization else 0.015
    assert relative_error(get(y), model.output()) < limit


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("transformers5", [False, True], ids=["published", "transformers5"])
@pytest.mark.parametrize("quantization", [None, FP8], ids=["bf16", "fp8"])
def test_family(model_type, transformers5, quantization, device, tmp_path):
    model = Model(model_type, quantization=quantization, transformers5=transformers5)
    assert_loads(model, model.save(tmp_path, shards=3), device)


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen2_moe"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_other_float_types(model_type, dtype, device, tmp_path):
    model = Model(model_type, hidden=320, width=64, dtype=dtype)
    assert_loads(model, model.save(tmp_path), device)
    rounded = device != "cpu" and dtype is np.float32
    layer = cumoe.load(tmp_path, LAYER, device=device)
    assert layer.experts.down.dtype == (BF16 if rounded else dtype)
    assert layer.router.weight.dtype == dtype


@pytest.mark.parametrize("model_type", ["glm4_moe", "llama4_text"])
def test_compressed_tensors(model_type, device, tmp_path):
    model = Model(model_type, hidden=256, quantization=COMPRESSED_FP8)
    assert_loads(model, model.save(tmp_path), device)


def test_stacked_scales_that_spell_out_weight(tmp_path):
    model = Model("llama4_text", quantization=COMPRESSED_FP8)
    model.tensors = {
        n.replace("proj_scale", "proj_weight_scale"): t for n, t in model.tensors.items()
    }
    assert_loads(model, model.save(tmp_path), "cpu")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_sizes_that_cut_through_blocks(model_type, tmp_path):
    model = Model(model_type, hidden=200, width=136, quantization=FP8)
    assert_loads(model, model.save(tmp_path), "cpu")


def test_unquantized_shared_expert_beside_fp8(device, tmp_path):
    model = Model("deepseek_v3", quantization=FP8, unquantized="gate$|shared")
    assert_loads(model, model.save(tmp_path), device)
    layer = cumoe.load(tmp_path, LAYER)
    assert (layer.experts.act_format, layer.shared.act_format) == (cumoe.FP8_GROUP, None)


def test_a_given_act_format_reaches_routed_and_shared_experts(tmp_path):
    layer = cumoe.load(Model("qwen2_moe").save(tmp_path), LAYER, act_format=cumoe.FP8_ROW)
    assert layer.experts.act_format == layer.shared.act_format == cumoe.FP8_ROW


def test_correction_bias_keeps_every_bit(device, tmp_path):
    model = Model("deepseek_v3")
    bias = model.tensors[model.prefix + "gate.e_score_correction_bias"]
    bias += np.float32(1e-6)
    layer = cumoe.load(model.save(tmp_path), LAYER, device=device)
    np.testing.assert_array_equal(get(layer.router.bias), bias, strict=True)


def test_expert_count_as_transformers5_saves_it(tmp_path):
    model = Model("qwen3_moe")
    model.config["num_local_experts"] = model.config.pop("num_experts")
    assert_loads(model, model.save(tmp_path), "cpu")


@pytest.mark.parametrize(
    ("model_type", "keys", "layers"),
    [
        ("mixtral", {}, [0, 1, 2, 3]),
        ("deepseek_v3", {"first_k_dense_replace": 3}, [3]),
        ("deepseek_v3", {"first_k_dense_replace": 0, "moe_layer_freq": 2}, [0, 2]),
        ("qwen3_moe", {"mlp_only_layers": [0, 2]}, [1, 3]),
        ("qwen2_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, [1]),
        ("llama4_text", {"interleave_moe_layer_step": 2}, [1, 3]),
        ("llama4_text", {"moe_layers": [0, 2]}, [0, 2]),
    ],
)
def test_moe_layers(model_type, keys, layers, tmp_path):
    model = Model(model_type)
    model.config |= keys
    (model.save(tmp_path) / "model.safetensors").unlink()
    assert moe_layers(tmp_path) == layers


@pytest.mark.parametrize(
    ("model_type", "quantization"),
    [("qwen3_moe", None), ("deepseek_v3", FP8), ("granitemoe", None), ("gpt_oss", None)],
)
def test_loading_takes_little_more_memory_than_the_layer(model_type, quantization, tmp_path):
    model = Model(model_type, hidden=512, width=256, quantization=quantization)
    size = sum(tensor.nbytes for tensor in model.tensors.values())
    model.tensors["lm_head.weight"] = np.zeros(size, np.uint8)
    cumoe.load(model.save(tmp_path), LAYER)  # Imports are not the layer's.
    tracemalloc.start()
    try:
        cumoe.load(tmp_path, LAYER)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < peak < 1.2 * size
