"""Checkpoints as people have them: untidy ones load the same, and broken ones say what is wrong."""

import json
import pickle
import random

import ml_dtypes
import numpy as np
import pytest
from refusals import assert_refused, count_refusals, mutated
from safetensors.numpy import save_file
from support import relative_error
from synthetic import LAYER, MODEL_TYPES, Model
from writers import AWQ, BF16, COMPRESSED_MXFP4, FP8, MODELOPT_NVFP4, MXFP4

import cumoe

INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"
WEIGHT = "model.layers.1.mlp.experts.3.up_proj.weight"
SCALE = WEIGHT + "_scale_inv"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
NARROW_SCALES = {
    "e4m3": (MODELOPT_NVFP4, ml_dtypes.float8_e4m3fn),
    "e8m0": (COMPRESSED_MXFP4, ml_dtypes.float8_e8m0fnu),
}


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


@pytest.mark.parametrize("branch", ["main", "v2"])
@pytest.mark.parametrize("given", ["", "snapshots/0a1b2c"], ids=["model", "snapshot"])
def test_hub_cache(model, folder, given, branch, tmp_path):
    cache = tmp_path / "models--us--model"
    for part in ("refs", "blobs", "snapshots/0a1b2c"):
        (cache / part).mkdir(parents=True)
    (cache / "refs" / branch).write_text("0a1b2c")
    if branch == "main":
        (cache / "snapshots/0000").mkdir()
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(cache / f"blobs/{number}")
        (cache / "snapshots/0a1b2c" / file.name).symlink_to(f"../../blobs/{number}")
    assert_same(model, cache / given)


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


def test_stale_link_beside_an_index(model, folder):
    (folder / "model.safetensors").symlink_to("../blobs/0a1b")
    assert_same(model, folder)


def test_stale_index_beside_a_single_file(model, folder):
    (model.save(folder) / SHARD).unlink()
    assert_same(model, folder)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float64])
def test_scales_in_another_float_type(model, dtype, tmp_path):
    model.tensors |= {n: t.astype(dtype) for n, t in model.tensors.items() if "scale" in n}
    assert_same(model, model.save(tmp_path))


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float8_e4m3fn", "float8_e5m2"])
def test_scales_in_8_bits(model, name, tmp_path):
    model.tensors[SCALE] = np.array([[0.25, 8]]).astype(getattr(ml_dtypes, name))
    assert cumoe.load(model.save(tmp_path), LAYER).experts.up.scale[3].tolist() == [[0.25, 8]]


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("kind", NARROW_SCALES)
@pytest.mark.parametrize(
    "which", ["weight_scale", WEIGHT + "_scale"], ids=["all experts", "one expert"]
)
def test_8_bit_scales_in_a_wider_type(which, kind, dtype, tmp_path):
    writer, narrow = NARROW_SCALES[kind]
    model = Model("qwen3_moe", quantization=writer)
    for name, tensor in model.tensors.items():
        if name.endswith(which):
            model.tensors[name] = tensor.view(narrow).astype(dtype)
    assert_same(model, model.save(tmp_path))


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


@pytest.mark.parametrize("file", [INDEX, "config.json"])
def test_empty_json(folder, file):
    (folder / file).write_text("")
    assert_refused(folder, ValueError, file, "is empty")


def test_shard_whose_download_was_resumed_too_early(folder):
    content = (folder / SHARD).read_bytes()
    (folder / SHARD).write_bytes(content[:-20] + content[-40:])
    assert_refused(folder, ValueError, SHARD, f"header accounts for {len(content)}")


@pytest.mark.parametrize("main", [None, b"", b"0c", b"\xff\xfe"], ids=repr)
def test_hub_cache_that_does_not_say_which_snapshot(main, tmp_path):
    for part in ("refs", "snapshots/0a", "snapshots/0b"):
        (tmp_path / part).mkdir(parents=True)
    if main is not None:
        (tmp_path / "refs/main").write_bytes(main)
    assert_refused(tmp_path, ValueError, str(tmp_path), "refs/main names none of 0a, 0b")


@pytest.mark.parametrize("file", [SHARD, INDEX, "config.json"])
def test_link_whose_target_is_gone(folder, file):
    (folder / file).unlink()
    (folder / file).symlink_to("../blobs/0a1b")
    assert_refused(folder, FileNotFoundError, file, "link to ../blobs/0a1b, which is missing")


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


@pytest.mark.parametrize("stray", ["notes.txt", "training_args.bin", "adapter_model.safetensors"])
def test_only_pickles(model, stray, tmp_path):
    (model.save(tmp_path) / "model.safetensors").rename(tmp_path / stray)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(model.tensors))
    assert_refused(tmp_path, ValueError, "only pickled weights", "pytorch_model.bin")


def test_shards_with_no_index_beside_pickles(model, folder):
    (folder / INDEX).unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(model.tensors))
    assert_refused(folder, FileNotFoundError, INDEX)


@pytest.mark.parametrize("target", [f"../model/{SHARD}", f"..\\{SHARD}", "{folder}/" + SHARD])
def test_index_pointing_outside(folder, target):
    edit_index(folder, **{WEIGHT: target.format(folder=folder)})
    assert_refused(folder, ValueError, INDEX, "points outside")


@pytest.mark.parametrize("target", ["", SHARD + "\n", "\0"], ids=repr)
def test_index_with_no_usable_name(folder, target):
    edit_index(folder, **{WEIGHT: target})
    assert_refused(folder, ValueError, INDEX, repr(target))


def test_index_naming_the_wrong_shard(folder):
    edit_index(folder, **dict.fromkeys([WEIGHT, SCALE], SHARD))
    assert_refused(folder, ValueError, SHARD, "lacks", WEIGHT)


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [([0, 2**40], "truncated"), ([0, 4], "wrong offsets"), ([-8, 0], "malformed entry")],
)
def test_header_with_wrong_offsets(model, offsets, cause, tmp_path):
    path = model.save(tmp_path) / "model.safetensors"
    header, data = split_file(path)
    header[SCALE]["data_offsets"] = offsets
    join_file(path, header, data)
    assert_refused(tmp_path, ValueError, "model.safetensors", cause)


def test_header_that_gives_two_tensors_the_same_bytes(model, tmp_path):
    path = model.save(tmp_path) / "model.safetensors"
    header, data = split_file(path)
    header[WEIGHT] = header[WEIGHT.replace(".3.", ".2.")]
    join_file(path, header, data)
    assert_refused(tmp_path, ValueError, "model.safetensors", WEIGHT[:26], "overlaps")


def test_header_whose_type_does_not_fill_the_bytes(model, tmp_path):
    path = model.save(tmp_path) / "model.safetensors"
    header, data = split_file(path)
    header[SCALE]["dtype"] = "F16"
    join_file(path, header, data)
    assert_refused(tmp_path, ValueError, SCALE, "has 8 bytes, but its shape needs 4")


@pytest.mark.parametrize(("length", "cause"), [(10**7, "truncated"), (2**63, "claims a header")])
def test_header_longer_than_its_file(folder, length, cause):
    (folder / SHARD).write_bytes(length.to_bytes(8, "little") + (folder / SHARD).read_bytes()[8:])
    assert_refused(folder, ValueError, SHARD, cause, str(length)[:-1])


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
        (SCALE, np.array([[1e300, 1]]), "infinity"),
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


@pytest.mark.parametrize("kind", NARROW_SCALES)
@pytest.mark.parametrize("value", [0.3, 3e38])
def test_a_wide_scale_that_8_bits_cannot_hold(kind, value, tmp_path):
    writer, narrow = NARROW_SCALES[kind]
    model, name = Model("qwen3_moe", quantization=writer), WEIGHT + "_scale"
    model.tensors[name] = model.tensors[name].view(narrow).astype(np.float32)
    model.tensors[name][-1, -1] = value
    assert_refused(model.save(tmp_path), ValueError, name, f"no {kind} value")


def test_awq_groups_are_not_guessed_from_the_scales(tmp_path):
    model = Model("qwen3_moe", hidden=256, quantization=AWQ)
    model.config["quantization_config"] = AWQ.but(group_size=AWQ.config["group_size"] + 8).config
    assert_refused(model.save(tmp_path), ValueError, "gate_proj.scales", "does not divide")


# Wrong configs.


@pytest.mark.parametrize(
    ("keys", "phrases"),
    [
        ({"model_type": "llama"}, ["model_type", '"llama"', "the nearest are llama4"]),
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


@pytest.mark.parametrize(
    ("keys", "phrases"),
    [
        ({"n_group": 3}, ["n_group", "must divide the 8 experts"]),
        ({"n_group": 8}, ["n_group", "groups of one expert"]),
        ({"topk_group": 5}, ["topk_group", "is 5, but must be from 1 to 4"]),
        ({"num_experts_per_tok": 5}, ["num_experts_per_tok", "keeps only 4 experts"]),
        ({"n_routed_experts": 4100}, ["n_routed_experts is 4100", "1 to 4096"]),
        ({"num_hidden_layers": 10**7}, ["num_hidden_layers is 10000000"]),
    ],
)
def test_wrong_config_is_refused_before_the_weights_are_needed(model, keys, phrases, tmp_path):
    model.config |= keys
    (model.save(tmp_path) / "model.safetensors").unlink()
    assert_refused(tmp_path, ValueError, "config.json", *phrases)


def test_groups_beyond_the_gpu_are_refused_before_the_weights_are_needed(
    model, monkeypatch, tmp_path
):
    pytest.importorskip("cupy")
    monkeypatch.setattr("cumoe.checkpoints.request.check_device", lambda device: 0)
    model.config |= {"n_routed_experts": 128, "n_group": 64}
    (model.save(tmp_path) / "model.safetensors").unlink()
    assert_refused(tmp_path, ValueError, "config.json", "GPU takes at most 32", device="cuda")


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
    assert_refused(folder, TypeError, "act_format is array", act_format=np.ones(3))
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
    rng, path = random.Random(0), folder / file
    original, data = split_file(path) if file == SHARD else (json.loads(path.read_text()), None)
    texts = (json.dumps(mutated(original, rng)).encode() for _ in range(200))
    if file == SHARD:
        texts = (len(text).to_bytes(8, "little") + text + data for text in texts)
    assert count_refusals(path, texts) > 100


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_mutated_configs_of_every_family(model_type, tmp_path):
    model, rng = Model(model_type, hidden=32, width=32), random.Random(0)
    path = model.save(tmp_path) / "config.json"
    texts = (json.dumps(mutated(model.config, rng)).encode() for _ in range(100))
    assert count_refusals(path, texts) > 50


def test_damaged_bytes_of_a_header(tmp_path):
    """A header that still loads gives the same layer."""
    model, rng = Model("gpt_oss", hidden=32, width=32, quantization=MXFP4), random.Random(0)
    path = model.save(tmp_path) / "model.safetensors"
    content, header_bytes = path.read_bytes(), path.stat().st_size - len(split_file(path)[1])

    def damaged():
        at = rng.randrange(header_bytes)
        byte = rng.choice([rng.randbytes(1), str(rng.randrange(10)).encode()])
        return content[:at] + byte * rng.choice([0, 1, 1, 1, 2]) + content[at + 1 :]

    contents = (damaged() for _ in range(1000))
    assert count_refusals(path, contents, lambda: assert_same(model, tmp_path)) > 900
