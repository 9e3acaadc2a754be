"""`mpiexec cumoe run`, and the script in the docs."""

import json
import os
import re
import shutil

import pytest
from jobs import mpiexec
from support import ROOT, VECTORS

FP8 = VECTORS / "checkpoints/deepseek_v3_fp8_block", "--layer", 1
MXFP4 = VECTORS / "checkpoints/gpt_oss_mxfp4", "--layer", 1
ACT_ORDER = VECTORS / "checkpoints/mixtral_gptq_int8_actorder", "--layer", 1


def check_report(job, engine, last_rank, most):
    assert job.returncode == 0, job.stderr
    sections = re.findall(r"^(\w+) +(.*(?:\n .*)*)", job.stdout, re.MULTILINE)
    assert [name for name, _ in sections] == ["Engine", "Device", "Layer", "Ranks", "Time", "Error"]
    report = dict(sections)
    assert report["Engine"].startswith(engine)
    assert report["Ranks"].endswith(last_rank)
    assert "against one process on 30 tokens" in report["Error"]
    assert float(report["Error"].split()[0]) < most
    return report


@pytest.mark.parametrize(
    ("ranks", "arguments", "last_rank"),
    [
        (3, (*FP8, "--expert-parallel"), "2: experts 6-7, 128 columns of I, 10 tokens"),
        (3, (*ACT_ORDER, "--tensor-parallel"), "2: experts 0-3, 64 columns of I, 30 tokens"),
        (
            4,
            (*MXFP4, "--expert-parallel", "--tensor-parallel", 2),
            "3: experts 2-3, 64 columns of I, 7 tokens",
        ),
        (2, ("--expert-parallel",), "1: experts 16-31, 256 columns of I, 15 tokens"),
    ],
    ids=["experts", "tensors", "both", "no checkpoint"],
)
def test_run_reports_the_error_against_one_process(ranks, arguments, last_rank):
    job = mpiexec(ranks, "-m", "cumoe", "run", *arguments, "--tokens", 30, "--device", "cpu")
    check_report(job, "MPI", last_rank, 3 * 2**-8)  # Each rank's sum, and both totals, are BF16.


@pytest.mark.gpu
def test_run_takes_nccl_where_each_rank_has_a_gpu():
    job = mpiexec(1, "-m", "cumoe", "run", *FP8, "--expert-parallel", "--tokens", 30)
    check_report(job, "NCCL", "0: experts 0-7, 128 columns of I, 30 tokens", 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "last_rank", "most"),
    [
        ((*FP8, "--expert-parallel"), "3: experts 6-7, 128 columns of I, 7 tokens", 0.03),
        ((*MXFP4, "--tensor-parallel"), "3: experts 0-3, 32 columns of I, 30 tokens", 0.015),
    ],
    ids=["experts", "tensors"],
)
def test_run_takes_mpi_where_four_ranks_share_a_gpu(arguments, last_rank, most, monkeypatch):
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first_gpu)
    job = mpiexec(4, "-m", "cumoe", "run", *arguments, "--tokens", 30)
    report = check_report(job, "MPI, with 4 ranks", last_rank, most)
    assert re.fullmatch("cuda:0, .*", report["Device"])  # One line, so no rank fell back to NumPy.


def test_a_bad_request_ends_the_job_with_a_line():
    requests = {
        "--expert-parallel --tensor-parallel": "say how many ranks slice each expert",
        "--tensor-parallel 3": "--tensor-parallel is 3, but there are 2 ranks",
        "--expert-parallel --tensor-parallel 3": "must divide the 2 ranks",
    }
    commands = [["run", str(FP8[0]), "--device", "cpu", *line.split()] for line in requests]
    job = mpiexec(
        2, "-c", f"from cumoe.cli import main; assert {{*map(main, {commands})}} == {{1}}"
    )
    assert job.returncode == 1
    assert [
        line for line in requests.values() if not re.search(f"cumoe: .*{line}", job.stderr)
    ] == []
    assert "Traceback" not in job.stderr


def test_a_broken_weight_that_one_rank_reads_ends_the_job(tmp_path):
    folder = shutil.copytree(FP8[0], tmp_path / "model")
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]
    path = folder / shards[name]
    content = bytearray(path.read_bytes())
    data = 8 + int.from_bytes(content[:8], "little")
    _, stop = json.loads(content[8:data])[name]["data_offsets"]
    content[data + stop - 1] = 0x7F  # A NaN, in one of the last rank's experts.
    path.write_bytes(content)
    job = mpiexec(2, "-m", "cumoe", "run", folder, "--expert-parallel", "--device", "cpu")
    assert job.returncode == 1
    assert job.stderr.count(f"cumoe: {path}: {name} holds a NaN or an infinity\n") == 1


def test_the_script_in_the_docs_runs_and_its_assertion_holds():
    page = (ROOT / "docs/parallel.md").read_text("utf-8")
    (script,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    job = mpiexec(2, "-c", script)
    assert job.returncode == 0, job.stderr
