"""The CPUs that nodes run on: choosing them, and seeing what else uses them."""

import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

MAX_CORES = 4  # for a node: enough for two CQs, a sender and a generator

_TOPOLOGY = Path("/sys/devices/system/cpu")
_STAT = Path("/proc/stat")


def for_two_nodes(allowed: Collection[int]) -> list[frozenset[int]]:
    """As many for one as for the other, and no two on one core if that can be."""
    cores: dict[str, int] = {}
    for cpu in sorted(allowed):
        cores.setdefault(_core_of(cpu), cpu)
    cpus = list(cores.values()) if len(cores) > 1 else sorted(allowed)
    if not (each := min(len(cpus) // 2, MAX_CORES)):
        return [frozenset(cpus)]
    return [frozenset(cpus[:each]), frozenset(cpus[each : 2 * each])]


def _core_of(cpu: int) -> str:
    try:
        return (_TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


class _Ticks(NamedTuple):
    total: int
    working: int
    stolen: int


class BusyMeter:
    """Tells what share of this process's CPUs goes to others.

    A software device works in the kernel's threads, which no count tells from a stranger's. So
    other programs are looked for in a pause. A hypervisor steals only while there is work.
    """

    def __init__(self) -> None:
        self._last = _ticks()

    def pause(self, seconds: float) -> float:
        last, before = self._last, _ticks()
        time.sleep(seconds)
        self._last = after = _ticks()
        others = (after.working - before.working) / max(after.total - before.total, 1)
        stolen = (after.stolen - last.stolen) / max(after.total - last.total, 1)
        return min(max(others + stolen, 0), 1)


def _ticks() -> _Ticks:
    ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    total = working = stolen = 0
    lines = _STAT.read_text().splitlines() if _STAT.exists() else []
    for name, *columns in map(str.split, lines):
        if name in ours:
            user, nice, system, idle, iowait, irq, softirq, steal = map(int, columns[:8])
            busy = user + nice + system + irq + softirq
            total, working, stolen = (
                total + busy + idle + iowait + steal,
                working + busy,
                stolen + steal,
            )
    return _Ticks(total, working, stolen)
