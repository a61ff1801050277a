"""The sockets and rdma_cm identifiers that a listener listens on, and which of them it opens."""

from __future__ import annotations

import errno
import socket
import time
from contextlib import ExitStack, closing, suppress

from ibpy import verbs
from ibpy._errors import VerbsError
from ibpy._rdmacm import Id, IpAddress, Option, Parameters, Unavailable
from ibpy.cm import _addresses, _rdmacm, _socket
from ibpy.cm._connection import Connection, log
from ibpy.cm._devices import Lease, iwarp_interfaces
from ibpy.cm._draft import Draft, words
from ibpy.cm._settings import SECRET_NEEDS_SOCKET, Settings
from ibpy.cm._waiting import Waiter
from ibpy.verbs import Transport

_KERNEL_BACKLOG = 1024
_TRIES_FOR_A_FREE_PORT = 16
_NOT_OURS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class SocketCaller:
    def __init__(self, sock: socket.socket, peer: IpAddress, fallback_reason: str | None) -> None:
        self.link = _socket.SocketLink(sock)
        self.peer = peer
        self._silent_since: float | None = time.monotonic()
        self._fallback_reason = fallback_reason

    async def admit(self, draft: Draft, waiter: Waiter) -> Connection:
        draft.fallback_reason = self._fallback_reason
        return await _socket.admit(draft, self.link, self.peer, waiter, self._spoke)

    def hang_up_if_silent_since(self, moment: float) -> bool:
        """Silent is whoever has not yet made a valid request."""
        if self._silent_since is None or self._silent_since > moment:
            return False
        self._silent_since = None
        self.link.hang_up()
        return True

    def _spoke(self) -> None:
        self._silent_since = None


class CmCaller:
    def __init__(self, cm_id: Id, request: Parameters) -> None:
        self.link = _rdmacm.CmLink(cm_id)
        self.peer = cm_id.destination
        self._request = request

    async def admit(self, draft: Draft, waiter: Waiter) -> Connection:
        return await _rdmacm.admit(draft, self.link, self._request, waiter)


Caller = SocketCaller | CmCaller


class SocketDoor:
    PROVIDER = "socket"

    def __init__(
        self, address: IpAddress, reason: str | None, interface: str | None = None
    ) -> None:
        self._reason = reason
        with ExitStack() as on_failure:
            self._socket = sock = on_failure.enter_context(_addresses.new_socket(address))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if address.ip.version == 6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if interface:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
            sock.bind(_addresses.for_socket(address))
            sock.listen(_KERNEL_BACKLOG)
            on_failure.pop_all()
        self.address = _addresses.from_socket(sock.getsockname())

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Caller | None:
        try:
            sock, peer = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return None
        return SocketCaller(sock, _addresses.from_socket(peer), self._reason)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # frees the port even if a forked child has it
        self._socket.close()


class CmDoor:
    PROVIDER = "rdmacm"

    def __init__(self, address: IpAddress, draft: Draft) -> None:
        _rdmacm.check_usable(draft, address)
        with ExitStack() as on_failure:
            self._id = cm_id = on_failure.enter_context(Id())
            cm_id.set_option(Option.ONE_FAMILY_ONLY, 1)
            try:
                cm_id.bind(address)
            except VerbsError as error:
                if error.errno != errno.ENODEV:
                    raise
                raise Unavailable(error.errno, f"no RDMA device has {address.host}") from None
            if draft.device:
                _rdmacm.check_port(cm_id, draft.device)
            self.holds_tcp_port = self._is_iwarp()
            cm_id.listen(_KERNEL_BACKLOG)
            on_failure.pop_all()
        self.address = cm_id.source

    def fileno(self) -> int:
        return self._id.fileno()

    def take(self) -> Caller | None:
        event = self._id.poll()
        return CmCaller(event.newcomer, event.parameters) if event and event.newcomer else None

    def close(self) -> None:
        self._id.close()

    def _is_iwarp(self) -> bool:
        if not (port := _rdmacm.bound_port(self._id)):
            return self._id.source.ip.is_loopback and bool(iwarp_interfaces())
        with closing(Lease(port)) as lease:
            return lease.device.transport is Transport.IWARP


Door = SocketDoor | CmDoor


class Doors:
    """Every door of one listener. They share a port number."""

    def __init__(self, addresses: list[IpAddress], settings: Settings) -> None:
        self.all: list[Door] = []
        self.fallback_reason: str | None = None
        self._settings = settings
        # The port that the kernel picks for one door may be taken for the next.
        for tries_left in reversed(range(1 if addresses[0].port else _TRIES_FOR_A_FREE_PORT)):
            try:
                self._open_all(addresses)
            except BaseException as error:
                self.close()
                if not tries_left or getattr(error, "errno", None) != errno.EADDRINUSE:
                    raise
            else:
                break

    @property
    def address(self) -> IpAddress:
        return self.all[0].address

    def close(self) -> None:
        while self.all:
            self.all.pop().close()

    def _open_all(self, addresses: list[IpAddress]) -> None:
        """A name may stand for addresses that this host lacks; one that works is enough."""
        for address in addresses:
            try:
                with closing(Draft(self._settings)) as draft:
                    self._open(address._replace(port=self._port(address)), draft)
            except OSError as error:
                if error.errno not in _NOT_OURS or not (self.all or address != addresses[-1]):
                    raise

    def _port(self, address: IpAddress) -> int:
        return self.address.port if self.all else address.port

    def _open(self, address: IpAddress, draft: Draft) -> None:
        provider = self._settings.provider
        if provider == "rdmacm":
            self.all.append(CmDoor(address, draft))
        elif provider == "socket":
            self._open_socket(address, draft)
        elif self._settings.key is not None:
            self._fall_back(address, draft, SECRET_NEEDS_SOCKET)
        else:
            try:
                door = CmDoor(address, draft)
            except Unavailable as error:
                self._fall_back(address, draft, words(error))
            else:
                self.all.append(door)
                self._open_beside(door, draft)

    def _fall_back(self, address: IpAddress, draft: Draft, reason: str) -> None:
        log.info("listening on %s through a socket alone: %s", address, reason)
        self.fallback_reason = draft.fallback_reason = reason
        self._open_socket(address, draft)

    def _open_socket(self, address: IpAddress, draft: Draft) -> None:
        # Fail now, and not at each client, if there is no device that a socket can serve.
        if draft.device or not address.ip.is_unspecified or _all_iwarp():
            _socket.choose_device(draft, address)
        self.all.append(SocketDoor(address, draft.fallback_reason))

    def _open_beside(self, door: CmDoor, draft: Draft) -> None:
        """iWARP runs over TCP, so on its interfaces rdma_cm holds the TCP port itself."""
        if door.holds_tcp_port or (draft.device and draft.device.transport is Transport.IWARP):
            return
        reason = "the client came through a socket"
        try:
            self.all.append(SocketDoor(door.address, reason))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not door.address.ip.is_unspecified:
                raise
            taken_by_iwarp = iwarp_interfaces()
            if not taken_by_iwarp:
                raise
            for index, name in socket.if_nameindex():
                if index not in taken_by_iwarp:
                    self.all.append(SocketDoor(door.address, reason, name))


def _all_iwarp() -> bool:
    """True too if libibverbs is missing or lists nothing, which leaves only the default device."""
    with suppress(VerbsError):
        return all(info.transport is Transport.IWARP for info in verbs.devices())
    return True
