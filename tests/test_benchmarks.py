"""The parts of the benchmark that need no GPU."""

import ast
import faulthandler
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from xml.etree import ElementTree

import pytest

import cumoe
from benchmarks import __main__ as cli
from benchmarks import chart, docs, machine, run, summary, tables
from benchmarks.report import NO_SHARED, card_slug, latest, load, save
from benchmarks.suites import SUITES, family, select
from benchmarks.workers import Job, Lost, Ready, Result, Step, Task, run_jobs

ROOT = Path(__file__).parents[1]
SUITE = "deepseek-v3-fp8"
CEILINGS = {"read_gb_s": 2000.0, "fp8_burst_tflops": 1000.0, "bf16_burst_tflops": 500.0}


def record(row, size, burst=None, sustained=None, **facts):
    """100 us of reading, and 1 us of FP8 arithmetic a token. With no time, the row has failed."""
    key = {"size": size, "row": row, "bytes": 2 * 10**8, "flops": size * 10**9}
    if burst is None:
        return key | {"failures": ["relative error nan"]}
    return key | {"burst_us": burst, "sustained_us": sustained or burst, "failures": []} | facts


def cells(report, name=SUITE):
    lines = [line for line in tables.render(report)[name].splitlines() if line.startswith("|")]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {label.removesuffix(", H100"): figures for label, *figures in rows}


def filled(names, sizes=(), card="NVIDIA H100"):
    """A report in which cumoe takes 125 us and every peer 250."""
    report = run.new_results(select(names, sizes, []), card)
    for results in report.values():
        results.ceilings = CEILINGS
        facts = {"error": 0.01} | ({} if results.rate else {"flops": 0})
        results.records = [
            record(row["name"], size, 125 if row["ours"] else 250, **facts)
            for row in results.rows
            for size in results.sizes
            if not row["missing"]
        ]
    return report


def places(*names):
    return "\n".join(f"<!-- {name} --><!-- /{name} -->" for name in names)


@pytest.fixture
def no_humming(monkeypatch):
    monkeypatch.setattr(machine, "missing", lambda names: sorted({"humming-kernels"} & set(names)))


@pytest.fixture
def all_peers(monkeypatch):
    monkeypatch.setattr(machine, "missing", lambda names: [])


@pytest.fixture
def report(no_humming):
    report = filled([SUITE], [1, 512])
    report[SUITE].records = [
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
    """A copy of the page, beside an empty README and any runs that the test saves."""
    copy = tmp_path / "performance.md"
    copy.write_bytes(docs.PAGE.read_bytes())
    monkeypatch.setattr(docs, "PAGE", copy)
    monkeypatch.setattr(docs, "README", tmp_path / "README.md")
    monkeypatch.setattr(cli, "RESULTS", tmp_path)
    docs.README.touch()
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
        ("cumoe / floor", ["0.40", "1.56", ""]),
        ("cumoe error / largest peer error", ["0.80", "1.25", ""]),
        ("cumoe scratch, MB", ["1.5", "64.0", ""]),
    ],
)
def test_table_line(report, label, expected):
    assert cells(report)[label] == expected


def test_a_slower_variant_of_a_peer_counts_towards_the_largest_error(report):
    report[SUITE].at(1)["DeepGEMM masked"]["largest_error"] = 0.04
    assert cells(report)["cumoe error / largest peer error"][0] == "0.50"


def test_burst_only_results_have_one_ratio(report):
    for each in report[SUITE].records:
        each.pop("sustained_us", None)
    assert cells(report)["**fastest peer / cumoe**"] == ["**1.250**", "**0.900**", ""]


def test_ratios_are_left_out_with_no_peer_to_compare(report):
    results = report[SUITE]
    results.records = [r for r in results.records if "cumoe" in r["row"] or "exact" in r["row"]]
    assert not [label for label in cells(report) if "peer" in label]


@pytest.mark.parametrize("ceilings", [{}, {"read_gb_s": 2000.0}])
def test_floor_is_left_out_without_its_ceilings(report, ceilings):
    report[SUITE].ceilings = ceilings
    assert "floor" not in cells(report)


def test_brief_suites_share_a_table_and_say_whose_machine_is_whose(all_peers):
    report = filled(["quantize/NVFP4"], card="card B") | filled(["quantize/INT8_ROW"])
    lines = cells(report, "quantize")
    assert list(lines) == ["quantize", "---", "INT8_ROW", "NVFP4"]
    assert lines["NVFP4"] == ["8192", "100", "125", "1.25", "80%", "0.0100", "", "", ""]
    assert lines["INT8_ROW"][-3:] == ["Humming: 250", "**2.000** / 2.000", "1.00"]
    assert "For quantize/NVFP4: card B." in tables.render(report)["quantize"]
    paragraphs = tables.conditions(report).split("\n\n")
    assert [text.partition(",")[0] for text in paragraphs] == ["NVIDIA H100", "card B"]


def test_the_conditions_give_the_range_of_the_rates(all_peers):
    report = filled(["dense-w4a16", SUITE])
    report[SUITE].ceilings = CEILINGS | {"read_gb_s": 2100.0}
    floors = "The floors use 2000 to 2100 GB/s, 500 TFLOP/s in BF16, 1000 TFLOP/s in FP8."
    assert " ".join(tables.conditions(report).split()).endswith(floors)
    assert tables.conditions(report).count("H100") == 1


def test_a_table_says_if_it_has_no_sustained_times(report):
    assert "Burst times only." not in tables.render(report)[SUITE]
    for found in report[SUITE].records:
        found.pop("sustained_us", None)
    assert "Burst times only." in tables.render(report)[SUITE]


def test_a_brief_table_names_a_peer_that_failed_beside_the_fastest(all_peers):
    report = filled(["quantize/FP8_GROUP"])
    report["quantize/FP8_GROUP"].records[1] = record("SGLang", 8192)
    assert "Humming: 250, SGLang failed" in cells(report, "quantize")["FP8_GROUP"]


def test_the_geometric_mean_needs_every_workload(all_peers):
    name = "flashinfer-bench"
    report = filled([name], [1, 7])
    report[name].records = [
        record("cumoe", 1, 100),
        record("cumoe", 7, 400),
        record("SGLang Triton", 1, 400),
        record("SGLang Triton", 7, 900),
        record("Humming indexed", 7, 400),
    ]
    mean = ["100", "200", "2.00", "400", "**2.000** / 2.000"]
    assert cells(report, name)["geometric mean"] == mean
    assert summary.render(report).endswith("2.000")
    del report[name].records[1]
    assert cells(report, name)["geometric mean"] == ["100", "", "", "400", ""]


def test_growth_is_against_the_first_size():
    report = filled(["tenfold"])
    report["tenfold"].records = [
        record("cumoe", 14107, 100, 110, scratch_bytes=200),
        record("cumoe", 141070, 1050, 1210, scratch_bytes=1900),
    ]
    lines = cells(report, "tenfold")
    figures = [
        lines[f"{of} / that at 14107"][1] for of in ("burst time", "sustained time", "scratch")
    ]
    assert figures == ["10.50", "11.00", "9.50"]


def test_the_cost_of_invariance_is_a_share_of_the_usual_time():
    name = "batch-invariant/qwen3-30b-bf16"
    report = filled([name], [16])
    report[name].records = [record("cumoe", 16, 200), record("cumoe batch invariant", 16, 215)]
    assert cells(report, "batch-invariant")["qwen3-30b-bf16"] == ["16", "200", "215", "7.5%"]
    assert summary.render(report).splitlines()[1:] == [name, "cost at 16: 7.5%"]


def charted(svg):
    return json.loads(ElementTree.fromstring(svg).find(".//{*}description").text)


def test_the_chart_has_the_whole_jobs_and_the_floor(report):
    svg = chart.render(SUITE, report[SUITE])
    legend = [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")][-4:]
    assert legend == list(charted(svg)) == ["cumoe", "DeepGEMM masked", "DeepGEMM mega", "floor"]
    assert charted(svg)["cumoe"] == {"1": 40, "512": 800}
    assert charted(svg)["floor"] == {"1": 100, "512": 512}


def test_the_docs_show_the_saved_runs_and_nothing_else(page):
    committed = ROOT / "docs" / page.name
    texts = {page: committed.read_text(), docs.README: (ROOT / "README.md").read_text()}
    for path, text in texts.items():
        path.write_text(re.sub(r"(<!-- (\S+) -->).*?(<!-- /\2 -->)", r"\1\3", text, flags=re.S))
    assert docs.rewrite(latest(ROOT / "benchmarks" / "results")) == []
    assert {path: path.read_text() for path in texts} == texts
    drawn, saved = (charted(path.with_suffix(".svg").read_text()) for path in (page, committed))
    assert drawn == saved


def test_a_run_that_lacks_a_table_of_the_page_changes_none(report, page, tmp_path, capsys):
    before = page.read_text()
    save(report, tmp_path / "run.json")
    assert cli.main(["--from-json", str(tmp_path / "run.json")]) == 0
    assert re.search("the saved runs lack .*qwen3-30b-bf16, ", capsys.readouterr().out)
    assert page.read_text() == before


def test_each_table_is_from_the_latest_run_that_has_it_and_names_its_card(page, all_peers):
    page.write_text(places("conditions", "tenfold", "dense-w4a16"))
    docs.README.write_text(places("headline"))
    old, new = filled(["tenfold", "dense-w4a16"]), filled(["tenfold", "layers"], card="NVIDIA H200")
    for results in old.values():
        results.started = "2020-01-01T00:00:00+00:00"
    save(old, page.parent / "z.json")
    save(new, page.parent / "a.json")
    assert cli.main(["--from-json", str(page.parent / "z.json")]) == 0
    heads = re.findall(r"^\| (\S+, H\d+) \|", page.read_text(), re.M)
    assert heads == ["tenfold, H200", "dense-w4a16, H100"]
    assert page.read_text().count("The floors use") == 2
    assert "| geometric mean of the layers, H200 | 1 to 4 |" in docs.README.read_text()


def test_whole_layers_have_a_line_each_and_means_over_spans_of_sizes(all_peers):
    report = filled(["layers/deepseek-v3-tp8", "layers/gpt-oss-120b"], [1, 4, 8, 1024])
    first, second = report.values()
    first.ours(4).update(burst_us=2000, sustained_us=2000)
    first.ours(1024)["bf16_flops"] = 10**11  # 200 us, beside 1024 us in FP8
    second.records.remove(second.ours(8))
    lines = cells(report, "layers")
    usual = "125 (100) **2.00**"
    assert lines["deepseek-v3-tp8"] == [usual, "2000 (100) **0.12**", usual, "125 (1224) **2.00**"]
    assert lines["gpt-oss-120b"][2:] == ["no result (100)", "125 (2048) **2.00**"]
    assert lines["geometric mean of the layers"] == ["1 to 4", "8", "1024"]
    assert lines["cumoe, us"] == ["250.0", "", "125.0"]
    assert lines["**fastest peer / cumoe**"] == ["1.00", "", "2.00"]


def test_a_size_that_a_peer_does_not_take_is_left_blank(all_peers):
    report = filled(["qwen3-30b-bf16"], [1, 64])
    assert cells(report, "qwen3-30b-bf16")["Frost"][:2] == ["250", ""]


def test_a_shared_experts_cost_stands_beside_its_own_floor(all_peers):
    report = filled(["layers/kimi-k2-tp8-int4", "layers/gpt-oss-120b"], [1, 1024])
    kimi = report["layers/kimi-k2-tp8-int4"]
    for size, without in (1, 122), (1024, 100):
        facts = {"shared_bytes": 4 * 10**6, "shared_bf16_flops": size * 10**7}
        kimi.at(size)[NO_SHARED].update(facts, burst_us=without)
    title, _, *lines = tables.render(report)["layers"].split("\n\n")[2].splitlines()
    assert "the shared expert adds" in title
    assert lines == ["| kimi-k2-tp8-int4 | 3.0 (2.0) | 25.0 (20.5) |"]


def test_summary_has_a_line_a_size_and_groups_failures(report):
    assert [line.split() for line in summary.render(report).splitlines()[1:]] == [
        [SUITE],
        ["1", "40.0", "0.40", "50.0", "1.250", "0.80", "DeepGEMM", "masked"],
        ["512", "800", "1.56", "720", "0.900", "1.25", "DeepGEMM", "masked"],
    ]
    report[SUITE].records.append(record("SGLang Triton", 1))
    where = f"{SUITE}: DeepGEMM mega at 1; {SUITE}: SGLang Triton at 1"
    assert summary.failures(report) == f"FAILED {where}\n    relative error nan"


def test_summary_of_everything_is_short(all_peers):
    lines = summary.render(filled([])).splitlines()
    assert len(lines) <= 1 + sum(len(suite.sizes) + 1 for suite in SUITES.values())
    assert max(map(len, lines)) <= 100


def test_missing_peer_gets_a_note_and_no_job(report):
    assert "Humming indexed" not in cells(report)
    note = "Not run: Humming indexed; Humming grouped. Not installed: humming-kernels."
    assert note in tables.render(report)[SUITE]
    _, job = run.jobs(select([SUITE], [1], ["humming", "SGLang router"]), run.Settings())
    assert [task.key for task in job.tasks] == [(SUITE, "SGLang router alone", 1)]


def test_every_cell_is_in_one_job_and_only_the_rates_in_use_are_measured(all_peers):
    ceilings, *jobs = run.jobs(select([], [], []), run.Settings())
    wanted = [
        (s.name, row.name, size)
        for s in SUITES.values()
        for row in s.rows
        for size in s.sizes
        if size in row.sizes
    ]
    assert sorted(task.key for job in jobs for task in job.tasks) == sorted(wanted)
    assert [task.key for task in ceilings.tasks] == ["read", "bf16", "fp8"]
    ceilings, _ = run.jobs(select(["quantize"], [], ["cumoe"]), run.Settings())
    assert [task.key for task in ceilings.tasks] == ["read"]
    ceilings, *_ = run.jobs(select(["layers/qwen3-next-fp8"], [], []), run.Settings())
    assert [task.key for task in ceilings.tasks] == ["read", "bf16", "fp8"]


def test_the_triton_row_without_wgmma_has_workers_to_itself(all_peers):
    _, *jobs = run.jobs(select([], [], []), run.Settings())
    rows = [{task.key[:2] for task in job.tasks} for job in jobs]
    row = "mma-sync", "SGLang Triton"
    assert [shared for shared in rows if row in shared] == [{row}, {row}]


def test_missing_names_only_what_is_not_installed():
    assert machine.missing(["pytest", "no-such-peer"]) == ["no-such-peer"]


def test_select_restricts_suites_sizes_and_rows():
    assert [suite.name for suite in select([], [], [])] == list(SUITES)
    (suite,) = select([], [64, 8, 64], ["MEGA"])
    assert (suite.name, suite.sizes) == (SUITE, [8, 64])
    assert [row.name for row in suite.rows] == ["DeepGEMM mega"]
    chosen = select(["mixtral-int4", "quantize/INT4"], [], [])
    assert [s.name for s in chosen] == ["mixtral-int4/w4a16", "mixtral-int4/w4a8", "quantize/INT4"]


def test_every_preset_has_a_quantizer_suite():
    presets = [name for name in cumoe.__all__ if isinstance(getattr(cumoe, name), cumoe.Format)]
    suites = {suite.name for suite in select(["quantize"], [], [])}
    assert suites == {f"quantize/{name}" for name in presets}


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_suite_is_well_formed(suite):
    assert len({row.name for row in suite.rows}) == len(suite.rows)
    assert [row.name for row in suite.rows if row.ours and row.compared] == ["cumoe"]
    if peers := [row for row in suite.rows if not row.ours]:
        assert all(any(size in row.sizes for row in peers) for size in suite.sizes)
    assert all(row.checked for row in suite.rows if row.compared)
    paths = [path for row in suite.rows for path in (row.function, row.variants)]
    for *module, function in (path.split(".") for path in paths if isinstance(path, str)):
        source = ROOT.joinpath("benchmarks", *module).with_suffix(".py").read_text()
        assert function in [getattr(node, "name", None) for node in ast.parse(source).body]


@pytest.fixture
def small_problem(monkeypatch):
    """Makes a suite's problem on the CPU, with small matrices."""
    pytest.importorskip("torch")
    from benchmarks import problems

    monkeypatch.setattr(problems, "DEVICE", "cpu")
    sides = {"hidden": 256, "inner": 128, "n": 128, "k": 256}

    def make(suite, size=128):
        keywords = suite.problem.keywords
        smaller = {name: sides[name] for name in sides.keys() & keywords.keys()}
        if "shared_format" in keywords:  # a whole layer
            smaller["router"] = replace(keywords["router"], experts=32)
        return suite.problem(size, **({} if family(suite.name) == "quantize" else smaller))

    yield make
    problems.random_weight.cache_clear()


ON_GPU_CLOCK = {name: suite for name, suite in SUITES.items() if not suite.on_host}


@pytest.mark.parametrize("suite", ON_GPU_CLOCK.values(), ids=ON_GPU_CLOCK)
def test_cumoe_on_the_cpu_agrees_with_the_benchmarks_reference(small_problem, suite):
    problem, row = small_problem(suite), suite.rows[0]
    out = row.build(problem, *row.options(problem))()
    error = problem.error(out)
    assert 0 < error <= suite.tolerance or error == suite.tolerance == 0
    assert problem.work()["bytes"] > 0
    if family(suite.name) == "quantize":
        passes = 2 if suite.name.endswith(("FP8_TENSOR", "NVFP4")) else 1
        moved = passes * problem.x.nbytes + out[0].nbytes + out[1].nbytes
        assert problem.work()["bytes"] == moved


@pytest.mark.parametrize(
    ("name", "bits", "shared_bits", "narrow"),
    [("qwen3-next-fp8", 8 + 32 / 128**2, 8 + 32 / 128**2, 11), ("kimi-k2-tp8-int4", 4.5, 16, 8)],
)
def test_the_work_of_a_whole_layer_is_that_of_one_call(
    small_problem, name, bits, shared_bits, narrow
):
    problem = small_problem(SUITES[f"layers/{name}"], 1)
    k, weights = problem.routed.router.top_k, 3 * 256 * 128
    assert len({tuple(x[0].tolist()) for x in problem.inputs}) == problem.calls == 16
    assert problem.work() == {
        "active_experts": k,
        "bytes": weights * (k * bits + shared_bits) / 8 + 2 * 256 * (32 + 2),
        "flops": 2 * weights * narrow,
        "bf16_flops": 2 * (256 * 32 + weights * (k + 1 - narrow)),
        "shared_bytes": weights * shared_bits / 8,
        "shared_flops" if narrow > k else "shared_bf16_flops": 2 * weights,
    }
    assert problem.error(problem.routed.reference) > 0.3  # which lacks the shared expert


def test_the_rows_of_another_checkout_call_its_own_cumoe(small_problem, tmp_path):
    suite = SUITES["layers/deepseek-v4-flash-tp4"]
    problem = small_problem(suite, 1)
    from benchmarks import against

    shutil.copytree(ROOT / "cumoe", tmp_path / "cumoe", ignore=shutil.ignore_patterns("*.pyc"))
    with (tmp_path / "cumoe/layer.py").open("a") as file:
        file.write("MoE.__call__ = lambda self, x, call=MoE.__call__: -call(self, x)")
    own, other = (against.build(suite.rows[0], problem, each)() for each in (None, tmp_path))
    assert problem.error(own) < suite.tolerance and own.equal(-other)


def test_a_stack_has_layers_of_their_own_and_draws_its_batches(small_problem):
    suite = SUITES["host-time/58-layers"]
    problem = replace(small_problem(suite, 4), calls=2)
    assert problem.copy().routed.w2.data.data_ptr() != problem.layer.routed.w2.data.data_ptr()
    step = suite.rows[0].build(problem, {})
    outputs = [step() for _ in range(3)]
    assert len({len(out) for out in outputs}) > 1
    assert all(0 < problem.error(out) <= suite.tolerance for out in outputs)


@pytest.mark.parametrize("suite", select(["steps"], [], []), ids=lambda s: s.name)
def test_a_step_with_its_rows_out_of_place_is_wrong(small_problem, suite):
    problem = small_problem(suite)
    out = suite.rows[0].build(problem, {})()
    moved = (out[0], out[1].roll(1, 0)) if isinstance(out, tuple) else out.roll(1, 0)
    assert not problem.error(moved) <= suite.tolerance


def test_a_plan_may_order_an_experts_rows_but_not_share_one(small_problem):
    problem = small_problem(SUITES["steps/plan"])
    rows, first = problem.rows, int(problem.counts.argmax()) * problem.capacity
    shared = rows.where(rows != first + 1, first)
    assert problem.error((problem.counts, shared.where(rows != first, first + 1))) == 0
    assert problem.error((problem.counts, shared)) > 0
    assert problem.error((problem.counts + 1, rows)) > 0


@pytest.mark.parametrize("name", ["deepseek-real", "granite-real"])
def test_real_skew_has_granites_loads(small_problem, name):
    problem = small_problem(SUITES[f"skewed/{name}"], 8192)
    from benchmarks.skews import GRANITE_LOADS

    shares = [count / sum(problem.counts) for count in problem.counts]
    assert shares == pytest.approx([load / 8192 for load in GRANITE_LOADS], abs=0.01)


@pytest.mark.parametrize("size", [1, 901])
@pytest.mark.parametrize(("name", "hot"), [("deepseek-one-expert", 1), ("granite-same-experts", 8)])
def test_the_worst_skew_has_every_token_on_the_same_experts(small_problem, name, hot, size):
    assert small_problem(SUITES[f"skewed/{name}"], size).counts == [size] * hot + [0] * (32 - hot)


def test_workloads_are_seeded_and_have_their_own_ranks(small_problem):
    suite = SUITES["flashinfer-bench"]
    assert len(suite.sizes) == 19
    assert [small_problem(suite, size).first_expert for size in (7, 14, 16)] == [192, 0, 224]
    assert small_problem(suite, 7).logits.equal(small_problem(suite, 7).logits)


@pytest.mark.parametrize(("name", "module"), [("cupy", "numpy"), ("torch", "torch")])
def test_host_time_is_of_a_checked_call_and_has_no_floor(small_problem, monkeypatch, name, module):
    suite = SUITES[f"host-time/{name}"]
    problem, row = small_problem(suite, 1), suite.rows[0]
    assert type(row.build(problem, *row.variants)()).__module__ == module
    pytest.importorskip("triton")
    from benchmarks import measure

    monkeypatch.setattr(measure, "_problem", lambda *_: problem)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    found = measure.record(suite, row, 1, sustained=False)
    assert found["burst_us"] > 1
    assert 0 < found["error"] <= suite.tolerance
    assert "bytes" not in found


@pytest.mark.parametrize("name", ["host-time/58-layers", "host-time/gpt-oss-120b"])
def test_a_time_is_that_of_one_call(small_problem, monkeypatch, name):
    pytest.importorskip("triton")
    from benchmarks import measure, timing

    suite = SUITES[name]
    problem = small_problem(suite, 1)
    problem = replace(problem, calls=2) if suite.on_host == "mean" else problem
    monkeypatch.setattr(measure, "_problem", lambda *_: problem)
    monkeypatch.setattr(timing, "_sample", lambda *_: [10, 10, 100])
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    found = measure.record(suite, suite.rows[0], 1, sustained=False)
    assert found["burst_us"] == (20 if suite.on_host == "mean" else 10)


@pytest.mark.parametrize(
    "suite", select(["mixtral-formats", "gpt-oss-20b-mxfp4"], [], []), ids=lambda s: s.name
)
def test_random_weights_have_the_variance_asked_for(small_problem, suite):
    w = small_problem(suite).w13.dequantize(1)
    assert float(w.square().mean()) * w.shape[1] == pytest.approx(1, rel=0.06)
    assert abs(float(w.mean() / w.std())) < 0.02


def test_flashinfers_layout_has_up_first_and_zeros_around_the_same_weights(small_problem):
    from benchmarks import formats, problems
    from benchmarks.peers.flashinfer_layout import padded_mxfp4, up_first

    w13 = problems.draw_weight("mxfp4", 2, 2 * 96, 160)
    codes, scale = padded_mxfp4(up_first(w13), parts=2)
    given = formats.dequantize(formats.Quantized(codes[1], scale[1]), "mxfp4").view(2, 128, 256)
    wanted = w13.dequantize(1).view(2, 96, 160).flip(0)
    assert given[:, :96, :160].equal(wanted)
    assert given.count_nonzero() == wanted.count_nonzero()


def test_flashinfers_int4_has_each_threads_codes_together_and_four_rows_in_turns():
    torch = pytest.importorskip("torch")
    from benchmarks.formats import pack_nibbles, unpack_nibbles
    from benchmarks.peers.flashinfer_layout import int4_by_threads

    codes = torch.randint(16, (2, 8, 128), dtype=torch.uint8)
    given = unpack_nibbles(int4_by_threads(pack_nibbles(codes))).view(2, 2, 2, 4, 8, 8)
    thread = 32 + 2 + torch.tensor([0, 8, 16, 24, 1, 9, 17, 25])
    assert given[1, 1, 1, 2, 5].equal(codes[1, 4 + 2, 64 + thread])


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


@pytest.mark.parametrize("slot", ["<!-- b -->", "<!-- /b -->", "<!-- /b --><!-- b -->"])
def test_broken_markers_leave_the_page_untouched(report, page, slot):
    text = f"<!-- a --><!-- /a -->{slot}"
    page.write_text(text)
    with pytest.raises(ValueError, match="no place for b"):
        docs.rewrite(dict.fromkeys("ab", report[SUITE]))
    assert page.read_text() == text


def test_from_json_rewrites_the_docs_unless_told_not_to(page, tmp_path):
    report, saved = filled(["tenfold", "host-time"]), tmp_path / "run.json"
    page.write_text(before := places("tenfold"))
    save(report, saved)
    assert cli.main(["--from-json", str(saved), "--no-docs"]) == 0
    assert page.read_text() == before
    assert cli.main(["--from-json", str(saved)]) == 0
    assert page.read_text() == docs.fill(before, "tenfold", tables.render(report)["tenfold"])


def test_from_json_needs_no_torch(report, tmp_path):
    save(report, tmp_path / "run.json")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    command = ["-m", "benchmarks", "--from-json", tmp_path / "run.json", "--no-docs"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, *command], cwd=ROOT, env=environment)
    assert tables.render(report)[SUITE] in output.decode()


@pytest.mark.parametrize("text", ["{", "[]", '{"records": []}'])
def test_from_json_rejects_other_files(tmp_path, capsys, text):
    (tmp_path / "run.json").write_text(text)
    assert cli.main(["--from-json", str(tmp_path / "run.json")]) == 1
    assert "not a saved benchmark run" in capsys.readouterr().err


@pytest.fixture
def fake_run(all_peers, page, monkeypatch):
    """Runs the command with these events in place of workers, and raises any exception."""

    def main(events, *argv):
        def run_jobs(*_):
            for event in events:
                if isinstance(event, BaseException):
                    raise event
                yield event

        monkeypatch.setattr(run, "run_jobs", run_jobs)
        return cli.main(["--sizes", "1", *argv])

    monkeypatch.setattr(machine, "card", lambda: machine.Card("NVIDIA H100", 85))
    return main


def result(suite, row, *times):
    return Result((suite, row, 1), record(row, 1, *times))


@pytest.mark.parametrize(
    ("ours", "status"),
    [
        pytest.param([result("dense-w4a16", "cumoe", 40)], 0, id="right"),
        pytest.param([result("dense-w4a16", "cumoe")], 1, id="wrong"),
        pytest.param([Lost(("dense-w4a16", "cumoe", 1), "it ran out of time")], 1, id="lost"),
        pytest.param([], 1, id="missing"),
    ],
)
def test_exit_status_depends_on_cumoe_alone(fake_run, page, capsys, ours, status):
    page.write_text(places("dense-w4a16"))
    lost = Lost(("dense-w4a16", "Marlin", 1), "Traceback\nOSError: no nvcc")
    assert fake_run([*ours, lost], "--suite", "dense-w4a16") == status
    saved, output = load(page.parent / "h100.json"), capsys.readouterr().out
    assert len(saved["dense-w4a16"].records) == len(ours) + 1
    assert tables.render(saved)["dense-w4a16"] in page.read_text()
    assert "Marlin at 1\n    Traceback\n    OSError: no nvcc\n" in output
    assert summary.render(saved) in output


def test_a_run_replaces_only_the_suites_that_it_got_to(fake_run, page):
    old, path = filled(["mixtral-int4", "dense-w4a16"], [1], "old card"), page.parent / "h100.json"
    save(old, path)
    page.write_text(places("conditions", "mixtral-int4"))
    events = [Result("read", {"read_gb_s": 7.0}), result("mixtral-int4/w4a8", "cumoe", 33)]
    assert fake_run([*events, KeyboardInterrupt()], "--suite", "mixtral-int4") == 1
    saved = load(path)
    new = saved.pop("mixtral-int4/w4a8")
    assert (new.card, new.ceilings, len(new.records)) == ("NVIDIA H100", {"read_gb_s": 7.0}, 1)
    assert saved == {name: old[name] for name in ("mixtral-int4/w4a16", "dense-w4a16")}

    assert fake_run(events, "--suite", "mixtral-int4/w4a8") == 0
    assert "For mixtral-int4/w4a16: old card" in page.read_text()


def test_a_file_that_is_no_saved_run_is_not_overwritten(fake_run, page):
    before = page.read_text()
    assert fake_run([], "--json", str(page)) == 1
    assert page.read_text() == before


# Workers are fresh processes, so these jobs are made of functions that any of them can import.
NOTHING = Step(partial(time.sleep, 0), 60)


def job(label, *tasks, gigabytes=1):
    return Job(label, tasks, NOTHING, gigabytes)


def good(key, series):
    return Task(key, series, NOTHING, Step(partial(str, key), 60))


@pytest.mark.parametrize("phase", ["prepare", "result"])
@pytest.mark.parametrize(
    ("step", "reason", "lost"),
    [
        pytest.param(Step(partial(int, "x"), 60), "ValueError", ["bad"], id="raises"),
        pytest.param(Step(partial(os._exit, 7), 60), "status 7", ["bad"], id="exits"),
        pytest.param(Step(faulthandler._sigsegv, 60), "in _run", ["bad"], id="crashes"),
        pytest.param(
            Step(partial(time.sleep, 600), 0.3), "out of time", ["bad", "same row"], id="hangs"
        ),
    ],
)
def test_a_bad_task_costs_no_other_row(phase, step, reason, lost):
    bad = Task("bad", "a", **{"prepare": NOTHING, "result": NOTHING, phase: step})
    tasks = [good("earlier", "a"), bad, good("other row", "b"), good("same row", "a")]
    events = list(run_jobs([job("first", *tasks), job("second", good("other job", "c"))], 80))
    reasons = {event.key: event.reason for event in events if isinstance(event, Lost)}
    assert list(reasons) == lost
    assert reason in reasons["bad"]
    kept = [key for key in ("earlier", "other row", "same row", "other job") if key not in lost]
    assert [event.value for event in events if isinstance(event, Result)] == kept


def test_a_worker_gives_its_memory_back_after_preparing_and_after_its_turn(tmp_path):
    release = Step(partial(mkdtemp, dir=tmp_path), 60)
    list(run_jobs([Job("only", [good("key", "a")], release, 1)], 80))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_task_that_is_short_of_memory_while_preparing_gets_its_turn():
    short = Step(partial(int, "out of memory"), 60)
    *_, last = run_jobs([job("only", Task("key", "a", short, Step(partial(abs, -1), 60)))], 80)
    assert last == Result("key", 1)


@pytest.mark.parametrize(("gigabytes", "order"), [(80, ["quick", "slow"]), (9, ["slow", "quick"])])
def test_jobs_prepare_side_by_side_only_if_they_fit(gigabytes, order):
    slow = Task("slow", "a", Step(partial(time.sleep, 2), 60), NOTHING)
    jobs = [job("slow", slow, gigabytes=10), job("quick", good("quick", "b"))]
    events = list(run_jobs(jobs, gigabytes))
    assert [event.label for event in events if isinstance(event, Ready)] == order


def test_a_job_that_is_slow_to_prepare_starts_first_and_keeps_its_turn():
    jobs = [job(name, good(name, name), gigabytes=10) for name in ("first", "second")]
    events = list(run_jobs([jobs[0], replace(jobs[1], slow=True)], 9))
    assert [event.label for event in events if isinstance(event, Ready)] == ["second", "first"]
    assert [event.key for event in events if isinstance(event, Result)] == ["first", "second"]


def test_jobs_go_in_rounds_if_their_processes_would_crowd_the_card():
    jobs = [job(str(number), good(number, "a"), gigabytes=0) for number in range(4)]
    kinds = [type(event) for event in run_jobs(jobs, 3)]
    assert kinds == [Ready, Ready, Result, Result] * 2
