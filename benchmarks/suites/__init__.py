"""What is measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.suites import close, layers, tuned, untuned
from benchmarks.suites.base import Options, Row, Suite, family

__all__ = ["SUITES", "Options", "Row", "Suite", "family", "select"]

SUITES = {
    suite.name: suite
    for suite in (*layers.ON_GPU, *layers.ON_HOST, *close.SUITES, *tuned.SUITES, *untuned.SUITES)
}


def select(names: Sequence[str], sizes: Sequence[int], only: Sequence[str]) -> list[Suite]:
    """The named suites and families at `sizes`, with the rows whose names contain a word of `only`.

    An empty argument restricts nothing. A suite left with no rows is dropped.
    """

    def wanted(row: Row) -> bool:
        return not only or any(word.lower() in row.name.lower() for word in only)

    chosen = (
        replace(suite, sizes=sorted(set(sizes or suite.sizes)), rows=[*filter(wanted, suite.rows)])
        for name, suite in SUITES.items()
        if not names or name in names or family(name) in names
    )
    return [suite for suite in chosen if suite.rows]
