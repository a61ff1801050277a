"""Gives each simulated host an embedded port, and keeps that port as the SM has set its twin.

ibsim carries only management datagrams and raises no port events. The embedded device carries the
data, and raises an event for each setting that changes.
"""

from __future__ import annotations

import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

from ibpy._runtime import start_thread
from ibpy.lab._errors import LabError
from ibpy.lab.ibsim._files import Files
from ibpy.lab.ibsim._opensm import SubnetManager
from ibpy.lab.ibsim._simulator import DAEMON_TIMEOUT, HostPort, Simulator
from ibpy.lab.soft import PortSpec, SoftFabric
from ibpy.verbs import EventType

INTERVAL = 0.1

_log = logging.getLogger("ibpy.lab")


class Mirror:
    def __init__(
        self,
        simulator: Simulator,
        managers: Sequence[SubnetManager],
        files: Files,
        host: str,
        like: str | None,
    ) -> None:
        self._simulator = simulator
        self._managers = managers
        self._files = files
        self._stop = threading.Event()
        self._reloading = self._needs_probe = False
        self._have_swept()
        self._ports = simulator.ports()
        details = self._probe()
        self._soft = SoftFabric.create(
            [
                PortSpec(host=p.host, guid=p.guid, **_settings(p), **details.get(p.host, {}))
                for p in self._ports
            ],
            default_host=host,
            like=like,
        )

    def __enter__(self) -> Self:
        self._thread = start_thread("ibsim-mirror", self._run)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._soft:
            self._stop.set()
            self._thread.join()

    def environment(self) -> dict[str, str]:
        return self._soft.environment()

    def _run(self) -> None:
        pause = INTERVAL
        while not self._stop.wait(pause):
            try:
                started = time.monotonic()
                self._copy_port_states()
                self._simulator.free_dead_clients()
                # ibsim serves nobody while it prints, which takes a while on a large topology.
                pause = min(max(INTERVAL, 10 * (time.monotonic() - started)), 1)
                self._follow_policy()
            except LabError as error:
                _log.warning("the lab no longer raises port events: %s", error)
                return

    def _copy_port_states(self) -> None:
        """A dump can lack a host. That one keeps the state that it had."""
        dumped = {port.host: port for port in self._simulator.ports()}
        before, self._ports = self._ports, [dumped.get(port.host, port) for port in self._ports]
        for old, new in zip(before, self._ports, strict=True):
            if new != old:
                self._soft.port(new.host).configure(**_settings(new))
            if new.sm_lid != old.sm_lid:  # as a new master asks; Linux rejoins its groups on it
                self._soft.port(new.host).raise_event(EventType.CLIENT_REREGISTER)

    def _follow_policy(self) -> None:
        """Only a sweep changes P_Keys. After one for a new policy, clients should ask again."""
        self._needs_probe |= self._have_swept()
        if self._needs_probe:
            try:
                details = self._probe()
            except LabError as error:  # Every client slot may be taken; try again later.
                _log.debug("%s", error)
                self._stop.wait(1)
                return
            for host, settings in details.items():
                self._soft.port(host).configure(**settings)
                if self._reloading:
                    self._soft.port(host).raise_event(EventType.CLIENT_REREGISTER)
            self._needs_probe = self._reloading = False
        if self._files.changed():
            self._have_swept()
            self._reloading = True
            for manager in self._managers:
                manager.reload()

    def _have_swept(self) -> bool:
        return any([manager.has_swept() for manager in self._managers])  # noqa: C419 (ask all)

    def _probe(self) -> dict[str, dict[str, Any]]:
        """The P_Keys, MTU and SM SL of each active host, asked for from the SM's."""
        hosts = {str(port.lid): port.host for port in self._ports if port.active}
        master = next((p.host for p in self._ports if p.active and p.lid == p.sm_lid), None)
        try:
            result = subprocess.run(
                [sys.executable, "-m", "ibpy.lab.ibsim._probe", *hosts],
                cwd=self._simulator.folder,
                env=self._simulator.daemon_environment(master or self._ports[0].host),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=DAEMON_TIMEOUT,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise LabError("reading the hosts' P_Keys took too long") from None
        if result.returncode:
            said = result.stderr.strip().rpartition("\n")[2]
            raise LabError(f"cannot read the hosts' P_Keys: {said}")
        return {hosts[lid]: settings for lid, settings in json.loads(result.stdout).items()}


def _settings(port: HostPort) -> dict[str, Any]:
    return {"lid": port.lid, "sm_lid": port.sm_lid, "active": port.active}
