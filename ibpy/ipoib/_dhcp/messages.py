"""What a DHCP client sends, and what it accepts in reply."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import Self, TypeAlias

from pyroute2.dhcp.dhcp4msg import dhcp4msg
from pyroute2.dhcp.enums.bootp import Flag
from pyroute2.dhcp.enums.bootp import MessageType as Operation
from pyroute2.dhcp.enums.dhcp import MessageType, Option

from ibpy.ipoib._wire.addresses import UNSPECIFIED, Ipv4Route
from ibpy.ipoib._wire.frames import BadFrame

__all__ = ["Lease", "MessageType", "Reply", "Request", "client_identifier"]

_INFINIBAND = 32
_NODE_SPECIFIC, _DUID_LINK_LAYER = 255, 3
_SERVER_NAME, _FILE, _COOKIE = slice(44, 108), slice(108, 236), slice(236, 240)
_MAGIC = bytes([99, 130, 83, 99])
_MIN_SIZE = 300  # relays drop what is shorter than a BOOTP message
_MIN_MTU = 576
_MAX_ROUTES = 64
_FOREVER = 2**32 - 1
_WANTED = Option.SUBNET_MASK, Option.CLASSLESS_STATIC_ROUTE, Option.ROUTER, Option.INTERFACE_MTU

_Options: TypeAlias = dict[int, bytes]


def client_identifier(guid: int, interface: str) -> bytes:
    """RFC 4361's form. `interface` tells apart those that share the GUID."""
    iaid = zlib.crc32(interface.encode())
    return struct.pack("!BIHHQ", _NODE_SPECIFIC, iaid, _DUID_LINK_LAYER, _INFINIBAND, guid)


@dataclass(frozen=True, slots=True)
class Request:
    type: MessageType
    xid: int
    client_id: bytes
    seconds: int = 0
    address: IPv4Address = UNSPECIFIED
    """The one that the client has."""
    requested: IPv4Address | None = None
    server: IPv4Address | None = None

    def pack(self) -> bytes:
        asks = self.type in (MessageType.DISCOVER, MessageType.REQUEST)
        options = {
            "message_type": self.type,
            "client_id": {"type": self.client_id[0], "key": self.client_id[1:]},
            "requested_ip": self.requested and str(self.requested),
            "server_id": self.server and str(self.server),
            "parameter_list": asks and _WANTED,
        }
        # A link address does not fit in `chaddr`, so only a broadcast finds a client with no IP.
        fields = {
            "htype": _INFINIBAND,
            "hlen": 0,
            "flags": Flag.BROADCAST if asks and self.address.is_unspecified else 0,
            "xid": self.xid,
            "secs": min(self.seconds, 0xFFFF),
            "ciaddr": str(self.address),
            "options": {name: value for name, value in options.items() if value},
        }
        return bytes(dhcp4msg(fields).encode().buf).ljust(_MIN_SIZE, b"\0")


@dataclass(frozen=True, slots=True)
class Lease:
    """The times are in seconds from the request."""

    address: IPv4Interface
    server: IPv4Address
    routes: tuple[Ipv4Route, ...]
    mtu: int | None
    renew_after: float
    rebind_after: float
    duration: float


@dataclass(frozen=True, slots=True)
class Reply:
    type: MessageType
    xid: int
    client_id: bytes | None
    server: IPv4Address
    lease: Lease | None
    """None in a NAK."""

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Raises `BadFrame`, also for a lease that no host could use."""
        try:
            _require(data[_COOKIE] == _MAGIC)
            fields, options = dhcp4msg(buf=data[: _COOKIE.stop]).decode(), _read_options(data)
            kind = MessageType(_number(options[Option.MESSAGE_TYPE], 1))
            _require(fields["op"] == Operation.BOOTREPLY)
            _require(kind in (MessageType.OFFER, MessageType.ACK, MessageType.NAK))
            server = _host(options[Option.SERVER_ID])
            lease = None if kind is MessageType.NAK else _lease(fields["yiaddr"], server, options)
        except (LookupError, ValueError):
            raise BadFrame("bad_dhcp") from None
        return cls(kind, fields["xid"], options.get(Option.CLIENT_ID), server, lease)


def _read_options(data: bytes) -> _Options:
    """pyroute2 would log a damaged option and go on, and cannot join a split one (RFC 3396)."""
    items = list(_items(data[_COOKIE.stop :]))
    overload = _number(dict(items).get(Option.OPTION_OVERLOAD, b"\0"), 1)
    for bit, field in (1, _FILE), (2, _SERVER_NAME):
        items += _items(data[field]) if overload & bit else ()
    options: _Options = {}
    for code, value in items:
        options[code] = options.get(code, b"") + value
    return options


def _items(data: bytes) -> Iterator[tuple[int, bytes]]:
    while (data := data.lstrip(b"\0")) and data[0] != Option.END:
        end = 2 + data[1]
        _require(end <= len(data))
        yield data[0], data[2:end]
        data = data[end:]


def _lease(offered: str, server: IPv4Address, options: _Options) -> Lease:
    address = _address(_host(offered), options.get(Option.SUBNET_MASK))
    routes = tuple(dict.fromkeys(_routes(options)))
    _require(address.ip != server and len(routes) <= _MAX_ROUTES)
    _require(all(route.gateway != address.ip for route in routes))
    mtu = _number(options.get(Option.INTERFACE_MTU, bytes(2)), 2)
    return Lease(address, server, routes, mtu if mtu >= _MIN_MTU else None, *_times(options))


def _address(ip: IPv4Address, mask: bytes | None) -> IPv4Interface:
    if mask is None:  # that of the address's class
        address = IPv4Interface((ip, 8 if ip.packed[0] < 128 else 16 if ip.packed[0] < 192 else 24))
    else:
        address = IPv4Interface((ip, _number(mask, 4).bit_count()))
        _require(address.netmask.packed == mask and any(mask))
    network = address.network
    _require(network.prefixlen > 30 or network.network_address < ip < network.broadcast_address)
    return address


def _routes(options: _Options) -> Iterator[Ipv4Route]:
    """Classless routes take the place of the routers (RFC 3442)."""
    data = options.get(Option.CLASSLESS_STATIC_ROUTE)
    if not data and (routers := options.get(Option.ROUTER)):
        data = b"\0" + routers[:4]
    while data:
        end = 1 + math.ceil(data[0] / 8)
        destination = IPv4Network((data[1:end].ljust(4, b"\0"), data[0]), strict=False)
        gateway, data = data[end : end + 4], data[end + 4 :]
        yield Ipv4Route(destination, None if gateway == UNSPECIFIED.packed else _host(gateway))


def _times(options: _Options) -> tuple[float, float, float]:
    duration = _number(options[Option.LEASE_TIME], 4)
    _require(duration > 0)
    if duration == _FOREVER:
        return math.inf, math.inf, math.inf
    renew = _number(options.get(Option.RENEWAL_TIME, bytes(4)), 4) or duration / 2
    rebind = _number(options.get(Option.REBINDING_TIME, bytes(4)), 4) or duration * 7 / 8
    if renew <= rebind <= duration:
        return renew, rebind, duration
    return duration / 2, duration * 7 / 8, duration


def _host(value: bytes | str) -> IPv4Address:
    ip = IPv4Address(value)
    _require(ip.packed[0] != 0 and not (ip.is_loopback or ip.is_multicast or ip.is_reserved))
    return ip


def _number(value: bytes, size: int) -> int:
    _require(len(value) == size)
    return int.from_bytes(value)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
