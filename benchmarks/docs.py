"""Writes into the docs the tables that they have a place for: `<!-- NAME -->`, `<!-- /NAME -->`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.report import Results
from benchmarks.suites import family

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHARTED = "deepseek-v3-fp8"  # the suite whose chart lies beside the page, under the same name
CONDITIONS = "conditions"  # the place that says what all the tables were measured on


def fill(text: str, name: str, table: str) -> str:
    """`text` with whatever lies between the markers of `name` replaced by `table`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = text.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the docs have no place for {name}: add {opening} and then {closing}")
    return f"{before}{opening}\n\n{table}\n\n{closing}{after}"


def rewrite(report: Mapping[str, Results]) -> list[str]:
    """Make the page and its chart show this run, or else return the families that it lacks.

    The page says once what its tables were measured on, so it takes all of them or none.
    """
    text = PAGE.read_text(encoding="utf-8")
    places = dict.fromkeys(re.findall(r"<!-- /?(\S+) -->", text))
    shown = {name: _whole_jobs(report[name]) for name in report if family(name) in places}
    parts = tables.render(shown) | {CONDITIONS: tables.conditions(shown)}
    if missing := [place for place in places if place not in parts]:
        return missing
    for place in places:
        text = fill(text, place, parts[place])
    PAGE.write_text(text, encoding="utf-8")
    if CHARTED in shown:
        PAGE.with_suffix(".svg").write_text(chart.render(CHARTED, shown[CHARTED]), encoding="utf-8")
    return []


def _whole_jobs(results: Results) -> Results:
    return replace(results, rows=[row for row in results.rows if row["compared"]])
