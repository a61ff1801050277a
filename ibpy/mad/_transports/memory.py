"""A subnet in memory, for testing agents without a device."""

from __future__ import annotations

import dataclasses
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

from ibpy._errors import InvalidArgument
from ibpy._runtime import WaitQueue, deadline_after
from ibpy._text import in_range
from ibpy.mad._driver import Driver
from ibpy.mad._port import MadPort
from ibpy.mad._transports.base import AgentFactory, Incoming, Outgoing, PortStatus, Registration
from ibpy.mad._wire import RESPONSE_METHODS, Address
from ibpy.verbs import Gid
from ibpy.verbs._internal import DEFAULT_PKEY

_FIRST_GUID = 0x0200_0000_0000_0000


class MemoryNetwork:
    """Carries MADs between the ports that are attached to it, by LID.

    `loss`, `duplication` and `reordering` are chances per packet, and may be changed at any time.
    `tap(packet, from_lid, to_lid)` sees each packet that is sent.
    """

    def __init__(
        self,
        *,
        loss: float = 0.0,
        duplication: float = 0.0,
        reordering: float = 0.0,
        seed: int = 0,
        tap: Callable[[bytes, int, int], object] | None = None,
    ) -> None:
        self.loss = loss
        self.duplication = duplication
        self.reordering = reordering
        self.tap = tap
        self._random = random.Random(seed)
        self._transports: dict[int, _MemoryTransport] = {}
        self._drivers: list[Driver] = []

    def attach(self, lid: int, *, sm_lid: int = 1) -> MadPort:
        """Adds an active port in the default partition. Its GUID ends in its LID."""
        if in_range("lid", lid, 1, 0xBFFF) in self._transports:
            raise InvalidArgument(f"LID {lid} is already attached")
        guid = _FIRST_GUID + lid
        status = PortStatus(
            name=f"memory:{lid}", node_guid=guid, gid=Gid.from_guid(guid), state="ACTIVE",
            lid=lid, lmc=0, sm_lid=sm_lid, sm_sl=0, pkeys=(DEFAULT_PKEY,),
        )  # fmt: skip
        self._transports[lid] = _MemoryTransport(self, status)
        self._drivers.append(driver := Driver(self._transports[lid]))
        return MadPort(driver)

    def configure(self, lid: int, /, **changes: Any) -> None:
        """Changes fields of a port's `PortStatus`, as a subnet manager would."""
        transport = self._transports[lid]
        transport.current = dataclasses.replace(transport.current, **changes)

    def inject(self, packet: bytes, *, from_lid: int, to_lid: int) -> None:
        """Delivers any bytes at all, as they are."""
        if transport := self._transports.get(to_lid):
            transport.deliver((packet, Address(from_lid), False), overtake=0)

    def close(self) -> None:
        for driver in self._drivers:
            driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _carry(self, packet: bytes, from_lid: int, to: Address) -> None:
        if self.tap:
            self.tap(packet, from_lid, to.lid)
        chance = self._random.random
        transport = self._transports.get(to.lid)
        if transport and chance() >= self.loss:
            for _ in range(2 if chance() < self.duplication else 1):
                overtake = self._random.randint(1, 8) if chance() < self.reordering else 0
                transport.deliver((packet, Address(from_lid, sl=to.sl), False), overtake)


class _MemoryTransport:
    has_rmpp = False

    def __init__(self, network: MemoryNetwork, status: PortStatus) -> None:
        self.name = status.name
        self.current = status
        self._lid = status.lid
        self._network = network
        self._queue: list[Incoming] = []
        self._lock = threading.Lock()
        self._receiver = WaitQueue()

    def deliver(self, packet: Incoming, overtake: int) -> None:
        with self._lock:
            self._queue.insert(max(len(self._queue) - overtake, 0), packet)
        self._receiver.wake_all()

    def status(self, open_agent: AgentFactory) -> PortStatus:
        return self.current

    def register(self, registration: Registration) -> int:
        return registration.mgmt_class

    def unregister(self, handle: int) -> None:
        """The router alone decides who gets what, so there is nothing to undo."""

    def send(self, packets: Sequence[Outgoing]) -> list[tuple[bytes, OSError]]:
        for handle, message, to, _ in packets:
            if message[3] not in RESPONSE_METHODS:  # as the kernel does
                message = message[:8] + handle.to_bytes(4) + message[12:]
            self._network._carry(message, self._lid, to)
        return []

    def receive(self, timeout: float) -> list[Incoming]:
        self._receiver.wait(lambda: self._queue or None, deadline_after(timeout))
        with self._lock:
            packets, self._queue = self._queue, []
        return packets

    def close(self) -> None:
        del self._network._transports[self._lid]
