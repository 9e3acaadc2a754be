"""A suite's burst times against its sizes, as an SVG with logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle

from benchmarks.report import Results

WIDTH, HEIGHT = 790, 460
LEFT, RIGHT, TOP, BOTTOM = 64, 570, 44, 410  # the plot; its legend is on the right
PEER_COLOURS = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#8c6d31")
OUR_STYLE = 'stroke="#d11" stroke-width="2.5"'
FLOOR_STYLE = 'stroke="#555" stroke-width="1.5" stroke-dasharray="5 4"'

Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Axis:
    """Maps `low` to the pixel `start`, and `high` to `stop`."""

    low: float
    high: float
    start: int
    stop: int

    def __call__(self, value: float) -> str:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return f"{self.start + share * (self.stop - self.start):.1f}"


def render(name: str, results: Results) -> str:
    """cumoe, the peers that do the whole job, and the floor."""
    lines = [line for line in _lines(results) if line[2]]
    ticks = _ticks([time for *_, points in lines for _, time in points] or [1.0])
    x = Axis(min(results.sizes) / 1.3, max(results.sizes) * 1.3, LEFT, RIGHT)
    y = Axis(ticks[0], ticks[-1], BOTTOM, TOP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        _text(LEFT, 24, f"{name} on {results.card}: burst time in microseconds"),
        _text((LEFT + RIGHT) // 2, BOTTOM + 40, "tokens", "middle"),
    ]
    for size in results.sizes:
        parts += [_path(f"{x(size)} {TOP}V{BOTTOM}"), _text(x(size), BOTTOM + 16, size, "middle")]
    for tick in ticks:
        parts += [_path(f"{LEFT} {y(tick)}H{RIGHT}"), _text(LEFT - 8, y(tick), f"{tick:g}", "end")]
    for number, (label, style, _) in enumerate(lines):
        level = TOP + 10 + 22 * number
        parts += [_path(f"{RIGHT + 14} {level}h24", style), _text(RIGHT + 44, level, label)]
    for _, style, points in reversed(lines):  # cumoe's on top
        parts.append(_path("L".join(f"{x(size)} {y(time)}" for size, time in points), style))
    return "\n".join([*parts, "</svg>", ""])


def _lines(results: Results) -> Iterator[tuple[str, str, Points]]:
    colours = cycle(PEER_COLOURS)
    for row in (row for row in results.rows if row["compared"]):
        style = OUR_STYLE if row["ours"] else f'stroke="{next(colours)}" stroke-width="1.5"'
        records = ((size, results.at(size).get(row["name"], {})) for size in results.sizes)
        yield row["name"], style, [(size, r["burst_us"]) for size, r in records if "burst_us" in r]
    floors = ((size, results.floor_us(size)) for size in results.sizes)
    yield "floor", FLOOR_STYLE, [(size, floor) for size, floor in floors if floor]


def _ticks(times: Sequence[float]) -> list[float]:
    """The run of 1, 2, 5, 10, 20... that encloses the times."""
    steps = [digit * 10.0**power for power in range(-3, 9) for digit in (1, 2, 5)]
    low = max(step for step in steps if step <= min(times))
    high = min(step for step in steps if step > max(times))
    return [step for step in steps if low <= step <= high]


def _path(route: str, style: str = 'stroke="#e4e4e4"') -> str:
    return f'<path d="M{route}" fill="none" {style}/>'


def _text(x: int | str, y: int | str, text: object, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" dy="4" text-anchor="{anchor}">{escape(str(text))}</text>'
