"""Datagram mode: UD queue pairs, with their unicast paths and multicast groups."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from ibpy._paths import resolver
from ibpy._runtime import Loop, run_blocking
from ibpy.ipoib._datapath import Datapath, Hop, NetQueue
from ibpy.ipoib._errors import Drop
from ibpy.ipoib._log import Log
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._settings import Settings
from ibpy.ipoib._transport.joins import IgmpJoins, Joins, Membership, SAJoins
from ibpy.ipoib._transport.multicast import Multicast
from ibpy.ipoib._transport.paths import PathTable
from ibpy.ipoib._transport.port import PortAttributes
from ibpy.ipoib._transport.route import Route
from ibpy.ipoib._wire.addresses import BROADCAST, LinkAddress, group_address
from ibpy.ipoib._wire.frames import HEADER_SIZE
from ibpy.verbs import Path, QPType, QueuePair
from ibpy.verbs._internal import PathRequest

RECEIVES_PER_SEND = 2

_MAX_RECEIVE = 40 + 4096  # a GRH, then the largest MTU that any sender can have
_PATH_TIMEOUT = 3.0


class DatagramMode:
    """Making one joins the broadcast group, which blocks.

    `on_failure` is called with the cause when only a new queue pair can help.
    """

    def __init__(
        self,
        port: PortAttributes,
        settings: Settings,
        datapath: Datapath,
        loop: Loop,
        pending: Pending,
        log: Log,
        *,
        on_failure: Callable[[str], None],
    ) -> None:
        self._port, self._sl, self._on_failure = port, settings.sl, on_failure
        self._datapath, self._pending = datapath, pending
        device, broadcast = datapath.pd.device, group_address(BROADCAST, port.pkey)

        with ExitStack() as stack:
            joins: Joins
            if port.infiniband:
                joins = SAJoins(device.port, port, partial(loop.call_soon, self.refresh))
            else:
                joins = IgmpJoins(device.port, port.source.gid, settings.qkey)
            stack.enter_context(closing(joins))
            self._broadcast = joins.join(broadcast.gid, send_only=False)
            self.mtu = self._broadcast.path.mtu - HEADER_SIZE
            self.qps: list[QueuePair] = []
            """One for each queue of the interface. The first is its address, and alone receives."""
            self._queue, *_ = [self._open_queue(settings, stack) for _ in range(settings.queues)]
            self.qp = self.qps[0]
            self.address = LinkAddress(self.qp.qp_num, port.source.gid)
            self.paths = stack.enter_context(
                closing(PathTable(self._find_route, loop, pending, log))
            )
            self.multicast = Multicast(
                self.qp,
                (broadcast, self._make_route(broadcast, self._broadcast.path)),
                joins,
                self._make_route,
                loop,
                pending,
                log,
                on_rejoined=self._rejoined,
            )
            stack.enter_context(closing(self.multicast))
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    async def hop(self, link: LinkAddress) -> Hop:
        """Raises `Drop`."""
        return await (self.multicast if link.is_group else self.paths).hop(link)

    def send_frame(self, frame: bytes, to: LinkAddress) -> None:
        self._pending.start(self._send_frame(frame, to), len(frame))

    def refresh(self) -> None:
        """Checks every group with the fabric again, and then every path, while traffic goes on."""
        self.multicast.rejoin()

    def status(self) -> dict[str, Any]:
        paths, groups = self.paths.status(), self.multicast.status()
        return {"qkey": self._broadcast.qkey, "paths": paths, "groups": groups}

    def _open_queue(self, settings: Settings, stack: ExitStack) -> NetQueue:
        datapath, channel = self._datapath, len(self.qps)
        qp = datapath.pd.create_qp(
            QPType.UD,
            send_cq=datapath.engine.send_cq,
            recv_cq=datapath.engine.recv_cq,
            max_send_wr=settings.queue_depth,
            max_recv_wr=1 if channel else settings.queue_depth * RECEIVES_PER_SEND,
            max_send_sge=2,  # a segment's headers, and its payload
            pkey=self._port.pkey,
            qkey=self._broadcast.qkey,
        )
        self.qps.append(stack.enter_context(qp))
        gid = self._port.source.gid
        queue = datapath.open_datagram_queue(qp, _MAX_RECEIVE, gid, channel, self._queue_failed)
        stack.callback(datapath.close_queue, queue)
        return queue

    async def _send_frame(self, frame: bytes, to: LinkAddress) -> None:
        try:
            self._datapath.send_frame(await self.hop(to), frame)
        except Drop as drop:
            self._datapath.drops[drop.reason] += 1

    def _find_route(self, link: LinkAddress, fresh: bool) -> Route:
        port = self._datapath.pd.device.port
        request = PathRequest(port, self._port.source.gid, link.gid, pkey=self._port.pkey)
        return self._make_route(
            link, run_blocking(resolver.resolve(request, _PATH_TIMEOUT, fresh=fresh))
        )

    def _make_route(self, link: LinkAddress, path: Path) -> Route:
        """On RoCE this blocks while the kernel finds the peer's MAC address."""
        path = dataclasses.replace(path, sgid=self._port.source.gid)
        if self._sl is not None:
            path = dataclasses.replace(path, sl=self._sl, sl_source="override")
        destination = self._datapath.pd.create_ah(path).to(link.qp_num, self._broadcast.qkey)
        return Route(path, Hop(self._queue, min(self.mtu, path.mtu - HEADER_SIZE), destination))

    def _rejoined(self, broadcast: Membership) -> None:
        if broadcast == self._broadcast:
            self.paths.refresh_all()
        else:
            self._on_failure("the broadcast group has changed")

    def _queue_failed(self, queue: NetQueue, cause: str) -> None:
        self._on_failure(f"the queue pair failed: {cause}")
