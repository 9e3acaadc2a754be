"""`Checkpoint`, and what it says of a config before any weight is read."""

import json

import numpy as np
import pytest
from refusals import assert_refused
from support import ROOT, assert_same_bits, relative_error
from synthetic import EXPERTS, LAYER, Model
from writers import FP8

import cumoe
from cumoe.checkpoints.families import FAMILIES
from cumoe.checkpoints.storage.folder import Folder


def move_to(model, prefix):
    """The layer's tensors, named as another layer's."""
    return {name.replace(model.prefix, prefix): t for name, t in model.tensors.items()}


def config_alone(model, folder, **keys):
    model.config |= keys
    (folder / "config.json").write_text(json.dumps(model.config))
    return folder


def test_the_index_and_each_header_are_read_once(monkeypatch, tmp_path):
    model, spans, read = Model("deepseek_v3", quantization=FP8), [], Folder.read
    model.tensors |= move_to(model, "model.layers.2.mlp.")
    checkpoint = cumoe.Checkpoint(model.save(tmp_path, shards=2))
    monkeypatch.setattr(Folder, "read", lambda files, span: spans.append(span) or read(files, span))
    for layer in (1, 2, 1):
        y = checkpoint.layer(layer, act_format=None)(model.x)
        assert relative_error(y, model.output()) < 1e-5
    assert len(spans) == len(set(spans)) > 0


@pytest.mark.parametrize("transformers5", [False, True], ids=["modules", "stacks"])
def test_names_and_tensors(transformers5, tmp_path):
    model = Model("qwen2_moe", quantization=FP8, transformers5=transformers5)
    block = set(model.tensors)
    model.tensors["model.layers.1.mlp_norm.weight"] = np.arange(3, dtype=np.int16)
    checkpoint = cumoe.Checkpoint(model.save(tmp_path, shards=2))
    assert (checkpoint.config, checkpoint.is_quantized) == (model.config, True)
    assert checkpoint.download() == tmp_path
    assert set(checkpoint.names) == set(model.tensors)
    assert set(checkpoint.layer_names(LAYER)) == block
    others = {f"{model.prefix}{name}.weight" for name in ("gate", "shared_expert_gate")}
    assert block - set(checkpoint.expert_names(LAYER)) == others
    for name, tensor in model.tensors.items():
        assert checkpoint.read(name).dtype == tensor.dtype
        assert_same_bits(checkpoint.read(name), tensor)
    with pytest.raises(ValueError, match=r"has no tensor model\.layers$"):
        checkpoint.read("model.layers")


def test_a_prediction_layer_is_one_that_has_tensors(tmp_path):
    model = Model("glm4_moe")
    model.config["num_nextn_predict_layers"] = 3
    assert cumoe.Checkpoint(model.save(tmp_path)).prediction_layers == []
    assert_refused(tmp_path, ValueError, "layer 4 does not exist", layer=4)

    model.tensors |= move_to(model, "model.layers.5.mlp.")
    model.tensors["model.layers.4.mlp.up_proj.weight"] = np.zeros(1, np.float32)
    checkpoint = cumoe.Checkpoint(model.save(tmp_path))
    assert (checkpoint.moe_layers, checkpoint.prediction_layers) == ([1, 2, 3], [5])
    assert relative_error(checkpoint.layer(5)(model.x), model.output()) < 1e-5
    assert_refused(tmp_path, ValueError, "layer 4 is dense", "are 1-3, 5", layer=4)


def test_importances_reach_their_experts_and_projections(rng, tmp_path):
    folder = Model("granitemoe", hidden=256).save(tmp_path)
    importance = tuple(rng.lognormal(0, 2, (EXPERTS, n)).astype(np.float32) for n in (256, 128))
    plain = cumoe.load(folder, LAYER).experts
    share = cumoe.parallel.Share(1, 2)
    got = cumoe.load(folder, LAYER, format=cumoe.INT4, importance=importance, share=share).experts
    for name, columns in zip(("gate", "up", "down"), (importance[0], *importance), strict=True):
        want = cumoe.quantize(getattr(plain, name)[4:], cumoe.INT4, importance=columns[4:])
        assert_same_bits(cumoe.dequantize(getattr(got, name)), cumoe.dequantize(want))

    assert_refused(folder, ValueError, "pass format=", importance=importance)
    assert_refused(folder, TypeError, "pair", format=cumoe.INT4, importance=importance[0])
    assert_refused(folder, ValueError, "H=256", format=cumoe.INT4, importance=importance[::-1])


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"model_type": "qwen3_6_moe"}, "the nearest are qwen3_5_moe, qwen3_moe"),
        ({"model_type": None}, "model_type is missing"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, '"bitsandbytes"'),
        ({"num_experts": 16}, "num_experts and n_routed_experts mean the same, but they differ"),
        ({"mlp_layer_types": ["dense", "sparse"]}, "mlp_layer_types lists 2 of 4 layers"),
        ({"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ({"model_type": "ernie4_5_moe", "moe_norm_min": 0.9}, "moe_norm_min is 0.9"),
        ({"model_type": "deepseek_v2"}, "norm_topk_prob is true"),
        ({"model_type": "step3p5", "moe_layers_enum": "1,two"}, "moe_layers_enum is [1, 'two']"),
    ],
)
def test_what_is_refused_by_the_config_alone(keys, phrase, tmp_path):
    with pytest.raises(ValueError) as caught:
        cumoe.Checkpoint(config_alone(Model("deepseek_v3"), tmp_path, **keys))
    assert phrase in str(caught.value)
    assert len(str(caught.value)) < len(str(tmp_path)) + 250


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({"model_type": "glm_moe_dsa", "first_k_dense_replace": 2}, [2, 3]),
        ({"model_type": "glm_moe_dsa", "mlp_layer_types": ["sparse", "dense"] * 3}, [0, 2]),
        ({"model_type": "mimo_v2", "moe_layer_freq": [0, 1, 0, 1]}, [1, 3]),
        ({"model_type": "step3p5", "moe_layers_enum": "0, 2,4"}, [0, 2]),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-E"}, [1, 4]),
        ({"model_type": "ernie4_5_moe", "moe_layer_end_index": 2}, [1, 2]),
        ({"model_type": "ernie4_5_moe", "moe_layer_interval": 2}, [1, 3]),
        ({"model_type": "gemma4_text", "enable_moe_block": False}, []),
        ({"model_type": "granitemoehybrid", "n_routed_experts": 0}, []),
    ],
)
def test_moe_layers_as_published_configs_give_them(keys, layers, tmp_path):
    folder = config_alone(Model("glm4_moe"), tmp_path, shared_intermediate_size=64, **keys)
    assert cumoe.Checkpoint(folder).moe_layers == layers


def test_a_list_gives_each_layer_its_own_value(tmp_path):
    model = Model("olmoe")
    model.config["num_experts_per_tok"] = [1, 3, 1, 1]
    assert cumoe.load(model.save(tmp_path), LAYER).router.k == 3


def test_the_docs_name_every_family():
    page = (ROOT / "docs/checkpoints.md").read_text("utf-8")
    assert [name for name in FAMILIES if f"`{name}`" not in page] == []
