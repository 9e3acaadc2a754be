"""Writes into the docs the tables that they have a place for: `<!-- NAME -->`, `<!-- /NAME -->`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.report import Results
from benchmarks.suites import family

README = Path(__file__).parents[1] / "README.md"
PAGE = README.parent / "docs" / "performance.md"
CHARTED = "deepseek-v3-fp8"  # the suite whose chart lies beside the page, under the same name
CONDITIONS = "conditions"  # the place that says what the page's tables were measured on
HEADLINE = "headline"  # the place for the means of the whole layers alone


def fill(text: str, name: str, table: str) -> str:
    """`text` with whatever lies between the markers of `name` replaced by `table`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = text.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the docs have no place for {name}: add {opening} and then {closing}")
    return f"{before}{opening}\n\n{table}\n\n{closing}{after}"


def rewrite(report: Mapping[str, Results]) -> list[str]:
    """Make the docs and the chart show these results, or else return the places that they lack.

    Each suite may come from another run, on another card.
    """
    texts = {path: path.read_text(encoding="utf-8") for path in (PAGE, README)}
    places = {path: re.findall(r"<!-- /?(\S+) -->", text) for path, text in texts.items()}
    wanted = dict.fromkeys(place for names in places.values() for place in names)
    shown = {name: _whole_jobs(report[name]) for name in report if family(name) in wanted}
    parts = tables.render(shown)
    parts |= {CONDITIONS: tables.conditions(shown), HEADLINE: tables.headline(report)}
    if missing := [place for place in wanted if not parts.get(place)]:
        return missing
    for path, names in places.items():
        for place in dict.fromkeys(names):
            texts[path] = fill(texts[path], place, parts[place])
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    if CHARTED in shown:
        PAGE.with_suffix(".svg").write_text(chart.render(CHARTED, shown[CHARTED]), encoding="utf-8")
    return []


def _whole_jobs(results: Results) -> Results:
    return replace(results, rows=[row for row in results.rows if row["compared"]])
