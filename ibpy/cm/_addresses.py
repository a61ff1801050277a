"""Hosts and ports as callers write them, and as sockets want them."""

from __future__ import annotations

import errno
import socket
from ipaddress import ip_address
from typing import Any, TypeAlias

from ibpy._errors import InvalidArgument
from ibpy._rdmacm import IpAddress, interface_of
from ibpy._text import parse_int, printable, quoted
from ibpy.cm._errors import Unreachable
from ibpy.verbs import Gid

Address: TypeAlias = tuple[str, int] | str
"""`(host, port)`, "host:port" or "[2001:db8::1]:port"."""


def split(address: Address, *, lowest_port: int) -> tuple[str, int]:
    host: object
    port: int | str
    if isinstance(address, str):
        host, colon, port = address.strip().rpartition(":")
        well_formed = colon and (":" not in host or host.startswith("["))
    else:
        # An IPv6 socket's own address has four parts.
        well_formed = isinstance(address, tuple | list) and len(address) in (2, 4)
        host, port = address[:2] if well_formed else ("", 0)
    if not well_formed:
        raise InvalidArgument(
            f'an address is (host, port), "host:port" or "[IPv6]:port", not {quoted(address)}'
        )
    name = "" if host is None else str(host).strip().removeprefix("[").removesuffix("]")
    if not isinstance(address, str) and len(address) == 4 and address[3] and "%" not in name:
        name += f"%{parse_int('a scope', address[3], 0, 2**32 - 1)}"
    return name, parse_int("a port", port, lowest_port, 65535)


def join(host: str, port: int) -> str:
    return printable(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def literal(host: str, port: int) -> list[IpAddress]:
    """The address if `host` needs no name server, else nothing."""
    try:
        ip_address(host)
    except ValueError:
        return []
    return look_up(host, port)


def local(source: str) -> IpAddress:
    found = literal(str(source).strip(), 0)
    if not found or not (found[0].ip.is_loopback or interface_of(found[0])):
        hint = f"; {why}" if found and (why := lacks_scope(found[0])) else ""
        raise InvalidArgument(
            f"source must be an IP address of this host, not {quoted(source)}{hint}"
        )
    return found[0]


def look_up(host: str, port: int) -> list[IpAddress]:
    """An empty host stands for every interface, in IPv4 and in IPv6."""
    try:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (socket.gaierror, ValueError) as error:
        cause = getattr(error, "strerror", "not a host name")
        raise Unreachable(errno.ENOENT, f"cannot resolve {quoted(host)}: {cause}") from None
    return list(dict.fromkeys(from_socket(entry[4]) for entry in found))


def lacks_scope(address: IpAddress) -> str | None:
    """What to tell whoever gave a link-local address without its interface."""
    if address.ip.version == 6 and address.ip.is_link_local and not address.ifindex:
        return f"a link-local address needs its interface, as in {address.ip}%eth0"
    return None


def from_socket(address: tuple[Any, ...]) -> IpAddress:
    return IpAddress(Gid(address[0]).ip, address[1], address[3] if len(address) > 2 else 0)


def for_socket(address: IpAddress) -> tuple[Any, ...]:
    scope = () if address.ip.version == 4 else (0, address.ifindex)
    return str(address.ip), address.port, *scope


def new_socket(address: IpAddress, kind: int = socket.SOCK_STREAM) -> socket.socket:
    family = socket.AF_INET if address.ip.version == 4 else socket.AF_INET6
    return socket.socket(family, kind | socket.SOCK_NONBLOCK)


def source_for(destination: IpAddress) -> IpAddress:
    """The address that the routing table gives to packets for `destination`. Nothing is sent."""
    try:
        with new_socket(destination, socket.SOCK_DGRAM) as probe:
            probe.connect(for_socket(destination))
            return from_socket(probe.getsockname())._replace(port=0)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        cause = lacks_scope(destination) or error.strerror
        raise Unreachable(error.errno, f"cannot reach {destination}: {cause}") from None
