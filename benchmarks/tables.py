"""Results as Markdown tables, with notes on where they come from."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from benchmarks.report import INVARIANT, Record, Results, RowEntry, card_slug, geometric_mean
from benchmarks.suites import SUITES, family

SUSTAINED_SHOWN_ABOVE = 0.02  # a smaller difference from the burst time is noise
RATES = "bf16", "fp8"
SPANS = range(1, 5), range(5, 129), range(129, 1 << 31)  # of tokens, for the whole layers' means

Line = list[str]


def render(report: Mapping[str, Results]) -> dict[str, str]:
    """The text for each family of suites: a table a suite, or one for all that are brief."""
    return {name: _family(name, suites) for name, suites in _families(report).items()}


def headline(report: Mapping[str, Results]) -> str:
    """The means of the whole layers alone, or nothing if the report has none."""
    suites = _families(report).get("layers")
    return _with_notes([_layer_means(suites)], suites) if suites else ""


def conditions(report: Mapping[str, Results]) -> str:
    """For each card: the versions, and the rates behind the floors."""
    cards: dict[str, dict[str, Results]] = {}
    for suites in _families(report).values():
        for name, results in suites.items():
            cards.setdefault(results.card, {})[name] = results
    return "\n\n".join(map(_conditions, cards.values()))


def _families(report: Mapping[str, Results]) -> dict[str, dict[str, Results]]:
    place = {name: number for number, name in enumerate(SUITES)}
    families: dict[str, dict[str, Results]] = {}
    for name in sorted(report, key=lambda name: place.get(name, len(place))):
        families.setdefault(family(name), {})[name] = report[name]
    return families


def _conditions(report: Mapping[str, Results]) -> str:
    rates = {"GB/s": "read_gb_s", **{f"TFLOP/s in {r.upper()}": f"{r}_burst_tflops" for r in RATES}}
    used = []
    for unit, key in rates.items():
        if values := [each.ceilings[key] for each in report.values() if key in each.ceilings]:
            used.append(f"{' to '.join(_ends(values, '.0f'))} {unit}")
    floors = [f"The floors use {', '.join(used)}."] if used else []
    return _wrapped(" ".join([*_notes(report, _machine), *floors]))


def microseconds(value: float | None) -> str:
    return number(value, ".1f" if value is not None and value < 100 else ".0f")


def number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def time_cell(record: Record | None) -> str:
    """Burst, and sustained where it differs."""
    if record is None:
        return "no result"
    if "burst_us" not in record:
        return "failed"
    burst = record["burst_us"]
    sustained = record.get("sustained_us", burst)
    if abs(sustained / burst - 1) > SUSTAINED_SHOWN_ABOVE:
        return f"{microseconds(burst)} / {microseconds(sustained)}"
    return microseconds(burst)


def not_run(results: Results) -> str:
    """A sentence that names the peers that are not installed, or nothing if all are."""
    rows = [row for row in results.rows if row["missing"]]
    names = "; ".join(row["name"] for row in rows)
    missing = ", ".join(sorted({name for row in rows for name in row["missing"]}))
    return f"Not run: {names}. Not installed: {missing}." if rows else ""


def _family(name: str, suites: Mapping[str, Results]) -> str:
    if all(results.figure == "layers" for results in suites.values()):
        tables = [
            _layers(suites, "time (floor) **fastest peer / cumoe**", _layer_cell),
            _layer_means(suites),
            _layers(suites, "time that the shared expert adds (its floor)", _shared_cell),
        ]
        tables = [table for table in tables if table[1:]]
    elif all(results.brief for results in suites.values()):
        tables = [_overview(name, suites)]
    else:
        tables = [_table(*suite) for suite in suites.items()]
    return _with_notes(tables, suites)


def _with_notes(tables: list[list[Line]], suites: Mapping[str, Results]) -> str:
    """The first cell of each table names the card, if all its suites ran on one."""
    cards = {card_slug(results.card).upper() for results in suites.values()}
    notes = [*_notes(suites, not_run), *_notes(suites, _burst_only)]
    if len(cards) > 1:
        notes += _notes(suites, lambda results: f"{results.card}.")
    else:
        for head, *_ in tables:
            head[0] += f", {min(cards)}"
    return "\n\n".join([*map(_markdown, tables), *map(_wrapped, notes)])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _ends(values: list[float], style: str) -> list[str]:
    """The least and the most, or one of them if they read the same."""
    return list(dict.fromkeys(format(end(values), style) for end in (min, max) if values))


def _markdown(lines: list[Line]) -> str:
    head, *body = lines
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, rule, *body))


def _table(name: str, results: Results) -> list[Line]:
    """A line for each row, and a column for each size."""
    return [
        [name, *map(str, results.sizes), "rel. L2 error"],
        *_lines(results, _problem_cells),
        *(_row_line(results, row) for row in results.rows if not row["missing"]),
        *_lines(results, _comparison_cells),
        *(_lines(results, _growth_cells) if results.figure == "growth" else []),
    ]


def _overview(name: str, suites: Mapping[str, Results]) -> list[Line]:
    """A line for each suite and size, without the columns that would be empty."""
    lines: list[dict[str, str]] = []
    for suite, results in suites.items():
        member = suite.partition("/")[2]
        cells = _invariance_cells if results.figure == "invariance" else _overview_cells
        lines += ({name: member} | cells(results, size) for size in results.sizes)
        if results.figure == "geometric mean":
            lines.append({name: member} | _mean_cells(results))
    labels = [label for label in lines[0] if any(line.get(label) for line in lines)]
    return [labels, *([line.get(label, "") for label in labels] for line in lines)]


def _layers(
    suites: Mapping[str, Results], title: str, cell: Callable[[Results, int], str]
) -> list[Line]:
    """A line for each layer that has any such cell, and a column for each size."""
    sizes = sorted({size for results in suites.values() for size in results.sizes})
    lines = (
        [name.partition("/")[2], *(cell(results, size) for size in sizes)]
        for name, results in suites.items()
    )
    return [[title, *map(str, sizes)], *(line for line in lines if any(line[1:]))]


def _layer_cell(results: Results, size: int) -> str:
    if size not in results.sizes:
        return ""
    floor, ratio = results.floor_us(size), results.speed_ratio(size)
    parts = time_cell(results.ours(size)), floor and f"({floor:.0f})", ratio and f"**{ratio:.2f}**"
    return " ".join(filter(None, parts))


def _shared_cell(results: Results, size: int) -> str:
    added, floor = results.shared_us(size), results.floor_us(size, "shared_")
    return "" if added is None or not floor else f"{microseconds(added)} ({microseconds(floor)})"


def _layer_means(suites: Mapping[str, Results]) -> list[Line]:
    """A column for each span of sizes. A mean needs every layer at every size of its span."""
    sizes = sorted({size for results in suites.values() for size in results.sizes})
    spans = list(filter(None, ([size for size in sizes if size in span] for span in SPANS)))

    def line(label: str, figure: Callable[[Results, int], float | None], style: str) -> Line:
        columns = ([figure(r, size) for r in suites.values() for size in span] for span in spans)
        return [label, *(number(geometric_mean(column), style) for column in columns)]

    lines = [
        line("cumoe, us", lambda results, size: (results.ours(size) or {}).get("burst_us"), ".1f"),
        line("cumoe / floor", Results.floor_ratio, ".2f"),
        line("**fastest peer / cumoe**", Results.speed_ratio, ".2f"),
        line("cumoe error / largest peer error", Results.error_ratio, ".2f"),
    ]
    head = ["geometric mean of the layers", *(" to ".join(_ends(span, "d")) for span in spans)]
    return [head, *(line for line in lines if any(line[1:]))]


def _overview_cells(results: Results, size: int) -> dict[str, str]:
    ours, peer = results.ours(size), results.fastest_peer(size)
    failed = [row for row, record in results.at(size).items() if "burst_us" not in record]
    peers = [f"{peer['row']}: {time_cell(peer)}"] if peer else []
    peers += (f"{row} failed" for row in failed if row != (ours or {}).get("row"))
    return {
        "tokens": str(size),
        "floor": microseconds(results.floor_us(size)),
        "cumoe": time_cell(ours),
        "cumoe / floor": number(results.floor_ratio(size), ".2f"),
        "of read bandwidth": number(results.bandwidth_share(size), ".0%"),
        "rel. L2 error": number((ours or {}).get("error"), ".4f"),
        "fastest peer": ", ".join(peers),
        "**fastest peer / cumoe**": _speed_cell(partial(results.speed_ratio, size)),
        "cumoe error / largest peer error": number(results.error_ratio(size), ".2f"),
    }


def _invariance_cells(results: Results, size: int) -> dict[str, str]:
    return {
        "tokens": str(size),
        "cumoe": time_cell(results.ours(size)),
        INVARIANT: time_cell(results.at(size).get(INVARIANT)),
        "**cost**": number(results.invariance_cost(size), "z.1%"),
    }


def _mean_cells(results: Results) -> dict[str, str]:
    def mean_time(record_at: Callable[[int], Record | None]) -> str:
        return microseconds(results.mean(lambda size: (record_at(size) or {}).get("burst_us")))

    return {
        "tokens": "geometric mean",
        "floor": microseconds(results.mean(results.floor_us)),
        "cumoe": mean_time(results.ours),
        "cumoe / floor": number(results.mean(results.floor_ratio), ".2f"),
        "fastest peer": mean_time(results.fastest_peer),
        "**fastest peer / cumoe**": _speed_cell(
            lambda key: results.mean(partial(results.speed_ratio, key=key))
        ),
    }


def _row_line(results: Results, row: RowEntry) -> Line:
    records = {size: results.at(size).get(row["name"]) for size in results.sizes}
    errors = [record["error"] for record in records.values() if record and "error" in record]
    left_out = row.get("left_out", [])
    times = ("" if size in left_out else time_cell(record) for size, record in records.items())
    return [row["name"], *times, "-".join(_ends(errors, ".4f"))]


def _problem_cells(results: Results, size: int) -> dict[str, str]:
    return {
        "active experts": number(results.problem_fact(size, "active_experts"), "d"),
        "local rows": number(results.problem_fact(size, "local_rows"), "d"),
        "floor": microseconds(results.floor_us(size)),
    }


def _comparison_cells(results: Results, size: int) -> dict[str, str]:
    scratch = (results.ours(size) or {}).get("scratch_bytes")
    return {
        "**fastest peer / cumoe**": _speed_cell(partial(results.speed_ratio, size)),
        "cumoe / floor": number(results.floor_ratio(size), ".2f"),
        "cumoe error / largest peer error": number(results.error_ratio(size), ".2f"),
        "cumoe scratch, MB": "" if scratch is None else f"{scratch / 1e6:.1f}",
    }


def _growth_cells(results: Results, size: int) -> dict[str, str]:
    keys = {"burst time": "burst_us", "sustained time": "sustained_us", "scratch": "scratch_bytes"}
    return {
        f"{label} / that at {results.sizes[0]}": number(results.growth(size, key), ".2f")
        for label, key in keys.items()
    }


def _speed_cell(ratio_of: Callable[[str], float | None]) -> str:
    burst, sustained = ratio_of("burst_us"), ratio_of("sustained_us")
    if burst is None:
        return ""
    return f"**{burst:.3f}**" + ("" if sustained is None else f" / {sustained:.3f}")


def _lines(results: Results, cells: Callable[[Results, int], dict[str, str]]) -> list[Line]:
    """A line for each label of `cells` that has a figure at some size."""
    columns = [cells(results, size) for size in results.sizes]
    by_label = {label: [column[label] for column in columns] for label in columns[0]}
    return [[label, *figures, ""] for label, figures in by_label.items() if any(figures)]


def _notes(suites: Mapping[str, Results], describe: Callable[[Results], str]) -> Iterator[str]:
    """Each note once. One that does not hold for every suite names those that it holds for."""
    holds_for: dict[str, list[str]] = {}
    for name, results in suites.items():
        holds_for.setdefault(describe(results), []).append(name)
    for note, names in holds_for.items():
        if note:
            yield note if len(names) == len(suites) else f"For {', '.join(names)}: {note}"


def _machine(results: Results) -> str:
    versions = (f"{name} {version}" for name, version in results.versions.items())
    return ", ".join([results.card, *versions]) + "."


def _burst_only(results: Results) -> str:
    keys = {key for record in results.records for key in record}
    return "Burst times only." if "burst_us" in keys and "sustained_us" not in keys else ""
