"""A run's document as tables of text, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ibpy.bench._plan import WORKLOADS
from ibpy.bench._results.summary import NO_CLEAR_DIFFERENCE, Document
from ibpy.bench._results.verdicts import NO_DIFFERENCE, NOT_SETTLED

_AXES = "layout", "strategy", "sender"


class Load(NamedTuple):
    """A workload at one size and one rate. Each result, claim and comparison names one."""

    workload: str
    size: int
    rate_mbps: float

    @classmethod
    def of(cls, row: Document) -> "Load":
        return cls._make(row[name] for name in cls._fields)

    def among(self, rows: Sequence[Document]) -> list[Document]:
        return [row for row in rows if Load.of(row) == self]

    def __str__(self) -> str:
        rate = f" at {self.rate_mbps:g} Mbit/s" if self.rate_mbps else ""
        return f"{self.workload}, {self.size} bytes{rate}"


def loads(run: Document) -> list[Load]:
    return list(dict.fromkeys(map(Load.of, run["results"])))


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
    return (
        f"Fabric {run['fabric']}{' (emulated)' if run['emulated'] else ''}: {devices}{pairs}. "
        f"{len(run['trials'])} trials of {run['plan']['settings']['seconds']:g} s."
    )


def throughput_label(run: Document, load: Load) -> str:
    searched = run["plan"]["find_rates"] and load.workload != "ping-pong"
    return "lossless Mbit/s" if searched else "Mbit/s"


def measurements(run: Document, load: Load) -> list[Table]:
    results = load.among(run["results"])
    speed = Table(
        f"{load}: {WORKLOADS[load.workload]}",
        [*_AXES, throughput_label(run, load), "interval", "lost %", "reordered %", "CPU us/packet"],
        [[*(result[axis] for axis in _AXES), *_speed(result)] for result in results],
    )
    work = Table(
        f"{load}: work per packet, and the shares of time that are the GIL's and the device's",
        ["combination", "interrupts", "switches", "polls", "empty %", "per poll", "GIL", "device"],
        [[combination(result), *_work(result)] for result in results],
    )
    delays = Table(
        f"{load}: round trips, idle and under load, and the return of an idle sender's buffer (us)",
        ["combination", "p50", "p99", "p99.9", "max", "loaded p50", "loaded p99", "buffer"],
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
    for share in result["gil_share"], result["device_share"]:
        yield "-" if share is None else f"{share:.0%}"


def _delays(result: Document) -> Iterator[str]:
    yield from (number(result["latency_us"][point]) for point in ("p50", "p99", "p999", "max"))
    yield number(result["loaded_latency_us"]["p50"])
    yield number(result["loaded_latency_p99"])
    yield number(result["idle_return_us"])


def comparisons(run: Document, load: Load) -> Table:
    found = load.among(run["comparisons"])
    by_measure = sorted(found, key=lambda row: row["measure"])
    return Table(
        f"{load}: a over b (with {run['confidence']:.0%} confidence, all of the intervals hold)",
        ["measure", "a", "b", "ratio", "interval", "verdict"],
        [
            [c["measure"], c["a"], c["b"], number(c["ratio"]), interval(c["interval"]), verdict(c)]
            for c in by_measure
        ],
    )


def verdict(compared: Document) -> str:
    text: str = compared["verdict"]
    if text == NO_DIFFERENCE:
        return f"{text}, within {compared['margin']:.0%}"
    return f"{text}; the GIL may explain it" if compared["gil_may_explain"] else text


def claim_verdict(run: Document, claim: Document) -> str:
    """A run that has sampled its questions can tell the two kinds of "no clear difference"."""
    if claim["verdict"] != NO_CLEAR_DIFFERENCE or not run["plan"]["time_budget"]:
        return str(claim["verdict"])
    return NO_DIFFERENCE if claim["settled"] else NOT_SETTLED


def claims(run: Document, load: Load) -> Table:
    return Table(
        f"{load}: the claims (a ratio above 1 favours the claim)",
        ["", "claim", "verdict", "ratio", "interval"],
        [
            [
                c["id"],
                c["claim"],
                claim_verdict(run, c),
                number(c["ratio"]),
                interval(c["interval"]),
            ]
            for c in ([] if run["plan"]["compare"] else load.among(run["claims"]))
        ],
    )


def recommendations(run: Document) -> Table:
    return Table(
        "Recommended",
        ["load", "for", "combination", "measured", "others not clearly worse"],
        [
            [
                str(Load.of(best)),
                best["goal"],
                combination(best),
                f"{number(best['value'])} {best['unit']}",
                str(len(best["not_clearly_worse"])),
            ]
            for best in run["recommendations"]
        ],
    )


def checks(run: Document) -> Table:
    twins = [("iperf3 as the generator", twin) for twin in run["cross_check"]]
    if control := run["control"]:
        twins += [("itself, in throughput", control), ("itself, in cost", control | control["cpu"])]
    return Table(
        "Checks on the instrument",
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
    tables = [table for load in loads(run) for table in measurements(run, load)]
    tables += [checks(run), *(claims(run, load) for load in loads(run))]
    tables += [*(comparisons(run, load) for load in loads(run)), recommendations(run)]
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
        ["load", "combination", "throughput", "median round trip", "CPU per packet"],
        [
            [
                str(Load.of(cell)),
                combination(cell),
                *(shown(cell[measure]) for measure in ("throughput", "latency", "cpu")),
            ]
            for cell in compared["cells"]
        ],
    )
