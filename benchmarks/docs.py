"""Writes tables into the docs, each between `<!-- NAME -->` and `<!-- /NAME -->`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHARTED = "deepseek-v3-fp8"  # the suite whose chart lies beside the page, under the same name


def fill(text: str, name: str, table: str) -> str:
    """`text` with whatever lies between the markers of `name` replaced by `table`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = text.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the docs have no place for {name}: add {opening} and then {closing}")
    return f"{before}{opening}\n\n{table}\n\n{closing}{after}"


def rewrite(page: Path, tables: Mapping[str, str]) -> None:
    """Fill in every table, or none if a marker is missing.

    Other tables stay as they are, and a place that has never had one says so.
    """
    text = page.read_text(encoding="utf-8")
    empty = re.findall(r"<!-- (\S+) -->\s*<!-- /\1 -->", text)
    for name, table in {**dict.fromkeys(empty, "Not run."), **tables}.items():
        text = fill(text, name, table)
    page.write_text(text, encoding="utf-8")
