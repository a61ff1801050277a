"""Why a run is not to be trusted, and what a reader of any run should know."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from ibpy.bench._results.run import Run
from ibpy.bench._results.verdicts import Judge

MOST_BUSY = 0.25  # the share of a node's CPUs that others may take
MOST_LOST = 0.01  # of a paced load


def reasons_to_distrust(run: Run, judge: Judge) -> Iterator[str]:
    if run.busy and (busy := statistics.fmean(run.busy)) > MOST_BUSY:
        yield (
            f"The machine was too busy: other work took {busy:.0%} of a node's CPUs. "
            "Stop it, or name idle CPUs with --cpus."
        )
    for check in judge.failed_self_checks():
        yield (
            f"The self-check failed: {check.question.a.combination} against itself gave "
            f"{check.ratio.value:.2f} for {check.question.measure.name}. The machine was "
            "disturbed, or chance struck; run it again."
        )


def caveats(run: Run, judge: Judge, results: Sequence[dict[str, Any]]) -> list[str]:
    plan, kinds = run.plan, {node.device_kind for node in run.nodes}
    limited = sum(result["generator_limited"] for result in results)
    paced = [result for result in results if result["rate_mbps"]]
    lossy = sum(result["lost"] > MOST_LOST * result["packets"] for result in paced)
    rate_given = not plan.find_rates and (plan.settings.rate_mbps or any(plan.rates_mbps))
    still_open = len(judge.open_questions) if plan.time_budget or plan.compare else 0
    conditions = {
        "The strategies are user-space analogues of the kernel's mechanisms: an interrupt is an "
        "event on a completion channel.": True,
        "The CPU is emulated, so only ratios mean anything.": run.emulated,
        "The device is ibpy's soft device, not hardware: the sending thread does a card's work.": (
            "soft" in kinds
        ),
        "The device is the kernel's software RDMA, not hardware.": "kernel software" in kinds,
        "A node had one CPU, so softirq had one worker, as a tasklet has. Give it more with "
        "--cpus, and tell a launcher not to bind ranks.": "softirq" in plan.strategies
        and any(len(node.cpus) == 1 for node in run.nodes),
        f"The run is unfinished: {len(run.remaining())} trials are missing.": run.remaining(),
        "The rate does not apply to ping-pong, which sends as soon as it has its answer.": (
            rate_given and "ping-pong" in plan.workloads
        ),
        "The rate caps throughput, which therefore gets no verdict.": rate_given and paced,
        "One repeat gives no interval, so no difference can be clear.": (
            plan.repeats == 1 and not plan.time_budget
        ),
        f"{limited} of {len(results)} cells lost under 1% of an unlimited load on the link, so "
        "the load generator may have been their limit. Raise --streams.": limited,
        f"{lossy} of {len(paced)} cells lost over {MOST_LOST:.0%} of their paced load, so their "
        "cost is not that of a link below saturation.": lossy,
        "The claims about throughput get further repeats only with --claims-only.": (
            plan.time_budget and plan.find_rates and not plan.only
        ),
        f"{still_open} of {len(judge.questions)} questions are not settled. To sample on, add "
        "--resume and a longer --time-budget to a run that has an --output file.": still_open,
    }
    return [text for text, applies in conditions.items() if applies] + run.notes
