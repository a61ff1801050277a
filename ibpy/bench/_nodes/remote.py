"""Nodes on other hosts: a server for two hosts, and the relay that ranks of a job use too."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int, printable, quoted
from ibpy.bench._errors import BenchError, reason
from ibpy.bench._nodes.group import NodeGroup, Placement, with_phase
from ibpy.bench._nodes.protocol import VERSION, Channel, Request, gather
from ibpy.completion import STRATEGIES

DEFAULT_PORT = 7472
HANDSHAKE_TIMEOUT = 5

log = logging.getLogger("ibpy.bench")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads HOST, HOST:PORT, an IPv6 address, or [IPV6]:PORT."""
        host, port = text.strip(), None
        if host.startswith("[") and "]" in host:
            host, _, rest = host[1:].partition("]")
            port = rest.removeprefix(":") if rest else None
        elif host.count(":") == 1:
            host, port = host.split(":")
        if not host or not host.isascii() or not host.isprintable():
            raise InvalidArgument(f"an address must be HOST or HOST:PORT, not {quoted(text)}")
        return cls(host, DEFAULT_PORT if port is None else parse_int("the port", port, 0, 65535))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Handshake:
    """The first message each way. A connection that begins otherwise is dropped."""

    ibpy_bench: int
    rank: int = 0
    host: str = ""
    token: str = ""


def listen(address: Address) -> socket.socket:
    try:
        family, *_, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(target, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        cause = reason(error).partition(" (while")[0]
        raise BenchError(f"cannot listen on {address}: {cause}") from None


def accept(
    listener: socket.socket, admit: Callable[[Handshake], bool]
) -> tuple[Channel, Handshake]:
    """Waits for a peer, as long as `listener` allows. Other clients are logged and dropped."""
    while True:
        connection, source = listener.accept()
        with ExitStack() as stack:
            channel = stack.enter_context(Channel(connection, f"the peer at {source[0]}"))
            try:
                handshake = channel.receive(Handshake, HANDSHAKE_TIMEOUT)
                if handshake.ibpy_bench != VERSION:
                    channel.send_error(
                        f"it speaks version {VERSION}; install the same ibpy on both"
                    )
                    raise BenchError(f"{channel.name} speaks version {handshake.ibpy_bench}")
                if not admit(handshake):
                    raise BenchError(f"{channel.name} is not part of this job")
                channel.send(Handshake(VERSION))
            except BenchError as error:
                log.warning("dropped a connection: %s", printable(str(error)))
                continue
            stack.pop_all()
            return channel, handshake


def connect(address: Address, name: str, handshake: Handshake, timeout: float) -> Channel:
    """Raises OSError if nothing listens there."""
    with ExitStack() as stack:
        channel = stack.enter_context(Channel(socket.create_connection(address, timeout), name))
        try:
            channel.send(handshake)
            channel.receive(Handshake, timeout)
        except BenchError as error:
            raise with_phase("hello", None, error) from None
        stack.pop_all()
        return channel


def relay(coordinator: Channel, node: Channel, timeout: float, *, trusted: bool) -> None:
    """Passes checked requests to this host's node until the run ends. Raises if either dies."""
    request, cell = Request("hello"), None
    try:
        while True:
            # The slowest node sets the pace, and the coordinator gives up on it first.
            longer = 1.5 * timeout
            (message,) = gather([coordinator], request.seconds + longer, [node], silence=longer)
            request = coordinator.parse(Request, message)
            if request.step == "finish":
                return
            if request.setup:
                cell = request.setup.cell
                if not trusted and cell.strategy not in STRATEGIES:
                    raise BenchError(f"a server runs only built-in strategies, not {cell.strategy}")
            node.send(request)
            (answer,) = gather([node], request.seconds + timeout, [coordinator], silence=timeout)
            coordinator.send(answer)
    except BenchError as error:
        with suppress(BenchError):
            coordinator.send_error(str(error))
        raise with_phase(request.step, cell, error) from None


def serve(
    address: Address, placement: Placement, timeout: float, announce: Callable[[Address], object]
) -> None:
    """Serves one run to the first client that completes the handshake."""
    with placement.node(0, "the server's node") as node:
        with listen(address) as listener:
            announce(Address(address.host, listener.getsockname()[1]))
            coordinator, _ = accept(listener, admit=lambda handshake: True)
        with coordinator:
            relay(coordinator, node, timeout, trusted=False)


@contextmanager
def peer_group(address: Address, placement: Placement, timeout: float) -> Iterator[NodeGroup]:
    """A node here, which sends, and the server's. The server has a while to start listening."""
    with placement.node(0, "this host's node") as node:
        deadline = time.monotonic() + timeout / 3
        while True:
            try:
                server = connect(address, f"the peer at {address}", Handshake(VERSION), timeout)
                break
            except (OSError, UnicodeError) as error:
                if not isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                    raise BenchError(
                        f"cannot connect to {address}: {reason(error)}; "
                        "is `ibpy bench cq --serve` running there? (phase: the handshake)"
                    ) from None
                time.sleep(0.1)
        with server:
            yield NodeGroup([node, server], timeout)
