"""The socket provider: the handshake over TCP. The socket stays open, to notice a dead peer."""

from __future__ import annotations

import dataclasses
import errno
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from ibpy._errors import NotSupported
from ibpy._rdmacm import IpAddress, is_infiniband
from ibpy.cm import _addresses
from ibpy.cm._connection import Connection
from ibpy.cm._devices import port_with
from ibpy.cm._draft import Draft, excuse, refusal
from ibpy.cm._errors import HandshakeError, Refused, Unreachable
from ibpy.cm._handshake import MAX_MESSAGE, Handshake, Role
from ibpy.cm._messages import Abort, Accept, Hello, Message, Queue, Ready, Request, Route
from ibpy.cm._settings import Settings
from ibpy.cm._socket_paths import can_talk, find_path, on_wire, pair_gids, usable_gids
from ibpy.cm._waiting import Waiter
from ibpy.verbs import Device, Endpoint, Gid, GidEntry, Path, QPType, QueuePair, Transport
from ibpy.verbs._internal import same_partition

MessageT = TypeVar("MessageT", bound=Message)

# A silent host is given up after 5 + 10 * 1 seconds.
_TCP_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
)


class SocketLink:
    """A TCP connection, which carries the handshake and afterwards nothing."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setblocking(False)
        for option in _TCP_OPTIONS:
            sock.setsockopt(*option)

    def fileno(self) -> int:
        return self.socket.fileno()

    def ended(self) -> str | None:
        try:
            self.socket.recv(1)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            pass
        except OSError:
            return "the peer stopped answering"
        return "the peer closed the connection"

    def hang_up(self) -> None:
        """Ends the connection even where a forked child holds the socket, and wakes its reader."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self.socket.close()


class _Exchange:
    """Moves a `Handshake`'s bytes through a socket."""

    def __init__(self, role: Role, link: SocketLink, settings: Settings, waiter: Waiter) -> None:
        self._handshake = Handshake(role, settings.key)
        self._link = link
        self._waiter = waiter

    def greet(self) -> None:
        self.send(self._handshake.hello())

    def send(self, message: Message) -> None:
        try:
            # An idle socket always has room for one message.
            self._link.socket.sendall(self._handshake.send(message), socket.MSG_NOSIGNAL)
        except OSError:
            raise self._gone(f"before it had the {type(message).__name__}") from None

    async def receive(self, kind: type[MessageT]) -> MessageT:
        peer, message = self._handshake.peer, None
        self._waiter.next_step()
        while message is None:
            await self._waiter.readable(self._link, f"waiting for the {peer}'s {kind.__name__}")
            try:
                data = self._link.socket.recv(MAX_MESSAGE)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            if not data:
                raise self._gone(f"before its {kind.__name__}")
            message = self._handshake.receive(data)
        if isinstance(message, Abort):
            raise refusal(message.meaning, message.reason, peer)
        assert isinstance(message, kind)
        return message

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            last_words = self._handshake.farewell
            if self._handshake.may_abort:
                last_words = self._handshake.send(Abort(*excuse(error)))
            with suppress(OSError):
                self._link.socket.send(last_words, socket.MSG_NOSIGNAL)
            raise

    def _gone(self, when: str) -> HandshakeError:
        return HandshakeError(errno.ECONNRESET, f"the {self._handshake.peer} went away {when}")


async def open_link(
    address: IpAddress, source: IpAddress | None, waiter: Waiter, deadline: float
) -> SocketLink:
    with waiter.closing_on_failure(SocketLink(_addresses.new_socket(address))) as link:
        if source:
            link.socket.bind(_addresses.for_socket(source))
        code = link.socket.connect_ex(_addresses.for_socket(address))
        if code == errno.EINPROGRESS:
            if not await waiter.ready(link, deadline, write=True):
                raise waiter.expired("waiting for TCP to connect")
            code = link.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code == errno.ECONNREFUSED:
            raise Refused(code, "nobody listens on that TCP port")
        if code:
            raise Unreachable(code, f"TCP cannot reach it: {os.strerror(code)}")
        return link


async def dial(
    draft: Draft, address: IpAddress, source: IpAddress | None, waiter: Waiter
) -> Connection:
    settings = draft.settings
    local = source or _addresses.source_for(address)
    port = choose_device(draft, local).port
    port.require_active()
    link = await open_link(address, source, waiter, waiter.deadline)
    with waiter.closing_on_failure(link):
        exchange = _Exchange("client", link, settings, waiter)
        with exchange.explaining_failures():
            exchange.greet()
            await exchange.receive(Hello)

            conn = draft.prepare(waiter, "socket", address, settings.partition)
            gids, ours = usable_gids(port, local), _describe(conn.qp)
            exchange.send(Request(ours, tuple(map(on_wire, gids)), settings.private_data))
            accept = await exchange.receive(Accept)
            if accept.choice >= len(gids) or not can_talk(on_wire(gids[accept.choice]), accept.gid):
                raise HandshakeError("the listener chose a GID that was not offered")

            gid = gids[accept.choice]
            guess = _plain_path(ours, gid, accept.queue, accept.gid.gid, settings.traffic_class)
            arguments = port, guess, address.port, waiter.remaining / 2
            path = await waiter.call("looking up the path", find_path, *arguments)
            path = await waiter.call(
                "readying the queue pair", _join, conn.qp, accept.queue, path, gid, settings
            )
            exchange.send(Route(path))
            await exchange.receive(Ready)
        conn.private_data = accept.private_data
        return draft.finish(link)


async def admit(
    draft: Draft, link: SocketLink, peer: IpAddress, waiter: Waiter, on_request: Callable[[], None]
) -> Connection:
    """`on_request` is called once the client has made a valid request, and proved the secret."""
    settings = draft.settings
    exchange = _Exchange("listener", link, settings, waiter)
    with exchange.explaining_failures():
        await exchange.receive(Hello)
        exchange.greet()
        request = await exchange.receive(Request)
        on_request()

        local = _addresses.from_socket(link.socket.getsockname())
        port = choose_device(draft, local).port
        port.require_active()
        gid, choice = pair_gids(usable_gids(port, local), request.gids)
        pkey = _partition(request.queue.pkey, settings)
        conn = draft.prepare(waiter, "socket", peer, pkey, request.private_data)
        ours = _describe(conn.qp)
        exchange.send(Accept(ours, on_wire(gid), choice, conn.reply))

        theirs = (await exchange.receive(Route)).path
        path = _plain_path(ours, gid, request.queue, request.gids[choice].gid, theirs.traffic_class)
        path = dataclasses.replace(path, mtu=min(path.mtu, theirs.mtu))
        if is_infiniband(port):
            path = _reverse(theirs, path)
        else:  # on Ethernet the SL is each host's own business
            path = waiter.step_aside(find_path, port, path, local.port, waiter.timeout / 2)
        path = waiter.step_aside(_join, conn.qp, request.queue, path, gid, settings)
        exchange.send(Ready())
    return draft.finish(link)


def choose_device(draft: Draft, local: IpAddress) -> Device:
    device = draft.device or draft.use(port_with(local))
    if device.transport is Transport.IWARP:
        why = draft.fallback_reason or 'provider is "socket"'
        raise NotSupported(
            errno.EOPNOTSUPP,
            f"{device.name} is an iWARP device, which only rdma_cm can connect, "
            f"so no fallback exists; {why}",
        )
    return device


def _partition(asked: int, settings: Settings) -> int:
    if settings.partition is not None and not same_partition(asked, settings.partition):
        raise HandshakeError(
            f"the client is in partition {asked:#06x}, the listener in {settings.partition:#06x}"
        )
    return asked


def _describe(qp: QueuePair) -> Queue:
    end = qp.endpoint
    return Queue(end.qp_num, end.psn, end.lid, end.pkey, end.mtu, min(end.max_rd_atomic, 255))


def _plain_path(ours: Queue, gid: GidEntry, theirs: Queue, dgid: Gid, traffic_class: int) -> Path:
    """All that is known without asking the fabric."""
    return Path(
        sgid=gid.gid,
        dgid=dgid,
        slid=ours.lid,
        dlid=theirs.lid,
        mtu=min(ours.mtu, theirs.mtu),
        pkey=ours.pkey,
        traffic_class=traffic_class,
    )


def _reverse(theirs: Path, plain: Path) -> Path:
    return dataclasses.replace(
        theirs,
        sgid=plain.sgid,
        dgid=plain.dgid,
        slid=theirs.dlid,
        dlid=theirs.slid,
        mtu=plain.mtu,
        pkey=plain.pkey,
    )


def _join(qp: QueuePair, theirs: Queue, path: Path, gid: GidEntry, settings: Settings) -> Path:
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
    qp.connect(
        endpoint,
        path=path,
        sl=settings.sl,
        gid_index=gid.index,
        retry_count=settings.retry_count,
        rnr_retry=settings.rnr_retry,
    )
    assert qp.path is not None
    return qp.path
