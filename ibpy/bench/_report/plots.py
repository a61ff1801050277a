"""Plots of a run's document, as SVG. Needs matplotlib."""

import io
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ibpy._text import printable
from ibpy.bench._results.claims import NO_DIFFERENCE
from ibpy.bench._results.summary import Document

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_LAYOUT_COLOURS = {"shared": "#0072b2", "split": "#d55e00", "split-lazy": "#009e73"}
_VERDICT_COLOURS = {"holds": "#009e73", "reversed": "#d55e00", NO_DIFFERENCE: "#777777"}
_MAX_RATIO = 4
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


class _Quantity(NamedTuple):
    label: str
    value: Callable[[Document], float | None]
    interval: str
    logarithmic: bool = False


_QUANTITIES = (
    _Quantity("Mbit/s", lambda r: r["throughput_mbps"], "throughput_interval"),
    _Quantity("median round trip, us", lambda r: r["latency_us"]["p50"], "latency_interval", True),
    _Quantity("CPU time per packet, us", lambda r: r["cpu_us_per_packet"], "cpu_interval", True),
)


def cells_svg(run: Document, workload: str) -> str:
    """Throughput, latency and CPU cost of every combination."""
    results = [result for result in run["results"] if result["workload"] == workload]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 6.7), layout="constrained")
        for axes, quantity in zip(figure.subplots(len(_QUANTITIES)), _QUANTITIES, strict=True):
            _draw_cells(axes, quantity, results)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if handles:
            figure.legend(handles, labels, loc="outside upper center", ncols=6, frameon=False)
        return _svg(figure)


def claims_svg(panels: Mapping[str, tuple[Document, str]]) -> str | None:
    """Each claim's ratio and interval, with a panel for each title, run and workload.

    Returns None if no claim was measured.
    """
    found = {
        title: [c for c in run["claims"] if c["workload"] == workload and c["ratio"] is not None]
        for title, (run, workload) in panels.items()
    }
    if not (labels := list(dict.fromkeys(_label(c) for claims in found.values() for c in claims))):
        return None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 1 + 0.3 * len(labels)), layout="constrained")
        (row,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
        for axes, (title, claims) in zip(row, found.items(), strict=True):
            for claim in claims:
                _draw_claim(axes, claim, labels.index(_label(claim)))
            axes.set_title(printable(title), fontsize=9)
            axes.axvline(1, color="black", linewidth=0.8)
            axes.grid(axis="x")
        axes.set_xscale("log", base=2)
        axes.set_xlim(1 / _MAX_RATIO / 1.15, _MAX_RATIO * 1.15)
        axes.set_xticks([1 / 4, 1 / 2, 1, 2, 4], ["1/4", "1/2", "1", "2", "4"])
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        figure.supxlabel("ratio: to the right of 1 favours the claim", x=1, ha="right", fontsize=9)
        return _svg(figure)


def _label(claim: Document) -> str:
    return f"{claim['claim']} ({claim['id']})"


def _draw_claim(axes: Axes, claim: Document, row: int) -> None:
    """A ratio beyond the axis becomes an arrow at its end."""
    colour, ratio = _VERDICT_COLOURS[claim["verdict"]], claim["ratio"]
    low, high = 1 / _MAX_RATIO, _MAX_RATIO
    bounds = [min(max(bound, low), high) for bound in claim["interval"] or ()]
    axes.plot(bounds, [row] * len(bounds), color=colour, linewidth=2)
    marker = ">" if ratio > high else "<" if ratio < low else "o"
    axes.plot(min(max(ratio, low), high), row, marker, color=colour)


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
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if high < 30 * low else (1, 3)))
        axes.yaxis.set_major_formatter(_PLAIN)
        axes.yaxis.set_minor_formatter(NullFormatter())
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
