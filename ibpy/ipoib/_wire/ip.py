"""The few IP packets that the driver reads or writes by itself."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Self

from ibpy.ipoib._packet import checksum, segment
from ibpy.ipoib._wire.addresses import BROADCAST, IP

OFFLOAD_HEADER_SIZE = 10
IPV6_HEADER = struct.Struct("!IHBB16s16s")
IPV6_MIN_MTU = 1280
DHCP_SERVER_PORT, DHCP_CLIENT_PORT = 67, 68

_IPV4_HEADER = struct.Struct("!BBHHHBBH4s4s")
_UDP_HEADER = struct.Struct("!HHHH")
_IPV4_MIN_MTU = 576
_DONT_FRAGMENT, _MORE_FRAGMENTS, _FRAGMENT_OFFSET = 0x4000, 0x2000, 0x1FFF
_ICMP_ERRORS = {3, 4, 5, 11, 12}
_FIRST_ICMPV6_QUERY = 128


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A packet from the host. The datapath has checked that its IP header is whole."""

    read: bytes
    """As TUN gave it, offload header first."""
    segment_length: int
    """The length of its longest segment."""

    @classmethod
    def of(cls, packet: bytes) -> Self:
        return cls(bytes(OFFLOAD_HEADER_SIZE) + packet, len(packet))

    @property
    def ip(self) -> memoryview:
        return memoryview(self.read)[OFFLOAD_HEADER_SIZE:]

    @property
    def is_ipv4(self) -> bool:
        return self.ip[0] >> 4 == 4

    @property
    def source(self) -> IP:
        ip = self.ip
        return IPv4Address(bytes(ip[12:16])) if self.is_ipv4 else IPv6Address(bytes(ip[8:24]))

    @property
    def destination(self) -> IP:
        ip = self.ip
        return IPv4Address(bytes(ip[16:20])) if self.is_ipv4 else IPv6Address(bytes(ip[24:40]))

    @property
    def addresses(self) -> bytes:
        """Source and destination, as they stand in the header."""
        return bytes(self.ip[12:20] if self.is_ipv4 else self.ip[8:40])

    @property
    def is_for_group(self) -> bool:
        destination = self.destination
        return destination.is_multicast or destination == BROADCAST

    @property
    def protocol(self) -> int:
        return self.ip[9 if self.is_ipv4 else 6]

    @property
    def payload(self) -> memoryview:
        return self.ip[(self.ip[0] & 0x0F) * 4 if self.is_ipv4 else IPV6_HEADER.size :]

    @property
    def reports_membership(self) -> bool:
        """Whether this is IGMP, or may be MLD."""
        if self.is_ipv4:
            return self.protocol == socket.IPPROTO_IGMP
        return self.protocol == socket.IPPROTO_HOPOPTS and self.destination.is_multicast

    @property
    def is_dhcp(self) -> bool:
        to = self.destination, int.from_bytes(self.payload[2:4])
        return self.protocol == socket.IPPROTO_UDP and to == (BROADCAST, DHCP_SERVER_PORT)


@dataclass(frozen=True, slots=True)
class Udp:
    """A datagram in one IPv4 packet."""

    source: IPv4Address
    source_port: int
    destination: IPv4Address
    destination_port: int
    payload: bytes

    @classmethod
    def unpack(cls, packet: bytes) -> Self | None:
        """None if a length or a checksum is wrong."""
        start, end = (int.from_bytes(packet[:1]) & 0x0F) * 4, int.from_bytes(packet[2:4])
        if not _IPV4_HEADER.size <= start <= end - _UDP_HEADER.size or end > len(packet):
            return None
        source, destination = IPv4Address(packet[12:16]), IPv4Address(packet[16:20])
        message = packet[start:end]
        source_port, destination_port, length, check = _UDP_HEADER.unpack_from(message)
        if length != len(message) or checksum(packet[:start]):
            return None
        if check and _udp_checksum(source, destination, message):
            return None
        return cls(source, source_port, destination, destination_port, message[_UDP_HEADER.size :])

    def pack(self) -> bytes:
        length = _UDP_HEADER.size + len(self.payload)
        message = _UDP_HEADER.pack(self.source_port, self.destination_port, length, 0)
        message += self.payload
        check = _udp_checksum(self.source, self.destination, message) or 0xFFFF  # 0 means none
        message = _with_checksum(message, 6, check)
        return _ipv4_packet(self.source, self.destination, socket.IPPROTO_UDP, message)


def _udp_checksum(source: IP, destination: IP, message: bytes) -> int:
    lengths = struct.pack("!HH", socket.IPPROTO_UDP, len(message))
    return checksum(source.packed + destination.packed + lengths + message)


def icmpv6_checksum(source: IP, destination: IP, message: bytes) -> int:
    lengths = struct.pack("!II", len(message), socket.IPPROTO_ICMPV6)
    return checksum(source.packed + destination.packed + lengths + message)


def icmpv6_packet(source: IP, destination: IP, message: bytes) -> bytes:
    """Wraps a message whose checksum field is still zero."""
    header = IPV6_HEADER.pack(
        6 << 28, len(message), socket.IPPROTO_ICMPV6, 255, source.packed, destination.packed
    )
    return header + _with_checksum(message, 2, icmpv6_checksum(source, destination, message))


def fragments(packet: Outgoing, mtu: int) -> Iterator[bytes]:
    """An IPv4 packet in pieces that fit, each as TUN would give it."""
    for whole in segment(packet.read):
        header_size, field = (whole[0] & 0x0F) * 4, int.from_bytes(whole[6:8])
        # A packet that was not meant to be cut need not have an identifier of its own.
        identifier = os.urandom(2) if field & _DONT_FRAGMENT else whole[4:6]
        payload, step = whole[header_size:], (mtu - header_size) // 8 * 8
        for start in range(0, len(payload), step):
            piece = payload[start : start + step]
            place = (field & ~_DONT_FRAGMENT) + start // 8
            place |= _MORE_FRAGMENTS if start + step < len(payload) else 0
            header = whole[:2] + (header_size + len(piece)).to_bytes(2) + identifier
            header += place.to_bytes(2) + whole[8:10] + bytes(2) + whole[12:header_size]
            yield bytes(OFFLOAD_HEADER_SIZE) + _with_checksum(header, 10, checksum(header)) + piece


def too_big(packet: Outgoing, mtu: int) -> bytes | None:
    """The ICMP error that teaches the sender this MTU, or None where none may be sent."""
    return _error(packet, (3, 4, mtu) if packet.is_ipv4 else (2, 0, mtu))


def unreachable(packet: Outgoing) -> bytes | None:
    """The ICMP error for a neighbour that does not answer, or None where none may be sent."""
    if packet.destination.is_multicast:
        return None
    return _error(packet, (3, 1, 0) if packet.is_ipv4 else (1, 3, 0))


def _error(packet: Outgoing, fields: tuple[int, int, int]) -> bytes | None:
    if not _may_answer(packet):
        return None
    # The error comes in from the link, where the host would refuse its own IPv4 address.
    source, destination = packet.destination, packet.source
    message = struct.pack("!BBxxI", *fields)
    if not packet.is_ipv4:
        message += packet.ip[: IPV6_MIN_MTU - IPV6_HEADER.size - len(message)]
        return icmpv6_packet(destination if source.is_multicast else source, destination, message)
    message += packet.ip[: _IPV4_MIN_MTU - _IPV4_HEADER.size - len(message)]
    message = _with_checksum(message, 2, checksum(message))
    return _ipv4_packet(source, destination, socket.IPPROTO_ICMP, message)


def _ipv4_packet(source: IP, destination: IP, protocol: int, message: bytes) -> bytes:
    length = _IPV4_HEADER.size + len(message)
    header = _IPV4_HEADER.pack(
        0x45, 0, length, 0, 0, 64, protocol, 0, source.packed, destination.packed
    )
    return _with_checksum(header, 10, checksum(header)) + message


def _may_answer(packet: Outgoing) -> bool:
    """RFC 1122, section 3.2.2, and RFC 4443, section 2.4."""
    if packet.source.is_unspecified or packet.source.is_multicast:
        return False
    kind = int.from_bytes(packet.payload[:1])
    if not packet.is_ipv4:
        return packet.protocol != socket.IPPROTO_ICMPV6 or kind >= _FIRST_ICMPV6_QUERY
    return not (
        packet.is_for_group
        or int.from_bytes(packet.ip[6:8]) & _FRAGMENT_OFFSET
        or (packet.protocol == socket.IPPROTO_ICMP and kind in _ICMP_ERRORS)
    )


def _with_checksum(data: bytes, offset: int, value: int) -> bytes:
    return data[:offset] + value.to_bytes(2) + data[offset + 2 :]
