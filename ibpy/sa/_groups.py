"""A port's multicast memberships.

The SA keeps one membership per port and counts nothing, so one leave undoes every join. Holders
are counted here, among the clients of this process. A new SM knows no members, so they are renewed.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, TypeVar

from ibpy._errors import ClosedError, Error, InvalidArgument, Timeout
from ibpy._runtime.futures import Steps, drive_into, settle, settled
from ibpy._text import quoted
from ibpy.mad import Method
from ibpy.sa import _messages
from ibpy.sa._errors import INVALID_REQUEST, SAError
from ibpy.sa._paths import not_a_member, partition
from ibpy.sa._records import EXACTLY, MCMemberRecord
from ibpy.sa._session import Session
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import (
    FULL_MEMBER,
    GBPS_BY_CODE,
    MTU_BY_CODE,
    GidLike,
    mtu_code,
    parse_pkey,
    rate_code,
)

T = TypeVar("T")

RENEWAL_INTERVAL = 60.0
"""Seconds. The kernel's own leave of a group that we share ends our membership unseen."""
_RENEWAL_TIMEOUT = 10.0
_FIRST_MLID = 0xC000
_IPOIB_SIGNATURES = b"\x40\x1b", b"\x60\x1b"

_log = logging.getLogger("ibpy.sa")


class JoinState(IntEnum):
    """How a port belongs to a group. Only the two kinds of full member create or sustain one."""

    FULL = 1
    NON_MEMBER = 2
    SEND_ONLY = 4
    SEND_ONLY_FULL = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Group:
    """A multicast group that the port has joined, with the values that the SA gave it."""

    mgid: Gid
    mlid: int = 0
    qkey: int
    pkey: int
    mtu: int
    """In bytes."""
    rate_gbps: float | None = None
    sl: int = 0
    packet_lifetime: int = 18
    traffic_class: int = 0
    flow_label: int = 0
    hop_limit: int = 0
    state: JoinState = JoinState.FULL

    @property
    def path(self) -> Path:
        """For the address handle that sends to the group."""
        return Path(
            dgid=self.mgid, dlid=self.mlid, sl=self.sl, sl_source="sa", mtu=self.mtu,
            pkey=self.pkey, rate_gbps=self.rate_gbps, packet_lifetime=self.packet_lifetime,
            traffic_class=self.traffic_class, flow_label=self.flow_label, hop_limit=self.hop_limit,
        )  # fmt: skip


@dataclass(frozen=True, slots=True)
class Join:
    """What a caller asked for."""

    mgid: Gid
    state: JoinState
    pkey: int | None
    like: Group | None

    @classmethod
    def parse(
        cls, mgid: GidLike, state: JoinState, pkey: int | str | None, like: Group | None
    ) -> Join:
        mgid = Gid(mgid)
        if mgid[0] != 0xFF:
            raise InvalidArgument(f"{mgid} is not a multicast GID, which starts with ff")
        if state not in tuple(JoinState):
            raise InvalidArgument(f"state must be one JoinState, not {quoted(state)}")
        if pkey is None and like:
            pkey = like.pkey
        elif pkey is None and mgid[2:4] in _IPOIB_SIGNATURES:
            pkey = int.from_bytes(mgid[4:6])
        return cls(mgid, JoinState(state), None if pkey is None else parse_pkey(pkey), like)

    def components(self, port_gid: Gid, pkey: int) -> dict[str, object]:
        components: dict[str, object] = {
            "mgid": self.mgid, "port_gid": port_gid, "pkey": pkey, "join_state": self.state,
        }  # fmt: skip
        if like := self.like:
            components |= {
                "qkey": like.qkey, "sl": like.sl, "traffic_class": like.traffic_class,
                "flow_label": like.flow_label, "hop_limit": like.hop_limit,
                "mtu_selector": EXACTLY, "mtu": mtu_code(like.mtu),
            }  # fmt: skip
            if like.rate_gbps:
                components |= {"rate_selector": EXACTLY, "rate": rate_code(like.rate_gbps)}
        return components

    def decode(self, reply: bytes, _by_rmpp: bool) -> Group:
        record = _messages.one(reply, MCMemberRecord, f"the join of group {self.mgid}")
        usable = record.mtu in MTU_BY_CODE and record.pkey & ~FULL_MEMBER
        if record.mgid != self.mgid or record.mlid < _FIRST_MLID or not usable:
            raise SAError(f"the SA answered the join of group {self.mgid} with {record}")
        return Group(
            mgid=record.mgid, mlid=record.mlid, qkey=record.qkey, pkey=record.pkey,
            mtu=MTU_BY_CODE[record.mtu], rate_gbps=GBPS_BY_CODE.get(record.rate), sl=record.sl,
            packet_lifetime=record.packet_lifetime, traffic_class=record.traffic_class,
            flow_label=record.flow_label, hop_limit=record.hop_limit, state=self.state,
        )  # fmt: skip


class Holder(Protocol):
    closed: bool


@dataclass(eq=False, slots=True)
class _Membership:
    join: Join
    group: Group
    holders: set[Holder] = field(default_factory=set)


class Memberships:
    """`on_change` runs when a renewal finds that a group's values have changed."""

    def __init__(self, session: Session, on_change: Callable[[], object]) -> None:
        self._session = session
        self._on_change = on_change
        self._lock = threading.Lock()
        self._held: dict[tuple[Gid, JoinState], _Membership] = {}
        self._latest: dict[Gid, Future[None]] = {}
        self._renew_later(RENEWAL_INTERVAL, self._renew_regularly)

    def join(self, join: Join, deadline: float, holder: Holder) -> Future[Group]:
        return self._serialised(join.mgid, self._join(join, deadline, holder), deadline)

    def leave(self, group: Group, notify: bool, deadline: float, holder: Holder) -> Future[None]:
        return self._serialised(group.mgid, self._leave(group, notify, deadline, holder), deadline)

    def forget(self, holder: Holder) -> None:
        with self._lock:
            for key in list(self._held):
                self._release(key, holder)

    def renew(self) -> None:
        with self._lock:
            memberships = list(self._held.values())
        for membership in memberships:
            self._renew(membership, pause=1.0)

    def _serialised(self, mgid: Gid, steps: Steps[T], deadline: float = math.inf) -> Future[T]:
        """One group's operations run in order, or a retried leave could undo a later join."""
        finished: Future[None] = Future()
        with self._lock:
            previous, self._latest[mgid] = self._latest.get(mgid) or settled(None), finished

        def queued() -> Steps[T]:
            try:
                yield previous
                return (yield from steps)
            finally:
                with self._lock:
                    if self._latest[mgid] is finished:
                        del self._latest[mgid]
                settle(finished, None)

        def give_up() -> None:
            if not previous.done():
                why = f"an earlier request about group {mgid} is still waiting for the SA"
                settle(result, Timeout(f"time is up: {why}"))

        result: Future[T] = Future()
        drive_into(result, queued())
        if not previous.done() and deadline < math.inf:
            self._session.driver.call_at(deadline, give_up)
        return result

    def _send_join(self, join: Join, deadline: float, holder: Holder | None) -> Steps[Group]:
        status = yield from self._session.ready(
            deadline, lambda status: bool(partition(status, join.pkey))
        )
        if not (pkey := partition(status, join.pkey)):
            raise SAError(f"cannot join group {join.mgid}: {not_a_member(status, join.pkey)}")
        components = join.components(status.gid, pkey | FULL_MEMBER)
        message = _messages.request(Method.SET, MCMemberRecord, components)
        group: Group = yield self._session.submit(message, join.decode, deadline, holder)
        return group

    def _join(self, join: Join, deadline: float, holder: Holder) -> Steps[Group]:
        if time.monotonic() >= deadline:
            raise Timeout(f"time was up before group {join.mgid} could be asked for")
        group = yield from self._send_join(join, deadline, holder)
        with self._lock:
            if holder.closed:
                raise ClosedError("the SA client was closed")
            membership = self._held.setdefault((join.mgid, join.state), _Membership(join, group))
            membership.join, membership.group = join, group
            membership.holders.add(holder)
        return group

    def _leave(self, group: Group, notify: bool, deadline: float, holder: Holder) -> Steps[None]:
        with self._lock:
            was_last = self._release((group.mgid, group.state), holder)
        if was_last and notify:
            status = yield from self._session.ready(deadline)
            components = {"mgid": group.mgid, "port_gid": status.gid, "join_state": group.state}
            message = _messages.request(Method.DELETE, MCMemberRecord, components)

            def decode(reply: bytes, _by_rmpp: bool) -> None:
                # "Invalid request" is no longer being a member, as after a lost reply.
                if _messages.status_of(reply) != INVALID_REQUEST:
                    _messages.check(reply, MCMemberRecord, f"leaving group {group.mgid}")

            yield self._session.submit(message, decode, deadline, holder)

    def _release(self, key: tuple[Gid, JoinState], holder: Holder) -> bool:
        """True if this was the last holder."""
        if key in self._held:
            self._held[key].holders.discard(holder)
            if not self._held[key].holders:
                del self._held[key]
                return True
        return False

    def _renew_later(self, seconds: float, renew: Callable[[], object]) -> None:
        self._session.driver.call_at(time.monotonic() + seconds, renew)

    def _renew_regularly(self) -> None:
        if not self._session.closed:
            self.renew()
            self._renew_later(RENEWAL_INTERVAL, self._renew_regularly)

    def _renew(self, membership: _Membership, pause: float) -> None:
        self._serialised(membership.join.mgid, self._renewal(membership, pause))

    def _renewal(self, membership: _Membership, pause: float) -> Steps[None]:
        if not membership.holders:
            return
        try:
            deadline = time.monotonic() + _RENEWAL_TIMEOUT
            group = yield from self._send_join(membership.join, deadline, None)
        except ClosedError:
            return
        except Error as error:
            level = logging.INFO if pause < 4 else logging.WARNING
            _log.log(level, "group %s was not rejoined: %s", membership.join.mgid, error)
            if pause < RENEWAL_INTERVAL / 2:
                self._renew_later(pause, lambda: self._renew(membership, 2 * pause))
        else:
            before, membership.group = membership.group, group
            if group != before:
                self._on_change()
