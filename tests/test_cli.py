"""The `cumoe` command."""

import json
import os
import re
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from support import ROOT, VECTORS

from cumoe.cli import machine, main, models
from cumoe.formats import PRESETS

FP8_FOLDER = VECTORS / "checkpoints/deepseek_v3_fp8_block"
BF16_FOLDER = VECTORS / "checkpoints/qwen3_moe_bf16"


def cumoe(capsys, *arguments):
    """The exit status, the report's sections by their labels, and stderr but for progress."""
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    sections = re.findall(r"^(\w+) +(.*(?:\n .*)*)", printed.out, re.MULTILINE)
    errors = [line for line in printed.err.splitlines() if line and not line.startswith("Reading:")]
    return status, dict(sections), errors


def number(text):
    return float(text.split()[0])


@pytest.fixture
def installed(monkeypatch):
    """The packages of a machine that has a driver: none, until a test adds them."""
    packages = {}
    monkeypatch.setattr(machine, "version", packages.get)
    monkeypatch.setattr(machine, "driver_version", lambda: "13.0")
    return packages


@pytest.mark.parametrize(
    ("folder", "k", "experts", "least", "most"),
    [(FP8_FOLDER, 3, 8, 0.01, 0.06), (BF16_FOLDER, 3, 6, 0.0005, 0.015)],
    ids=["fp8", "bf16"],
)
def test_run_a_checkpoint(folder, k, experts, least, most, device, capsys):
    status, report, errors = cumoe(
        capsys, "run", folder, "--layer", 1, "--tokens", 50, "--device", device
    )
    assert (status, errors) == (0, [])
    assert list(report) == ["Device", "Layer", "Kernels", "Load", "Time", "Error"]
    assert ("CPU" if device == "cpu" else "cuda:") in report["Device"]
    assert ("reference" if device == "cpu" else "gem") in report["Kernels"]
    load = [int(count) for count in report["Load"].partition(":")[2].split()]
    assert (len(load), sum(load)) == (experts, 50 * k)
    assert number(report["Time"]) > 0
    assert least < number(report["Error"]) < most


@pytest.mark.parametrize("name", sorted(path.name for path in (VECTORS / "checkpoints").iterdir()))
def test_run_every_scheme(name, device, capsys):
    folder = VECTORS / "checkpoints" / name
    status, report, errors = cumoe(capsys, "run", folder, "--layer", 1, "--device", device)
    assert (status, errors) == (0, [])
    assert "static scales" not in report["Layer"]  # Where there are any, each expert has its own.


def test_run_with_static_scales(device, monkeypatch, capsys):
    scale = np.array([0.02], np.float32)
    monkeypatch.setattr("cumoe.checkpoints.experts.static", lambda projections: scale)
    folder = VECTORS / "checkpoints/mixtral_fp8_static"
    status, report, errors = cumoe(capsys, "run", folder, "--layer", 1, "--device", device)
    assert (status, errors) == (0, [])
    assert "static scales" in report["Layer"]


@pytest.mark.parametrize("name", PRESETS)
def test_run_with_a_format(name, device, capsys):
    status, report, errors = cumoe(
        capsys, "run", BF16_FOLDER, "--layer", 1, "--format", name.lower(), "--device", device
    )
    assert (status, errors) == (0, [])
    assert f"format={name}, act_format=None" in report["Layer"]
    assert number(report["Error"]) < 0.015
    bound = float(report["Loss"].split()[-1])
    assert bound / 10 < number(report["Loss"]) < bound


@pytest.mark.parametrize(
    ("options", "weights", "activations"),
    [
        ("--act-format none", "FP8_BLOCK", None),
        ("--format mxfp4", "MXFP4", None),
        ("--format INT4 --act-format fp8-row", "INT4", "FP8_ROW"),
        ("--format int8_row --act-format int8_row", "INT8_ROW", "INT8_ROW"),
        ("--format nvfp4 --act-format nvfp4", "NVFP4", "NVFP4"),
    ],
)
def test_run_the_demo_in_other_formats(options, weights, activations, device, monkeypatch, capsys):
    times = 8 if device == "cpu" else 1  # NumPy gets an eighth
    small = models.DEMO._replace(experts=16, local=16, hidden=256 * times, inner=128 * times)
    monkeypatch.setattr(models, "DEMO", small)
    arguments = *options.split(), "--tokens", 256 // times, "--device", device
    status, report, errors = cumoe(capsys, "run", *arguments)
    assert (status, errors) == (0, [])
    assert f"format={weights}, act_format={activations}" in report["Layer"]
    assert ("Loss" in report) == ("--format" in options)


def test_weights_that_lose_too_much_fail(monkeypatch, capsys):
    module = import_module("cumoe.checkpoints.experts")
    quantize = module.quantize
    monkeypatch.setattr(module, "quantize", lambda x, format, **_: quantize(x + x, format))
    arguments = "run", BF16_FOLDER, "--layer", 1, "--format", "int4", "--device", "cpu"
    status, _, (error,) = cumoe(capsys, *arguments)
    assert status == 1
    assert "the loss" in error


def test_run_defaults_to_the_first_moe_layer(capsys):
    status, report, _ = cumoe(capsys, "run", FP8_FOLDER, "--tokens", 1, "--device", "cpu")
    assert status == 0
    assert "layer 1\n" in report["Layer"]


def test_run_with_no_arguments_needs_no_network():
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "cumoe", "run"]
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert "format=FP8_BLOCK, act_format=FP8_GROUP" in printed
    assert ("No GPU" in printed) == ("H=7168" not in printed) == bool(machine.gpu_problems())


def test_run_says_why_it_uses_numpy(installed, capsys):
    status, report, _ = cumoe(capsys, "run", FP8_FOLDER, "--tokens", 4)
    assert status == 0
    assert re.search(r"NumPy\s+No GPU: CuPy is not installed: pip install", report["Device"])


@pytest.mark.parametrize(
    ("rows", "factor", "cause"),
    [(np.s_[:], 1.02, "over the bound"), (0, np.nan, "NaN"), (1, np.inf, "infinity")],
    ids=["2% off", "NaN in the sample", "infinity elsewhere"],
)
def test_a_wrong_output_fails(rows, factor, cause, monkeypatch, capsys):
    module = import_module("cumoe.cli.run")
    measure = module.measure

    def spoiled(layer, x):
        result = measure(layer, x)
        result.output[rows] = result.output[rows].astype(np.float32) * factor
        return result

    monkeypatch.setattr(module, "measure", spoiled)
    status, _, (error,) = cumoe(capsys, "run", BF16_FOLDER, "--layer", 1, "--device", "cpu")
    assert status == 1
    assert cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required"),
        (["walk"], "invalid choice"),
        (["run", "--tokens", "many"], "--tokens"),
        (["run", "--tokens", 0], "--tokens is 0"),
        (["run", "--layer", 3], "name one too"),
        (["run", "--format", "fp4"], "known: fp8_tensor"),
        (["run", "--act-format", "bf8"], "nvfp4, none, checkpoint"),
        (["run", FP8_FOLDER, "--format", "mxfp4"], "quantized already"),
        (["run", "--device", "gpu"], "device is 'gpu'"),
        (["run", "--device", "cuda:99"], "cumoe info"),
        (["run", FP8_FOLDER, "--layer", 0], "layer 0 is dense"),
        (["run", VECTORS], "has no file config.json"),
        (["run", VECTORS / "absent"], "no such folder"),
    ],
)
def test_a_mistake_prints_one_line(arguments, cause, capsys):
    status, _, (error,) = cumoe(capsys, *arguments)
    assert status != 0
    assert cause in error


@pytest.mark.parametrize("arguments", [["info"], ["run", "--device", "cpu"], ["--help"]], ids=str)
def test_a_closed_pipe_prints_nothing(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "cumoe", *arguments],
            stdout=pipe,
            stderr=subprocess.PIPE,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": ""},
        )
    assert (done.returncode, done.stderr) == (141, b"")


def test_info_names_what_is_installed(capsys):
    status, report, _ = cumoe(capsys, "info")
    assert status == 0
    assert f"numpy {np.__version__}" in report["Core"]
    assert (report["Missing"] == "nothing") == report["Device"].startswith("cuda:")


def test_info_describes_a_checkpoint_from_its_config_alone(capsys, tmp_path):
    (tmp_path / "config.json").write_bytes((FP8_FOLDER / "config.json").read_bytes())
    status, report, errors = cumoe(capsys, "info", tmp_path)
    assert (status, errors) == (0, [])
    assert report["Experts"] == report["Shared"] == "FP8_BLOCK weights, FP8_GROUP activations"
    assert report["Memory"].startswith("987 kB for one MoE layer")
    status, _, (error,) = cumoe(capsys, "info", tmp_path, "--format", "int4")
    assert status == 1
    assert "quantized already" in error


def test_info_gives_the_memory_of_a_format(capsys):
    _, report, _ = cumoe(capsys, "info", BF16_FOLDER, "--format", "mxfp4")
    layer = import_module("cumoe").load(BF16_FOLDER, 1, format=PRESETS["MXFP4"])
    assert f"memory={report['Memory'].partition(' for')[0]}," in repr(layer)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"model_type": "qwen3"}, "the nearest are qwen3_moe"),
        ({"mlp_only_layers": list(range(100))}, "is a dense model"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
    ],
)
def test_info_says_why_a_checkpoint_will_not_load(keys, phrase, capsys, tmp_path):
    config = json.loads((BF16_FOLDER / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | keys))
    status, report, (error,) = cumoe(capsys, "info", tmp_path)
    assert (status, report) == (1, {})
    assert phrase in error


def test_info_says_if_only_the_moe_layers_will_load(capsys, tmp_path):
    config = json.loads((BF16_FOLDER.with_name("qwen3_moe_w4a16_ct") / "config.json").read_text())
    rotation = {"type": "hadamard", "apply": [{"targets": ["re:.*attn"], "location": "q_attn"}]}
    config["quantization_config"]["transform_config"] = {"config_groups": {"R3": rotation}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, report, _ = cumoe(capsys, "info", tmp_path)
    assert status == 0 and "not as a whole model" in report["Loads"] and "R3" in report["Loads"]


def test_info_lists_the_architectures_that_the_kernels_are_compiled_for(capsys):
    pytest.importorskip("cupy")
    architectures = import_module("cumoe.runtime.device").ARCHITECTURES
    _, report, _ = cumoe(capsys, "info")
    assert report["Supports"].split(", ") == [f"sm_{number}" for number in architectures]


@pytest.mark.parametrize(
    ("packages", "commands"),
    [
        ([], ['CuPy is not installed: pip install ".[cu12]"']),
        (["cupy-cuda13x"], ['numba-cuda is not installed: pip install ".[cu13]"']),
        (["cupy-cuda12x", "cupy-cuda13x"], ["pip uninstall cupy-cuda12x cupy-cuda13x"]),
    ],
)
def test_info_says_how_to_get_what_is_missing(packages, commands, installed, capsys):
    installed.update(dict.fromkeys(packages, "14.2"))
    _, report, _ = cumoe(capsys, "info")
    assert [command for command in commands if command not in report["Missing"]] == []
