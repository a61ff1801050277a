"""The socket addresses that rdma_cm takes and gives."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple, Self

from ibpy._errors import VerbsError
from ibpy.verbs import Gid
from ibpy.verbs._internal import ffi, lib

_AF_IB = 27
_FAMILY = struct.Struct("=H")
_SCOPE = struct.Struct("=I")
_IPV4 = struct.Struct("!H4s8x")
_IPV6 = struct.Struct("!H4x16s")
_INFINIBAND = struct.Struct("!H4x16sQQ8x")
_SIZES = {socket.AF_INET: 16, socket.AF_INET6: 28}


class IpAddress(NamedTuple):
    ip: IPv4Address | IPv6Address
    port: int = 0
    ifindex: int = 0
    """The interface that a link-local IPv6 address is on."""

    def pack(self) -> bytes:
        """As `struct sockaddr_in` or `sockaddr_in6`."""
        if self.ip.version == 4:
            return _FAMILY.pack(socket.AF_INET) + _IPV4.pack(self.port, self.ip.packed)
        scope = _SCOPE.pack(self.ifindex if self.ip.is_link_local else 0)
        return _FAMILY.pack(socket.AF_INET6) + _IPV6.pack(self.port, self.ip.packed) + scope

    @classmethod
    def unpack(cls, raw: bytes) -> Self:
        if _FAMILY.unpack_from(raw) == (socket.AF_INET,):
            port, packed = _IPV4.unpack_from(raw, _FAMILY.size)
            return cls(IPv4Address(packed), port)
        port, packed = _IPV6.unpack_from(raw, _FAMILY.size)
        (ifindex,) = _SCOPE.unpack_from(raw, _FAMILY.size + _IPV6.size)
        return cls(Gid(packed).ip, port, ifindex)

    @property
    def host(self) -> str:
        scoped = self.ifindex and self.ip.version == 6 and self.ip.is_link_local
        return f"{self.ip}%{self.ifindex}" if scoped else str(self.ip)

    def __str__(self) -> str:
        if not self.port:
            return self.host
        return f"[{self.host}]:{self.port}" if self.ip.version == 6 else f"{self.host}:{self.port}"


class GidAddress(NamedTuple):
    """An InfiniBand port by its GID, which works where the port has no IP address."""

    gid: Gid
    pkey: int
    service_id: int = 0

    def pack(self) -> bytes:
        """As `struct sockaddr_ib`."""
        service_mask = 2**64 - 1 if self.service_id else 0
        fields = _INFINIBAND.pack(self.pkey, self.gid, self.service_id, service_mask)
        return _FAMILY.pack(_AF_IB) + fields

    def __str__(self) -> str:
        return str(self.gid)


class InterfaceAddress(NamedTuple):
    interface: str
    address: IpAddress
    netmask: IPv4Address | IPv6Address

    @property
    def network(self) -> IPv4Network | IPv6Network:
        return ip_network((self.address.ip, int(self.netmask).bit_count()), strict=False)


def interface_addresses() -> Iterator[InterfaceAddress]:
    head = ffi.new("struct ifaddrs **")
    try:
        if lib.getifaddrs(head):
            raise VerbsError(ffi.errno, f"cannot list network interfaces: {os.strerror(ffi.errno)}")
        entry = head[0]
        while entry:
            if entry.ifa_addr and (size := _SIZES.get(entry.ifa_addr.sa_family)):
                address, netmask = (
                    IpAddress.unpack(bytes(ffi.buffer(raw, size)))
                    for raw in (entry.ifa_addr, entry.ifa_netmask)
                )
                label = os.fsdecode(ffi.string(entry.ifa_name))  # an alias is eth0:1
                yield InterfaceAddress(label.partition(":")[0], address, netmask.ip)
            entry = entry.ifa_next
    finally:
        lib.freeifaddrs(head[0])


def interface_of(address: IpAddress) -> str | None:
    """The name of the network interface that holds this local address."""
    holders = (each for each in interface_addresses() if each.address.host == address.host)
    return next((each.interface for each in holders), None)
