"""A run as one JSON document: its trials, and everything that is derived from them.

Tables, CSV and HTML are all drawn from this document, so they cannot disagree with it.
"""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ibpy.bench._plan import CONTROL, FLOODS, IPERF3, Cell
from ibpy.bench._results.claims import (
    CLAIMS,
    GOALS,
    NOT_MEASURED,
    Finding,
    Measured,
    against_twin,
    difference,
    judge,
    recommend,
)
from ibpy.bench._results.run import CPU, LATENCY, THROUGHPUT, Run, Trial, per_repeat, typical
from ibpy.bench._results.statistics import (
    CONFIDENCE,
    Estimate,
    Histogram,
    significant,
    unpaired_ratio,
)

FORMAT = 1

Document = dict[str, Any]

UNITS = {
    "throughput_mbps": "10^6 bits of payload delivered a second by one pair; median of the trials",
    "latency_us": "microseconds for a round trip on an otherwise idle link; all trials together",
    "cpu_us_per_packet": "microseconds of the engines' threads at both ends; median of the trials",
    "idle_return_us": "microseconds until an idle sender's buffer came back; median of the trials",
    "counts": "sums over both ends and all trials",
}
_SUMS = (
    *("packets", "lost", "sink_drops", "out_of_order", "interrupts", "context_switches"),
    *("cq_polls", "empty_polls", "completions"),
)


def summarize(run: Run) -> Document:
    measured = run.by_cell()
    results = [_result(cell, trials, run) for cell, trials in measured.items() if not cell.twin]
    control = _twins(CONTROL, measured)
    return {
        "format": FORMAT,
        "fabric": run.fabric,
        "emulated": any(node.emulated for node in run.nodes),
        "soft_device": any(node.device_kind == "soft" for node in run.nodes),
        "started": run.started,
        "complete": not run.remaining(),
        "pairs": run.pairs,
        "confidence": CONFIDENCE,
        "units": UNITS,
        "caveats": _caveats(run, results, control),
        "claims": [
            _claim(judge(claim, workload, measured), measured)
            for workload in run.plan.workloads
            for claim in CLAIMS
        ],
        "recommendations": _recommendations(run, measured),
        "control": control[0] if control else None,
        "cross_check": _twins(IPERF3, measured),
        "results": results,
        "notes": run.notes,
        "plan": asdict(run.plan),
        "nodes": [asdict(node) for node in run.nodes],
        "trials": [_trial(trial) for trial in run.trials],
    }


def compare(baseline: Run, other: Run) -> list[Document]:
    """For each cell of both runs, `other` over `baseline`."""
    before, rows = baseline.by_cell(), []
    for cell, trials in other.by_cell().items():
        if cell.twin or cell not in before:
            continue
        row = _cell(cell)
        for name, measure in ("throughput", THROUGHPUT), ("latency", LATENCY), ("cpu", CPU):
            groups = trials, before[cell]
            if all(typical(measure, group).value for group in groups):
                found = unpaired_ratio(*(list(per_repeat(measure, g).values()) for g in groups))
                row[name] = _ratio(found) | {"verdict": difference(found)}
            else:
                row[name] = _ratio(None) | {"verdict": NOT_MEASURED}
        rows.append(row)
    return rows


def other_settings(baseline: Run, other: Run) -> dict[str, list[float]]:
    """The settings in which two runs differ, each with the baseline's value and the other's."""
    before, after = asdict(baseline.plan.settings), asdict(other.plan.settings)
    return {name: [before[name], value] for name, value in after.items() if value != before[name]}


def _cell(cell: Cell) -> Document:
    return {name: getattr(cell, name) for name in ("workload", "layout", "strategy", "sender")}


def _trial(trial: Trial) -> Document:
    """As `asdict`, which would copy each number of the histogram one by one."""
    return vars(trial) | {"cell": vars(trial.cell), "round_trips": vars(trial.round_trips)}


def _ratio(found: Estimate | None) -> Document:
    return {"ratio": found and found.value, "interval": found and found.interval}


def _result(cell: Cell, trials: Sequence[Trial], run: Run) -> Document:
    sums = {name: sum(getattr(trial, name) for trial in trials) for name in _SUMS}
    throughput, latency, cpu = (typical(measure, trials) for measure in (THROUGHPUT, LATENCY, CPU))
    by_pair = [[trial for trial in trials if trial.pair == pair] for pair in range(run.pairs)]
    # A flood that loses next to nothing on the way did not find the limit of the link.
    flood = cell.workload in FLOODS and not run.plan.settings.rate_mbps
    lost_by_link = sums["lost"] - sums["sink_drops"]
    return {
        **_cell(cell),
        "repeats": len({trial.repeat for trial in trials}),
        "seconds": round(sum(trial.seconds for trial in trials), 6),
        "throughput_mbps": throughput.value,
        "throughput_interval": throughput.interval,
        "throughput_by_pair": [typical(THROUGHPUT, own).value for own in by_pair if own],
        **sums,
        "completions_per_poll": significant(sums["completions"] / max(sums["cq_polls"], 1)),
        "cpu_us_per_packet": cpu.value,
        "cpu_interval": cpu.interval,
        "idle_return_us": significant(statistics.median(t.idle_return_us for t in trials)),
        "latency_us": _latency(Histogram.merged(trial.round_trips for trial in trials)),
        "latency_interval": latency.interval if latency.value else None,
        "generator_limited": flood and lost_by_link < 0.01 * sums["packets"],
    }


def _latency(round_trips: Histogram) -> Document:
    nanoseconds = {
        "min": round_trips.least,
        "p50": round_trips.percentile(0.5),
        "p99": round_trips.percentile(0.99),
        "p999": round_trips.percentile(0.999),
        "max": round_trips.most,
    }
    microseconds = {name: value / 1e3 if value else None for name, value in nanoseconds.items()}
    return {"samples": round_trips.samples, **microseconds}


def _claim(finding: Finding, measured: Measured) -> Document:
    measure, cells = finding.claim.measure, finding.cells
    return {
        "id": finding.claim.id,
        "claim": finding.claim.text,
        "workload": finding.workload,
        "verdict": finding.verdict,
        **_ratio(finding.ratio),
        "measure": measure.name,
        "compared": cells and [cell.combination for cell in cells],
        "medians": cells and [typical(measure, measured[cell]).value for cell in cells],
    }


def _recommendations(run: Run, measured: Measured) -> list[Document]:
    found = (recommend(goal, load, measured) for load in run.plan.workloads for goal in GOALS)
    return [
        {
            "goal": best.goal,
            **_cell(best.cell),
            "value": best.value,
            "unit": best.measure.unit,
            "not_clearly_worse": [cell.combination for cell in best.rivals],
        }
        for best in found
        if best
    ]


def _twins(kind: str, measured: Measured) -> list[Document]:
    return [
        {
            **_cell(twin),
            "twin_mbps": typical(THROUGHPUT, trials).value,
            **_ratio(found),
            "verdict": difference(found),
        }
        for twin, trials in measured.items()
        if twin.twin == kind and (found := against_twin(twin, measured))
    ]


def _caveats(run: Run, results: Sequence[Document], control: Sequence[Document]) -> list[str]:
    kinds = {node.device_kind for node in run.nodes}
    limited = sum(result["generator_limited"] for result in results)
    conditions = {
        "The strategies are user-space analogues of the kernel's mechanisms: an interrupt is an "
        "event on a completion channel.": True,
        "The CPU is emulated, so only ratios mean anything.": any(n.emulated for n in run.nodes),
        "The device is ibpy's soft device, not hardware: the sending thread does a card's work.": (
            "soft" in kinds
        ),
        "The device is the kernel's software RDMA, not hardware.": "kernel software" in kinds,
        "A node had one CPU, so softirq had one worker. Launchers often bind ranks; tell yours "
        "not to.": any(len(node.cpus) == 1 for node in run.nodes),
        f"The run is unfinished: {len(run.remaining())} trials are missing.": run.remaining(),
        "The rate does not apply to ping-pong, which sends as soon as it has its answer.": (
            run.plan.settings.rate_mbps and "ping-pong" in run.plan.workloads
        ),
        "One repeat gives no interval, so no difference can be clear.": run.plan.repeats == 1,
        f"{limited} of {len(results)} cells lost under 1% of an unlimited load on the link, so "
        "the load generator may have been their limit. Raise --streams.": limited,
        "A combination measured against itself differed. One run in twenty does so by chance; "
        "otherwise the machine was disturbed.": any(
            twin["verdict"] in ("higher", "lower") for twin in control
        ),
    }
    return [text for text, applies in conditions.items() if applies] + run.notes
