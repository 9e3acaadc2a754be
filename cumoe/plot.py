"""Pictures of routing, error and speed. It needs matplotlib: the `plot` extra.

Each function draws on `ax`, or else on a new figure, and returns the axes. Values may be on any
device; what is drawn is copied to the host, which waits for a GPU.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from .base import checks
from .base.dtypes import FP32
from .base.limits import ceil_div
from .base.values import first_array, move, view
from .experts import Experts, matrices
from .formats import PRESETS, Format
from .groups import Plan
from .interop.core.dlpack import Array
from .interop.core.scopes import scope
from .qarray import Operand, QArray
from .verbs.quantize import dequantize, quantize

__all__ = ["error_shares", "errors", "layout", "load", "loads", "times"]


def load(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """A bar for each expert: its rows, `plan.groups.counts` `[E]`, and any dropped slots."""
    checks.instance("plot.load", "plan", plan, Plan)
    plan = plan.to("cpu")
    counts, experts = plan.groups.counts, np.arange(len(plan.groups))
    totals, over = counts + plan.overflow, plan.overflow > 0
    ax = _axes(ax, "Load on each expert", "expert", "tokens")
    ax.bar(experts, counts, label="rows")
    if over.any():
        ax.bar(experts[over], plan.overflow[over], bottom=counts[over], color="C3", label="dropped")
    ax.axhline(totals.mean(), color="0.3", linestyle="--", label="even share")
    ax.set_ylim(0, 1.05 * max(totals.max(), 1))
    ax.locator_params(integer=True, min_n_ticks=1)
    return _legend(ax, *ax.get_legend_handles_labels())


def loads(plans: Mapping[int, Plan], *, ax: Axes | None = None) -> Axes:
    """A cell for each layer and expert: the slots that chose it, over its layer's even share.

    Args:
        plans: A plan for each layer, by the layer's index.
    """
    rows = {}
    for layer, plan in _by_layer("plot.loads", "plans", plans):
        checks.instance("plot.loads", f"plans[{layer}]", plan, Plan)
        counts = move(plan.groups.counts, "cpu") + move(plan.overflow, "cpu")
        rows[layer] = counts / (counts.mean() or 1)
    ax = _axes(ax, "Load on each expert", "expert", "layer")
    image = _cells(ax, rows, "RdBu_r", LogNorm(1 / 8, 8))
    bar = ax.figure.colorbar(image, ax=ax, label="tokens, over an even share", extend="both")
    bar.set_ticks([1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], labels=["1/8", "1/4", "1/2", *"1248"])
    bar.minorticks_off()
    return ax


def layout(plan: Plan, *, ax: Axes | None = None) -> Axes:
    """Which of a plan's `R` rows each expert has, from `plan.groups` `[E]`. Dead rows are grey."""
    checks.instance("plot.layout", "plan", plan, Plan)
    groups, total = plan.groups.to("cpu"), plan.slots.shape[0]
    live = int(groups.counts.sum())
    ax = _axes(ax, f"Row layout: {live:,} of {total:,} rows are live", "row", "expert")
    ax.barh(np.arange(len(groups)), groups.counts, left=groups.starts, label="live")
    ends, starts = np.append(0, groups.starts + groups.counts), np.append(groups.starts, total)
    if gaps := [(end, start - end) for end, start in zip(ends, starts, strict=True) if start > end]:
        ax.broken_barh(gaps, (-0.5, len(groups)), color="0.85", lw=0, zorder=0, label="dead")
    ax.set(xlim=(0, max(total, 1)), ylim=(len(groups) - 0.5, -0.5))
    ax.locator_params(integer=True, min_n_ticks=1)
    return _legend(ax, *ax.get_legend_handles_labels())


def errors(
    experts: Experts, formats: Iterable[Format] | None = None, *, ax: Axes | None = None
) -> Axes:
    """A line for each format, of the error `[E]` that it gives each expert's weights.

    That is `norm(quantized - weights) / norm(weights)`, over gate, up and down together, with
    searched scales. Weights that are quantized already count as the values that they hold. It ranks
    formats; to rank experts, see `error_shares`.

    Args:
        formats: By default, all the presets.
    """
    checks.instance("plot.errors", "experts", experts, Experts)
    if isinstance(formats, Format | str):
        raise TypeError(f"plot.errors: formats is {formats}, but must be a list of cumoe.Format")
    formats = list(PRESETS.values() if formats is None else formats)
    checks.integer("plot.errors", "the number of formats", len(formats), 1)
    for format in formats:
        checks.instance("plot.errors", "a format", format, Format)
    with scope(first_array(experts)):
        stacks = view(matrices(experts))
        table = np.array([_errors(stacks, e, formats) for e in range(len(experts))])

    ax = _axes(ax, "Quantization error of each expert", "expert", "relative error of the weights")
    lines = ax.plot(table, markersize=3, linewidth=1)
    for line, marker in zip(lines, cycle("os^vD")):
        line.set_marker(marker)
    if (table > 0).all():  # a format that loses nothing has no place on a logarithmic axis
        _logarithmic(ax)
    ax.locator_params("x", integer=True, min_n_ticks=1)
    worst_first = np.argsort(-table.mean(0), kind="stable")
    return _legend(ax, [lines[i] for i in worst_first], [str(formats[i]) for i in worst_first])


def error_shares(errors: Array | Mapping[int, Array], *, ax: Axes | None = None) -> Axes:
    """Each expert's share of the squared error in the output.

    Args:
        errors: What `cumoe.calibration.output_errors` gives for a layer, `[E]`, for a bar for each
            expert. Or those of several layers by their index, for a cell for each expert of each,
            and a bar for each layer.
    """
    is_one = not isinstance(errors, Mapping)
    rows = {}
    for layer, given in _by_layer("plot.error_shares", "errors", {0: errors} if is_one else errors):
        name = "errors" if is_one else f"errors[{layer}]"
        rows[layer] = checks.array("plot.error_shares", name, move(given, "cpu"), E=None)
        if not (rows[layer].size and (np.isfinite(rows[layer]) & (rows[layer] >= 0)).all()):
            raise ValueError(f"plot.error_shares: {name} must be squared errors, 0 or more each")
    total = sum(row.astype(float).sum() for row in rows.values()) or 1
    shares = {layer: row.astype(float) / total for layer, row in rows.items()}
    title = "Each expert's share of the output's squared error"
    if is_one:
        ax = _axes(ax, title, "expert", "share")
        ax.bar(np.arange(len(shares[0])), shares[0])
        ax.yaxis.set_major_formatter(_percent)
        ax.locator_params("x", integer=True, min_n_ticks=1)
        return ax

    # A few experts may have nearly all of it, so the colours span what lies about the median.
    ax, cells = _axes(ax, title, "expert", "layer"), np.concatenate(list(shares.values()))
    middle = np.median(cells[cells > 0]) if cells.any() else 1
    image = _cells(ax, shares, "magma_r", LogNorm(middle / 30, min(middle * 1000, 1)))
    ax.figure.colorbar(image, ax=ax, extend="both", format=_percent).minorticks_off()
    side = ax.inset_axes((1.03, 0, 0.3, 1), sharey=ax)
    sums = [row.sum() for row in shares.values()]
    side.set(xscale="log", xlim=(min(filter(None, sums), default=1) / 3, 1), xlabel="layer's share")
    side.barh(range(len(sums)), sums, color="0.4")
    side.xaxis.set_major_locator(LogLocator(numticks=4))
    side.xaxis.set_major_formatter(_percent)
    side.xaxis.set_minor_locator(NullLocator())
    side.tick_params(labelleft=False, labelsize="small")
    side.spines[["top", "right"]].set_visible(False)
    return ax


def times(
    lines: Mapping[str, Mapping[int, float]],
    floor: Mapping[int, float] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Time against tokens, on logarithmic axes. The first line is drawn on top.

    Args:
        lines: For each name, the microseconds at each number of tokens.
        floor: The same for the floor, such as the `floor_us` of `cumoe bench --json`.
    """
    if not (isinstance(lines, Mapping) and lines):
        raise TypeError("plot.times: lines must be {name: {tokens: microseconds}}, and not empty")
    series = [(str(name), _points(str(name), points)) for name, points in lines.items()]
    if floor is not None:
        series.append(("floor", _points("floor", floor)))

    ax = _axes(ax, "Time against tokens", "tokens", "microseconds")
    drawn = [ax.plot(*zip(*points, strict=True), "o-", markersize=4)[0] for _, points in series]
    drawn[0].set(linewidth=2.2, zorder=3)
    if floor is not None:
        drawn[-1].set(color="0.3", linestyle="--", markersize=2)
    sizes = sorted({size for _, points in series for size, _ in points})
    ax.set_xscale("log")
    ax.set_xticks(sizes, map(str, sizes))
    _logarithmic(ax)
    return _legend(ax, drawn, [name for name, _ in series])


def _errors(stacks: Sequence[Operand], expert: int, formats: Sequence[Format]) -> list[float]:
    """One expert's error in each format."""
    parts = (w[expert] for w in stacks)
    weights = [dequantize(w) if isinstance(w, QArray) else w for w in parts]
    energy = sum(float((w.astype(FP32) ** 2).sum()) for w in weights)
    if not np.isfinite(energy):
        raise ValueError(f"plot.errors: the weights of expert {expert} hold a NaN or an infinity")

    def error(format: Format) -> float:
        lost = (dequantize(quantize(w, format, search=True)) - w.astype(FP32) for w in weights)
        noise = sum(float((each**2).sum()) for each in lost)
        return float(noise and np.sqrt(noise / energy))

    return list(map(error, formats))


def _by_layer(call: str, name: str, given: Mapping[int, Any]) -> list[tuple[int, Any]]:
    if not (isinstance(given, Mapping) and given):
        raise TypeError(f"{call}: {name} must be a dict by layer, and not empty")
    layers = sorted(checks.integer(call, f"a layer of {name}", layer, 0) for layer in given)
    return [(layer, given[layer]) for layer in layers]


def _cells(ax: Axes, rows: Mapping[int, Array], colours: str, norm: LogNorm) -> AxesImage:
    """A row of cells for each layer. A cell of 0, which has no logarithm, is grey."""
    layers, table = list(rows), np.zeros((len(rows), max(map(len, rows.values()))))
    for cells, row in zip(table, rows.values(), strict=True):
        cells[: len(row)] = row
    palette = pyplot.get_cmap(colours).with_extremes(bad="0.6")
    image = ax.imshow(table, palette, norm, aspect="auto", interpolation="nearest")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    named = range(0, len(layers), ceil_div(len(layers), 12))
    ax.set_yticks(named, [str(layers[row]) for row in named])
    return image


def _percent(share: float, position: float) -> str:
    return f"{100 * share:.12f}".rstrip("0").rstrip(".") + "%"


def _points(name: str, points: Mapping[int, float]) -> list[tuple[int, float]]:
    if not (isinstance(points, Mapping) and points):
        raise TypeError(f"plot.times: {name!r} must be {{tokens: microseconds}}, and not empty")
    return sorted(
        (
            checks.integer("plot.times", f"a number of tokens of {name!r}", tokens, 1),
            checks.positive("plot.times", f"a time of {name!r}", time),
        )
        for tokens, time in points.items()
    )


def _axes(ax: Axes | None, title: str, x: str, y: str) -> Axes:
    if ax is None:
        _, ax = pyplot.subplots(figsize=(8, 4), layout="constrained")
    ax.set(title=title, xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _logarithmic(ax: Axes) -> None:
    """Make y logarithmic, with plain numbers at 1, 2 and 5 times the powers of ten."""
    ax.set_yscale("log")
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:,.10g}")
    ax.minorticks_off()
    ax.grid(color="0.92")


def _legend(ax: Axes, artists: Sequence[Artist], labels: Sequence[str]) -> Axes:
    """Beside the picture. The labels are shown as they are, not read as TeX."""
    blanks = [" "] * len(labels)
    legend = ax.legend(artists, blanks, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return ax
