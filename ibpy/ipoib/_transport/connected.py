"""Connected mode: listens, connects, and keeps at most one connection to each link address."""

from __future__ import annotations

import errno
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import Any

from ibpy import cm
from ibpy._errors import ClosedError
from ibpy._runtime import Loop, Workers, workers
from ibpy.ipoib._datapath import Datapath, Hop, NetQueue
from ibpy.ipoib._errors import SYSTEM_ERRORS
from ibpy.ipoib._log import Log
from ibpy.ipoib._pending import Pending
from ibpy.ipoib._settings import CONNECTED_MTU, DEFAULT_PORT, MAX_CONNECTIONS, HostPort, Settings
from ibpy.ipoib._transport.connection import (
    MAX_QUEUES,
    RECEIVE_DEPTH,
    SEND_DEPTH,
    SRQ_DEPTH,
    Connection,
    Hello,
    supersedes,
)
from ibpy.ipoib._transport.datagram import DatagramMode
from ibpy.ipoib._transport.negotiation import (
    CONNECT_SECONDS,
    Action,
    Changed,
    Connect,
    Negotiator,
    SendOffer,
)
from ibpy.ipoib._transport.route import describe_path, replace_hop
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.ipoib._wire.frames import HEADER_SIZE, Offer
from ibpy.verbs import Feature, QPState, SharedReceiveQueue, Transport
from ibpy.verbs._internal import same_partition

_CONNECTS_AT_ONCE = 16
_MAX_FRAME = HEADER_SIZE + CONNECTED_MTU
_OURSELVES = "that is this very interface"


class ConnectedMode:
    """Runs on the loop, except for `_admit`, `_set_up` and `_cm_connect`.

    `host` is our IP address. Offers go by `datagram`; without it only named peers are reached.
    `on_connected` is called whenever a connection has come up, and `on_failure` with the cause when
    only a new link can help.
    """

    def __init__(
        self,
        hello: Hello,
        host: str,
        settings: Settings,
        datagram: DatagramMode | None,
        datapath: Datapath,
        loop: Loop,
        pending: Pending,
        log: Log,
        *,
        on_connected: Callable[[], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._hello, self._settings, self._datagram = hello, settings, datagram
        self._datapath, self._loop, self._pending, self._log = datapath, loop, pending, log
        self._on_connected = on_connected
        self.connections: dict[LinkAddress, Connection] = {}
        """Those that are up."""
        self._by_queue: dict[NetQueue, Connection] = {}
        """All, from `_set_up` on."""
        self._set_up_lock = threading.Lock()
        self._closed = False
        self._negotiator = Negotiator(hello.sender, settings.peers)
        self._connectors = Workers("connect", _CONNECTS_AT_ONCE)
        with ExitStack() as stack:
            self._srq = self._open_srq(stack, on_failure)
            self._listener = self._listen(host)
            self._resources = stack.pop_all()
        self._listening_on = HostPort(*self._listener.address[:2])
        # A peer cannot connect to "any address", so an offer names the port's own.
        bound = ip_address(self._listening_on.host)
        offered = ip_address(host) if bound.is_unspecified else bound
        self._offer = Offer(hello.sender, offered, self._listening_on.port)
        loop.start(self._accept())
        self.tick(time.monotonic())

    def close(self) -> None:
        with self._set_up_lock:
            self._closed = True
        self._listener.close()
        for connection in list(self._by_queue.values()):
            self._destroy(connection)
        self._resources.close()

    def hop(self, link: LinkAddress) -> Hop | None:
        connection = self.connections.get(link)
        return connection.hop if connection else None

    def request(self, link: LinkAddress) -> None:
        """Asks a neighbour for a connection, unless it was asked lately."""
        if len(self.connections) < MAX_CONNECTIONS:
            self._perform(self._negotiator.want(link, now=time.monotonic()))

    async def wait_for(self, link: LinkAddress) -> None:
        """Returns once a connection that was requested is up, or will not come. Raises `Drop`."""
        while link not in self.connections and self._negotiator.is_connecting(link):
            await self._pending.wait((Connection, link))

    def receive(self, offer: Offer) -> None:
        if offer.sender in self.connections or offer.sender == self._hello.sender:
            return
        if offer.asking and len(self.connections) >= MAX_CONNECTIONS:
            self._send_offer(Offer.declining(self._hello.sender), offer.sender)
        else:
            self._perform(self._negotiator.receive(offer, now=time.monotonic()))

    def flush_flows(self, link: LinkAddress) -> None:
        if (connection := self.connections.get(link)) and connection.hop:
            connection.hop = replace_hop(connection.hop)

    def disconnect(self, link: LinkAddress) -> None:
        if connection := self.connections.get(link):
            self._destroy(connection, "the neighbour has gone")

    def tick(self, now: float) -> None:
        self._destroy_stuck(now)
        reached = {each.peer for each in list(self._by_queue.values()) if each.peer}
        self._perform(self._negotiator.expire(reached, now=now))

    def status(self) -> dict[str, Any]:
        connections = [
            {"link_address": str(link), "provider": each.cm.provider, **describe_path(each.cm.path)}
            for link, each in self.connections.items()
        ]
        return {"listening_on": str(self._listening_on), "connections": connections}

    # Negotiating

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case SendOffer(to, asking):
                    self._send_offer(replace(self._offer, asking=asking), to)
                case Connect():
                    self._loop.start(self._connect(action))
                case Changed(link):
                    self._choose_again(link)

    def _send_offer(self, offer: Offer, to: LinkAddress) -> None:
        assert self._datagram
        self._datagram.send_frame(offer.frame(), to)

    def _choose_again(self, link: LinkAddress) -> None:
        """Has every flow to `link`, and every waiting packet, choose between the modes again."""
        if self._datagram:
            self._datagram.paths.flush_flows(link)
        self._pending.wake((Connection, link))

    # The passive side

    def _listen(self, host: str) -> cm.Listener:
        options = self._cm_options(self._admit)
        if chosen := self._settings.listen:
            return cm.listen(chosen, **options)
        try:
            return cm.listen((host, DEFAULT_PORT), **options)
        except OSError as error:
            # For a wildcard address, rdma_cm says "not available" when it means "in use".
            if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
                raise
        return cm.listen((host, 0), **options)  # another interface has the usual port

    def _admit(self, new: cm.Connection) -> None:
        hello = Hello.unpack(new.private_data)
        if hello is None:
            raise cm.Reject("this port is for IP links between nodes that run this version of ibpy")
        if hello.sender == self._hello.sender:
            raise cm.Reject(_OURSELVES)
        if not same_partition(hello.pkey, self._hello.pkey):
            raise cm.Reject(f"this interface is in partition {self._hello.pkey:#06x}")
        if len(self.connections) >= MAX_CONNECTIONS and hello.sender not in self.connections:
            raise cm.Reject(f"this interface has its {MAX_CONNECTIONS} connections")
        self._set_up(new, active=False)

    async def _accept(self) -> None:
        with suppress(ClosedError):
            while True:
                self._established(await workers.call(self._listener.accept))

    # The active side

    async def _connect(self, connect: Connect) -> None:
        reached, failure = None, None
        try:
            reached = self._established(await self._connectors.call(self._cm_connect, connect))
        except SYSTEM_ERRORS as error:
            if isinstance(error, cm.Rejected) and error.reason == _OURSELVES:
                reached = self._hello.sender  # every node may be given the same list of peers
            else:
                failure = error
        if self._closed:
            return
        self._destroy_stuck(time.monotonic())
        self._perform(self._negotiator.finished(connect, reached, now=time.monotonic()))
        if failure and self._negotiator.failures(connect.address) == 1:
            self._log.info("cannot connect to %s yet: %s", connect.address, failure)

    def _cm_connect(self, connect: Connect) -> cm.Connection:
        if self._closed:
            raise ClosedError("the link is closed")
        options = self._cm_options(partial(self._set_up, active=True))
        return cm.connect(connect.address, timeout=CONNECT_SECONDS, **options)

    # Both sides, in the order of a connection's life

    def _open_srq(
        self, stack: ExitStack, on_failure: Callable[[str], None]
    ) -> SharedReceiveQueue | None:
        """The peers get more credit than it holds. That needs retries, which iWARP lacks."""
        pd = self._datapath.pd
        if not pd.device.supports(Feature.SRQ) or pd.device.transport is Transport.IWARP:
            return None
        srq = stack.enter_context(pd.create_srq(SRQ_DEPTH))
        queue = self._datapath.open_srq(
            srq, _MAX_FRAME, lambda _, cause: on_failure(f"the SRQ failed: {cause}")
        )
        stack.callback(self._datapath.close_queue, queue)
        return srq

    def _cm_options(self, setup: Callable[[cm.Connection], None]) -> dict[str, Any]:
        return {
            "setup": setup,
            "pd": self._datapath.pd,
            "send_cq": self._datapath.engine.send_cq,
            "recv_cq": self._datapath.engine.recv_cq,
            "max_send_wr": SEND_DEPTH,
            **({"srq": self._srq} if self._srq else {"max_recv_wr": RECEIVE_DEPTH}),
            "pkey": self._settings.pkey,
            "sl": self._settings.sl,
            "private_data": self._hello.pack(),
        }

    def _set_up(self, new: cm.Connection, *, active: bool) -> None:
        with self._set_up_lock:
            if self._closed or len(self._by_queue) >= MAX_QUEUES:
                raise cm.Reject("this interface takes no more connections")
            queue = self._datapath.open_connected_queue(
                new.qp, _MAX_FRAME, RECEIVE_DEPTH, self._failed, self._credits_received
            )
            deadline = time.monotonic() + CONNECT_SECONDS
            self._by_queue[queue] = Connection(new, queue, active, deadline)

    def _established(self, new: cm.Connection) -> LinkAddress | None:
        connection = next((c for c in list(self._by_queue.values()) if c.cm is new), None)
        hello = Hello.unpack(new.private_data)
        if connection is None or hello is None:
            new.close()
            return None
        connection.peer, queue = hello.sender, connection.queue
        new.on_disconnect(
            lambda _: self._loop.call_soon(self._failed, queue, "the peer has disconnected")
        )
        if connection.active:
            self._grant_credits(connection)
        self._bring_up(connection)
        return hello.sender

    def _grant_credits(self, connection: Connection) -> None:
        try:
            connection.queue.grant_initial_credits()
        except SYSTEM_ERRORS:
            self._destroy(connection)

    def _credits_received(self, queue: NetQueue) -> None:
        if connection := self._by_queue.get(queue):
            connection.has_credits = True
            self._bring_up(connection)

    def _bring_up(self, connection: Connection) -> None:
        peer = connection.peer
        if not (peer and connection.has_credits) or connection.queue.closed:
            return
        if old := self.connections.get(peer):
            wins = supersedes(connection, old, self._hello.sender, peer)
            self._destroy(old if wins else connection)
            if not wins:
                return
        if not connection.active:
            self._grant_credits(connection)
        if connection.queue.closed:
            return
        connection.hop = Hop(connection.queue, CONNECTED_MTU)
        self.connections[peer] = connection
        self._negotiator.forget(peer)
        self._log.info("connected to %s through %s", peer, connection.cm.provider)
        self._choose_again(peer)
        self._on_connected()

    def _failed(self, queue: NetQueue, cause: str) -> None:
        if connection := self._by_queue.get(queue):
            self._destroy(connection, cause)

    def _destroy_stuck(self, now: float) -> None:
        for connection in list(self._by_queue.values()):
            if not connection.hop and (connection.cm.closed or now >= connection.deadline):
                self._destroy(connection)

    def _destroy(self, connection: Connection, cause: str | None = None) -> None:
        if not self._by_queue.pop(connection.queue, None):
            return
        connection.queue.closed = True
        if self._srq:
            with suppress(*SYSTEM_ERRORS):  # gives back a buffer that was half filled
                connection.cm.qp.modify(QPState.ERR)
        connection.cm.close()
        self._datapath.close_queue(connection.queue)
        if connection.peer and self.connections.get(connection.peer) is connection:
            del self.connections[connection.peer]
            if cause:
                self._log.info("no longer connected to %s: %s", connection.peer, cause)
