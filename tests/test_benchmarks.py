"""The parts of the benchmark that need neither torch nor a GPU."""

import ast
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks import __main__ as cli
from benchmarks import docs, machine, run, tables
from benchmarks.report import Report, card_slug
from benchmarks.suites import SUITES, select
from benchmarks.workers import Job, Lost, Result, run_jobs

ROOT = Path(__file__).parents[1]
SUITE = "deepseek-v3-fp8"
CEILINGS = {"read_gb_s": 2000.0, "fp8_burst_tflops": 1000.0}


def record(row, size, burst=None, sustained=None, **facts):
    """100 us of reading, and 1 us of arithmetic a token. With no time, the row has failed."""
    key = {"suite": SUITE, "size": size, "row": row, "bytes": 2 * 10**8, "flops": size * 10**9}
    if burst is None:
        return key | {"failures": ["relative error nan"]}
    return key | {"burst_us": burst, "sustained_us": sustained or burst, "failures": []} | facts


def cells(report):
    lines = [line for line in tables.render(report, SUITE).splitlines() if line.startswith("|")]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {label: figures for label, *figures in rows}


@pytest.fixture
def no_humming(monkeypatch):
    monkeypatch.setattr(machine, "missing", lambda names: sorted({"humming-kernels"} & set(names)))


@pytest.fixture
def report(no_humming):
    report = run.new_report(select([SUITE], [1, 512], []), "NVIDIA H100")
    report.ceilings = CEILINGS
    report.records = [
        record("cumoe", 1, 40, error=0.02, scratch_bytes=1_500_000),
        record("cumoe", 512, 800, 1000, error=0.03, scratch_bytes=64_000_000),
        record("cumoe router alone", 1, 3),
        record("cumoe router alone", 512, 4),
        record("DeepGEMM masked", 1, 50, 50.5, error=0.025),
        record("DeepGEMM masked", 512, 720, 1200, error=0.02),
        record("DeepGEMM mega", 1),
        record("DeepGEMM mega", 512, 900, 950, error=0.024),
        record("DeepGEMM exact", 1, 20, error=0.07),
        record("DeepGEMM masked, GEMMs alone", 1, 10),
        record("SGLang router alone", 1, 5),
    ]
    return report


@pytest.fixture
def page(tmp_path, monkeypatch):
    copy = tmp_path / "performance.md"
    copy.write_bytes(docs.PAGE.read_bytes())
    monkeypatch.setattr(docs, "PAGE", copy)
    return copy


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("floor", ["100", "512", ""]),  # bound by bandwidth, then by arithmetic
        ("cumoe", ["40.0", "800 / 1000", "0.0200-0.0300"]),
        ("DeepGEMM masked", ["50.0", "720 / 1200", "0.0200-0.0250"]),
        ("DeepGEMM mega", ["failed", "900 / 950", "0.0240"]),
        ("SGLang router alone", ["5.0", "no result", ""]),
        # The faster "exact" and "alone" rows do not count, and at 512 two peers share the lead.
        ("**fastest peer / cumoe**", ["**1.250** / 1.262", "**0.900** / 0.950", ""]),
        ("cumoe error / largest peer error", ["0.80", "1.25", ""]),
        ("cumoe scratch, MB", ["1.5", "64.0", ""]),
    ],
)
def test_table_line(report, label, expected):
    assert cells(report)[label] == expected


def test_ratios_are_left_out_with_no_peer_to_compare(report):
    report.records = [r for r in report.records if "cumoe" in r["row"] or "exact" in r["row"]]
    assert not [label for label in cells(report) if "peer" in label]


def test_floor_is_left_out_without_ceilings(report):
    report.ceilings = {}
    assert "floor" not in cells(report)


def test_missing_peer_gets_a_note_and_no_job(report):
    assert "Humming indexed" not in cells(report)
    note = "Not run: Humming indexed; Humming grouped. Not installed: humming-kernels."
    assert note in tables.render(report, SUITE)
    labels = [job.label for job in run.jobs(select([SUITE], [], ["humming", "SGLang router"]))]
    assert labels == ["ceilings", f"{SUITE}: SGLang router alone"]


def test_missing_names_only_what_is_not_installed():
    assert machine.missing(["pytest", "no-such-peer"]) == ["no-such-peer"]


def test_select_restricts_suites_sizes_and_rows():
    assert [suite.name for suite in select([], [], [])] == list(SUITES)
    (suite,) = select([], [64, 8, 64], ["MEGA"])
    assert (suite.name, suite.sizes) == (SUITE, [8, 64])
    assert [row.name for row in suite.rows] == ["DeepGEMM mega"]


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_suite_is_well_formed(suite):
    assert len({row.name for row in suite.rows}) == len(suite.rows)
    assert [row.name for row in suite.rows if row.ours and row.compared] == ["cumoe"]
    assert all(row.checked for row in suite.rows if row.compared)
    assert "TABLE" in docs.fill(docs.PAGE.read_text(encoding="utf-8"), suite.name, "TABLE")
    paths = [path for row in suite.rows for path in (row.function, row.variants)]
    for *module, function in (path.split(".") for path in paths if isinstance(path, str)):
        source = ROOT.joinpath("benchmarks", *module).with_suffix(".py").read_text()
        assert function in [getattr(node, "name", None) for node in ast.parse(source).body]


@pytest.mark.parametrize(
    ("card", "slug"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4", "a100"), ("TITAN V", "titan-v")],
)
def test_card_slug(card, slug):
    assert card_slug(card) == slug


def test_fill_replaces_one_table_and_keeps_the_rest():
    text = "top\n<!-- a -->\nold\n<!-- /a -->\nprose\n<!-- b -->\nkept\n<!-- /b -->\n"
    filled = docs.fill(text, "a", "new")
    assert filled == text.replace("old", "\nnew\n")
    assert docs.fill(filled, "a", "new") == filled


@pytest.mark.parametrize("slot", ["", "<!-- b -->", "<!-- /b -->", "<!-- /b --><!-- b -->"])
def test_broken_markers_leave_the_page_untouched(page, slot):
    text = f"<!-- a --><!-- /a -->{slot}"
    page.write_text(text)
    with pytest.raises(ValueError, match="no place for b"):
        docs.rewrite(page, {"a": "new", "b": "new"})
    assert page.read_text() == text


def test_from_json_rewrites_the_docs_unless_told_not_to(report, page, tmp_path):
    saved, before = tmp_path / "run.json", page.read_text()
    report.save(saved)
    assert cli.main(["--from-json", str(saved), "--no-docs"]) == 0
    assert page.read_text() == before
    assert cli.main(["--from-json", str(saved)]) == 0
    assert page.read_text() == docs.fill(before, SUITE, tables.render(report, SUITE))


def test_from_json_needs_no_torch(report, tmp_path):
    report.save(tmp_path / "run.json")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = ["-m", "benchmarks", "--from-json", tmp_path / "run.json", "--no-docs"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, *command], cwd=ROOT, env=environment)
    assert tables.render(report, SUITE) in output.decode()


@pytest.mark.parametrize("text", ["{", "[]", '{"records": []}'])
def test_from_json_rejects_other_files(tmp_path, capsys, text):
    (tmp_path / "run.json").write_text(text)
    assert cli.main(["--from-json", str(tmp_path / "run.json")]) == 1
    assert "not a saved benchmark run" in capsys.readouterr().err


# Workers are fresh processes, so these jobs are made of functions that any of them can import.
NOTHING = partial(time.sleep, 0)
HANG = partial(time.sleep, 600)


@pytest.mark.parametrize(
    ("records", "status"),
    [
        pytest.param([record("cumoe", 1, 40), record("cumoe router alone", 1, 3)], 0, id="right"),
        pytest.param([record("cumoe", 1), record("cumoe router alone", 1, 3)], 1, id="wrong"),
        pytest.param([record("cumoe", 1, 40)], 1, id="missing"),
    ],
)
def test_exit_status_depends_on_cumoe_alone(no_humming, page, monkeypatch, records, status):
    records = [*records, record("DeepGEMM mega", 1)]
    monkeypatch.setattr(cli, "RESULTS", page.parent)
    monkeypatch.setattr(machine, "card", lambda: "NVIDIA H100")
    monkeypatch.setattr(run, "jobs", lambda _: [Job("all", NOTHING, partial(list, records))])
    assert cli.main(["--suite", SUITE, "--sizes", "1"]) == status
    saved = Report.load(page.parent / "h100.json")
    assert saved.records == records
    assert tables.render(saved, SUITE) in page.read_text()


@pytest.mark.parametrize(
    ("prepare", "results", "kept", "reason"),
    [
        pytest.param(partial(int, "x"), list, [], "ValueError", id="raises while preparing"),
        pytest.param(partial(os._exit, 7), list, [], "status 7", id="dies while preparing"),
        pytest.param(NOTHING, partial(map, int, "5x"), [5], "ValueError", id="raises in its turn"),
        pytest.param(NOTHING, HANG, [], "out of time", id="hangs in its turn"),
    ],
)
def test_a_lost_worker_takes_no_other_with_it(prepare, results, kept, reason):
    jobs = [Job("bad", prepare, results), Job("good", NOTHING, partial(range, 2))]
    events = list(run_jobs(jobs, prepare_limit=60, turn_limit=2))
    assert [event.value for _, event in events if isinstance(event, Result)] == [*kept, 0, 1]
    ((job, lost),) = [(job, event) for job, event in events if isinstance(event, Lost)]
    assert job.label == "bad"
    assert reason in lost.reason


def test_a_worker_that_hangs_while_preparing_is_given_up():
    events = run_jobs([Job("slow", HANG, list)], prepare_limit=0.5, turn_limit=60)
    assert [event for _, event in events] == [Lost("it ran out of time")]
