"""`quantize_checkpoint` and `cumoe quantize`: what they write, and what they leave alone."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import writers
from support import ROOT, assert_same_bits
from synthetic import MODEL_TYPES, Model

import cumoe
from cumoe import (
    FP8_BLOCK,
    FP8_GROUP,
    FP8_ROW,
    FP8_TENSOR,
    INT4,
    INT8_ROW,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    quantize_checkpoint,
)
from cumoe.base.dtypes import BF16, FP16, FP32
from cumoe.base.values import arrays
from cumoe.calibration import importance, quantize_experts
from cumoe.checkpoints.writing import quantizing, writer
from cumoe.checkpoints.writing.encoding import divisor
from cumoe.cli import main
from cumoe.cli.quantize import read_text
from cumoe.formats import PRESETS

LAYERS = (1, 3)
EMBEDDING = "model.embed_tokens.weight"


def whole(model_type="qwen2_moe", **options):
    """A model whose MoE layers are just `LAYERS`, where its family allows that."""
    model = Model(model_type, **options)
    model.config["mlp_only_layers"] = [0, 2]
    model.tensors |= {n.replace(".1.", ".3.", 1): w[::-1].copy() for n, w in model.tensors.items()}
    model.tensors[EMBEDDING] = np.arange(24).reshape(4, 6).astype(BF16)
    return model


@pytest.fixture
def source(tmp_path):
    return whole().save(tmp_path / "source", shards=3)


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "models/saved"


def assert_same_layer(got, want):
    assert (got.experts.up.format, got.experts.act_format) == (
        want.experts.up.format,
        want.experts.act_format,
    )
    for own, other in zip(arrays(got), arrays(want), strict=True):
        assert_same_bits(own, other)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


# What is written.


@pytest.mark.parametrize("format", [*PRESETS.values(), Format("int4", (1, None))], ids=str)
def test_load_reads_back_the_bits_that_it_would_make(format, device, saved, tmp_path):
    source = whole(hidden=256, width=256).save(tmp_path / "source")
    assert quantize_checkpoint(source, saved, {1: None, 3: format}, device=device) == saved
    assert_same_layer(cumoe.load(saved, 3), cumoe.load(source, 3, format=format))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_family(model_type, saved, tmp_path):
    source = whole(model_type, width=96).save(tmp_path / "source")
    formats = dict.fromkeys(cumoe.Checkpoint(source).moe_layers) | {1: NVFP4}
    quantize_checkpoint(source, saved, formats)
    assert_same_layer(cumoe.load(saved, 1), cumoe.load(source, 1, format=NVFP4))


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_biases_and_the_type_of_the_weights(dtype, saved, tmp_path):
    source = whole(dtype=dtype, biases=True, width=256, hidden=256).save(tmp_path / "source")
    quantize_checkpoint(source, saved, INT4)
    assert_same_layer(cumoe.load(saved, 3), cumoe.load(source, 3, format=INT4))


def test_formats_differ_by_layer(source, saved):
    formats = {1: MXFP4, 3: Format("e4m3", (48, 48))}  # whose last blocks are partial
    quantize_checkpoint(source, saved, formats)
    for layer, format in formats.items():
        assert_same_layer(cumoe.load(saved, layer), cumoe.load(source, layer, format=format))


@pytest.mark.parametrize(
    ("format", "act_format"),
    [(FP8_BLOCK, FP8_GROUP), (INT8_ROW, INT8_ROW), (MXFP4, MXFP8), (FP8_ROW, FP8_ROW)],
    ids=str,
)
def test_the_activations_format_is_kept(format, act_format, source, saved):
    quantize_checkpoint(source, saved, format, act_format=act_format)
    want = cumoe.load(source, 1, format=format, act_format=act_format)
    assert_same_layer(cumoe.load(saved, 1), want)


@pytest.mark.parametrize(
    ("element", "act_format"), [("int4", None), ("int8", None), ("int8", INT8_ROW)], ids=str
)
def test_zero_points_where_words_are_not_filled(element, act_format, saved, tmp_path):
    source, format = whole(hidden=42, width=18).save(tmp_path / "source"), Format(element, (1, 6))
    quantize_checkpoint(source, saved, format, act_format=act_format, zero_points=True)
    plain = cumoe.load(source, 1).experts
    want = replace(quantize_experts(plain, format, zero_points=True), act_format=act_format)
    got = cumoe.load(saved, 1).experts
    for role in "gate", "up", "down":
        own, other = getattr(got, role), getattr(want, role)
        assert_same_bits(own.zero, other.zero)
        assert_same_bits(cumoe.dequantize(own), cumoe.dequantize(other))


def test_importances_guide_the_search(source, saved, rng):
    x = rng.standard_normal((64, 128), FP32) * np.geomspace(0.1, 10, 128, dtype=FP32)
    found = {layer: importance(cumoe.load(source, layer), x) for layer in LAYERS}
    quantize_checkpoint(source, saved, NVFP4, importances=found)
    layer = cumoe.load(saved, 3)
    assert_same_layer(layer, cumoe.load(source, 3, format=NVFP4, importance=found[3]))
    assert (layer.shared.up.scale != cumoe.load(source, 3, format=NVFP4).shared.up.scale).any()


def test_any_outer_scale_comes_back_from_its_divisor(rng):
    scales = rng.uniform(1e-6, 1e-3, 200).astype(FP32)
    divisors = [divisor(scale) for scale in scales]
    assert_same_bits((1 / np.concatenate(divisors, dtype=float)).astype(FP32), scales)
    assert {own.dtype.name for own in divisors} == {"float32", "float64"}


def test_other_tensors_and_files_are_copied(source, saved):
    kept = ["tokenizer.json", "LICENSE", "chat templates/tools.jinja", "codec/model.safetensors"]
    for name in [*kept, "pytorch_model.bin", "original/model.pth", ".git/HEAD", "x.gguf"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "vocab.txt").symlink_to(source / "LICENSE")
    before = contents(source)
    quantize_checkpoint(source, saved, INT4)

    assert contents(source) == before
    files = {path.relative_to(saved).as_posix() for path in saved.rglob("*") if path.is_file()}
    shards = {f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)}
    assert files == {*kept, "vocab.txt", "config.json", "model.safetensors.index.json", *shards}
    assert all((saved / name).read_text() == name for name in kept)
    assert len({(saved / name).lstat().st_mode for name in files}) == 1
    old, new = cumoe.Checkpoint(source), cumoe.Checkpoint(saved)
    assert {key: new.config[key] for key in old.config} == old.config
    for name in old.names:
        if "_proj." in name:
            assert name not in new.names and f"{name}_packed" in new.names
        else:
            assert_same_bits(new.read(name), old.read(name))


def test_a_linked_folder_is_copied(source, saved, tmp_path):
    (templates := tmp_path / "elsewhere").mkdir()
    (templates / "tools.jinja").write_text("tools")
    (templates / "back").symlink_to(source)
    (source / "templates").symlink_to(templates)
    (source / "results").symlink_to(saved.parent)
    quantize_checkpoint(source, saved, INT4)
    assert [*saved.glob("*/**/*")] == [saved / "templates/tools.jinja"]
    assert (saved / "templates/tools.jinja").read_text() == "tools"


def test_the_targets_are_just_the_quantized_modules(source, saved):
    quantize_checkpoint(source, saved, {1: None, 3: INT4})
    [group] = config_of(saved)["quantization_config"]["config_groups"].values()
    pattern = "|".join(target.removeprefix("re:") for target in group["targets"])
    names = cumoe.Checkpoint(saved).names
    for module in {name.rpartition(".")[0] for name in names}:
        assert bool(re.match(pattern, module)) == (f"{module}.weight_scale" in names), module
    assert not re.match(pattern, "model.layers.13.mlp.experts.0.up_proj")


def test_a_prediction_layer_is_copied(saved, tmp_path):
    model = whole("qwen3_moe")
    spare = {n.replace("model.layers.1", "mtp.layers.0"): w for n, w in model.tensors.items()}
    model.tensors |= {name: w.copy() for name, w in spare.items()}
    quantize_checkpoint(model.save(tmp_path / "source"), saved, FP8_TENSOR)
    assert cumoe.load(saved, 4).experts.up.dtype == BF16
    assert "auto_map" not in config_of(saved)


def test_one_quantized_layer_is_in_memory_at_a_time(monkeypatch, saved, tmp_path):
    monkeypatch.setattr("synthetic.EXPERTS", 64)
    source = whole("qwen3_moe", hidden=256).save(tmp_path / "source")
    quantize_checkpoint(source, tmp_path / "first", FP8_TENSOR)  # Imports do not count.
    tracemalloc.start()
    try:
        quantize_checkpoint(source, saved, FP8_TENSOR)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * 64 * 3 * 256 * 128


# What is refused, before a weight is read.


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": Format("e5m2", (1, None))}, ValueError, "has no weights in"),
        ({"format": Format("int4", (128, 128))}, ValueError, "has no weights in"),
        ({"format": Format("e2m1", (1, 32))}, ValueError, "has no weights in"),
        ({"format": Format("e4m3", (1, 128), "e8m0")}, ValueError, "has no weights in"),
        ({"format": Format("e4m3", (None, 64))}, ValueError, "has no weights in"),
        ({"format": Format("int4", (1, 96))}, ValueError, "128 columns.* a group size of 32"),
        ({"format": Format("int4", (1, 1))}, ValueError, "an even number of columns"),
        ({"act_format": FP8_BLOCK}, ValueError, "has no activations in FP8_BLOCK"),
        ({"act_format": NVFP4}, ValueError, "needs a calibrated scale"),
        ({"act_format": "checkpoint"}, TypeError, "act_format"),
        ({"format": FP8_TENSOR, "zero_points": True}, ValueError, "are for integer codes"),
        ({"format": "int4"}, TypeError, "must be a Format"),
        ({"format": {1: INT4}}, ValueError, "just the MoE layers, 1, 3, but differs in 3"),
        ({"format": dict.fromkeys([0, 1, 3], INT4)}, ValueError, "differs in 0"),
        ({"format": {1: INT4, 3: "int4"}}, TypeError, r"format\[3\]"),
        ({"format": dict.fromkeys(LAYERS)}, ValueError, "no MoE layer to quantize"),
        ({"importances": {}}, ValueError, "lacks the layers 1, 3"),
        ({"importances": dict.fromkeys(LAYERS, (np.ones((8, 3), FP32),) * 2)}, ValueError, "H"),
        ({"device": "tpu"}, ValueError, "tpu"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_at_once(options, error, message, source, saved, monkeypatch):
    monkeypatch.delattr(cumoe.Checkpoint, "download")
    with pytest.raises(error, match=message):
        quantize_checkpoint(source, saved, **{"format": INT4} | options)
    assert not saved.parent.exists()


def test_a_quantized_source_is_refused(saved, tmp_path):
    source = Model("mixtral", quantization=writers.AWQ).save(tmp_path / "source")
    with pytest.raises(ValueError, match="quantized already"):
        quantize_checkpoint(source, saved, INT4)


def test_a_folder_that_is_read_only_is_refused_at_once(source, saved, tmp_path, monkeypatch):
    monkeypatch.delattr(cumoe.Checkpoint, "download")
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)  # Root ignores chmod.
    with pytest.raises(PermissionError, match="cannot be written to"):
        quantize_checkpoint(source, saved, INT4)


def test_nothing_that_exists_is_written_to(source, tmp_path, monkeypatch):
    monkeypatch.delattr(cumoe.Checkpoint, "download")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "broken").symlink_to("nowhere")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    (tmp_path / "killed/unfinished").mkdir(parents=True)
    before = contents(tmp_path)
    for name, error, message in [
        ("source", ValueError, "within the source"),
        ("source/int4", ValueError, "within the source"),
        ("link/int4", ValueError, "within the source"),
        ("taken/../source/int4", ValueError, "within the source"),
        ("taken", FileExistsError, "has notes.txt already"),
        ("taken/notes.txt", FileExistsError, "is no folder"),
        ("taken/notes.txt/int4", FileExistsError, "notes.txt exists, and is no folder"),
        ("broken", FileExistsError, "is no folder"),
        ("killed", FileExistsError, "still going or was killed"),
    ]:
        with pytest.raises(error, match=message):
            quantize_checkpoint(source, tmp_path / name, INT4)
    assert contents(tmp_path) == before


def test_nothing_is_written_into_a_models_folder_in_the_hubs_cache(tmp_path):
    whole().save(tmp_path / "models--a--b/snapshots/abc")
    with pytest.raises(ValueError, match="within the source"):
        quantize_checkpoint(tmp_path / "models--a--b", tmp_path / "models--a--b/int4", INT4)


def test_the_destination_may_be_the_empty_working_directory(source, saved, monkeypatch):
    saved.mkdir(parents=True)
    monkeypatch.chdir(saved)
    quantize_checkpoint(source, ".", INT4)
    assert cumoe.Checkpoint(".").is_quantized


# What a failure leaves.


def test_a_full_disk_leaves_nothing(source, saved):
    """A limit on a file's size fails a write as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write to .*saved.* too large"):
            quantize_checkpoint(source, saved, INT4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not saved.parent.exists()


@pytest.mark.parametrize("renames", [0, 3, 5, 7], ids=lambda n: f"after {n} renames")
def test_an_interrupt_leaves_nothing(renames, source, saved, monkeypatch):
    """Three shards get their names, and then they, the index and the config move."""
    rename, calls = type(saved).rename, iter(range(99))

    def interrupted(path, target):
        assert not (saved / "config.json").exists()
        if next(calls) == renames:
            raise KeyboardInterrupt
        return rename(path, target)

    saved.mkdir(parents=True)
    monkeypatch.setattr(type(saved), "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(source, saved, INT4)
    assert list(saved.iterdir()) == []


def test_a_weight_that_is_nan_leaves_nothing(saved, tmp_path):
    model = whole()
    model.tensors["model.layers.3.mlp.experts.5.up_proj.weight"][7, 7] = np.nan
    with pytest.raises(ValueError, match=r"layers.3.mlp.experts.5.up_proj.weight holds a NaN"):
        quantize_checkpoint(model.save(tmp_path / "source"), saved, INT4)
    assert not saved.parent.exists()


def test_a_file_that_appears_meanwhile_is_kept(source, saved, monkeypatch):
    def finish(*args, finish=quantizing.finish):
        finish(*args)
        (saved / writer.INDEX).write_text("mine")

    monkeypatch.setattr(quantizing, "finish", finish)
    with pytest.raises(FileExistsError, match=r"index\.json already"):
        quantize_checkpoint(source, saved, INT4)
    assert contents(saved) == {saved / writer.INDEX: b"mine"}


def test_a_process_that_is_killed_leaves_no_checkpoint(source, saved):
    """It has no torch either."""
    code = f"""
import os, sys
sys.modules["torch"] = None
from cumoe.checkpoints.writing.writer import Writer
from cumoe.cli import main
Writer.finish = lambda *_: os.kill(os.getpid(), {signal.SIGKILL})
main(["quantize", *sys.argv[1:], "--format", "int4", "--device", "cpu"])
"""
    run = subprocess.run([sys.executable, "-c", code, source, saved], cwd=ROOT, capture_output=True)
    assert run.returncode == -signal.SIGKILL
    assert b"Quantizing" in run.stderr
    assert os.listdir(saved) == ["unfinished"]
    assert {path.suffix for path in (saved / "unfinished").iterdir()} == {".part"}


# The command.


def command(capsys, *arguments):
    try:
        status = main(["quantize", *map(str, arguments)])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_the_command(source, saved, device, capsys):
    options = ["--format", "int4", "--group-size", 32, "--zero-points", "--act-format", "fp8_row"]
    status, out, _ = command(capsys, source, saved, *options, "--device", device)
    assert status == 0
    assert "2 layers, to Format('int4', (1, 32)), with zero points" in out
    assert re.search(rf"Saved +{saved}: \d+ kB, from 2.\d+ MB", out)
    experts = cumoe.load(saved, 1).experts
    assert (experts.up.format, experts.act_format) == (Format("int4", (1, 32)), FP8_ROW)
    assert experts.up.zero is not None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "required: --format"),
        (["--format", "int3"], "not a format"),
        (["--format", "nvfp4", "--group-size", 32], "--group-size is for formats with float"),
        (["--format", "int4", "--group-size", 0], "--group-size is 0"),
        (["--format", "int4", "--tokens", 9], "--tokens is for the text"),
        (["--format", "int4", "--calibrate", "absent.txt"], "absent.txt"),
        (["--format", "int4", "--calibrate", os.devnull], "has no text"),
        (["--format", "int4", "--calibrate", ROOT / "notebooks/granite_tokens.npy"], "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_command_refuses_in_one_line(options, message, source, saved, capsys):
    status, _, errors = command(capsys, source, saved, *options)
    assert status != 0 and message in errors and errors.count("\n") == 1
    assert not saved.parent.exists()


def test_calibrating_without_transformers_says_what_to_install(source, saved, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cumoe.interop.transformers", None)
    status, _, errors = command(capsys, source, saved, "--format", "int4", "--calibrate", __file__)
    assert status == 1 and 'pip install ".[transformers]"' in errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_as_editors_save_it(encoding, tmp_path):
    (tmp_path / "notes.txt").write_bytes("Grüße\r\nto all".encode(encoding))
    assert read_text(tmp_path / "notes.txt") == "Grüße\nto all"
