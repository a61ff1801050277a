"""Carries out the joins and leaves that `GroupTable` asks for, and has a route to each group."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ibpy._runtime import Loop, Workers
from ibpy.ipoib._datapath import Hop
from ibpy.ipoib._errors import SYSTEM_ERRORS, Drop
from ibpy.ipoib._log import Log
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._transport.groups import Action, GroupTable, Join
from ibpy.ipoib._transport.joins import LEAVE_TIMEOUT, Joins, Membership
from ibpy.ipoib._transport.route import Route
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.verbs import Gid, Path, QueuePair

CHECK_SECONDS = 2.0
"""When the kernel's interface leaves a group it takes the whole port out, and nothing tells us."""


class Multicast:
    """`broadcast` has been joined already. `make_route` may block.

    After a `rejoin`, `on_rejoined` is given the membership of the broadcast group.
    """

    def __init__(
        self,
        qp: QueuePair,
        broadcast: tuple[LinkAddress, Route],
        joins: Joins,
        make_route: Callable[[LinkAddress, Path], Route],
        loop: Loop,
        pending: Pending,
        log: Log,
        *,
        on_rejoined: Callable[[Membership], None],
    ) -> None:
        self._qp, self._joins, self._make_route, self._loop = qp, joins, make_route, loop
        self._pending, self._log, self._on_rejoined = pending, log, on_rejoined
        self._broadcast = broadcast[0]
        self.routes = dict([broadcast])
        self._table = GroupTable()
        self._attached: set[tuple[Gid, int]] = set()
        self._worker = Workers("join", 1)  # joins and leaves must keep their order
        self._rejoin_due = self._rejoining = self._closed = False
        self._check_at = time.monotonic() + CHECK_SECONDS
        self._was_intact = True
        self._attach()

    def close(self) -> None:
        self._closed = True
        self.routes.clear()

    def leave_all(self) -> None:
        """Blocks, but not for long."""
        done = threading.Event()

        def leave() -> None:
            with suppress(*SYSTEM_ERRORS):
                self._joins.leave_all()
            done.set()

        self._worker.submit(leave)
        done.wait(LEAVE_TIMEOUT)

    async def hop(self, group: LinkAddress) -> Hop:
        """Raises `Drop`."""
        while group not in self.routes:
            self._perform(self._table.want(group))
            if not self._is_joining(group):
                raise Drop("no_group", unreachable=True)
            await self._pending.wait(group)
        return self.routes[group].hop

    def set_memberships(self, groups: Iterable[LinkAddress]) -> None:
        self._perform(self._table.set_memberships(g for g in groups if g != self._broadcast))

    def rejoin(self) -> None:
        """Joins every group again, as a new SM needs, while traffic goes on."""
        self._rejoin_due = True
        self._start_rejoin()

    def tick(self, now: float) -> None:
        self._perform(self._table.expire(self._packets_to, now=now))
        self._start_rejoin()
        if now >= self._check_at:
            self._check_at = math.inf
            self._loop.start(self._check())

    def status(self) -> list[dict[str, Any]]:
        return [self._describe(group) for group in {**self.routes, **self._table.entries}]

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Join):
                self._loop.start(self._join(action))
            else:
                self._remove(action.group)
                self._attach()
                self._loop.start(self._leave(action.group))

    async def _join(self, join: Join) -> None:
        group = join.group
        try:
            route = await self._worker.call(self._join_blocking, join)
            if not self._is_current(join):
                return
            self._install(group, route)
            self._attach()
        except SYSTEM_ERRORS as error:
            if self._is_current(join):
                self._refused(join, error)
        else:
            self._table.joined(group, now=time.monotonic())
            self._pending.wake(group)

    def _join_blocking(self, join: Join) -> Route:
        membership = self._joins.join(join.group.gid, send_only=join.send_only)
        return self._make_route(join.group, membership.path)

    def _is_current(self, join: Join) -> bool:
        return not self._closed and self._table.awaits(join)

    def _refused(self, join: Join, error: Exception) -> None:
        self._remove(join.group)
        self._table.refused(join.group, now=time.monotonic())
        first = self._table.entries[join.group].failures == 1 and not join.send_only
        log = self._log.warning if first else self._log.debug
        log("cannot join group %s, and will keep trying: %s", join.group, error)
        self._pending.drop(join.group, "no_group")

    async def _leave(self, group: LinkAddress) -> None:
        self._pending.wake(group)  # packets that waited for the old join ask again
        with suppress(*SYSTEM_ERRORS):
            await self._worker.call(self._joins.leave, group.gid)

    async def _check(self) -> None:
        with suppress(*SYSTEM_ERRORS):  # a silent SA tells us nothing
            intact = await self._worker.call(self._joins.are_intact)
            if not (intact and self._was_intact):  # twice, as the kernel may not have finished
                self.rejoin()
            self._was_intact = intact
        self._check_at = time.monotonic() + CHECK_SECONDS

    def _start_rejoin(self) -> None:
        if self._rejoin_due and not (self._rejoining or self._closed):
            self._rejoining, self._rejoin_due = True, False
            self._loop.start(self._rejoin())

    async def _rejoin(self) -> None:
        joins = [Join(group, not self._is_member(group)) for group in self.routes]
        try:
            memberships = await self._worker.call(self._rejoin_blocking, joins)
            if self._closed:
                return
            broadcast = memberships.pop(self._broadcast)
            for group, membership in memberships.items():
                if group in self.routes and self.routes[group].path.dlid != membership.path.dlid:
                    self._install(group, self._make_route(group, membership.path))
            self._attach()
        except SYSTEM_ERRORS as error:
            self._log.debug("cannot check the groups yet: %s", error)
            self._rejoin_due = True
        else:
            self._on_rejoined(broadcast)
        finally:
            self._rejoining = False

    def _rejoin_blocking(self, joins: list[Join]) -> dict[LinkAddress, Membership]:
        return {j.group: self._joins.join(j.group.gid, send_only=j.send_only) for j in joins}

    def _install(self, group: LinkAddress, route: Route) -> None:
        self._remove(group)
        self.routes[group] = route

    def _remove(self, group: LinkAddress) -> None:
        if route := self.routes.pop(group, None):
            route.hop.closed = True

    def _attach(self) -> None:
        """Attaches the queue pair to just the groups we receive. Some may share one on the wire."""
        paths = (route.path for group, route in self.routes.items() if self._is_member(group))
        wanted = {(path.dgid, path.dlid) for path in paths}
        for group in self._attached - wanted:
            self._attached.remove(group)
            self._qp.detach(*group)
        for group in wanted - self._attached:
            self._qp.attach(*group)
            self._attached.add(group)

    def _packets_to(self, group: LinkAddress) -> int:
        return route.hop.packets if (route := self.routes.get(group)) else 0

    def _is_member(self, group: LinkAddress) -> bool:
        entry = self._table.entries.get(group)
        return not entry.send_only if entry else group == self._broadcast

    def _is_joining(self, group: LinkAddress) -> bool:
        entry = self._table.entries.get(group)
        return bool(entry and entry.joining)

    def _describe(self, group: LinkAddress) -> dict[str, Any]:
        route = self.routes.get(group)
        return {
            "mgid": str(group.gid),
            "membership": "full" if self._is_member(group) else "send-only",
            "state": "joined" if route else "joining" if self._is_joining(group) else "refused",
            "sent_to": str(route.path.dgid) if route else None,
            "mlid": route.path.dlid if route else None,
            "sl": route.path.sl if route else None,
        }
