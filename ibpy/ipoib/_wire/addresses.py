"""Link addresses, and the InfiniBand groups that stand for IP groups (RFC 4391, sections 4-9)."""

from __future__ import annotations

from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface
from typing import NamedTuple, Self, TypeAlias

from ibpy.verbs import Gid
from ibpy.verbs._internal import FULL_MEMBER, LINK_LOCAL_PREFIX

IP: TypeAlias = IPv4Address | IPv6Address
IPInterface: TypeAlias = IPv4Interface | IPv6Interface

MULTICAST_QPN = 0xFFFFFF
UNSPECIFIED = IPv4Address("0.0.0.0")
BROADCAST = IPv4Address("255.255.255.255")
ALL_HOSTS = IPv4Address("224.0.0.1")
ALL_NODES = IPv6Address("ff02::1")
ALL_ROUTERS = IPv6Address("ff02::2")

_SOLICITED_NODES = int(IPv6Address("ff02::1:ff00:0"))
_UNIVERSAL_BIT = 0x02 << 56


@dataclass(frozen=True, order=True, slots=True)
class LinkAddress:
    """A queue pair on a port, or a multicast group."""

    qp_num: int
    gid: Gid
    flags: int = field(default=0, compare=False)
    """Ours are always 0: a Linux peer that saw the connected-mode flag would never use UD."""

    @classmethod
    def unpack(cls, raw: bytes) -> Self:
        return cls(int.from_bytes(raw[1:4]), Gid(raw[4:20]), raw[0])

    def pack(self) -> bytes:
        return bytes([self.flags]) + self.qp_num.to_bytes(3) + self.gid

    @property
    def is_group(self) -> bool:
        return self.qp_num == MULTICAST_QPN

    @property
    def is_node(self) -> bool:
        """Whether a neighbour could have this address. QPs 0 and 1 are for management."""
        return 1 < self.qp_num < MULTICAST_QPN and not self.gid.is_multicast

    def __str__(self) -> str:
        return str(self.gid) if self.is_group else f"{self.qp_num:#08x}@{self.gid}"


class Ipv4Route(NamedTuple):
    destination: IPv4Network
    gateway: IPv4Address | None
    """None if the destination is on the link."""


def group_address(ip: IP, pkey: int) -> LinkAddress:
    """The group of an IP multicast address, or of `BROADCAST`, in a partition."""
    if ip.version == 6:
        signature, group = b"\x60\x1b", int(ip) % 2**80
    else:
        signature, group = b"\x40\x1b", int(ip) if ip == BROADCAST else int(ip) % 2**28
    mgid = b"\xff\x12" + signature + (pkey | FULL_MEMBER).to_bytes(2) + group.to_bytes(10)
    return LinkAddress(MULTICAST_QPN, Gid(mgid))


def solicited_node(ip: IPv6Address) -> IPv6Address:
    return IPv6Address(_SOLICITED_NODES | int(ip) % 2**24)


def link_local(guid: int) -> IPv6Interface:
    return IPv6Interface((LINK_LOCAL_PREFIX << 64 | guid | _UNIVERSAL_BIT, 64))
