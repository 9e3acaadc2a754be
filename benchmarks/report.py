"""A run as plain data, as it is saved in JSON, and the figures that follow from it."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

# One row at one size. Always: suite, size, row, bytes, flops, failures. If a variant was correct:
# options, burst_us, sustained_us and, where they apply, error and scratch_bytes.
Record = dict[str, Any]


class RowEntry(TypedDict):
    name: str
    ours: bool
    compared: bool
    missing: list[str]  # the distributions for want of which it was not run


class SuiteEntry(TypedDict):
    sizes: list[int]
    rate: str
    rows: list[RowEntry]


@dataclass
class Report:
    card: str
    versions: dict[str, str]
    suites: dict[str, SuiteEntry]  # what was asked for; `records` is what came back
    ceilings: dict[str, float] = field(default_factory=dict)
    compile_s: dict[str, float] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)  # why, for each worker that did not finish
    total_s: float = 0.0
    records: list[Record] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            return cls(**json.loads(path.read_text(encoding="utf-8")))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved benchmark run: {error}") from error

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a run killed at any moment leaves valid JSON."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.tmp")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        draft.replace(path)

    def at(self, suite: str, size: int) -> dict[str, Record]:
        """A column of a table: its records, by row name."""
        return {r["row"]: r for r in self.records if (r["suite"], r["size"]) == (suite, size)}

    def problem_fact(self, suite: str, size: int, key: str) -> int | None:
        """A count that belongs to the problem, and so is the same in every row's record."""
        return next((record.get(key) for record in self.at(suite, size).values()), None)

    def floor_us(self, suite: str, size: int) -> float | None:
        """The time that the card's bandwidth or its arithmetic alone would take."""
        moved, flops = (self.problem_fact(suite, size, key) for key in ("bytes", "flops"))
        ceilings = self.ceilings_of(suite)
        if moved is None or flops is None or ceilings is None:
            return None
        gb_s, tflops = ceilings
        return max(moved / gb_s / 1e3, flops / tflops / 1e6)

    def ceilings_of(self, suite: str) -> tuple[float, float] | None:
        """The GB/s and TFLOP/s behind a suite's floor."""
        gb_s = self.ceilings.get("read_gb_s")
        tflops = self.ceilings.get(f"{self.suites[suite]['rate']}_burst_tflops")
        return None if gb_s is None or tflops is None else (gb_s, tflops)

    def compared(self, suite: str, size: int, key: str, *, ours: bool) -> list[float]:
        """`key` of cumoe's row, or of the peers' rows, that did the whole job correctly."""
        column = self.at(suite, size)
        rows = (r for r in self.suites[suite]["rows"] if r["compared"] and r["ours"] == ours)
        return [column[r["name"]][key] for r in rows if key in column.get(r["name"], {})]

    def speed_ratio(self, suite: str, size: int, key: str) -> float | None:
        """The fastest peer's time over cumoe's; `key` is "burst_us" or "sustained_us"."""
        mine, theirs = (self.compared(suite, size, key, ours=side) for side in (True, False))
        return min(theirs) / mine[0] if mine and theirs else None

    def error_ratio(self, suite: str, size: int) -> float | None:
        """cumoe's error over the largest of the peers'."""
        mine, theirs = (self.compared(suite, size, "error", ours=side) for side in (True, False))
        return mine[0] / max(theirs) if mine and any(theirs) else None

    def our_failures(self) -> list[str]:
        """Where cumoe was asked to run and gave no correct output."""
        return [
            f"{name}: {row['name']} at {size}"
            for name, suite in self.suites.items()
            for row in suite["rows"]
            for size in suite["sizes"]
            if row["ours"] and "burst_us" not in self.at(name, size).get(row["name"], {})
        ]


def card_slug(card: str) -> str:
    """A file name for a card: "NVIDIA H100 80GB HBM3" gives "h100"."""
    words = re.findall(r"[a-z0-9]+", card.lower())
    return next((word for word in words if re.search(r"\d", word)), "-".join(words))
