"""Takes a group of nodes through a plan, one trial after another."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from ibpy._errors import InvalidArgument
from ibpy.bench._errors import BenchError
from ibpy.bench._nodes.group import NodeGroup
from ibpy.bench._nodes.protocol import REVISION, Request
from ibpy.bench._plan import WITHOUT_LINK, Cell, FoundRate, Plan, Settings
from ibpy.bench._results.environment import Environment
from ibpy.bench._results.run import Run
from ibpy.bench._results.sampling import steps
from ibpy.bench._running.rates import load_below_saturation
from ibpy.bench._running.trial import CellLink

LINK_HEADERS = 32  # IPoIB, IPv4 and UDP
PAUSE, PAUSE_EVERY = 0.05, 1.5  # seconds


def begin(plan: Plan, group: NodeGroup) -> Run:
    """Queries the nodes, and fits the plan to what they can do."""
    started, start = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
    nodes, notes = _query_nodes(plan, group), list[str]()
    for fit in _fit_revision, _fit_workloads, _fit_sizes:
        plan = fit(plan, nodes, notes)
    if plan.cross_check and (lacking := [node.host for node in nodes if not node.has_iperf3]):
        raise BenchError(f"the cross-check needs iperf3 on {lacking[0]}; install it")
    run = Run(started=started, plan=plan, nodes=nodes, notes=notes)
    if plan.find_rates:
        run.plan = _with_found_rates(run, group)
    run.spent = time.monotonic() - start
    return run


def resume(run: Run, group: NodeGroup) -> None:
    """Queries the nodes, and makes sure that they are the ones with which the run began."""

    def identities(nodes: tuple[Environment, ...]) -> str:
        return ", ".join(f"{n.device} on {n.host} ({n.fabric}, {len(n.cpus)} CPUs)" for n in nodes)

    if (now := identities(_query_nodes(run.plan, group))) != (then := identities(run.nodes)):
        raise BenchError(f"cannot resume with {now}: the run began with {then}")


def measure(run: Run, group: NodeGroup) -> Iterator[Cell]:
    """Adds the trials that `run` lacks, and yields each one's cell when it is in."""
    start, pause_at = time.monotonic() - run.spent, 0.0
    can_pause = all(node.revision > 1 for node in run.nodes)
    for step in steps(run):
        run.trials += CellLink(group, run, step.cell).trials(step)
        if can_pause and run.spent >= pause_at:
            shares = group.ask(float, [Request("pause", PAUSE)] * len(group.channels))
            run.busy.append(round(max(shares), 2))
            pause_at = run.spent + PAUSE_EVERY
        run.spent = round(time.monotonic() - start, 3)
        yield step.cell
    group.finish()


def _query_nodes(plan: Plan, group: NodeGroup) -> tuple[Environment, ...]:
    hello = Request("hello", count=REVISION, needs_link=plan.needs_link)
    nodes = group.ask(Environment, [hello] * len(group.channels))
    if group.ranks:
        nodes = [replace(node, rank=rank) for node, rank in zip(nodes, group.ranks, strict=True)]
    return tuple(nodes)


def _fit_revision(plan: Plan, nodes: Sequence[Environment], notes: list[str]) -> Plan:
    if not (old := next((node.host for node in nodes if node.revision == 1), None)):
        return plan
    if "rc" in plan.workloads:
        raise BenchError(f"the ibpy on {old} is too old for the rc workload; upgrade it")
    notes.append(
        f"The ibpy on {old} is older. Upgrade it for a load below saturation, latency under load, "
        "the shares of the GIL and the device, and the check for a busy machine."
    )
    return replace(plan, find_rates=False, probes=False)


def _fit_workloads(plan: Plan, nodes: Sequence[Environment], notes: list[str]) -> Plan:
    if plan.workloads != ("rc",) and (lacking := [n.device for n in nodes if not n.has_ud]):
        notes.append(f"Ran the rc workload, because {lacking[0]} has no UD queue pairs.")
        return replace(plan, workloads=("rc",), cross_check=False)
    if reason := next((node.no_link_because for node in nodes if node.no_link_because), None):
        workloads = tuple(name if name in WITHOUT_LINK else "verbs" for name in plan.workloads)
        if workloads != plan.workloads:
            notes.append(f"Ran the verbs workload, because no TUN device can be made: {reason}")
        return replace(plan, workloads=workloads, cross_check=False)
    return plan


def _fit_sizes(plan: Plan, nodes: Sequence[Environment], notes: list[str]) -> Plan:
    mtu = min(node.mtu for node in nodes)
    largest = mtu - LINK_HEADERS if plan.needs_link else mtu
    if plan.workloads == ("rc",) or (size := max(plan.sizes or [plan.settings.size])) <= largest:
        return plan
    if plan.sizes or size != Settings.size:
        raise InvalidArgument(f"size must be at most {largest} at an MTU of {mtu}, not {size}")
    notes.append(f"Datagrams have {largest} bytes, the most that an MTU of {mtu} allows.")
    return replace(plan, settings=replace(plan.settings, size=largest))


def _with_found_rates(run: Run, group: NodeGroup) -> Plan:
    plan = run.plan
    found = tuple(
        FoundRate(
            load.workload,
            load.size,
            load_below_saturation(CellLink(group, run, cell).opened() for cell in plan.cells(load)),
        )
        for load in plan.loads()
        if load.workload != "ping-pong"
    )
    first = replace(plan.settings, rate_mbps=found[0].rate_mbps if found else 0)
    return replace(plan, found_rates=found, settings=first)
