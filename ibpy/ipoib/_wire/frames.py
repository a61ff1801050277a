"""The frames that the driver itself sends and receives: ARP, neighbour discovery, and offers."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from ipaddress import IPv4Address, IPv6Address
from typing import Self, TypeAlias

from ibpy.ipoib._wire.addresses import IP, LinkAddress
from ibpy.ipoib._wire.ip import IPV6_HEADER, icmpv6_checksum, icmpv6_packet
from ibpy.verbs import Gid

HEADER_SIZE = 4

_ARP = struct.Struct("!6sH20s4s20s4s")
_ARP_OVER_INFINIBAND = struct.pack("!HHBB", 32, 0x0800, 20, 4)
_ND = struct.Struct("!BBxxBxxx16s")
_ND_ADDRESS_OPTION = struct.Struct("!BBxx20s")
_SOURCE_ADDRESS, _TARGET_ADDRESS = 1, 2
_ROUTER_SOLICITATION, _ROUTER_ADVERTISEMENT, _REDIRECT = 133, 134, 137
_OPTIONS_START = {_ROUTER_SOLICITATION: 8, _ROUTER_ADVERTISEMENT: 16, _REDIRECT: 40}
_OFFER = struct.Struct("!5s?20s16sH")
_OFFER_VERSION = b"ibpy\x01"


class FrameType(IntEnum):
    IPV4 = 0x0800
    ARP = 0x0806
    IPV6 = 0x86DD
    OFFER = 0x88B5  # set aside by IEEE 802 for local experiments; Linux ignores it


class BadFrame(Exception):
    """The frame is to be dropped, and counted under `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class ArpOperation(IntEnum):
    REQUEST = 1
    REPLY = 2


@dataclass(frozen=True, slots=True)
class Arp:
    operation: ArpOperation
    sender: LinkAddress
    sender_ip: IPv4Address
    target: LinkAddress
    """Means nothing in a request."""
    target_ip: IPv4Address

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        if len(body) < _ARP.size:
            raise BadFrame("bad_arp")
        kind, operation, sender, sender_ip, target, target_ip = _ARP.unpack_from(body)
        if kind != _ARP_OVER_INFINIBAND or operation not in tuple(ArpOperation):
            raise BadFrame("bad_arp")
        arp = cls(
            ArpOperation(operation),
            LinkAddress.unpack(sender),
            IPv4Address(sender_ip),
            LinkAddress.unpack(target),
            IPv4Address(target_ip),
        )
        if not arp.sender.is_node or arp.sender_ip.is_multicast:
            raise BadFrame("bad_arp")
        return arp

    def frame(self) -> bytes:
        return _header(FrameType.ARP) + _ARP.pack(
            _ARP_OVER_INFINIBAND,
            self.operation,
            self.sender.pack(),
            self.sender_ip.packed,
            self.target.pack(),
            self.target_ip.packed,
        )


class NdType(IntEnum):
    SOLICITATION = 135
    ADVERTISEMENT = 136

    @property
    def address_option(self) -> int:
        """A solicitation carries the source's link address, an advertisement the target's."""
        return _SOURCE_ADDRESS if self is NdType.SOLICITATION else _TARGET_ADDRESS


class NdFlags(IntFlag):
    NONE = 0
    OVERRIDE = 0x20
    SOLICITED = 0x40
    ROUTER = 0x80


@dataclass(frozen=True, slots=True)
class Nd:
    """A neighbour solicitation or advertisement (RFC 4861)."""

    type: NdType
    source: IPv6Address
    destination: IPv6Address
    target: IPv6Address
    link: LinkAddress | None
    flags: NdFlags = NdFlags.NONE

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        source, destination, message = _unwrap_nd(body, _ND.size)
        number, _, flags, target = _ND.unpack_from(message)
        if number not in tuple(NdType):
            raise BadFrame("bad_nd")
        kind = NdType(number)
        link = _find_link_address(message[_ND.size :], kind.address_option)
        known_flags = NdFlags(flags & (NdFlags.OVERRIDE | NdFlags.SOLICITED | NdFlags.ROUTER))
        nd = cls(kind, source, destination, IPv6Address(target), link, known_flags)
        if not nd._is_valid():
            raise BadFrame("bad_nd")
        return nd

    def _is_valid(self) -> bool:
        """RFC 4861, section 7.1."""
        if self.target.is_multicast or self.source.is_multicast:
            return False
        if self.type is NdType.ADVERTISEMENT:
            return not (self.destination.is_multicast and NdFlags.SOLICITED in self.flags)
        return not self.source.is_unspecified or (self.destination.is_multicast and not self.link)

    def frame(self) -> bytes:
        message = _ND.pack(self.type, 0, self.flags, self.target.packed)
        if self.link:
            units = _ND_ADDRESS_OPTION.size // 8
            message += _ND_ADDRESS_OPTION.pack(self.type.address_option, units, self.link.pack())
        return _header(FrameType.IPV6) + icmpv6_packet(self.source, self.destination, message)


@dataclass(frozen=True, slots=True)
class RouterMessage:
    """A router solicitation, a router advertisement or a redirect. These are the host's business.

    It discards one that holds a link address, since TUN has none. So `packet` is without them.
    Nor do we learn from them: not every router's daemon pads an address as RFC 4391 says.
    """

    packet: bytes
    is_redirect: bool

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        kind = body[IPV6_HEADER.size]
        start = _OPTIONS_START[kind]
        source, destination, message = _unwrap_nd(body, start)
        options = _split(message[start:])
        kept = [option for option in options if option[0] not in (_SOURCE_ADDRESS, _TARGET_ADDRESS)]
        unsummed = b"".join([message[:2], bytes(2), message[4:start], *kept])
        return cls(icmpv6_packet(source, destination, unsummed), kind == _REDIRECT)


def _unwrap_nd(packet: bytes, least: int) -> tuple[IPv6Address, IPv6Address, bytes]:
    """The source, the destination, and a message of at least that size from this very link."""
    if len(packet) < IPV6_HEADER.size + least or packet[0] >> 4 != 6:
        raise BadFrame("bad_nd")
    _, length, protocol, hop_limit, *addresses = IPV6_HEADER.unpack_from(packet)
    source, destination = map(IPv6Address, addresses)
    message = packet[IPV6_HEADER.size :][:length]
    if not least <= length == len(message) or protocol != socket.IPPROTO_ICMPV6:
        raise BadFrame("bad_nd")
    if icmpv6_checksum(source, destination, message):
        raise BadFrame("bad_checksum")
    if message[1] or hop_limit != 255:
        raise BadFrame("bad_nd")
    return source, destination, message


def _split(options: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(options):
        size = 8 * int.from_bytes(options[start + 1 : start + 2])
        if not 0 < size <= len(options) - start:
            raise BadFrame("bad_nd")
        yield options[start : start + size]
        start += size


def _find_link_address(options: bytes, wanted: int) -> LinkAddress | None:
    found = None
    for option in _split(options):
        if option[0] == wanted:
            if len(option) != _ND_ADDRESS_OPTION.size:
                raise BadFrame("bad_nd")
            found = LinkAddress.unpack(_ND_ADDRESS_OPTION.unpack(option)[2])
    if found and not found.is_node:
        raise BadFrame("bad_nd")
    return found


@dataclass(frozen=True, slots=True)
class Offer:
    """Tells another ibpy node where the sender listens for connections."""

    sender: LinkAddress
    host: IP
    port: int
    """0 declines: the sender is in datagram mode, or has no room."""
    asking: bool = False
    """The sender wants to connect, and needs an offer in return."""

    @classmethod
    def declining(cls, sender: LinkAddress) -> Self:
        return cls(sender, IPv6Address(0), 0)

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        if not body.startswith(_OFFER_VERSION):
            raise BadFrame("unknown_type")
        if len(body) < _OFFER.size:
            raise BadFrame("bad_offer")
        _, asking, sender, host, port = _OFFER.unpack_from(body)
        offer = cls(LinkAddress.unpack(sender), Gid(host).ip, port, asking)
        if not offer.sender.is_node or offer.host.is_multicast:
            raise BadFrame("bad_offer")
        return offer

    def frame(self) -> bytes:
        fields = self.asking, self.sender.pack(), Gid(self.host), self.port
        return _header(FrameType.OFFER) + _OFFER.pack(_OFFER_VERSION, *fields)


Message: TypeAlias = Arp | Nd | RouterMessage | Offer


def parse_frame(frame: bytes) -> Message:
    """Raises `BadFrame`, and nothing else, for whatever is not a well-formed message."""
    if len(frame) < HEADER_SIZE:
        raise BadFrame("runt")
    body = frame[HEADER_SIZE:]
    match int.from_bytes(frame[:2]):
        case FrameType.ARP:
            return Arp.unpack(body)
        case FrameType.IPV6 if int.from_bytes(body[IPV6_HEADER.size :][:1]) in _OPTIONS_START:
            return RouterMessage.unpack(body)
        case FrameType.IPV6:
            return Nd.unpack(body)
        case FrameType.OFFER:
            return Offer.unpack(body)
    raise BadFrame("unknown_type")


def _header(kind: FrameType) -> bytes:
    return kind.to_bytes(2) + bytes(2)
