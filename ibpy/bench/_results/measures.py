"""The quantities that are derived from a trial, and what several trials make of each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from ibpy.bench._plan import Load, Plan
from ibpy.bench._results.run import Trial
from ibpy.bench._results.statistics import Estimate, Histogram, median


@dataclass(frozen=True, eq=False)
class Measure:
    key: str
    name: str
    unit: str
    of: Callable[[Trial], float | None]
    floor: Callable[[Trial], float]  #: stands in for zero in a ratio: half of the smallest step
    margin: float = 0.10  #: two cells that are closer than this show "no difference"
    higher_is_better: bool = False


def _per_packet(key: str, name: str, unit: str, count: Callable[[Trial], float]) -> Measure:
    return Measure(
        key, name, unit, lambda t: count(t) / max(t.packets, 1), lambda t: 0.5 / max(t.packets, 1)
    )


def _microseconds(round_trips: Histogram | None, fraction: float) -> float | None:
    nanoseconds = round_trips.percentile(fraction) if round_trips else None
    return None if nanoseconds is None else nanoseconds / 1e3


THROUGHPUT = Measure(
    "throughput",
    "throughput",
    "Mbit/s",
    lambda t: 8e-6 * t.payload_bytes / t.seconds,
    lambda t: 4e-6 / t.seconds,
    higher_is_better=True,
)
LOSSLESS_THROUGHPUT = replace(THROUGHPUT, of=lambda t: t.lossless_mbps)
LATENCY = Measure(
    "latency",
    "median round trip",
    "us",
    lambda t: _microseconds(t.round_trips, 0.5),
    lambda t: 5e-4,
)
LOADED_LATENCY = Measure(
    "loaded_latency_p99",
    "p99 round trip under load",
    "us",
    lambda t: _microseconds(t.loaded_round_trips, 0.99),
    lambda t: 5e-4,
    margin=0.25,
)
OUT_OF_ORDER = Measure(
    "out_of_order", "packets out of order", "", lambda t: t.out_of_order, lambda t: 0.5
)
CPU = _per_packet("cpu_per_packet", "CPU time per packet", "us", lambda t: 1e6 * t.cpu_seconds)
INTERRUPTS = _per_packet(
    "interrupts_per_packet", "interrupts per packet", "", lambda t: t.interrupts
)
SWITCHES = _per_packet(
    "context_switches_per_packet", "context switches per packet", "", lambda t: t.context_switches
)
POLLS = _per_packet("cq_polls_per_packet", "CQ polls per packet", "", lambda t: t.cq_polls)


def throughput_of(plan: Plan, load: Load) -> Measure:
    """What a search found, or else what the load delivered."""
    return LOSSLESS_THROUGHPUT if plan.find_rates and load.workload != "ping-pong" else THROUGHPUT


def fit_to_judge(measure: Measure, plan: Plan, load: Load) -> Measure | None:
    """The measure as this plan takes it. None if it does not, or if the offered rate caps it."""
    paced = load.workload != "ping-pong"
    if measure is LOADED_LATENCY:
        return measure if plan.probes and paced else None
    if measure is THROUGHPUT:
        capped = paced and not plan.find_rates and plan.settings_for(load).rate_mbps
        return None if capped else throughput_of(plan, load)
    return measure


def typical(measure: Measure, trials: Sequence[Trial]) -> Estimate | None:
    """The median of the trials; for idle round trips, that of all samples, as the tables show."""
    if not (values := [value for trial in trials if (value := measure.of(trial)) is not None]):
        return None
    if measure is not LATENCY:
        return median(values)
    pooled = Histogram.merged(trial.round_trips for trial in trials)
    return median(values)._replace(value=_microseconds(pooled, 0.5) or 0)


def per_repeat(measure: Measure, trials: Sequence[Trial]) -> dict[int, float]:
    """Pairs that run side by side share their noise, so together they make one observation."""
    values = defaultdict(list)
    for trial in trials:
        if (value := measure.of(trial)) is not None:
            values[trial.repeat].append(max(value, measure.floor(trial)))
    return {repeat: geometric_mean(group) for repeat, group in values.items()}


def paired(
    measure: Measure, above: Sequence[Trial], below: Sequence[Trial]
) -> list[tuple[float, float]]:
    """Two cells' values in each repeat that they have in common."""
    top, bottom = per_repeat(measure, above), per_repeat(measure, below)
    return [(top[repeat], bottom[repeat]) for repeat in top if repeat in bottom]


def gil_share(trials: Sequence[Trial]) -> float | None:
    """Of the time that the engine's threads ran or waited for the GIL, the waiting."""
    timed = [(t.gil_seconds, t.cpu_seconds) for t in trials if t.gil_seconds is not None]
    total = sum(map(sum, timed))
    return sum(waited for waited, _ in timed) / total if total else None


def generator_limited(trials: Sequence[Trial]) -> bool:
    """Whether most of the searches for the highest rate met the generator's limit first."""
    searched = [trial.generator_limited for trial in trials if trial.lossless_mbps is not None]
    return 2 * sum(searched) > len(searched)
