"""Two runs against each other. They were not interleaved, so their repeats cannot be paired."""

from dataclasses import asdict, replace

from ibpy.bench._plan import Cell
from ibpy.bench._results.measures import CPU, LATENCY, Measure, per_repeat, throughput_of, typical
from ibpy.bench._results.run import Run, Trial
from ibpy.bench._results.statistics import unpaired_ratio
from ibpy.bench._results.summary import NOT_MEASURED, Document, describe_cell, describe_difference


def compare(baseline: Run, other: Run) -> list[Document]:
    """For each cell of both runs, `other` over `baseline`."""
    plans = baseline.plan, other.plan
    by_size, by_rate = any(p.sizes for p in plans), any(p.rates_mbps for p in plans)

    def match(run: Run, cell: Cell) -> Cell:
        """What either run sweeps must be the same in both."""
        settings = run.plan.settings_for(cell.load)
        size, rate = settings.size if by_size else None, settings.rate_mbps if by_rate else None
        return replace(cell, size=size, rate_mbps=rate)

    before = {match(baseline, cell): (cell, trials) for cell, trials in baseline.by_cell().items()}
    rows = []
    for cell, new in other.by_cell().items():
        if cell.twin or match(other, cell) not in before:
            continue
        old_cell, old = before[match(other, cell)]
        throughputs = (
            throughput_of(other.plan, cell.load),
            throughput_of(baseline.plan, old_cell.load),
        )
        rows.append(
            {
                **describe_cell(cell, other.plan),
                "throughput": _ratio((throughputs[0], new), (throughputs[1], old)),
                "latency": _ratio((LATENCY, new), (LATENCY, old)),
                "cpu": _ratio((CPU, new), (CPU, old)),
            }
        )
    return rows


def other_settings(baseline: Run, other: Run) -> dict[str, list[float]]:
    """The settings in which two runs differ, each with the baseline's value and the other's."""
    before, after = (
        asdict(run.plan.settings)
        | {"find_rates": run.plan.find_rates, "cpus": len(run.nodes[0].cpus)}
        for run in (baseline, other)
    )
    return {name: [before[name], value] for name, value in after.items() if value != before[name]}


def _ratio(*sides: tuple[Measure, list[Trial]]) -> Document:
    if not all((median := typical(*side)) and median.value for side in sides):
        return {"ratio": None, "interval": None, "verdict": NOT_MEASURED}
    return describe_difference(unpaired_ratio(*(list(per_repeat(*s).values()) for s in sides)))
