"""A suite's results as a Markdown table, with notes on where they come from."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator

from benchmarks.report import Record, Report, RowEntry

SUSTAINED_SHOWN_ABOVE = 0.02  # a smaller difference from the burst time is noise

Line = list[str]


def render(report: Report, suite: str) -> str:
    sizes, rows = report.suites[suite]["sizes"], report.suites[suite]["rows"]
    lines = [
        [suite, *map(str, sizes), "rel. L2 error"],
        ["---", *["--:"] * (len(sizes) + 1)],
        *_lines(report, suite, _problem_cells),
        *(_row_line(report, suite, row) for row in rows if not row["missing"]),
        *_lines(report, suite, _summary_cells),
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    notes = (textwrap.fill(note, 100, break_on_hyphens=False) for note in _notes(report, suite))
    return "\n\n".join([table, *notes])


def microseconds(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def time_cell(record: Record | None) -> str:
    """Burst, and sustained where it differs."""
    if record is None:
        return "no result"
    if "burst_us" not in record:
        return "failed"
    burst, sustained = record["burst_us"], record["sustained_us"]
    if abs(sustained / burst - 1) > SUSTAINED_SHOWN_ABOVE:
        return f"{microseconds(burst)} / {microseconds(sustained)}"
    return microseconds(burst)


def _row_line(report: Report, suite: str, row: RowEntry) -> Line:
    records = [report.at(suite, size).get(row["name"]) for size in report.suites[suite]["sizes"]]
    errors = [record["error"] for record in records if record and "error" in record]
    ends = dict.fromkeys(f"{end(errors):.4f}" for end in (min, max) if errors)
    return [row["name"], *map(time_cell, records), "-".join(ends)]


def _problem_cells(report: Report, suite: str, size: int) -> dict[str, str]:
    floor = report.floor_us(suite, size)
    return {
        "active experts": _number(report.problem_fact(suite, size, "active_experts"), "d"),
        "local rows": _number(report.problem_fact(suite, size, "local_rows"), "d"),
        "floor": "" if floor is None else microseconds(floor),
    }


def _summary_cells(report: Report, suite: str, size: int) -> dict[str, str]:
    burst, sustained = (report.speed_ratio(suite, size, k) for k in ("burst_us", "sustained_us"))
    scratch = report.compared(suite, size, "scratch_bytes", ours=True)
    return {
        "**fastest peer / cumoe**": "" if burst is None else f"**{burst:.3f}** / {sustained:.3f}",
        "cumoe error / largest peer error": _number(report.error_ratio(suite, size), ".2f"),
        "cumoe scratch, MB": f"{scratch[0] / 1e6:.1f}" if scratch else "",
    }


def _lines(
    report: Report, suite: str, cells: Callable[[Report, str, int], dict[str, str]]
) -> list[Line]:
    """A line for each label of `cells` that has a figure at some size."""
    columns = [cells(report, suite, size) for size in report.suites[suite]["sizes"]]
    by_label = {label: [column[label] for column in columns] for label in columns[0]}
    return [[label, *figures, ""] for label, figures in by_label.items() if any(figures)]


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _notes(report: Report, suite: str) -> Iterator[str]:
    if skipped := not_run(report, suite):
        yield skipped
    versions = (f"{name} {version}" for name, version in report.versions.items())
    machine = ", ".join([report.card, *versions]) + "."
    if ceilings := report.ceilings_of(suite):
        machine += " The floor uses {:.0f} GB/s and {:.0f} TFLOP/s.".format(*ceilings)
    yield machine


def not_run(report: Report, suite: str) -> str:
    """A sentence that names the peers that are not installed, or nothing if all are."""
    rows = [row for row in report.suites[suite]["rows"] if row["missing"]]
    names = "; ".join(row["name"] for row in rows)
    missing = ", ".join(sorted({name for row in rows for name in row["missing"]}))
    return f"Not run: {names}. Not installed: {missing}." if rows else ""
