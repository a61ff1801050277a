"""A run's document as tables of text, for the terminal and the page alike, and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ibpy._text import printable
from ibpy.bench._plan import WORKLOADS
from ibpy.bench._results.summary import Document

_AXES = "layout", "strategy", "sender"
_SETTINGS_IN_CSV = "size", "rate_mbps", "streams", "budget", "queue_depth"


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def number(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return "-"
    decimals = 0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2
    return "<0.001" if 0 < value < 0.001 else f"{value:.{3 if 0 < value < 0.1 else decimals}f}"


def interval(bounds: Sequence[float] | None) -> str:
    if not bounds:
        return "-"
    return " to ".join(">1e6" if bound > 1e6 else number(bound) for bound in bounds)


def combination(row: Document) -> str:
    return "/".join(row[axis] for axis in _AXES)


def heading(run: Document) -> str:
    devices = ", ".join(dict.fromkeys(f"{n['device']} on {n['host']}" for n in run["nodes"][:4]))
    pairs = f", {run['pairs']} pairs" if run["pairs"] > 1 else ""
    plan, settings = run["plan"], run["plan"]["settings"]
    rate = f" at {settings['rate_mbps']:g} Mbit/s" if settings["rate_mbps"] else ""
    return (
        f"Fabric {run['fabric']}{' (emulated)' if run['emulated'] else ''}: {devices}{pairs}. "
        f"{plan['repeats']} x {settings['seconds']:g} s a cell, "
        f"{settings['size']}-byte datagrams{rate}."
    )


def measurements(run: Document, workload: str) -> list[Table]:
    results = [result for result in run["results"] if result["workload"] == workload]
    if not results:
        return []
    speed = Table(
        f"{workload}: {WORKLOADS[workload]}",
        [*_AXES, "Mbit/s", "interval", "lost %", "reordered %", "CPU us/packet"],
        [[*(result[axis] for axis in _AXES), *_speed(result)] for result in results],
    )
    work = Table(
        f"{workload}: work per packet",
        ["combination", "interrupts", "switches", "polls", "empty %", "completions/poll"],
        [[combination(result), *_work(result)] for result in results],
    )
    delays = Table(
        f"{workload}: round trips on the idle link, and the return of an idle sender's buffer (us)",
        ["combination", "p50", "p99", "p99.9", "max", "buffer"],
        [[combination(result), *_delays(result)] for result in results],
    )
    return [speed, work, delays]


def _speed(result: Document) -> Iterator[str]:
    yield number(result["throughput_mbps"])
    yield interval(result["throughput_interval"])
    yield number(100 * result["lost"] / max(result["packets"] + result["lost"], 1))
    yield number(100 * result["out_of_order"] / max(result["packets"], 1))
    yield number(result["cpu_us_per_packet"])


def _work(result: Document) -> Iterator[str]:
    for count in "interrupts", "context_switches", "cq_polls":
        yield number(result[count] / max(result["packets"], 1))
    yield number(100 * result["empty_polls"] / max(result["cq_polls"], 1))
    yield number(result["completions_per_poll"])


def _delays(result: Document) -> Iterator[str]:
    yield from (number(result["latency_us"][point]) for point in ("p50", "p99", "p999", "max"))
    yield number(result["idle_return_us"])


def claims(run: Document, workload: str) -> Table:
    return Table(
        f"{workload}: the claims (a ratio above 1 favours the claim; {run['confidence']:.0%} "
        "intervals)",
        ["", "claim", "verdict", "ratio", "interval"],
        [
            [c["id"], c["claim"], c["verdict"], number(c["ratio"]), interval(c["interval"])]
            for c in run["claims"]
            if c["workload"] == workload
        ],
    )


def recommendations(run: Document) -> Table:
    return Table(
        "Recommended",
        ["workload", "for", "combination", "measured", "others not clearly worse"],
        [
            [
                best["workload"],
                best["goal"],
                combination(best),
                f"{number(best['value'])} {best['unit']}",
                str(len(best["not_clearly_worse"])),
            ]
            for best in run["recommendations"]
        ],
    )


def checks(run: Document) -> Table:
    twins = [("itself", run["control"])] if run["control"] else []
    twins += [("iperf3 as the generator", twin) for twin in run["cross_check"]]
    return Table(
        "Checks on the instrument (throughput)",
        ["workload", "combination", "against", "verdict", "ratio", "interval"],
        [
            [
                twin["workload"],
                combination(twin),
                against,
                twin["verdict"],
                number(twin["ratio"]),
                interval(twin["interval"]),
            ]
            for against, twin in twins
        ],
    )


def brief(run: Document) -> Table:
    return Table(
        f"Handling completions, on {run['fabric']}: {WORKLOADS[run['plan']['workloads'][0]]}",
        ["combination", "Mbit/s", "interval", "round trip us", "CPU us/packet"],
        [
            [
                combination(result),
                number(result["throughput_mbps"]),
                interval(result["throughput_interval"]),
                number(result["latency_us"]["p50"]),
                number(result["cpu_us_per_packet"]),
            ]
            for result in run["results"]
        ],
    )


def all_tables(run: Document) -> list[Table]:
    """Ends with the answers, which is what a terminal then still shows."""
    workloads = run["plan"]["workloads"]
    tables = [table for workload in workloads for table in measurements(run, workload)]
    tables += [checks(run), *(claims(run, w) for w in workloads), recommendations(run)]
    return [table for table in tables if table.rows]


def comparison(compared: Document) -> Table:
    def shown(found: Document) -> str:
        if found["ratio"] is None:
            return "-"
        return f"{number(found['ratio'])} ({interval(found['interval'])}) {found['verdict']}"

    title = f"{compared['file']} over {compared['baseline']}"
    if differing := compared["other_settings"].items():
        unlike = ", ".join(f"{name} {new:g} against {old:g}" for name, (old, new) in differing)
        title += f" (their settings differ: {unlike})"
    return Table(
        title if compared["cells"] else f"{title}: they have no cell in common",
        ["workload", "combination", "throughput", "median round trip", "CPU per packet"],
        [
            [
                cell["workload"],
                combination(cell),
                *(shown(cell[measure]) for measure in ("throughput", "latency", "cpu")),
            ]
            for cell in compared["cells"]
        ],
    )


def to_csv(runs: Sequence[Document]) -> str:
    """A row for each cell of each run."""
    rows = [
        {"started": run["started"], "fabric": run["fabric"], "emulated": run["emulated"]}
        | {"devices": " ".join(dict.fromkeys(node["device"] for node in run["nodes"]))}
        | {name: run["plan"]["settings"][name] for name in _SETTINGS_IN_CSV}
        | dict(_columns(result))
        for run in runs
        for result in run["results"]
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({name: _escape_formula(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _columns(result: Document) -> Iterator[tuple[str, object]]:
    for name, value in result.items():
        if name.endswith("_interval"):
            yield from zip((f"{name}_low", f"{name}_high"), value or (None, None), strict=True)
        elif name == "latency_us":
            yield "round_trip_samples", value["samples"]
            yield from ((f"round_trip_{k}_us", v) for k, v in value.items() if k != "samples")
        elif not isinstance(value, list):
            yield name, value


def _escape_formula(value: object) -> object:
    """Keeps a spreadsheet from taking text for a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
