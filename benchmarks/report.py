"""Results as plain data, as they are saved in JSON, and the figures that follow from them."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from cumoe.cli.floor import Ceilings

# One row at one size. Always: size, row, failures. Unless its worker was lost or it times the host:
# bytes, flops and, for a whole layer, bf16_flops, with the shared expert's part of each under
# "shared_". If a variant was correct: options, burst_us and, where they apply, sustained_us, error,
# scratch_bytes, and largest_error if a slower variant had a larger one.
Record = dict[str, Any]

# What a table adds: the mean of its sizes, each one's multiple of the first, or the extra time of
# the row INVARIANT. "layers" are a line each in one table, with means over all of them, and in
# another with their extra time over the row NO_SHARED.
Figure = Literal["geometric mean", "growth", "invariance", "layers"]
INVARIANT = "cumoe batch invariant"
NO_SHARED = "cumoe without the shared expert"


class RowEntry(TypedDict):
    name: str
    ours: bool
    compared: bool
    missing: list[str]  # the distributions for want of which it was not run
    left_out: NotRequired[list[int]]  # the sizes that it is not run at


@dataclass
class Results:
    """One run of one suite, with the machine and the ceilings of that run."""

    card: str
    versions: dict[str, str]
    sizes: list[int]
    rate: str | None
    brief: bool
    rows: list[RowEntry]  # what was asked for; `records` is what came back
    ceilings: dict[str, float] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    figure: Figure | None = None
    started: str = ""  # in ISO 8601 and UTC

    def at(self, size: int) -> dict[str, Record]:
        """A column of a table: its records, by row name."""
        return {record["row"]: record for record in self.records if record["size"] == size}

    def problem_fact(self, size: int, key: str) -> int | None:
        """A count that belongs to the problem, and so is the same in every row's record."""
        return next((record[key] for record in self.at(size).values() if key in record), None)

    @property
    def gb_s(self) -> float | None:
        return self.ceilings.get("read_gb_s")

    @property
    def tflops(self) -> float | None:
        return self.ceilings.get(f"{self.rate}_burst_tflops")

    def floor_us(self, size: int, part: Literal["", "shared_"] = "") -> float | None:
        """The time that the card's bandwidth or its arithmetic alone would take."""
        keys = "bytes", "flops", "bf16_flops"
        moved, flops, bf16_flops = (self.problem_fact(size, part + key) or 0 for key in keys)
        if not (moved and self.gb_s) or (flops and not self.tflops):
            return None
        if bf16_flops:
            if not (bf16_tflops := self.ceilings.get("bf16_burst_tflops")):
                return None
            flops += bf16_flops * self.tflops / bf16_tflops
        return Ceilings(self.gb_s, self.tflops or math.inf).floor_us(moved, flops)

    def ours(self, size: int) -> Record | None:
        """cumoe's record of the whole job, right or wrong."""
        return next(iter(self._compared(size, ours=True)), None)

    def fastest_peer(self, size: int, key: str = "burst_us") -> Record | None:
        """Of the peers that did the whole job correctly; `key` may also be "sustained_us"."""
        timed = (record for record in self._compared(size, ours=False) if key in record)
        return min(timed, key=lambda record: record[key], default=None)

    def speed_ratio(self, size: int, key: str = "burst_us") -> float | None:
        """The fastest peer's time over cumoe's."""
        return _ratio((self.fastest_peer(size, key) or {}).get(key), self._our(size, key))

    def floor_ratio(self, size: int) -> float | None:
        """cumoe's burst time over the floor, unless that is far below the time of any launch."""
        floor = self.floor_us(size)
        return _ratio(self._our(size, "burst_us"), floor) if floor and floor >= 1 else None

    def bandwidth_share(self, size: int) -> float | None:
        """The share of the read bandwidth that cumoe reaches, in a job with no arithmetic."""
        return None if self.rate else _ratio(1, self.floor_ratio(size))

    def error_ratio(self, size: int) -> float | None:
        """cumoe's error over the largest of the peers', in any variant that was correct."""
        peers = self._compared(size, ours=False)
        errors = (record.get("largest_error", record.get("error", 0)) for record in peers)
        return _ratio(self._our(size, "error"), max(errors, default=None))

    def growth(self, size: int, key: str) -> float | None:
        """One of cumoe's figures, over the same at the first size."""
        return _ratio(self._our(size, key), self._our(self.sizes[0], key))

    def invariance_cost(self, size: int) -> float | None:
        """What `batch_invariant` adds to cumoe's burst time, as a share of it."""
        invariant = self.at(size).get(INVARIANT, {}).get("burst_us")
        ratio = _ratio(invariant, self._our(size, "burst_us"))
        return None if ratio is None else ratio - 1

    def shared_us(self, size: int) -> float | None:
        """What the shared expert and its gate add to cumoe's burst time."""
        whole, rest = self._our(size, "burst_us"), self.at(size).get(NO_SHARED, {}).get("burst_us")
        return None if whole is None or rest is None else whole - rest

    def mean(self, figure: Callable[[int], float | None]) -> float | None:
        """The geometric mean of a figure, if every size has it."""
        return geometric_mean([*map(figure, self.sizes)])

    def our_failures(self) -> list[str]:
        """Where cumoe was asked to run and gave no correct output."""
        return [
            f"{row['name']} at {size}"
            for row in self.rows
            for size in self.sizes
            if row["ours"] and "burst_us" not in self.at(size).get(row["name"], {})
        ]

    def _compared(self, size: int, *, ours: bool) -> list[Record]:
        names = [row["name"] for row in self.rows if row["compared"] and row["ours"] == ours]
        return [record for name, record in self.at(size).items() if name in names]

    def _our(self, size: int, key: str) -> float | None:
        return (self.ours(size) or {}).get(key)


def geometric_mean(values: list[float | None]) -> float | None:
    """None if a value is missing."""
    return statistics.geometric_mean(values) if values and all(values) else None


def _ratio(over: float | None, under: float | None) -> float | None:
    return None if over is None or not under else over / under


def load(path: Path) -> dict[str, Results]:
    """The results in a file, by suite."""
    try:
        suites = json.loads(path.read_text(encoding="utf-8"))["suites"]
        return {name: Results(**fields) for name, fields in suites.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a saved benchmark run: {error!r}") from error


def save(report: Mapping[str, Results], path: Path) -> None:
    """Replace the file in one step, so that a run killed at any moment leaves valid JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    suites = {name: asdict(results) for name, results in report.items()}
    draft.write_text(json.dumps({"suites": suites}, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def merged(old: Mapping[str, Results], new: Mapping[str, Results]) -> dict[str, Results]:
    """`old`, with the suites that `new` has got to in place of its own."""
    return {**old, **{name: results for name, results in new.items() if results.records}}


def latest(folder: Path) -> dict[str, Results]:
    """The latest results of each suite, of all the runs that are saved in a folder."""
    suites = [suite for path in sorted(folder.glob("*.json")) for suite in load(path).items()]
    return dict(sorted(suites, key=lambda suite: suite[1].started))


def card_slug(card: str) -> str:
    """A file name for a card: "NVIDIA H100 80GB HBM3" gives "h100"."""
    words = re.findall(r"[a-z0-9]+", card.lower())
    return next((word for word in words if re.search(r"\d", word)), "-".join(words))
