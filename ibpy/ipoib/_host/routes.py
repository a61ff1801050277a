"""Next hops and notifications of changes, from netlink.

These two speak netlink directly. A look-up is made for every new destination, and through
pyroute2 each would keep the GIL from the packet threads some fifty times as long.
"""

from __future__ import annotations

import errno
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import ip_address

from ibpy.ipoib._wire.addresses import BROADCAST, IP

_MESSAGE = struct.Struct("=IHHII")  # length, type, flags, sequence, sender
_ROUTE = struct.Struct("=BBB4xB4x")  # family, prefix lengths of destination and source, type
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_INDEX = struct.Struct("=4xI")  # at the same place in messages about links and addresses
_LINK_FLAGS = struct.Struct("=8xI")

_REQUEST = 1
_NEW_LINK, _NEW_ROUTE, _GET_ROUTE = 16, 24, 26
_IFF_UP = 1
_LINK_AND_ADDRESS_TYPES = range(16, 22)
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_GATEWAY, _RTA_VIA = 1, 2, 4, 5, 18
_RTN_BROADCAST = 3
_LINKS, _ADDRESSES, _ROUTES_AND_RULES = 0x1, 0x110, 0x404C0
_MAX_MESSAGE = 1 << 15


class Routes:
    """Asks the routing tables of the namespace in which it was made."""

    def __init__(self, index: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._interface = _attribute(_RTA_OIF, struct.pack("=I", index))

    def next_hop(self, source: IP, destination: IP) -> IP:
        """The gateway if there is one, `BROADCAST` for a subnet's broadcast, else `destination`."""
        # Rules may choose by source, but the kernel answers only for an IPv4 source of its own.
        route = self._ask(source, destination) or self._ask(None, destination)
        if not route:
            return destination
        if _ROUTE.unpack_from(route)[3] == _RTN_BROADCAST:
            return BROADCAST
        for name, value in _items(route[_ROUTE.size :], _ATTRIBUTE):
            if name == _RTA_GATEWAY:
                return ip_address(value)
            if name == _RTA_VIA:  # a gateway of the other family, after that family's number
                return ip_address(value[2:])
        return destination

    def close(self) -> None:
        self._socket.close()

    def _ask(self, source: IP | None, destination: IP) -> bytes | None:
        family = socket.AF_INET if destination.version == 4 else socket.AF_INET6
        body = _ROUTE.pack(
            family, destination.max_prefixlen, source.max_prefixlen if source else 0, 0
        )
        body += _attribute(_RTA_DST, destination.packed) + self._interface
        if source:
            body += _attribute(_RTA_SRC, source.packed)
        self._socket.send(
            _MESSAGE.pack(_MESSAGE.size + len(body), _GET_ROUTE, _REQUEST, 0, 0) + body
        )
        kind, route = next(_messages(self._socket.recv(_MAX_MESSAGE)))
        return route if kind == _NEW_ROUTE else None


@dataclass(slots=True)
class Changes:
    interface: bool = False
    """Its state, its MTU or its addresses."""
    routes: bool = False
    was_down: bool = False
    """It has lost its routes, even if it is up again by now."""


class Monitor:
    """Becomes readable when something changes in the namespace in which it was made."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._socket.setblocking(False)
        self._socket.bind((0, _LINKS | _ADDRESSES | _ROUTES_AND_RULES))

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> Changes:
        changes = Changes()
        while True:
            try:
                data = self._socket.recv(_MAX_MESSAGE)
            except BlockingIOError:
                return changes
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                changes.interface = changes.routes = True  # notifications were lost
                continue
            for kind, body in _messages(data):
                if kind not in _LINK_AND_ADDRESS_TYPES:
                    changes.routes = True
                elif _INDEX.unpack_from(body)[0] == self._index:
                    changes.interface = changes.routes = True  # its routes may go unannounced
                    if kind == _NEW_LINK and not _LINK_FLAGS.unpack_from(body)[0] & _IFF_UP:
                        changes.was_down = True

    def close(self) -> None:
        self._socket.close()


def _attribute(name: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), name) + value


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    return _items(data, _MESSAGE)


def _items(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike start with a length and a type, and are padded to 4 bytes."""
    start = 0
    while start + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += max(header.size, (length + 3) & ~3)
