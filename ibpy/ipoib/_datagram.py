"""Datagram mode: one UD queue pair, the groups it is in, and a hop to each link address in use."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from ibpy.ipoib._addresses import BROADCAST, LinkAddress, group_address
from ibpy.ipoib._context import FAILURES, Context, Listener
from ibpy.ipoib._datapath import MOST_INLINE, Hop, NetQueue
from ibpy.ipoib._fabric import Ethernet, Fabric, InfiniBand, Membership, is_roce
from ibpy.ipoib._frames import HEADER_SIZE
from ibpy.ipoib._groups import Action, GroupTable, Join
from ibpy.ipoib._neighbours import MOST_NEIGHBOURS
from ibpy.verbs import Destination, Gid, GidEntry, Path, QPType

MOST_LOOKUPS = 1024
RECEIVES_PER_SEND = 2

_LONGEST_RECEIVE = 40 + 4096  # a GRH, then the largest MTU that any sender can have


@dataclass(slots=True)
class Route:
    path: Path
    hop: Hop


class Datagram:
    """Making one joins the broadcast group, which blocks. The rest runs on the loop."""

    def __init__(self, context: Context, source: GidEntry, pkey: int, listener: Listener) -> None:
        self._context, self._listener, self._source = context, listener, source.gid
        self.routes: dict[LinkAddress, Route] = {}
        self.groups = GroupTable()
        self._lookups: set[LinkAddress] = set()
        self._suspects: dict[Gid, None] = {}
        self._attached: set[tuple[Gid, int]] = set()
        self._closed = self._outdated = self._checking = False
        self._broadcast = group_address(BROADCAST, pkey)

        with ExitStack() as stack:
            self._fabric = stack.enter_context(closing(self._open_fabric(pkey)))
            self._link = self._fabric.join(self._broadcast.gid, send_only=False)
            self.mtu = self._link.path.mtu - HEADER_SIZE
            self.qp = context.datapath.pd.create_qp(
                QPType.UD,
                send_cq=context.datapath.engine.send_cq,
                recv_cq=context.datapath.engine.recv_cq,
                max_send_wr=context.settings.queue_depth,
                max_recv_wr=context.settings.queue_depth * RECEIVES_PER_SEND,
                max_inline_data=MOST_INLINE,
                pkey=pkey,
                qkey=self._link.qkey,
            )
            stack.enter_context(self.qp)
            self._queue = context.datapath.open_queue(
                self.qp, _LONGEST_RECEIVE, self, gid=source.gid
            )
            stack.callback(context.datapath.close_queue, self._queue)
            self.address = LinkAddress(self.qp.qp_num, source.gid)
            self._install(self._broadcast, *self._aim(self._broadcast, self._link.path))
            self._attach()
            self._resources = stack.pop_all()

    @property
    def qkey(self) -> int:
        return self._link.qkey

    def close(self) -> None:
        self._closed = True
        self.routes.clear()
        self._resources.close()

    def hop(self, link: LinkAddress) -> Hop | None:
        """None means that the listener will hear of it later."""
        if route := self.routes.get(link):
            return route.hop
        if link.is_group:
            self._perform(self.groups.want(link))
            group = self.groups.entries.get(link)
            if not (group and group.joining):
                self._context.loop.post(self._listener.hop_failed, link, "no_group")
        elif link not in self._lookups and not self._look_up(link):
            self._context.loop.post(self._listener.hop_failed, link, "too_many_lookups")
        return None

    def traffic(self, link: LinkAddress) -> int:
        return route.hop.packets if (route := self.routes.get(link)) else 0

    def renew(self, link: LinkAddress) -> None:
        """Makes the next packet for `link` come to Python again."""
        if route := self.routes.get(link):
            self._install(link, route.path, route.hop.destination)

    def forget(self, link: LinkAddress) -> None:
        self._lookups.discard(link)
        self._close_hop(link)

    def _close_hop(self, link: LinkAddress) -> None:
        if route := self.routes.pop(link, None):
            route.hop.closed = True

    def suspect(self, link: LinkAddress) -> None:
        """The path to this port may have changed. The old one serves until the new is known."""
        self._suspects[link.gid] = None
        if len(self._suspects) > MOST_NEIGHBOURS:
            del self._suspects[next(iter(self._suspects))]
        if link in self.routes and link not in self._lookups:
            self._look_up(link)

    def refresh(self) -> None:
        """Checks every group and path with the fabric again, while traffic goes on."""
        self._outdated = True
        self._check_groups()

    def set_memberships(self, groups: Iterable[LinkAddress]) -> None:
        self._perform(self.groups.set_memberships(g for g in groups if g != self._broadcast))

    def tick(self, now: float) -> None:
        self._perform(self.groups.expire(self.traffic, now=now))
        self._check_groups()

    def greeted(self, queue: NetQueue) -> None:
        """Only a connected queue is greeted."""

    def failed(self, queue: NetQueue, cause: str) -> None:
        self._context.loop.post(self._restart, f"the queue pair failed: {cause}")

    def _open_fabric(self, pkey: int) -> Fabric:
        context, port = self._context, self._context.device.port
        if is_roce(context.device):
            return Ethernet(port, self._source, context.settings.qkey)
        return InfiniBand(port, self._source, pkey, partial(context.loop.post, self.refresh))

    def _restart(self, cause: str) -> None:
        if not self._closed:
            self._listener.restart(cause)

    # Paths

    def _aim(self, link: LinkAddress, path: Path) -> tuple[Path, Destination]:
        """Makes the address handle, which on RoCE blocks while the kernel finds the peer."""
        path = dataclasses.replace(path, sgid=self._source)
        if (sl := self._context.settings.sl) is not None:
            path = dataclasses.replace(path, sl=sl, sl_source="override")
        return path, self._context.datapath.pd.create_ah(path).to(link.qp_num, self.qkey)

    def _install(self, link: LinkAddress, path: Path, destination: Destination | None) -> None:
        self._close_hop(link)
        if len(self.routes) >= 2 * MOST_NEIGHBOURS:
            self.forget(next(old for old in self.routes if not old.is_group))
        mtu = min(self.mtu, path.mtu - HEADER_SIZE)
        self.routes[link] = Route(path, Hop(self._queue, mtu, destination))

    def _look_up(self, link: LinkAddress) -> bool:
        if len(self._lookups) >= MOST_LOOKUPS and link not in self.routes:
            return False
        fresh = link.gid in self._suspects
        self._suspects.pop(link.gid, None)
        self._lookups.add(link)
        self._context.loop.delegate(
            self._context.lookups,
            lambda: self._aim(link, self._fabric.path(link.gid, fresh=fresh)),
            partial(self._looked_up, link),
        )
        return True

    def _looked_up(self, link: LinkAddress, outcome: Future[tuple[Path, Destination]]) -> None:
        if self._closed:
            return
        if link not in self._lookups:  # it was forgotten meanwhile, so whoever waits asks anew
            self._listener.hop_ready(link)
            return
        self._lookups.remove(link)
        try:
            path, destination = outcome.result()
        except FAILURES as error:
            self._context.log.info("no path to %s: %s", link, error)
            self._listener.hop_failed(link, "no_path")
            return
        if link not in self.routes or self.routes[link].path != path:
            self._context.log.debug("path to %s: SL %d (%s)", link, path.sl, path.sl_source)
            self._install(link, path, destination)
        self._listener.hop_ready(link)

    # Groups

    def _perform(self, actions: list[Action]) -> None:
        context = self._context
        for action in actions:
            if isinstance(action, Join):
                work, then = partial(self._join, action), partial(self._joined, action)
                context.loop.delegate(context.joins, work, then)
            else:
                self.forget(action.group)
                self._attach()
                context.joins.submit(partial(self._fabric.leave, action.group.gid))
                context.loop.post(self._listener.hop_ready, action.group)  # waiters ask anew

    def _join(self, join: Join) -> tuple[Path, Destination]:
        membership = self._fabric.join(join.group.gid, send_only=join.send_only)
        return self._aim(join.group, membership.path)

    def _joined(self, join: Join, outcome: Future[tuple[Path, Destination]]) -> None:
        if self._closed or not self.groups.awaits(join):
            return
        try:
            self._install(join.group, *outcome.result())
            self._attach()
        except FAILURES as error:
            self.forget(join.group)
            self.groups.refused(join.group, now=time.monotonic())
            first = self.groups.entries[join.group].failures == 1 and not join.send_only
            log = self._context.log.warning if first else self._context.log.debug
            log("cannot join group %s, and will keep trying: %s", join.group, error)
            self._listener.hop_failed(join.group, "no_group")
        else:
            self.groups.joined(join.group, now=time.monotonic())
            self._listener.hop_ready(join.group)

    def is_member(self, group: LinkAddress) -> bool:
        entry = self.groups.entries.get(group)
        return not entry.send_only if entry else group == self._broadcast

    def _attach(self) -> None:
        """Attaches the queue pair to just the groups we receive. Some may share one on the wire."""
        members = filter(self.is_member, [self._broadcast, *self.groups.entries])
        paths = (self.routes[group].path for group in members if group in self.routes)
        wanted = {(path.dgid, path.dlid) for path in paths}
        for group in self._attached - wanted:
            self._attached.remove(group)
            self.qp.detach(*group)
        for group in wanted - self._attached:
            self.qp.attach(*group)
            self._attached.add(group)

    def _check_groups(self) -> None:
        if self._closed or self._checking or not self._outdated:
            return
        self._checking, self._outdated = True, False
        groups = {link: not self.is_member(link) for link in self.routes if link.is_group}

        def rejoin() -> dict[LinkAddress, Membership]:
            return {link: self._fabric.join(link.gid, send_only=x) for link, x in groups.items()}

        self._context.loop.delegate(self._context.joins, rejoin, self._groups_checked)

    def _groups_checked(self, outcome: Future[dict[LinkAddress, Membership]]) -> None:
        self._checking = False
        if self._closed:
            return
        try:
            memberships = outcome.result()
            if memberships.pop(self._broadcast) != self._link:
                self._listener.restart("the broadcast group has changed")
                return
            for link, membership in memberships.items():
                if link in self.routes and self.routes[link].path.dlid != membership.path.dlid:
                    self._install(link, *self._aim(link, membership.path))
            self._attach()
        except FAILURES as error:
            self._context.log.debug("cannot check the groups yet: %s", error)
            self._outdated = True
            return
        for link in [link for link in self.routes if not link.is_group]:
            self.suspect(link)
