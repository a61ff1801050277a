"""The route to each node that datagrams go to, looked up when the first packet needs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ibpy._runtime import Loop, Workers
from ibpy.ipoib._datapath import Hop
from ibpy.ipoib._errors import SYSTEM_ERRORS, Drop
from ibpy.ipoib._log import Log
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._transport.route import Route, describe_path, replace_hop
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.verbs import Gid

MAX_LOOKUPS = 1024
MAX_PATHS = 16384  # twice the neighbours: not all whom we answer are in that table

_LOOKUPS_AT_ONCE = 8  # each takes a thread, and on RoCE a descriptor


class PathTable:
    """`find_route(link, fresh)` asks the fabric, and blocks. `fresh` bypasses any cache."""

    def __init__(
        self,
        find_route: Callable[[LinkAddress, bool], Route],
        loop: Loop,
        pending: Pending,
        log: Log,
    ) -> None:
        self._find_route, self._loop = find_route, loop
        self._pending, self._log = pending, log
        self._workers = Workers("path", _LOOKUPS_AT_ONCE)
        self.routes: dict[LinkAddress, Route] = {}
        self._lookups: dict[LinkAddress, object] = {}  # each under way has a token
        self._stale: dict[Gid, None] = {}  # an ordered set

    def close(self) -> None:
        self._lookups.clear()
        self.routes.clear()

    async def hop(self, link: LinkAddress) -> Hop:
        """Raises `Drop`."""
        while link not in self.routes:
            if link not in self._lookups and len(self._lookups) >= MAX_LOOKUPS:
                raise Drop("too_many_lookups", unreachable=True)
            self._start_lookup(link)
            await self._pending.wait(link)
        return self.routes[link].hop

    def packets_to(self, link: LinkAddress) -> int:
        return route.hop.packets if (route := self.routes.get(link)) else 0

    def flush_flows(self, link: LinkAddress) -> None:
        if route := self.routes.get(link):
            route.hop = replace_hop(route.hop)

    def remove(self, link: LinkAddress) -> None:
        self._lookups.pop(link, None)
        if route := self.routes.pop(link, None):
            route.hop.closed = True

    def refresh(self, link: LinkAddress) -> None:
        """The path to this port may have changed. The old one serves until the new is known."""
        self._stale[link.gid] = None
        if len(self._stale) > MAX_PATHS:
            del self._stale[next(iter(self._stale))]
        if link in self.routes:
            self._start_lookup(link)

    def refresh_all(self) -> None:
        for link in self.routes:
            self.refresh(link)

    def status(self) -> list[dict[str, Any]]:
        return [
            {"link_address": str(link), **describe_path(route.path)}
            for link, route in self.routes.items()
        ]

    def _start_lookup(self, link: LinkAddress) -> None:
        if link not in self._lookups:
            self._lookups[link] = lookup = object()
            self._loop.start(self._look_up(link, lookup))

    async def _look_up(self, link: LinkAddress, lookup: object) -> None:
        fresh = link.gid in self._stale
        self._stale.pop(link.gid, None)
        try:
            route = await self._workers.call(self._find_route, link, fresh)
        except SYSTEM_ERRORS as error:
            if self._finish(link, lookup):
                self._log.info("no path to %s: %s", link, error)
                self._pending.drop(link, "no_path")
        else:
            if self._finish(link, lookup):
                self._install(link, route)
        self._pending.wake(link)

    def _finish(self, link: LinkAddress, lookup: object) -> bool:
        """False if the path was removed meanwhile. Whoever waits for it then asks again."""
        current = self._lookups.get(link) is lookup
        if current:
            del self._lookups[link]
        return current

    def _install(self, link: LinkAddress, route: Route) -> None:
        if link in self.routes and self.routes[link].path == route.path:
            return
        self._log.debug("path to %s: SL %d (%s)", link, route.path.sl, route.path.sl_source)
        self.remove(link)
        if len(self.routes) >= MAX_PATHS:
            self.remove(next(iter(self.routes)))
        self.routes[link] = route
