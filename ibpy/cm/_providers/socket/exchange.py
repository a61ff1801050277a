"""Each end's steps in the socket handshake: the messages, and the verbs between them."""

from __future__ import annotations

import dataclasses
import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import TypeVar

from ibpy._errors import Error, NotSupported
from ibpy._paths import GidPair, can_pair, choose_pair, possible_pairs, resolver, usable_gids
from ibpy._rdmacm import IpAddress, PortSpace
from ibpy.cm import _addresses
from ibpy.cm._builder import ConnectionBuilder
from ibpy.cm._connection import Connection
from ibpy.cm._devices import port_with
from ibpy.cm._errors import (
    HandshakeError,
    Unreachable,
    message_of,
)
from ibpy.cm._private_data import error_for_reject, reject_for_error
from ibpy.cm._providers.socket.handshake import MAX_MESSAGE, Handshake, Role
from ibpy.cm._providers.socket.messages import (
    MAX_GIDS,
    Abort,
    Accept,
    Hello,
    Message,
    PortGid,
    Queue,
    Ready,
    Request,
    Route,
)
from ibpy.cm._providers.socket.tcp import SocketLink
from ibpy.cm._settings import Settings
from ibpy.verbs import Device, Endpoint, GidEntry, GidType, Path, QPType, QueuePair, Transport
from ibpy.verbs._internal import PathRequest, same_partition

MessageT = TypeVar("MessageT", bound=Message)

_MAX_LOOKUP_TIME = 5.0


class Exchange:
    """Moves a `Handshake`'s bytes through a link."""

    def __init__(self, role: Role, link: SocketLink, builder: ConnectionBuilder) -> None:
        self.link = link
        self.requested_at: float | None = None
        self.was_accepted = False
        self._handshake = Handshake(role, builder.settings.key)
        self._timer = builder.timer

    def send_hello(self) -> None:
        self.send(self._handshake.hello())

    def send(self, message: Message) -> None:
        try:
            self.link.send(self._handshake.send(message))
        except OSError:
            raise self._peer_gone(f"before it had the {type(message).__name__}") from None

    async def receive(self, kind: type[MessageT]) -> MessageT:
        def attempt() -> Message | None:
            while True:
                try:
                    if (data := self.link.receive(MAX_MESSAGE)) is None:
                        return None
                except OSError:
                    data = b""
                if not data:
                    raise self._peer_gone(f"before its {kind.__name__}")
                if message := self._handshake.receive(data):
                    return message

        peer = self._handshake.peer
        doing = f"waiting for the {peer}'s {kind.__name__}"
        message = await self._timer.wait(doing, self.link.waiters, attempt)
        if isinstance(message, Abort):
            raise error_for_reject(message.meaning, message.reason, peer)
        assert isinstance(message, kind)
        return message

    @contextmanager
    def aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            frame = self._handshake.error_frame
            if self._handshake.may_abort:
                frame = self._handshake.send(Abort(*reject_for_error(error)))
            with suppress(OSError, Error):
                self.link.send(frame)
            raise

    def _peer_gone(self, when: str) -> HandshakeError:
        return HandshakeError(errno.ECONNRESET, f"the {self._handshake.peer} went away {when}")


async def run_client(
    exchange: Exchange, builder: ConnectionBuilder, address: IpAddress, local: IpAddress
) -> Connection:
    settings, timer = builder.settings, builder.timer
    exchange.send_hello()
    await exchange.receive(Hello)

    device = choose_device(builder, local)
    conn = await builder.prepare("socket", address, settings.partition(device))
    port, ours = device.port, _describe(conn.qp, settings)
    gids = usable_gids(port, local.ip)[:MAX_GIDS]
    exchange.requested_at = monotonic()
    exchange.send(Request(ours, tuple(map(_on_wire, gids)), settings.private_data))
    accept = await exchange.receive(Accept)
    exchange.was_accepted = True
    if accept.choice >= len(gids) or not can_pair(gids[accept.choice], accept.gid):
        raise HandshakeError("the listener chose a GID that was not offered")

    gid, theirs = gids[accept.choice], accept.queue
    request = PathRequest(
        port,
        gid.gid,
        accept.gid.gid,
        dlid=theirs.lid,
        pkey=ours.pkey,
        mtu=min(ours.mtu, theirs.mtu),
        traffic_class=settings.traffic_class,
        service_id=PortSpace.TCP.service_id(address.port),
    )
    path = await _resolve(request, timer.half_the_rest)
    path = await _connect(builder, conn.qp, theirs, path, gid)
    exchange.send(Route(path))
    await exchange.receive(Ready)
    conn.private_data = accept.private_data
    return builder.finish(exchange.link)


async def run_listener(
    exchange: Exchange, builder: ConnectionBuilder, peer: IpAddress
) -> Connection:
    settings, timer = builder.settings, builder.timer
    await exchange.receive(Hello)
    exchange.send_hello()
    offer = await exchange.receive(Request)

    local = _addresses.from_socket(exchange.link.socket.getsockname())
    port, theirs = choose_device(builder, local).port, offer.queue
    port.require_active()
    pairs = require_pairs(usable_gids(port, local.ip), offer.gids)
    builder.has_request = True
    gid, dgid, choice = await choose_pair(port, pairs, (local.ip, peer.ip), timer.half_the_rest)
    pkey = _partition(theirs.pkey, settings.partition(port.device))
    conn = await builder.prepare("socket", peer, pkey, offer.private_data)
    ours = _describe(conn.qp, settings)
    exchange.send(Accept(ours, _on_wire(gid), choice, conn.reply))

    route = (await exchange.receive(Route)).path
    request = PathRequest(
        port,
        gid.gid,
        dgid,
        dlid=theirs.lid,
        pkey=ours.pkey,
        mtu=min(ours.mtu, theirs.mtu, route.mtu),
        traffic_class=route.traffic_class,
    )
    if request.on_infiniband:
        path = _reversed(route, request)
    else:  # on Ethernet the SL is each host's own business
        path = await _resolve(request, timer.half_the_rest)
    await _connect(builder, conn.qp, theirs, path, gid)
    exchange.send(Ready())
    return builder.finish(exchange.link)


def choose_device(builder: ConnectionBuilder, local: IpAddress) -> Device:
    device = builder.device or builder.use_device(port_with(local))
    if device.transport is Transport.IWARP:
        why = builder.fallback_reason or 'provider is "socket"'
        raise NotSupported(
            errno.EOPNOTSUPP,
            f"{device.name} is an iWARP device, which only rdma_cm can connect, "
            f"so no fallback exists; {why}",
        )
    return device


def require_pairs(ours: Sequence[GidEntry], theirs: Sequence[PortGid]) -> list[GidPair]:
    def listed(gids: Sequence[GidEntry] | Sequence[PortGid]) -> str:
        names = "IB", "RoCE v1", "RoCE v2"
        return " and ".join(f"{each.gid.ip} ({names[each.type]})" for each in gids)

    if pairs := possible_pairs(ours, theirs):
        return pairs
    raise HandshakeError(
        f"no GIDs match: the client has {listed(theirs)}, the listener {listed(ours)}"
    )


def _partition(asked: int, ours: int | None) -> int:
    if ours is not None and not same_partition(asked, ours):
        raise HandshakeError(
            f"the client is in partition {asked:#06x}, the listener in {ours:#06x}"
        )
    return asked


def _on_wire(entry: GidEntry) -> PortGid:
    return PortGid(int(entry.type), entry.gid)


def _describe(qp: QueuePair, settings: Settings) -> Queue:
    end = qp.endpoint
    mtu = min(end.mtu, settings.mtu or end.mtu)
    return Queue(end.qp_num, end.psn, end.lid, end.pkey, mtu, min(end.max_rd_atomic, 255))


async def _resolve(request: PathRequest, timeout: float) -> Path:
    try:
        return await resolver.resolve(request, min(timeout, _MAX_LOOKUP_TIME))
    except Error as error:
        from ibpy.sa import NoPath

        if isinstance(error, NoPath):
            raise Unreachable(errno.EHOSTUNREACH, message_of(error)) from error
        raise


def _reversed(route: Path, request: PathRequest) -> Path:
    """The client asked the SA for a reversible path."""
    return dataclasses.replace(
        route,
        sgid=request.sgid,
        dgid=request.dgid,
        slid=route.dlid,
        dlid=route.slid,
        mtu=request.mtu,
        pkey=request.pkey,
    )


async def _connect(
    builder: ConnectionBuilder, qp: QueuePair, theirs: Queue, path: Path, gid: GidEntry
) -> Path:
    settings = builder.settings
    endpoint = Endpoint(
        gid=path.dgid,
        lid=path.dlid,
        qp_num=theirs.qp_num,
        psn=theirs.psn,
        mtu=path.mtu,
        pkey=theirs.pkey,
        qp_type=QPType.RC,
        max_rd_atomic=theirs.read_depth,
    )
    connect = partial(
        qp.connect,
        endpoint,
        path=settings.override(path),
        ack_timeout=settings.ack_timeout,
        gid_index=gid.index,
        retry_count=settings.retry_count,
        rnr_retry=settings.rnr_retry,
    )
    if gid.type != GidType.IB and gid.ifindex and path.sl_source != "route":
        await builder.timer.call("readying the queue pair", connect)  # the kernel waits for ARP
    else:
        connect()
    assert qp.path is not None
    return qp.path
