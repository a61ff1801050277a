"""What the clients of one port share: the session, the memberships, and news of changes."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Protocol

from ibpy._errors import ClosedError
from ibpy.mad import MadPort
from ibpy.mad._internal import Driver
from ibpy.sa._groups import Holder, Memberships
from ibpy.sa._session import Session


class Member(Holder, Protocol):
    _max_in_flight: int

    def _subnet_changed(self) -> None: ...

    def _forked(self) -> None: ...


class Subnet:
    """Lives from its first member's `enter` to its last one's `exit`."""

    def __init__(self, port: MadPort) -> None:
        self.name = port.name
        self._members: list[Member] = []
        self.session = Session(MadPort(port._driver), self._port_changed)
        self.memberships = Memberships(self.session, self._tell_members)
        self.session.watcher.thread.start()

    @classmethod
    def enter(cls, port: MadPort, member: Member) -> Subnet:
        with _lock:
            subnet = _subnets.get(port._driver) or cls(port)
            _subnets[port._driver] = subnet
            subnet._set_members([*subnet._members, member])
        return subnet

    def exit(self, member: Member) -> None:
        self.memberships.forget(member)
        self.session.fail_waiters(
            lambda waiter: waiter.owner is member, ClosedError("the SA client was closed")
        )
        with _lock:
            self._set_members([other for other in self._members if other is not member])
            if self._members:
                return
            del _subnets[self.session.driver]
        self.session.close()

    def _set_members(self, members: list[Member]) -> None:
        self._members = members
        self.session.scheduler.cap = min((member._max_in_flight for member in members), default=1)

    def _port_changed(self) -> None:
        if self.session.status.state == "ACTIVE":
            self.memberships.renew()
        self._tell_members()

    def _tell_members(self) -> None:
        for member in self._members:
            member._subnet_changed()


_subnets: dict[Driver, Subnet] = {}
_lock = threading.Lock()


@atexit.register
def _stop_watchers() -> None:
    for subnet in list(_subnets.values()):
        if not subnet.session.driver.inherited:
            subnet.session.watcher.close()
            subnet.session.watcher.thread.join()


def _after_fork_in_child() -> None:
    _lock.release()
    for subnet in _subnets.values():
        for member in subnet._members:
            member._forked()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child
)
