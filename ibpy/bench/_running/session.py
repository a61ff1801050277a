"""A whole run: finding its nodes, measuring, and keeping what is finished if it is cut short."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ibpy._errors import system_errors
from ibpy.bench._nodes.group import NodeGroup, Placement, checked_timeout, local_group
from ibpy.bench._plan import Cell, Plan
from ibpy.bench._results.run import Run
from ibpy.bench._results.store import require_writable, save
from ibpy.bench._running.coordinator import begin, measure, resume
from ibpy.bench._workloads.base import load_strategy

SAVING_SHARE = 0.05  # of a run's time, at most

Progress = Callable[[Run, Cell], object]


def run(
    plan: Plan | Run,
    *,
    devices: Sequence[str] = (),
    cpus: Iterable[Iterable[int]] = (),
    output: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Run:
    """Measures `plan` between two node processes on this host, or finishes an unfinished run.

    Args:
        devices: the sender's and the receiver's, or one for both. By default, the lab's.
        cpus: likewise, the CPUs on which each may run.
        output: a result file, kept up to date as trials finish.
        progress: called with the run and the cell after each trial.

    Raises:
        BenchError: a node failed; the message names the phase.
    """
    placement = Placement(devices, [frozenset(allowed) for allowed in cpus])
    group = local_group(placement, checked_timeout(), pinned=plan_of(plan).pinned)
    with system_errors("cannot run the benchmark"):
        return run_with(group, plan, Path(output) if output else None, progress)


def plan_of(plan: Plan | Run) -> Plan:
    return plan.plan if isinstance(plan, Run) else plan


def run_with(
    nodes: AbstractContextManager[NodeGroup],
    plan: Plan | Run,
    output: Path | None,
    progress: Progress | None,
) -> Run:
    for name in plan_of(plan).strategies:
        load_strategy(name)  # a misspelt one fails now
    if output:
        require_writable(output)
    with nodes as group:
        if isinstance(plan, Run):
            resume(result := plan, group)
        else:
            result = begin(plan, group)
        saved, save_after = len(result.trials), 0.0
        try:
            for cell in measure(result, group):
                if output and (now := time.monotonic()) >= save_after:
                    save(result, output)
                    saved = len(result.trials)
                    save_after = now + (time.monotonic() - now) / SAVING_SHARE
                if progress:
                    progress(result, cell)
        finally:
            if output and len(result.trials) > saved:
                save(result, output)
    return result
