"""The socket provider's sockets: the one that listens, and the one beside each connection."""

from __future__ import annotations

import errno
import os
import socket
from contextlib import closing, suppress

from ibpy._errors import Timeout
from ibpy._rdmacm import IpAddress
from ibpy._runtime import NO_SOURCE, WaitQueue
from ibpy.cm import _addresses
from ibpy.cm._errors import Refused, Unreachable, closing_on_failure
from ibpy.cm._provider import PEER_CLOSED
from ibpy.verbs._internal import Resource

# A silent host is given up after 5 + 10 * 1 seconds.
_TCP_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1),
)


class Socket(Resource):
    """A non-blocking socket with a wait queue, which any thread may close."""

    _source = NO_SOURCE

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.waiters = WaitQueue()
        with self._creating():
            self._adopt("the socket")
            sock.setblocking(False)
            self._source = self.waiters.watch(sock.fileno())
            self._source.close_on_fork()

    def fileno(self) -> int:
        self._require_open()
        return self.socket.fileno()

    def _wake(self) -> None:
        self.waiters.wake_all()

    def _free(self) -> None:
        self._source.close()
        with suppress(OSError):  # a child that C code has forked may hold it too
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


class SocketLink(Socket):
    """A TCP connection, which carries the handshake and afterwards nothing."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        for option in _TCP_OPTIONS:
            sock.setsockopt(*option)

    def send(self, data: bytes) -> None:
        """An idle socket always has room for one message."""
        with self._hold():
            self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self, size: int) -> bytes | None:
        """None if nothing has come, and empty if the peer has closed."""
        try:
            with self._hold():
                return self.socket.recv(size)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            return b""

    def ended(self) -> str | None:
        try:
            return None if self.receive(1) is None else PEER_CLOSED
        except OSError:
            return "the peer stopped answering"


async def open_link(address: IpAddress, source: IpAddress | None, deadline: float) -> SocketLink:
    def attempt() -> int | None:
        code = link.socket.connect_ex(_addresses.for_socket(address))
        return None if code in (errno.EINPROGRESS, errno.EALREADY) else code

    with closing_on_failure(SocketLink(_addresses.new_socket(address))) as link:
        if source:
            link.socket.bind(_addresses.for_socket(source))
        writable = WaitQueue()
        with closing(writable.watch(link.fileno(), writable=True)):
            if (code := attempt()) is None:
                code = await writable.until(attempt, deadline)
        if code is None:
            raise Timeout("TCP did not connect in time")
        if code == errno.ECONNREFUSED:
            raise Refused(code, "nobody listens on that TCP port")
        if code:
            raise Unreachable(code, f"TCP cannot reach it: {os.strerror(code)}")
        return link
