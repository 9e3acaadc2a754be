"""A suite's burst times against its sizes, as an SVG."""

from __future__ import annotations

import io
import json

from benchmarks.report import Results


def render(name: str, results: Results) -> str:
    """cumoe, the peers that do the whole job, and the floor.

    The drawing differs between versions of matplotlib, so its description holds the numbers.
    """
    import matplotlib  # only now, since every worker imports this module
    from matplotlib.figure import Figure

    from cumoe import plot

    rows = (row["name"] for row in results.rows if row["compared"])
    lines = {row: times for row in rows if (times := _times(results, row))}
    floor = {size: time for size in results.sizes if (time := results.floor_us(size))}
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    ax = figure.subplots()
    if lines:
        plot.times(lines, floor or None, ax=ax)
    ax.set_title(f"{name} on {results.card}: burst time", parse_math=False)

    svg, numbers = io.StringIO(), json.dumps({**lines, "floor": floor})
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Description": numbers})
    return svg.getvalue()


def _times(results: Results, row: str) -> dict[int, float]:
    records = ((size, results.at(size).get(row, {})) for size in results.sizes)
    return {size: record["burst_us"] for size, record in records if "burst_us" in record}
