"""One run: a job for each worker of each suite, and their results gathered into a report."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks import machine
from benchmarks.lazy import lazy
from benchmarks.report import Record, Report, RowEntry, SuiteEntry
from benchmarks.suites import Row, Suite
from benchmarks.tables import time_cell
from benchmarks.workers import Job, Lost, Ready, Result, run_jobs

CEILINGS = Job("ceilings", lazy("ceilings.prepare"), lazy("ceilings.records"))
CREDITED = (
    "cumoe", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton",
    "sgl-deep-gemm", "sglang", "humming-kernels", "vllm",
)  # fmt: skip


def new_report(suites: Sequence[Suite], card: str) -> Report:
    """A report that says what will be run, and has no results yet."""
    entries = {
        suite.name: SuiteEntry(
            sizes=list(suite.sizes), rate=suite.rate, rows=[_entry(row) for row in suite.rows]
        )
        for suite in suites
    }
    return Report(card, machine.versions(CREDITED), entries)


def jobs(suites: Sequence[Suite]) -> list[Job]:
    """The ceilings, then each suite in order, so that a run cut short has whole tables."""
    installed = (suite.keep(lambda row: not machine.missing(row.needs)) for suite in suites)
    return [CEILINGS, *(_job(suite, rows) for suite in installed for rows in suite.workers)]


def collect(
    report: Report, jobs: Sequence[Job], path: Path, compile_limit: float, turn_limit: float
) -> None:
    """Run the jobs, printing each result and saving the report as it grows."""
    started = time.monotonic()
    report.save(path)
    with closing(run_jobs(jobs, compile_limit, turn_limit)) as events:
        for job, event in events:
            match event:
                case Ready(seconds):
                    report.compile_s[job.label] = seconds
                    print(f"{job.label}: compiled in {seconds:.0f} s", flush=True)
                case Lost(reason):
                    report.lost[job.label] = reason
                    print(f"{job.label}: LOST: {reason}", flush=True)
                case Result(ceilings) if job is CEILINGS:
                    report.ceilings |= ceilings
                case Result(record):
                    report.records.append(record)
                    print(_progress(record), flush=True)
            report.total_s = time.monotonic() - started
            report.save(path)


def _entry(row: Row) -> RowEntry:
    missing = machine.missing(row.needs)
    return RowEntry(name=row.name, ours=row.ours, compared=row.compared, missing=missing)


def _job(suite: Suite, rows: Sequence[Row]) -> Job:
    prepare, records = lazy("measure.prepare", suite, rows), lazy("measure.records", suite, rows)
    return Job(f"{suite.name}: {rows[0].name}", prepare, records)


def _progress(record: Record) -> str:
    line = f"{record['suite']}: {record['row']} at {record['size']}: {time_cell(record)}"
    return "\n".join([line, *(f"FAILED {failure}" for failure in record["failures"])])
