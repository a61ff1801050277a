"""Plots of a run's document, as SVG. Needs matplotlib."""

import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ibpy._text import printable
from ibpy.bench._report.tables import Load, combination, loads, throughput_label
from ibpy.bench._results.questions import MAIN_MEASURES
from ibpy.bench._results.statistics import Histogram
from ibpy.bench._results.summary import Document
from ibpy.bench._results.verdicts import A_IS_BETTER, B_IS_BETTER, NO_DIFFERENCE
from ibpy.completion import DEFAULT_LAYOUT, DEFAULT_SENDER

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
_BLUE, _RED, _GREEN, *_ = _COLOURS
_LAYOUT_COLOURS = {"shared": _BLUE, "split": _RED, "split-lazy": _GREEN}
_VERDICT_COLOURS = {
    **dict.fromkeys(("holds", A_IS_BETTER), _GREEN),
    **dict.fromkeys(("reversed", B_IS_BETTER), _RED),
    NO_DIFFERENCE: _BLUE,
}
_MAX_RATIO = 4
_MAX_LINES = 12
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e5e5",
    "svg.fonttype": "none",
    "svg.hashsalt": "ibpy",  # the same data gives the same file
    "text.parse_math": False,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


class Plot(NamedTuple):
    name: str  #: for a file
    caption: str
    svg: str


class _Quantity(NamedTuple):
    label: str
    value: Callable[[Document], float | None]
    interval: str
    logarithmic: bool = True


_COST = _Quantity("CPU time per packet, us", itemgetter("cpu_us_per_packet"), "cpu_interval")
_IDLE = _Quantity("median round trip, us", lambda r: r["latency_us"]["p50"], "latency_interval")
_LOADED = _Quantity(
    "p99 under load, us", itemgetter("loaded_latency_p99"), "loaded_latency_p99_interval"
)


def all_plots(run: Document) -> list[Plot]:
    return [*curves(run), *(plot for load in loads(run) for plot in of_load(run, load))]


def of_load(run: Document, load: Load) -> Iterator[Plot]:
    name = f"{load.workload}-{load.size}B-{load.rate_mbps:g}M"
    for kind, draw, caption in (
        ("claims", _claims, "To the right of 1 favours the claim."),
        (
            "comparisons",
            _comparisons,
            "Green: a is better. Red: b is better. Blue: no difference. Grey: not settled.",
        ),
        ("cells", _cells, "Each point is the median of the repeats, and each line its interval."),
        ("latency", _latency, "The share of round trips that took longer than each time."),
    ):
        if svg := _drawn(draw, run, load):
            yield Plot(f"{name}-{kind}", caption, svg)


def curves(run: Document) -> Iterator[Plot]:
    """Cost and latency against what was swept, with everything else held."""
    for swept, held, label in (
        ("rate_mbps", "size", "offered load, Mbit/s"),
        ("size", "rate_mbps", "payload, bytes"),
    ):
        groups: dict[str, list[Document]] = {}
        for result in run["results"]:
            found_rate = held == "rate_mbps" and run["plan"]["find_rates"]
            at = "" if found_rate else f"-{result[held]:g}{'B' if held == 'size' else 'M'}"
            groups.setdefault(f"{result['workload']}{at}", []).append(result)
        for name, results in groups.items():
            if svg := _drawn(_curves, [r for r in results if r[swept]], swept, label):
                yield Plot(f"{name}-by-{swept.removesuffix('_mbps')}", f"{name}: the medians.", svg)


def _drawn(draw: Callable[..., Figure | None], *arguments: object) -> str | None:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = draw(*arguments)
        return _svg(figure) if figure else None


def _claims(run: Document, load: Load) -> Figure | None:
    claims = [claim for claim in load.among(run["claims"]) if claim["ratio"] is not None]
    rows = {f"{claim['claim']} ({claim['id']})": claim for claim in claims}
    return _ratios({"ratio": rows}) if rows and not run["plan"]["compare"] else None


def _comparisons(run: Document, load: Load) -> Figure | None:
    found = load.among(run["comparisons"])
    panels = {
        measure.name: {f"{c['a']} over {c['b']}": c for c in found if c["measure"] == measure.key}
        for measure in MAIN_MEASURES
    }
    return _ratios({title: rows for title, rows in panels.items() if rows}) if found else None


def _ratios(panels: dict[str, dict[str, Document]]) -> Figure:
    """A row for each label. A ratio beyond the axis becomes an arrow at its end."""
    labels = list(dict.fromkeys(itertools.chain(*panels.values())))
    figure = Figure(figsize=(10, 0.9 + 0.24 * len(labels)), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
    low, high = 1 / _MAX_RATIO, _MAX_RATIO
    for axes, (title, rows) in zip(row, panels.items(), strict=True):
        for label, found in rows.items():
            colour, y = _VERDICT_COLOURS.get(found["verdict"], "#777777"), labels.index(label)
            ratio, *bounds = (
                min(max(x, low), high) for x in (found["ratio"], *(found["interval"] or ()))
            )
            axes.plot(bounds, [y] * len(bounds), color=colour, linewidth=2)
            axes.plot(ratio, y, {low: "<", high: ">"}.get(ratio, "o"), color=colour, markersize=4)
        axes.set_xlabel(title)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x")
    axes.set_xscale("log", base=2)
    axes.set_xlim(low / 1.15, high * 1.15)
    axes.set_xticks([1 / 4, 1 / 2, 1, 2, 4], ["1/4", "1/2", "1", "2", "4"])
    axes.set_yticks(range(len(labels)), map(printable, labels))
    axes.set_ylim(len(labels) - 0.5, -0.5)
    return figure


def _cells(run: Document, load: Load) -> Figure:
    results, label = load.among(run["results"]), throughput_label(run, load)
    throughput = _Quantity(label, itemgetter("throughput_mbps"), "throughput_interval", False)
    quantities = throughput, _latency_of(results), _COST
    figure = Figure(figsize=(10, 6.7), layout="constrained")
    for axes, quantity in zip(figure.subplots(len(quantities)), quantities, strict=True):
        _draw_cells(axes, quantity, results)
    return _with_legend(figure, columns=6)


def _latency(run: Document, load: Load) -> Figure | None:
    results, plan = load.among(run["results"]), run["plan"]
    loaded = _latency_of(results) is _LOADED
    kind = "loaded_round_trips" if loaded else "round_trips"
    swept = load.size if plan["sizes"] else None, load.rate_mbps if plan["rates_mbps"] else None
    timed: dict[str, list[Histogram]] = {}
    for trial in run["trials"]:
        cell = trial["cell"]
        is_of_load = cell["size"] == swept[0] and cell["rate_mbps"] in (None, swept[1])
        if cell["workload"] == load.workload and is_of_load and trial[kind] and not cell["twin"]:
            timed.setdefault(combination(cell), []).append(Histogram(**trial[kind]))
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for name, style in _lines(results).items():
        if (merged := Histogram.merged(timed.get(name, ()))).samples:
            longer = list(itertools.accumulate(reversed(merged.counts)))[::-1]
            times = [value / 1e3 for value in merged.values]
            axes.step(times, [count / merged.samples for count in longer], **style)
    if not axes.lines:
        return None
    axes.set(xscale="log", yscale="log", ylabel="share that took at least as long")
    axes.set_xlabel(f"round trip {'under load' if loaded else 'on the idle link'}, us")
    _plain_ticks(axes.xaxis)
    axes.yaxis.set_major_formatter(_PLAIN)
    axes.grid()
    return _with_legend(figure, columns=4)


def _curves(results: Sequence[Document], swept: str, label: str) -> Figure | None:
    if len({result[swept] for result in results}) < 2:
        return None
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, quantity in zip(figure.subplots(1, 2), (_COST, _latency_of(results)), strict=True):
        for name, style in _lines(results).items():
            own = (r for r in results if combination(r) == name and quantity.value(r))
            if points := sorted((r[swept], quantity.value(r)) for r in own):
                axes.loglog(*zip(*points, strict=True), marker="o", markersize=4, **style)
        axes.set(xlabel=label, ylabel=quantity.label)
        if axes.lines:
            _plain_ticks(axes.xaxis)
            _plain_ticks(axes.yaxis)
        axes.grid()
    return _with_legend(figure, columns=4)


def _latency_of(results: Sequence[Document]) -> _Quantity:
    return _LOADED if any(map(_LOADED.value, results)) else _IDLE


def _lines(results: Sequence[Document]) -> dict[str, dict[str, Any]]:
    """A style for each combination. Of many, only those that differ from the link's in strategy."""
    names = list(dict.fromkeys(map(combination, results)))
    usual = [n for n in names if n.startswith(f"{DEFAULT_LAYOUT}/") and n.endswith(DEFAULT_SENDER)]
    shown = names if len(names) <= _MAX_LINES else (usual or names)[:_MAX_LINES]
    styles = itertools.product(("-", "--"), _COLOURS)
    return {
        name: {"label": printable(name), "linestyle": line, "color": colour}
        for name, (line, colour) in zip(shown, styles, strict=False)
    }


def _with_legend(figure: Figure, columns: int) -> Figure:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _plain_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if high < 30 * low else (1, 3)))
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter(NullFormatter())


def _draw_cells(axes: Axes, quantity: _Quantity, results: Sequence[Document]) -> None:
    strategies = list(dict.fromkeys(result["strategy"] for result in results))
    present = {(result["layout"], result["sender"]) for result in results}
    series = [s for s in itertools.product(_LAYOUT_COLOURS, ("each", "batched")) if s in present]
    drawn = False
    for index, (layout, sender) in enumerate(series):
        colour, label = _LAYOUT_COLOURS[layout], f"{layout}, {sender}"
        for result in results:
            value = quantity.value(result)
            if (result["layout"], result["sender"]) != (layout, sender) or not value:
                continue
            x = strategies.index(result["strategy"]) + (index - (len(series) - 1) / 2) * 0.12
            if bounds := result[quantity.interval]:
                axes.plot([x, x], bounds, color=colour, linewidth=1)
            face = colour if sender == "batched" else "white"
            axes.plot(x, value, "o", color=colour, markerfacecolor=face, markersize=5, label=label)
            drawn, label = True, ""
    if quantity.logarithmic and drawn:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.4, high * 1.4)
        _plain_ticks(axes.yaxis)
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.set_xticks(range(len(strategies)), [printable(name) for name in strategies])
    axes.set_xlim(-0.5, max(len(strategies), 1) - 0.5)
    axes.set_ylabel(quantity.label)
    axes.grid(axis="y")


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
