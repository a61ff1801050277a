"""What the clients of one port share: the session, the memberships, and news of changes."""

from __future__ import annotations

import threading
from typing import Protocol

from ibpy._errors import ClosedError
from ibpy._runtime import PerProcess
from ibpy.mad import MadPort
from ibpy.mad._internal import Driver
from ibpy.sa._groups import Holder, Memberships
from ibpy.sa._session import Session


class Member(Holder, Protocol):
    _max_in_flight: int

    def invalidate(self) -> None: ...

    def _run_callbacks(self) -> None: ...


class Subnet:
    """Lives from its first member's `enter` to its last one's `exit`."""

    def __init__(self, port: MadPort) -> None:
        self.name = port.name
        self._members: list[Member] = []
        self.session = Session(MadPort(port._driver), self._port_changed)
        self.memberships = Memberships(self.session, self._notify_members)
        self.session.watcher.start()

    @classmethod
    def enter(cls, port: MadPort, member: Member) -> Subnet:
        with _lock.value:
            subnet = _subnets.value.get(port._driver) or cls(port)
            _subnets.value[port._driver] = subnet
            subnet._set_members([*subnet._members, member])
        return subnet

    def exit(self, member: Member) -> None:
        self.memberships.forget(member)
        self.session.fail_waiters(
            lambda waiter: waiter.owner is member, ClosedError("the SA client was closed")
        )
        with _lock.value:
            self._set_members([other for other in self._members if other is not member])
            if self._members:
                return
            del _subnets.value[self.session.driver]
        self.session.close()

    def _set_members(self, members: list[Member]) -> None:
        self._members = members
        self.session.scheduler.cap = min((member._max_in_flight for member in members), default=1)

    def _port_changed(self) -> None:
        if self.session.status.state == "ACTIVE":
            self.memberships.renew()
        self._notify_members()

    def _notify_members(self) -> None:
        for member in self._members:
            member.invalidate()
        for member in self._members:  # last, since a callback may ask another client
            member._run_callbacks()


_subnets = PerProcess(dict[Driver, Subnet])
_lock = PerProcess(threading.Lock)
