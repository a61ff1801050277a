"""What one pytest process lends to each RDMA test in turn: a fabric, and a record of its traffic.

Inside a lab the fabric is the lab's. Outside it is private, and lasts for the whole process because
wider fixtures keep devices open from test to test. The variables that put other programs on it
are set only while an RDMA test runs.
"""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ibpy._errors import Error
from ibpy.testing._lock import DeviceLock
from ibpy.testing._selection import is_embedded, selection

if TYPE_CHECKING:
    from ibpy.lab._internal import Sniffer
    from ibpy.lab.soft import PortSpec, SoftFabric


class Testbed:
    fabric: SoftFabric
    """While a test runs on the embedded device."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.lock = DeviceLock()
        self.device: str | None = None  # of the RDMA test that is running
        self.started_ns = 0
        self.sniffer: Sniffer | None = None  # on rxe or siw that a lab made
        self.why_no_sniffer = ""
        self.without_rdma_cm: set[str] = set()
        self._sniffed: str | None = None
        self._private: dict[str | None, SoftFabric] = {}  # by adapter profile
        self._first_specs: dict[Path, list[PortSpec]] = {}
        self._session, self._test = ExitStack(), ExitStack()
        self._session.callback(self.lock.close)
        self._session.callback(self._stop_sniffing)

    @cached_property
    def traces(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="ibpy-traces-", ignore_cleanup_errors=True)
        return Path(self._session.enter_context(folder))

    def begin(self, chosen: str) -> None:
        """`chosen` is a device or an adapter profile."""
        if self.device:
            return
        device = selection(self._config).name_of(chosen)
        like = None if device == chosen else chosen
        variables = self._begin_embedded(like) if is_embedded(device) else {}
        self.device, self.started_ns = device, time.time_ns()
        patch = self._test.enter_context(pytest.MonkeyPatch.context())
        for name, value in (variables | {"IBPY_DEVICE": device}).items():
            patch.setenv(name, value)
        self._sniff(device)

    def heal_afterwards(self) -> None:
        """Faults that the test's body or its children leave behind end with the test."""
        from ibpy.lab._internal import healed_afterwards

        if not is_embedded(self.device or ""):
            return
        specs = self._first_specs[self.fabric.directory]
        is_alone = self.lock.exclusive or any(
            fabric.directory == self.fabric.directory for fabric in self._private.values()
        )
        if is_alone and not specs[0].sm_lid:  # or a change may be the subnet manager's
            self._test.enter_context(healed_afterwards(self.fabric, specs))

    def end(self) -> None:
        self.device = None
        self._test.close()

    def close(self) -> None:
        with self._session:
            self.end()

    def _begin_embedded(self, like: str | None) -> dict[str, str]:
        from ibpy.lab._internal import TRACE_VARIABLE, remove_finished_traces
        from ibpy.lab.soft import SoftFabric

        if like:
            if like not in self._private:
                self._private[like] = self._session.enter_context(SoftFabric.create(like=like))
            self._test.enter_context(self._private[like].activated())
        elif not os.environ.get("IBPY_SOFT_FABRIC"):
            self._private[None] = private = self._session.enter_context(SoftFabric.create())
            self._session.enter_context(private.activated())
        self.fabric = fabric = self._test.enter_context(SoftFabric.attach())
        if fabric.directory not in self._first_specs:
            self._first_specs[fabric.directory] = [port.settings() for port in fabric.ports]
        remove_finished_traces(self.traces)
        return fabric.environment() | {TRACE_VARIABLE: str(self.traces)}

    def _sniff(self, device: str) -> None:
        from ibpy.lab._internal import Sniffer, lab_interface

        if device != self._sniffed:
            self._stop_sniffing()
            self._sniffed, name = device, device.partition(":")[0]
            self.why_no_sniffer = "that takes the embedded device, or rxe or siw that a lab made"
            try:
                if interface := lab_interface(name):
                    self.sniffer = Sniffer(name, interface)
            except (Error, OSError) as error:  # the test itself does not need it
                self.why_no_sniffer = f"cannot watch the interface of {name}: {error}"
        elif self.sniffer:
            self.sniffer.clear()

    def _stop_sniffing(self) -> None:
        if self.sniffer:
            self.sniffer.close()
        self.sniffer = None


TESTBED = pytest.StashKey[Testbed]()
