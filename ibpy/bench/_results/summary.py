"""A run as one JSON document: its trials, and everything that is derived from them.

Tables, CSV and HTML are all drawn from this document, so they cannot disagree with it.
"""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass, replace
from typing import Any

from ibpy.bench._plan import CONTROL, FLOODS, IPERF3, Cell, Load, Plan
from ibpy.bench._results.claims import CLAIMS, Claim
from ibpy.bench._results.measures import (
    CPU,
    LATENCY,
    LOADED_LATENCY,
    THROUGHPUT,
    Measure,
    fit_to_judge,
    generator_limited,
    gil_share,
    throughput_of,
    typical,
)
from ibpy.bench._results.questions import Question
from ibpy.bench._results.recommendations import recommend
from ibpy.bench._results.run import Run, Trial
from ibpy.bench._results.sampling import is_complete
from ibpy.bench._results.statistics import CONFIDENCE, Estimate, Histogram, significant
from ibpy.bench._results.trust import caveats, reasons_to_distrust
from ibpy.bench._results.verdicts import NO_DIFFERENCE, NOT_SETTLED, Answer, Judge

FORMAT = 2

Document = dict[str, Any]

# Claims and checks have the words of format 1, where one covers "no difference" and "not settled".
NO_CLEAR_DIFFERENCE, NOT_MEASURED = "no clear difference", "not measured"

UNITS = {
    "throughput_mbps": "10^6 bits of payload delivered a second by one pair, at the highest rate "
    "with next to no loss if the plan finds its rates; median of the trials",
    "rate_mbps": "10^6 bits of payload offered a second, each way; 0 is unlimited",
    "latency_us": "microseconds for a round trip on an otherwise idle link; all trials together",
    "loaded_latency_us": "microseconds from when a probe was due to its echo; all trials together",
    "loaded_latency_p99": "microseconds; median of the trials' 99th percentiles",
    "cpu_us_per_packet": "microseconds of the engines' threads at both ends; median of the trials",
    "idle_return_us": "microseconds until an idle sender's buffer came back; median of the trials",
    "gil_share": "of the time that the engines' threads ran or waited for the GIL, the waiting",
    "device_share": "of the CPU time of the engines' and the device's threads, the device's",
    "counts": "sums over both ends and all trials",
}
_STRUCTURED = "cell", "round_trips", "loaded_round_trips"
_SUMS = (
    *("packets", "lost", "sink_drops", "out_of_order", "interrupts", "context_switches"),
    *("cq_polls", "empty_polls", "completions"),
)


def summarize(run: Run) -> Document:
    judge, loads = Judge(run), run.plan.loads()
    results = [
        _result(cell, trials, run) for cell, trials in judge.measured.items() if not cell.twin
    ]
    distrust = list(reasons_to_distrust(run, judge))
    return {
        "format": FORMAT,
        "trusted": not distrust,
        "untrusted_because": distrust,
        "fabric": run.fabric,
        "emulated": run.emulated,
        "soft_device": any(node.device_kind == "soft" for node in run.nodes),
        "started": run.started,
        "complete": is_complete(run),
        "pairs": run.pairs,
        "confidence": CONFIDENCE,
        "units": UNITS,
        "caveats": distrust + caveats(run, judge, results),
        "comparisons": [_comparison(answer, judge) for answer in judge.answers],
        "claims": [_claim(claim, load, judge) for load in loads for claim in CLAIMS],
        "recommendations": [] if distrust else _recommendations(loads, judge),
        "control": next(iter(_twins(CONTROL, judge)), None),
        "cross_check": _twins(IPERF3, judge),
        "results": results,
        "notes": run.notes,
        "spent": run.spent,
        "busy": run.busy,
        "plan": asdict(run.plan),
        "nodes": [asdict(node) for node in run.nodes],
        "trials": [_trial(trial) for trial in run.trials],
    }


def describe_load(load: Load, plan: Plan) -> Document:
    settings = plan.settings_for(load)
    rate = 0 if load.workload == "ping-pong" else settings.rate_mbps
    return {"workload": load.workload, "size": settings.size, "rate_mbps": rate}


def describe_cell(cell: Cell, plan: Plan) -> Document:
    axes = {name: getattr(cell, name) for name in ("layout", "strategy", "sender")}
    return describe_load(cell.load, plan) | axes


def describe_difference(found: Estimate) -> Document:
    verdict = {1: "higher", 0: NO_CLEAR_DIFFERENCE, -1: "lower"}[found.direction]
    return {"ratio": found.value, "interval": found.interval, "verdict": verdict}


def describe_trial(trial: Trial, plan: Plan) -> Document:
    return {
        **describe_cell(trial.cell, plan),
        "twin": trial.cell.twin,
        **{name: item for name, item in vars(trial).items() if name not in _STRUCTURED},
        "delivered_mbps": THROUGHPUT.of(trial),
        "cpu_us_per_packet": CPU.of(trial),
        "latency_us": _latency([trial.round_trips]),
        "loaded_latency_us": _latency([trial.loaded_round_trips]),
    }


def _trial(trial: Trial) -> Document:
    """As `asdict`, which would copy each number of a histogram one by one."""
    return {name: vars(item) if is_dataclass(item) else item for name, item in vars(trial).items()}


def _median(measure: Measure, trials: Sequence[Trial]) -> float | None:
    found = typical(measure, trials)
    return found and found.value


def _with_interval(name: str, interval: str, found: Estimate | None) -> Document:
    return {name: found and found.value, interval: found and found.interval}


def _result(cell: Cell, trials: Sequence[Trial], run: Run) -> Document:
    sums = {name: sum(getattr(trial, name) for trial in trials) for name in _SUMS}
    described, throughput = describe_cell(cell, run.plan), throughput_of(run.plan, cell.load)
    by_pair = [[trial for trial in trials if trial.pair == pair] for pair in range(run.pairs)]
    # A flood that loses next to nothing on the way did not find the limit of the link.
    flood = cell.workload in FLOODS and not described["rate_mbps"]
    kept_up = flood and sums["lost"] - sums["sink_drops"] < 0.01 * sums["packets"]
    latency, waited = typical(LATENCY, trials), gil_share(trials)
    return {
        **described,
        "repeats": len({trial.repeat for trial in trials}),
        "seconds": round(sum(trial.seconds for trial in trials), 6),
        **_with_interval("throughput_mbps", "throughput_interval", typical(throughput, trials)),
        "throughput_by_pair": [_median(throughput, own) for own in by_pair if own],
        **sums,
        "completions_per_poll": significant(sums["completions"] / max(sums["cq_polls"], 1)),
        **_with_interval("cpu_us_per_packet", "cpu_interval", typical(CPU, trials)),
        "idle_return_us": _middle(trial.idle_return_us or None for trial in trials) or 0,
        "latency_us": _latency(trial.round_trips for trial in trials),
        "latency_interval": latency and latency.interval,
        "generator_limited": kept_up or generator_limited(trials),
        "loaded_latency_us": _latency(trial.loaded_round_trips for trial in trials),
        **_with_interval(
            "loaded_latency_p99", "loaded_latency_p99_interval", typical(LOADED_LATENCY, trials)
        ),
        "gil_share": waited and significant(waited, 3),
        "device_share": _middle(trial.device_share for trial in trials),
    }


def _middle(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return significant(statistics.median(measured)) if measured else None


def _latency(histograms: Iterable[Histogram | None]) -> Document:
    round_trips = Histogram.merged(filter(None, histograms))
    nanoseconds = {
        "min": round_trips.least,
        "p50": round_trips.percentile(0.5),
        "p99": round_trips.percentile(0.99),
        "p999": round_trips.percentile(0.999),
        "max": round_trips.most,
    }
    microseconds = {name: value / 1e3 if value else None for name, value in nanoseconds.items()}
    return {"samples": round_trips.samples, **microseconds}


def _comparison(answer: Answer, judge: Judge) -> Document:
    a, b, measure = answer.question
    return {
        "a": a.combination,
        "b": b.combination,
        "measure": measure.key,
        "ratio": answer.ratio.value,
        "interval": answer.ratio.interval,
        "verdict": answer.verdict,
        "margin": answer.margin,
        "repeats": answer.repeats,
        "gil_may_explain": judge.gil_may_explain(answer),
        **describe_load(a.load, judge.plan),
    }


def _claim(claim: Claim, load: Load, judge: Judge) -> Document:
    cells = claim.cells(load, judge.plan.cells(load))
    measure = fit_to_judge(claim.measure, judge.plan, load)
    question = Question(*cells, measure) if cells and measure else None
    answer = judge.answer_aside(question) if question and not judge.is_capped(question) else None
    unmeasured = {
        "id": claim.id,
        "claim": claim.text,
        **describe_load(load, judge.plan),
        "verdict": NOT_MEASURED,
        "settled": False,
        "ratio": None,
        "interval": None,
        "measure": claim.measure.name,
        "compared": None,
        "medians": None,
    }
    if not answer:
        return unmeasured
    a, b, measure = answer.question
    alike = judge.plan.time_budget and answer.verdict == NO_DIFFERENCE
    direction = 0 if alike else answer.ratio.direction
    return unmeasured | {
        "verdict": {1: "holds", 0: NO_CLEAR_DIFFERENCE, -1: "reversed"}[direction],
        "settled": answer.verdict != NOT_SETTLED,
        "ratio": answer.ratio.value,
        "interval": answer.ratio.interval,
        "compared": [a.combination, b.combination],
        "medians": [_median(measure, judge.trials(cell)) for cell in (a, b)],
    }


def _recommendations(loads: Sequence[Load], judge: Judge) -> list[Document]:
    return [
        {
            "goal": best.goal,
            **describe_cell(best.cell, judge.plan),
            "value": best.value,
            "unit": best.measure.unit,
            "not_clearly_worse": [cell.combination for cell in best.rivals],
        }
        for load in loads
        for best in recommend(judge, load)
    ]


def _twins(kind: str, judge: Judge) -> list[Document]:
    """Each cell over its twin: in throughput, and for the control in cost too."""
    rows = []
    for twin in (cell for cell in judge.measured if cell.twin == kind):
        cell = replace(twin, twin=None)
        measure = throughput_of(judge.plan, twin.load) if kind == CONTROL else THROUGHPUT
        speed, cost = (judge.answer_aside(Question(cell, twin, m), 2) for m in (measure, CPU))
        if speed and cost:
            row = describe_cell(twin, judge.plan) | describe_difference(speed.ratio)
            row["twin_mbps"] = _median(measure, judge.trials(twin))
            rows.append(row | ({"cpu": describe_difference(cost.ratio)} if kind == CONTROL else {}))
    return rows
