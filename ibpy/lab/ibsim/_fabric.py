"""The options of the ibsim lab, and the order in which its parts come up."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ibpy._errors import InvalidArgument
from ibpy._values import parse_name
from ibpy.lab._fabric import LabError, LocalFabric, lab_environment, option
from ibpy.lab._process import Job, Signals
from ibpy.lab.ibsim._files import Files
from ibpy.lab.ibsim._opensm import SubnetManager
from ibpy.lab.ibsim._simulator import Simulator
from ibpy.lab.soft._adapters import ADAPTERS, adapter_name

MAX_HOSTS = 256
_MASTER_PRIORITY, _STANDBY_PRIORITY = 10, 1
_PID_VARIABLES = "IBPY_IBSIM_SM_PID", "IBPY_IBSIM_STANDBY_PID"

_log = logging.getLogger("ibpy.lab")


@dataclass(frozen=True, kw_only=True)
class SubnetOptions:
    host: str | None = option(None, "The simulated host to run on.  [default: the second, node1]")
    standby: bool = option(False, "Also run a standby OpenSM.")
    like: str | None = option(None, "Behave as this InfiniBand adapter.")
    topology: Path | None = option(None, "An ibsim net file of your own.")  # noqa: RUF009
    partitions: Path | None = option(None, "OpenSM's partitions.conf.")  # noqa: RUF009
    qos_policy: Path | None = option(None, "OpenSM's qos-policy.conf.")  # noqa: RUF009
    opensm_config: Path | None = option(None, "Options to add to opensm.conf.")  # noqa: RUF009


@dataclass(frozen=True, kw_only=True)
class IBSim(SubnetOptions, LocalFabric):
    """A simulated InfiniBand subnet with a real OpenSM."""

    @contextmanager
    def up(self) -> Iterator[dict[str, str]]:
        from ibpy.lab.ibsim._mirror import Mirror
        from ibpy.lab.ibsim._sa_relay import sa_relay

        if self.like and not ADAPTERS[adapter_name(self.like)].infiniband:
            choices = ", ".join(name for name, adapter in ADAPTERS.items() if adapter.infiniband)
            raise InvalidArgument(f"{self.like} is not on InfiniBand; choose from {choices}")
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ibpy-ibsim-")))
            files = Files(
                folder, self.topology, self.partitions, self.qos_policy, self.opensm_config
            )
            simulator = stack.enter_context(Simulator(folder))
            hosts = [port.host for port in simulator.ports()]
            host = self._choose_host(hosts)
            if self.standby:
                managers = _start_pair(stack, simulator, files, hosts)
            else:
                managers = [_start_master(stack, simulator, hosts)]
            if files.has_own_policy and (pkeys := managers[0].unknown_partitions()):
                _log.warning("no partition has the QoS policy's P_Key %s", " or ".join(pkeys))
            pids = zip(_PID_VARIABLES, (str(manager.pid) for manager in managers), strict=False)
            mirror = stack.enter_context(Mirror(simulator, managers, files, host, self.like))
            variables = mirror.environment()
            stack.enter_context(sa_relay(simulator, Path(variables["IBPY_SOFT_FABRIC"]), hosts[0]))
            yield {
                **variables,
                **lab_environment("ibsim", ["soft0"]),
                **simulator.environment(host, variables["LD_PRELOAD"]),
                **dict(pids),
                "IBPY_IBSIM_DIR": str(folder),
                "IBPY_IBSIM_CONSOLE": str(simulator.console),
            }

    def _run(self, job: Job, signals: Signals) -> int:
        with sysfs_copies_removed(job.cwd):
            return super()._run(job, signals)

    def _choose_host(self, hosts: list[str]) -> str:
        if not 0 < len(hosts) <= MAX_HOSTS:
            raise LabError(f"the topology must have 1 to {MAX_HOSTS} hosts, not {len(hosts)}")
        host = self.host or os.environ.get("SIM_HOST") or hosts[:2][-1]
        return parse_name(host, hosts, "the host")


def _start_master(stack: ExitStack, simulator: Simulator, hosts: list[str]) -> SubnetManager:
    master = stack.enter_context(SubnetManager(simulator, hosts[0], _MASTER_PRIORITY))
    master.wait_for("SUBNET UP")
    return master


def _start_pair(
    stack: ExitStack, simulator: Simulator, files: Files, hosts: list[str]
) -> list[SubnetManager]:
    """Keeps the master from asking after the standby until that one is ready.

    An OpenSM that has just started ignores the question. ibsim times nothing out, so the master
    would wait for the answer for ever, and never sweep again.
    """
    with files.overriding("sweep_on_trap FALSE"):
        master = _start_master(stack, simulator, hosts)
    standby = stack.enter_context(SubnetManager(simulator, _standby_host(hosts), _STANDBY_PRIORITY))
    standby.wait_for("Entering STANDBY state")
    master.sweep()
    return [master, standby]


def _standby_host(hosts: list[str]) -> str:
    if len(hosts) < 2:
        raise LabError("a standby OpenSM needs a second host in the topology")
    return "storage" if "storage" in hosts[1:] else hosts[-1]


@contextmanager
def sysfs_copies_removed(cwd: Path) -> Iterator[None]:
    """ibsim makes sys-PID for each client, and one that was killed leaves it behind."""
    before = set(cwd.glob("sys-[0-9]*"))
    try:
        yield
    finally:
        for folder in set(cwd.glob("sys-[0-9]*")) - before:
            with suppress(OSError):
                if (folder / "sys/class/infiniband/ibsim0").is_dir() and not _in_use(folder):
                    shutil.rmtree(folder)


def _in_use(sysfs_copy: Path) -> bool:
    """A guest's process may have had the number of one here, which is then no client."""
    with suppress(FileNotFoundError):
        maps = Path("/proc", sysfs_copy.name.removeprefix("sys-"), "maps")
        return b"libumad2sim" in maps.read_bytes()
    return False
