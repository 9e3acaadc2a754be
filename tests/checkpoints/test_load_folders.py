"""Checkpoints as people have them: untidy ones load the same, and broken ones say what is wrong."""

import json
import random

import ml_dtypes
import numpy as np
import pytest
from refusals import assert_refused, mutated
from safetensors.numpy import save_file
from support import relative_error
from synthetic import LAYER, Model
from writers import BF16, FP8

import cumoe

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"
WEIGHT = "model.layers.1.mlp.experts.3.up_proj.weight"
SCALE = WEIGHT + "_scale_inv"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.fixture
def model():
    return Model("deepseek_v3", hidden=256, quantization=FP8)


@pytest.fixture
def folder(model, tmp_path):
    return model.save(tmp_path / "model", shards=2)


def assert_same(model, source):
    y = cumoe.load(source, LAYER, act_format=None)(model.x)
    assert relative_error(y, model.output()) < 1e-5


def edit_index(folder, **shards):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= shards
    (folder / INDEX).write_text(json.dumps(index))


def split_file(path):
    """The header and the data of a safetensors file."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join_file(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


# Untidy.


def test_folder_of_symlinks(model, folder, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(f"../model/{file.name}")
    assert_same(model, snapshot)


def test_path_with_spaces_accents_and_brackets(model, tmp_path):
    assert_same(model, str(model.save(tmp_path / "mes modèles [v2]")))


def test_path_from_home(model, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert_same(model, "~/model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(model, folder, encoding):
    for path in (folder / "config.json", folder / INDEX):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same(model, folder)


@pytest.mark.parametrize("shards", [1, 2])
def test_stray_files(model, shards, tmp_path):
    model.save(tmp_path, shards)
    save_file({WEIGHT: np.zeros(3)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "consolidated.safetensors").write_text(LFS_POINTER)
    (tmp_path / "pytorch_model.bin").write_text(LFS_POINTER)
    assert_same(model, tmp_path)


def test_stale_index_beside_a_single_file(model, folder):
    (model.save(folder) / SHARD).unlink()
    assert_same(model, folder)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float64])
def test_scales_in_another_float_type(model, dtype, tmp_path):
    model.tensors |= {n: t.astype(dtype) for n, t in model.tensors.items() if "scale" in n}
    assert_same(model, model.save(tmp_path))


def test_scales_stored_as_exponents(model, tmp_path):
    model.tensors[SCALE] = np.array([[0.25, 8]]).astype(ml_dtypes.float8_e8m0fnu)
    assert cumoe.load(model.save(tmp_path), LAYER).experts.up.scale[3].tolist() == [[0.25, 8]]


def test_missing_shard_of_another_layer(model, folder):
    edit_index(folder, **{"model.layers.10.mlp.gate.weight": "absent.safetensors"})
    assert_same(model, folder)


def test_unused_input_scales(model, tmp_path):
    model.tensors[WEIGHT.replace("weight", "input_scale")] = np.ones((), np.float32)
    assert_same(model, model.save(tmp_path))


# Broken files.


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_shard(folder, length):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:length])
    assert_refused(folder, ValueError, SHARD, "truncated")


@pytest.mark.parametrize("file", [SHARD, INDEX, "config.json"])
def test_lfs_pointer(folder, file):
    (folder / file).write_text(LFS_POINTER)
    assert_refused(folder, ValueError, file, "Git LFS pointer")


@pytest.mark.parametrize("file", [SHARD, INDEX, "config.json"])
def test_missing_file(folder, file):
    (folder / file).unlink()
    assert_refused(folder, FileNotFoundError, str(folder), file)


@pytest.mark.parametrize(
    ("file", "cause"),
    [(SHARD, "not safetensors"), (INDEX, "not valid JSON"), ("config.json", "not valid JSON")],
)
def test_web_page_saved_in_place_of_a_file(folder, file, cause):
    (folder / file).write_text("<!DOCTYPE html>\n<title>Sign in</title>\n")
    assert_refused(folder, ValueError, file, cause)


def test_only_pickles(model, tmp_path):
    (model.save(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, ValueError, "only pickled weights", "pytorch_model.bin")


@pytest.mark.parametrize("target", [f"../model/{SHARD}", f"..\\{SHARD}", "{folder}/" + SHARD])
def test_index_pointing_outside(folder, target):
    edit_index(folder, **{WEIGHT: target.format(folder=folder)})
    assert_refused(folder, ValueError, INDEX, "points outside")


def test_index_naming_the_wrong_shard(folder):
    edit_index(folder, **dict.fromkeys([WEIGHT, SCALE], SHARD))
    assert_refused(folder, ValueError, SHARD, "lacks", WEIGHT)


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [([0, 2**40], "truncated"), ([0, 4], "has 4 bytes"), ([-8, 0], "malformed entry")],
)
def test_header_with_wrong_offsets(model, offsets, cause, tmp_path):
    path = model.save(tmp_path) / "model.safetensors"
    header, data = split_file(path)
    header[SCALE]["data_offsets"] = offsets
    join_file(path, header, data)
    assert_refused(tmp_path, ValueError, "model.safetensors", cause)


# Wrong tensors.


@pytest.mark.parametrize("name", [WEIGHT, SCALE, "model.layers.1.mlp.gate.e_score_correction_bias"])
def test_missing_tensor(model, name, tmp_path):
    del model.tensors[name]
    assert_refused(model.save(tmp_path), ValueError, f"has no tensor {name}")


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (SCALE, np.ones((2, 1), np.float32), "is [2, 1], but config.json implies [1, 2]"),
        (SCALE, np.array([[1, np.nan]], np.float32), "NaN"),
        (SCALE, np.array([[np.inf, 1]], np.float16), "infinity"),
        (WEIGHT, np.ones((128, 256), np.int8), "is I8, but should be F8_E4M3"),
        (WEIGHT.replace("weight", "bias"), np.ones(128, np.float32), "has no place in the layer"),
    ],
)
def test_wrong_tensor(model, name, tensor, cause, tmp_path):
    model.tensors[name] = tensor
    assert_refused(model.save(tmp_path), ValueError, name, cause)


def test_nan_in_stacked_scales(tmp_path):
    model = Model("qwen3_moe", quantization=FP8, transformers5=True)
    model.tensors[model.prefix + "experts.down_proj_scale_inv"][5] = np.nan
    assert_refused(model.save(tmp_path), ValueError, "experts.down_proj_scale_inv", "NaN")


# Wrong configs.


@pytest.mark.parametrize(
    ("keys", "phrases"),
    [
        ({"model_type": "llama"}, ["model_type", '"llama"', "mixtral", "qwen3_moe"]),
        ({"hidden_size": None}, ["config.json", "hidden_size is missing"]),
        ({"hidden_size": "256"}, ['hidden_size is "256"', "integer"]),
        ({"hidden_act": "gelu"}, ['hidden_act is "gelu"', "silu"]),
        ({"num_experts_per_tok": 9}, ["num_experts_per_tok is 9", "1 to 8"]),
        ({"n_routed_experts": 16}, ["gate.weight is [8, 256]", "[16, 256]"]),
        ({"moe_intermediate_size": 64}, ["gate_proj.weight is [128, 256]", "[64, 256]"]),
        ({"n_shared_experts": 0}, ["shared_experts.down_proj.weight", "has no place"]),
        ({"quantization_config": None}, ["gate_proj.weight is F8_E4M3", "BF16"]),
    ],
)
def test_wrong_config(model, keys, phrases, tmp_path):
    model.config |= keys
    assert_refused(model.save(tmp_path), ValueError, *phrases)


# Wrong requests.


@pytest.mark.parametrize(
    ("layer", "cause"), [(0, "is dense"), (4, "does not exist"), (-1, "does not exist")]
)
def test_dense_or_absent_layer(folder, layer, cause):
    assert_refused(folder, ValueError, f"layer {layer} {cause}", "layers are 1-3", layer=layer)


def test_layer_without_tensors(folder):
    assert_refused(folder, ValueError, "no tensors named model.layers.2.mlp.", layer=2)


def test_wrong_arguments(folder):
    assert_refused(folder, TypeError, "layer is '1'", layer="1")
    assert_refused(folder, TypeError, "act_format is 'fp8'", act_format="fp8")
    assert_refused(folder, TypeError, "format", "Format", format="mxfp4")
    assert_refused(folder, ValueError, "quantized already", "MXFP4", format=cumoe.MXFP4)
    assert_refused(folder, ValueError, "revision", revision="main")
    assert_refused(folder / "absent", ValueError, "device is 'gpu'", device="gpu")
    assert_refused(None, TypeError, "source is None")
    assert_refused(folder / SHARD, NotADirectoryError, SHARD, "give the folder")
    assert_refused(folder / "absent", FileNotFoundError, "no such folder")
    assert_refused(str(folder / "absent"), FileNotFoundError, "no such folder")


# Anything else.


@pytest.mark.parametrize("file", ["config.json", INDEX, SHARD])
def test_mutations_load_or_raise_errors_of_our_own(folder, file):
    rng, path, messages = random.Random(0), folder / file, []
    original, data = split_file(path) if file == SHARD else (json.loads(path.read_text()), None)
    for _ in range(200):
        if file == SHARD:
            join_file(path, mutated(original, rng), data)
        else:
            path.write_text(json.dumps(mutated(original, rng)))
        try:
            cumoe.load(folder, LAYER)
        except (ValueError, OSError) as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert [m for m in messages if str(folder) not in m or "\n" in m] == []
