"""`cumoe compare` and `cumoe bench`."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, VECTORS, put, relative_error

import cumoe
from cumoe.base.dtypes import BF16, FP32
from cumoe.cli import floor, main
from cumoe.cli.models import MODELS, random_layer
from cumoe.formats import PRESETS

FP8_FOLDER = VECTORS / "checkpoints/deepseek_v3_fp8_block"
BF16_FOLDER = VECTORS / "checkpoints/qwen3_moe_bf16"
SHARED_FOLDER = VECTORS / "checkpoints/llama4_bf16"
HIDDEN = json.loads((BF16_FOLDER / "config.json").read_text("utf-8"))["hidden_size"]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command that must succeed, and returns what it printed."""

    monkeypatch.setattr(floor, "ON_CPU", (2**20, 128, FP32))

    def run(*arguments):
        status, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


def table(text):
    names, *rows = (
        re.split(r"\s{2,}", line.strip()) for line in text.split("\n\n")[1].splitlines()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def test_compare_gives_the_layer_as_it_is_and_in_every_preset(command, device):
    arguments = "compare", BF16_FOLDER, "--layer", 1, "--device", device
    report = json.loads(command(*arguments, "--json").out)
    rows = {row["format"]: row for row in report["rows"]}
    assert list(rows) == ["bfloat16", *PRESETS]
    row_scales = 0 if device == "cpu" else (32 / 128 + 32 / 128 + 32 / 64) / 3  # from packing
    assert rows["bfloat16"]["bits_per_weight"] == 16
    assert rows["MXFP4"]["bits_per_weight"] == pytest.approx(4.25 + row_scales)
    errors = [rows[name]["error"] for name in ("bfloat16", "INT8_ROW", "FP8_ROW", "NVFP4", "MXFP4")]
    assert errors == sorted(errors)
    assert all(row["us"] > 0 for row in rows.values())
    shown = [(row["weights"], row["error"]) for row in table(command(*arguments).out)]
    assert shown == [(name, f"{row['error']:.4f}") for name, row in rows.items()]


@pytest.mark.parametrize("folder", [BF16_FOLDER, SHARED_FOLDER], ids=["routed", "shared"])
def test_compare_measures_each_pair_on_the_given_tokens(folder, command, device, rng, tmp_path):
    plain = cumoe.load(folder, 1)
    x = rng.standard_t(3, (20, plain.router.weight.shape[1])).astype(BF16)
    np.save(tmp_path / "x.npy", x.astype(FP32))
    options = "--layer 1 --format int8_row mxfp4 --act-format none fp8_row --json"
    arguments = folder, "--input", tmp_path / "x.npy", "--device", device, *options.split()
    first, *rows = json.loads(command("compare", *arguments).out)["rows"]
    pairs = [(w, a) for w in ("INT8_ROW", "MXFP4") for a in (None, "FP8_ROW")]
    assert [(row["format"], row["act_format"]) for row in rows] == pairs
    assert first["bytes"] > rows[0]["bytes"] > rows[2]["bytes"]
    for row, (w, a) in zip(rows, pairs, strict=True):
        layer = cumoe.load(folder, 1, device=device, format=PRESETS[w], act_format=PRESETS.get(a))
        y = layer(put(x, device))
        assert row["error"] == pytest.approx(relative_error(y, plain(x.astype(FP32))))


def test_compare_takes_tokens_as_a_model_holds_them(command, rng, tmp_path):
    def errors(x):
        np.save(tmp_path / "x.npy", x)
        options = "--layer 1 --format int4 --device cpu --json"
        printed = command("compare", BF16_FOLDER, "--input", tmp_path / "x.npy", *options.split())
        return [row["error"] for row in json.loads(printed.out)["rows"]]

    x = rng.standard_normal((2, 5, HIDDEN)).astype(BF16)
    assert errors(x) == errors(x.reshape(10, HIDDEN).astype(FP32))


def test_run_and_bench_route_the_given_tokens(command, device, rng, tmp_path):
    """Twenty copies of one token go to the same k experts, as random tokens would not."""
    layer, x = cumoe.load(BF16_FOLDER, 1), rng.standard_normal((1, HIDDEN)).astype(BF16)
    np.save(tmp_path / "x.npy", x.repeat(20, 0).reshape(4, 5, HIDDEN))
    arguments = BF16_FOLDER, "--layer", 1, "--input", tmp_path / "x.npy", "--device", device
    counts = 20 * np.bincount(layer.route(x)[0][0], minlength=len(layer.router))
    assert " ".join(f"{count:2}" for count in counts) in command("run", *arguments).out

    for sizes, options in ([1, 16, 20], []), ([7], ["--tokens", 7]):
        rows = json.loads(command("bench", *arguments, *options, "--json").out)["rows"]
        assert [row["tokens"] for row in rows] == sizes
        assert {row["active_experts"] for row in rows} == {layer.router.k}


@pytest.mark.parametrize(
    ("arguments", "x", "cause"),
    [
        (["bench", "--tokens", "3"], np.ones((2, HIDDEN)), "--input holds only 2"),
        (["bench"], np.ones((2, 3)), "bench --input: x is [2, 3]"),
        (["run"], np.ones((0, HIDDEN)), "must hold at least one token"),
        (["run"], np.full(HIDDEN, np.inf), "run: --input must hold only numbers that are finite"),
    ],
)
def test_run_and_bench_refuse_tokens_that_do_not_fit(arguments, x, cause, capsys, tmp_path):
    np.save(tmp_path / "x.npy", x)
    name, *options = arguments
    options += ["--layer", "1", "--input", str(tmp_path / "x.npy")]
    assert main([name, str(BF16_FOLDER), *options]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run", "compare", "bench"])
def test_a_router_with_a_table_gets_random_token_ids(name, command, device, monkeypatch):
    def load(*arguments, device="cpu", **options):
        layer = cumoe.load(*arguments, device=device, **options)
        table = put(np.array([[0, 1], [1, 3]], np.int32), device)
        return replace(layer, router=cumoe.Router(layer.router.weight, 2, table=table))

    monkeypatch.setattr("cumoe.cli.models.load", load)
    options = "--layer 1 --tokens 20 --format int8_row --device"
    printed = command(name, BF16_FOLDER, *options.split(), device).out
    if name == "run":
        assert "from 0 to 20 on each expert" in printed
    elif name == "compare":
        assert float(table(printed)[1]["error"]) < 0.02
    else:
        assert table(printed)[0]["active experts"] == "3"


def test_bench_counts_the_least_work_of_a_checkpoint(command, device):
    arguments = SHARED_FOLDER, "--layer", 1, "--tokens", 1, 300, "--device", device, "--json"
    report = json.loads(command("bench", *arguments).out)
    layer = cumoe.load(SHARED_FOLDER, 1)
    (experts, inner, hidden), shared = layer.experts.up.shape, layer.shared.up.shape[1]
    assert layer.router.k == 1
    for row, tokens, active in zip(report["rows"], (1, 300), (1, experts), strict=True):
        assert (row["tokens"], row["active_experts"]) == (tokens, active)
        assert row["flops"] == 2 * tokens * hidden * (experts + 3 * inner + 3 * shared)
        assert row["bytes"] == 2 * hidden * (experts + 3 * active * inner + 3 * shared + 2 * tokens)
        reading, computing = row["bytes"] / report["read_gb_s"], row["flops"] / report["tflops"]
        assert row["floor_us"] == pytest.approx(max(reading / 1e3, computing / 1e6))


def test_the_least_work_of_a_rank_leaves_out_the_experts_of_others():
    router = cumoe.Router(np.eye(4, dtype=FP32), 1)
    layer = cumoe.MoE(router, cumoe.Experts(*np.ones((3, 2, 4, 4), FP32)))
    x = np.eye(4, dtype=FP32)[[1, 1, 3]]
    work = {"active_experts": 1, "bytes": 4 * (16 + 48 + 2 * 12), "flops": 2 * (3 * 16 + 2 * 48)}
    assert floor.least_work(layer, x) == work


def test_the_least_work_counts_projections_and_the_shared_gate_but_no_table():
    def ones(*shape):
        return np.ones(shape, FP32)

    layer = cumoe.MoE(
        cumoe.Router(ones(2, 8), 1, table=np.ones((1000, 1), np.int32)),
        cumoe.Experts(*ones(3, 2, 4, 4)),
        shared=cumoe.Experts(*ones(3, 1, 8, 8)),
        shared_gate=ones(1, 8),
        input_proj=cumoe.Projection(ones(4, 8)),
        output_proj=cumoe.Projection(ones(8, 4)),
    )
    weights = 16 + 48 + 192 + 8 + 2 * 32
    work = {"active_experts": 1, "bytes": 4 * (weights + 2 * 24), "flops": 2 * 3 * weights}
    assert floor.least_work(layer, ones(3, 8)) == work


def test_the_least_work_counts_the_shared_experts_that_are_chosen():
    router, experts = (
        cumoe.Router(np.eye(4, dtype=FP32), 1),
        cumoe.Experts(*np.ones((3, 2, 4, 4), FP32)),
    )
    layer = cumoe.MoE(router, experts, shared=experts, routed_shared=True)
    x = np.eye(4, dtype=FP32)[[0, 3, 3]]
    work = {"active_experts": 1, "bytes": 4 * (16 + 2 * 48 + 2 * 12), "flops": 2 * 3 * (16 + 48)}
    assert floor.least_work(layer, x) == work


@pytest.mark.parametrize(
    ("name", "options", "shared"),
    [
        ("qwen3-next-fp8", {}, "format=FP8_BLOCK, act_format=FP8_GROUP"),
        ("qwen3.5-35b-int4", {"act_format": cumoe.FP8_ROW}, "format=bfloat16, act_format=None"),
        ("kimi-k2-tp8-int4", {"format": cumoe.MXFP4}, "format=MXFP4, act_format=None"),
        ("deepseek-v4-flash-tp4", {}, "format=FP8_BLOCK, act_format=Format("),
    ],
)
def test_a_named_layer_has_its_shared_expert(name, options, shared):
    layer = random_layer(MODELS[name]._replace(experts=16, hidden=128, inner=32), **options)
    assert shared in repr(layer.shared)
    assert (layer.shared_gate is not None) == name.startswith("qwen")


@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ("granite-1b", "format=bfloat16, act_format=None"),
        ("granite-1b --format int8_row --act-format int8_row", "INT8_ROW, act_format=INT8_ROW"),
        ("deepseek-v3", "format=FP8_BLOCK, act_format=FP8_GROUP"),
        ("deepseek-v3 --format nvfp4", "format=NVFP4, act_format=None"),
        ("qwen3.5-35b-int4", "format=INT4, act_format=None, "),
        ("gpt-oss-20b --act-format fp8_row", "format=MXFP4, act_format=FP8_ROW"),
    ],
)
def test_bench_a_named_shape(options, formats, command, device, monkeypatch):
    if device == "cpu":  # which gets an eighth of even these
        name = options.split()[0]
        monkeypatch.setitem(MODELS, name, MODELS[name]._replace(hidden=1024, inner=512))
    printed = command("bench", *options.split(), "--tokens", 2, 40, "--device", device).out
    assert formats in printed
    assert ("an eighth of H and I" in printed) == (device == "cpu")
    assert [row["tokens"] for row in table(printed)] == ["2", "40"]


def test_bench_shows_progress_apart_from_its_json_and_needs_no_torch_or_network(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment |= {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    arguments = [sys.executable, "-m", "cumoe", "bench", "granite-1b", "--tokens", "3", "--json"]
    done = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "Timing 3 tokens" in done.stderr
    assert [row["tokens"] for row in json.loads(done.stdout)["rows"]] == [3]


def test_the_docs_give_each_named_shape():
    text = (ROOT / "docs/exploring.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\S+)` \| Top (\d+) of (\d+).*?\| (\d+) \| (\d+) \|", text, re.M)
    listed = {name: tuple(map(int, sizes)) for name, *sizes in rows}
    assert listed == {name: (m.k, m.experts, m.hidden, m.inner) for name, m in MODELS.items()}


def failure(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert (status != 0, printed.out) == (True, "")
    (line,) = printed.err.rpartition("\r")[2].splitlines()  # after the progress bar, if any
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compare"], "CHECKPOINT"),
        (["compare", FP8_FOLDER], "quantized already"),
        (["compare", BF16_FOLDER, "--layer", 9], "layer 9 does not exist"),
        (["compare", BF16_FOLDER, "--tokens", 0], "--tokens is 0"),
        (["compare", BF16_FOLDER, "--tokens", 4, "--input", "x.npy"], "not allowed with"),
        (["compare", BF16_FOLDER, "--input", "absent.npy"], "absent.npy"),
        (["compare", BF16_FOLDER, "--input", ROOT / "Makefile"], "not what numpy.save writes"),
        (["compare", BF16_FOLDER, "--act-format", "checkpoint"], "nvfp4, none"),
        (["bench", "qwen3"], "qwen3-30b or qwen3-235b"),
        (["bench", "granite-1b", "--layer", 2], "granite-1b is a shape"),
        (["bench", "granite-1b", "--tokens", 4, -1], "--tokens is -1"),
        (["bench", "granite-1b", "--device", "gpu"], "device is 'gpu'"),
        (["bench", FP8_FOLDER, "--format", "int4"], "quantized already"),
    ],
)
def test_a_mistake_prints_one_line(arguments, cause, capsys):
    assert cause in failure(capsys, *arguments)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.ones((2, 3)), "--input: x is [2, 3], but must be [..., H="),
        (np.float32(1), "is [], but must be [..., H="),
        (np.ones((2, 3), int), "is int64"),
        (np.ones((0, 3)), "at least one token"),
        (np.full((2, HIDDEN), np.nan), "--input must hold only numbers that are finite"),
        (np.full((2, HIDDEN), 1e60), "finite in bfloat16"),
        (np.array([{}]), "not what numpy.save writes"),
    ],
)
def test_tokens_that_do_not_fit_are_refused(x, cause, capsys, tmp_path):
    np.save(tmp_path / "x.npy", x)
    assert cause in failure(
        capsys, "compare", BF16_FOLDER, "--layer", 1, "--input", tmp_path / "x.npy"
    )
