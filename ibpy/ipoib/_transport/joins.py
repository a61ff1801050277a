"""Joining and leaving multicast groups, on InfiniBand and on RoCE. Every call here may block."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Network
from typing import TYPE_CHECKING, Protocol

from ibpy._paths import resolver
from ibpy._rdmacm import Groups, Unavailable
from ibpy._runtime import run_blocking
from ibpy.ipoib._transport.port import PortAttributes
from ibpy.ipoib._transport.sharing import SharedMemberships
from ibpy.ipoib._wire.addresses import ALL_NODES
from ibpy.verbs import Gid, Path, Port
from ibpy.verbs._internal import PathRequest

if TYPE_CHECKING:
    from ibpy.sa import Group

SA_TIMEOUT = 3.0
LEAVE_TIMEOUT = 1.0

_ETHERNET_QKEY = 0x0B1B  # as OpenSM gives its broadcast groups
_ETHERNET_GROUPS = IPv4Network("239.192.0.0/14")  # for use within an organisation: RFC 2365


@dataclass(frozen=True, slots=True)
class Membership:
    path: Path
    qkey: int


class Joins(Protocol):
    def join(self, mgid: Gid, *, send_only: bool) -> Membership:
        """The first group joined must be the broadcast group. Joining again is harmless."""

    def leave(self, mgid: Gid) -> None: ...

    def leave_all(self) -> None:
        """Leaves the groups that would outlast `close`."""

    def are_intact(self) -> bool:
        """Whether the memberships, or a sample of them, are still as they were made."""

    def close(self) -> None: ...


class SAJoins:
    """InfiniBand, where the subnet administrator has the groups.

    `on_change` is called, on any thread, when earlier answers may have become wrong.
    """

    def __init__(self, port: Port, state: PortAttributes, on_change: Callable[[], None]) -> None:
        from ibpy.sa import SAClient

        self._port_gid = state.source.gid
        with ExitStack() as stack:
            shared = SharedMemberships(self._port_gid, state.pkey)
            self._shared = stack.enter_context(closing(shared))
            self._sa = stack.enter_context(SAClient(port, timeout=SA_TIMEOUT))
            self._resources = stack.pop_all()
        self._sa.on_change(on_change)
        self._checks = 0
        self._groups: dict[Gid, Group] = {}
        self._broadcast: Group | None = None

    def join(self, mgid: Gid, *, send_only: bool) -> Membership:
        from ibpy.sa import JoinState, SAError

        like = None if not self._broadcast or self._broadcast.mgid == mgid else self._broadcast
        group = None
        if send_only:
            with suppress(SAError):  # an older SM does not know this kind of member
                group = self._sa.join(mgid, state=JoinState.SEND_ONLY_FULL, like=like)
        self._groups[mgid] = group = group or self._sa.join(mgid, like=like)
        self._shared.hold(mgid, send_only=_is_send_only(group))
        self._broadcast = self._broadcast or group
        return Membership(group.path, group.qkey)

    def leave(self, mgid: Gid) -> None:
        if mgid in self._groups:
            self._start_leave(mgid).result()

    def leave_all(self) -> None:
        wait([self._start_leave(mgid) for mgid in list(self._groups)], LEAVE_TIMEOUT)

    def are_intact(self) -> bool:
        """Asks about the broadcast group, and about each of the others in turn."""
        from ibpy.sa import MCMemberRecord, SAError

        broadcast, *others = self._groups.values()
        self._checks += 1
        try:
            return all(
                self._sa.get(MCMemberRecord, mgid=g.mgid, port_gid=self._port_gid).mlid == g.mlid
                for g in [broadcast, *others[self._checks % max(len(others), 1) :][:1]]
            )
        except SAError:
            return False

    def close(self) -> None:
        self._resources.close()

    def _start_leave(self, mgid: Gid) -> Future[None]:
        group = self._groups.pop(mgid)
        was_last = self._shared.release(mgid, send_only=_is_send_only(group))
        return self._sa.submit_leave(group, notify=was_last)


def _is_send_only(group: Group) -> bool:
    from ibpy.sa import JoinState

    return group.state is JoinState.SEND_ONLY_FULL


class IgmpJoins:
    """RoCE has no SA, and its switches know only IP groups.

    So each IPoIB group is hashed to one of those. A clash costs only some unwanted packets, which
    the host discards. rdma_cm makes the IGMP join; a device that it does not know needs none.
    """

    def __init__(self, port: Port, source: Gid, qkey: int | None) -> None:
        self._port, self._source = port, source
        self._qkey = _ETHERNET_QKEY if qkey is None else qkey
        self._users: defaultdict[Gid, set[Gid]] = defaultdict(set)
        self._igmp: Groups | None = None
        if source.ip.version == 4:
            with suppress(Unavailable):
                self._igmp = Groups(port, source=source)

    def join(self, mgid: Gid, *, send_only: bool) -> Membership:
        group = self._ip_group(mgid)
        if self._igmp:
            path = self._igmp.join(group, send_only=send_only)
        else:
            path = PathRequest(self._port, self._source, group).default_path()
        # A join knows nothing of the site's class and SL, which the route to this host has.
        own = run_blocking(resolver.resolve(PathRequest(self._port, self._source, self._source)))
        path = replace(path, traffic_class=own.traffic_class, sl=own.sl, sl_source=own.sl_source)
        self._users[group].add(mgid)
        return Membership(path, self._qkey)

    def leave(self, mgid: Gid) -> None:
        group = self._ip_group(mgid)
        self._users[group].discard(mgid)
        if not self._users[group]:
            del self._users[group]
            if self._igmp:
                self._igmp.leave(group)

    def leave_all(self) -> None:
        """The kernel counts these joins, and ends them on `close`."""

    def are_intact(self) -> bool:
        return True

    def close(self) -> None:
        if self._igmp:
            self._igmp.close()

    def _ip_group(self, mgid: Gid) -> Gid:
        if self._source.ip.version == 6:  # rdma_cm cannot join these, but every host is in this one
            return Gid(ALL_NODES)
        digest = zlib.crc32(mgid + self._qkey.to_bytes(4))
        return Gid(_ETHERNET_GROUPS[digest % _ETHERNET_GROUPS.num_addresses])
