"""A node: the process that holds one end of the link and does as the coordinator asks.

It is a process of its own so that the two ends do not share a GIL, so that it can enter a user
namespace, and so that killing it releases everything. Run as: -m ibpy.bench._nodes.node FD [DEVICE]
"""

from __future__ import annotations

import os
import socket
import sys
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING

import ibpy
from ibpy.bench._errors import BenchError, reason
from ibpy.bench._nodes import gil
from ibpy.bench._nodes.cpus import BusyMeter
from ibpy.bench._nodes.device_profile import DeviceProfile
from ibpy.bench._nodes.protocol import REVISION, Channel, Counts, Request, Setup
from ibpy.bench._results.environment import Environment, describe
from ibpy.bench._results.statistics import Histogram
from ibpy.bench._workloads.base import PING_TIMEOUT, Workload
from ibpy.bench._workloads.idle_return import idle_return_us
from ibpy.bench._workloads.verbs import Rc, Ud

if TYPE_CHECKING:
    from ibpy.ipoib import Namespace


class Node:
    """Has a method for each step of the protocol. Steps out of order raise, and end the node."""

    _device: ibpy.Device

    def __init__(self, device_name: str | None) -> None:
        self._device_name = device_name
        self._resources = ExitStack()
        self._current: Workload | None = None
        self._busy = BusyMeter()
        self._timing_gil = False
        self._profile: DeviceProfile | None = None

    def answer(self, request: Request) -> object:
        value = getattr(self, request.step)(request)
        if self._current:
            self._current.engine.check()
        return value

    def hello(self, request: Request) -> Environment:
        no_link_because = None
        if request.needs_link:
            from ibpy.ipoib._internal import gain_tun_privilege

            try:
                gain_tun_privilege()  # before the device, which may start threads
            except ibpy.Error as error:
                no_link_because = reason(error)
        self._device = ibpy.open(self._device_name)
        found = describe(self._device, no_link_because, min(max(request.count, 1), REVISION))
        if not found.has_ud and found.revision == 1:
            raise BenchError(
                f"{self._device.name} has no UD queue pairs; upgrade the client's ibpy"
            )
        return found

    def open(self, request: Request) -> str:
        assert request.setup
        if self._current:
            raise BenchError("the last trial is still open")
        self._current = self._make_workload(request.setup)
        return self._current.address

    def connect(self, request: Request) -> None:
        self._workload.connect(request.peer)

    def flush(self, request: Request) -> None:
        self._workload.flush(request.seconds)

    def ping(self, request: Request) -> Histogram:
        if not request.count:
            return Histogram()
        samples = self._workload.round_trips(request.count, request.seconds, PING_TIMEOUT)
        return Histogram.of(samples)

    def begin(self, request: Request) -> None:
        self._workload.begin()
        self._timing_gil = request.time_gil
        gil.start_timing()
        self._profile = DeviceProfile(self._device) if request.time_device else None

    def send(self, request: Request) -> None:
        given = request.rate_mbps
        rate_mbps = self._workload.settings.rate_mbps if given is None else given
        self._workload.offer(request.seconds, rate_mbps, probes=request.count)

    def end(self, request: Request) -> Counts:
        waited = gil.seconds_waited() if self._timing_gil else None
        used = self._profile and self._profile.stop()
        counts = self._workload.end()
        counts.gil_seconds = waited
        if used:
            counts.device_seconds = used.in_verbs + used.in_threads
            counts.cpu_seconds = max(counts.cpu_seconds - used.in_timing, 0) + used.in_threads
        return counts

    def close(self, request: Request) -> float:
        workload, self._current = self._workload, None
        self._resources.close()
        wanted = workload.is_client and not request.skip_idle_return
        has_ud = self._device.supports(ibpy.Feature.UD)
        return idle_return_us(self._device, workload.setup) if wanted and has_ud else 0

    def pause(self, request: Request) -> float:
        return self._busy.pause(request.seconds)

    def finish(self, request: Request) -> None:
        pass

    @property
    def _workload(self) -> Workload:
        if not self._current:
            raise BenchError("no trial is open")
        return self._current

    @cached_property
    def _namespace(self) -> Namespace:
        from ibpy.ipoib import Namespace

        return Namespace()

    def _make_workload(self, setup: Setup) -> Workload:
        if kind := {"verbs": Ud, "rc": Rc}.get(setup.cell.workload):
            return kind(setup, self._resources, self._device)
        from ibpy.bench._workloads.link import link_workload  # its imports are slow

        return link_workload(setup)(setup, self._resources, self._device, self._namespace)


def serve(coordinator: Channel, node: Node) -> None:
    try:
        while True:
            coordinator.send(node.answer(coordinator.receive(Request, timeout=None)))
    except Exception as error:
        ours = isinstance(error, ibpy.Error)
        with suppress(BenchError):
            coordinator.send_error(reason(error) if ours else f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    gil.keep_from_children()
    descriptor, *device = sys.argv[1:]
    channel = Channel(socket.socket(fileno=int(descriptor)), "the coordinator")
    serve(channel, Node(device[0] if device else None))
    os._exit(0)  # threads of a failed trial may still be in the load generator
