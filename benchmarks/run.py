"""One run: the cells of its suites shared among workers, and their results gathered."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

from benchmarks import machine
from benchmarks.lazy import lazy
from benchmarks.report import Results, RowEntry
from benchmarks.suites import Row, Suite
from benchmarks.summary import last_lines
from benchmarks.tables import time_cell
from benchmarks.workers import Job, Lost, Ready, Result, Step, Task, run_jobs

MEMORY_SHARE = 0.8  # of the card, for the workers that compile side by side
RELEASE = Step(lazy("measure.release"), 60)
CREDITED = (
    "cumoe", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton",
    "sgl-deep-gemm", "sglang", "humming-kernels", "vllm", "flashinfer-python",
)  # fmt: skip


@dataclass(frozen=True)
class Settings:
    sustained: bool = True
    compile_limit: float | None = None  # seconds for one cell, in place of its row's own
    turn_limit: float = 30


def new_results(suites: Sequence[Suite], card: str) -> dict[str, Results]:
    """For each suite, what will be run, with no records yet."""
    versions, started = machine.versions(CREDITED), datetime.now(UTC).isoformat(timespec="seconds")
    return {
        suite.name: Results(
            card, versions, list(suite.sizes), suite.rate, suite.brief, [*_entries(suite)],
            figure=suite.figure, started=started,
        )
        for suite in suites
    }  # fmt: skip


def jobs(suites: Sequence[Suite], settings: Settings) -> list[Job]:
    """The ceilings, then the suites in order, so that a run cut short has whole tables."""
    cells: dict[str, list[tuple[Suite, Row, int]]] = {}
    for suite in suites:
        rows = [row for row in suite.rows if not machine.missing(row.needs)]
        for size in suite.sizes:
            for row in (row for row in rows if size in row.sizes):
                cells.setdefault(row.worker(suite.name, size), []).append((suite, row, size))
    rates = {suite.rate for suite in suites if suite.rate}
    rates |= {"bf16" for suite in suites if suite.figure == "layers"}  # for the router's GEMM
    return [
        Job(
            "ceilings", [_ceiling(name, settings) for name in ("read", *sorted(rates))], RELEASE, 1
        ),
        *(_job(label, shared, settings) for label, shared in cells.items()),
    ]


def collect(
    report: dict[str, Results], jobs: Sequence[Job], gigabytes: float, save: Callable[[], None]
) -> None:
    """Run the jobs, printing each result as it is added to the report, and saving that."""
    with closing(run_jobs(jobs, gigabytes * MEMORY_SHARE)) as events:
        for event in events:
            print(*_take(report, event), sep="\n", flush=True)
            save()


def _take(report: dict[str, Results], event: Ready | Result | Lost) -> Iterator[str]:
    """Enter an event in the report, and describe it."""
    match event:
        case Ready(label, seconds):
            yield f"{label}: compiled in {seconds:.0f} s"
        case Result(str(), ceilings):
            for results in report.values():
                results.ceilings |= ceilings
            yield ", ".join(f"{name} {value:.1f}" for name, value in ceilings.items())
        case Lost(str(name), reason):
            yield f"ceiling {name}: FAILED\n{last_lines(reason)}"
        case Result((suite, row, size), found):
            report[suite].records.append({"size": size, "row": row} | found)
            yield f"{suite}: {row} at {size}: {time_cell(found)}"
            yield from map(last_lines, found["failures"])
        case Lost(key, reason):
            yield from _take(report, Result(key, {"failures": [reason]}))


def _entries(suite: Suite) -> Iterator[RowEntry]:
    for row in suite.rows:
        missing = machine.missing(row.needs)
        entry = RowEntry(name=row.name, ours=row.ours, compared=row.compared, missing=missing)
        if left_out := [size for size in suite.sizes if size not in row.sizes]:
            entry["left_out"] = left_out
        yield entry


def _ceiling(name: str, settings: Settings) -> Task:
    prepare = Step(lazy("ceilings.prepare", name), settings.compile_limit or 60)
    result = Step(lazy("ceilings.measure", name, settings.sustained), settings.turn_limit)
    return Task(name, name, prepare, result)


def _job(label: str, cells: Sequence[tuple[Suite, Row, int]], settings: Settings) -> Job:
    gigabytes = max(row.gigabytes or suite.gigabytes for suite, row, _ in cells)
    slow = any(row.slow_to_compile for _, row, _ in cells)
    return Job(label, [_cell(*cell, settings) for cell in cells], RELEASE, gigabytes, slow)


def _cell(suite: Suite, row: Row, size: int, settings: Settings) -> Task:
    return Task(
        (suite.name, row.name, size),
        f"{suite.name}: {row.name}",
        Step(
            lazy("measure.prepare", suite, row, size), settings.compile_limit or row.compile_limit
        ),
        Step(lazy("measure.record", suite, row, size, settings.sustained), settings.turn_limit),
    )
