"""What the user asked for, checked before anything is made."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import ip_interface
from typing import Literal, NamedTuple, TypeAlias, get_args

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int, quoted
from ibpy.ipoib._wire.addresses import BROADCAST, IPInterface

Mode: TypeAlias = Literal["datagram", "connected"]
MODES = get_args(Mode)

DEFAULT_PORT = 4755  # the number of the RFC on connected mode
DEFAULT_QUEUE_DEPTH = 512
MIN_MTU = 68
CONNECTED_MTU = 65520
MAX_CONNECTIONS = 64
MAX_TUN_QUEUES = 64


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


HostPortLike: TypeAlias = str | tuple[str, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    name: str
    addresses: tuple[IPInterface, ...]
    dhcp: bool
    mtu: int | None
    pkey: int | None
    qkey: int | None
    sl: int | None
    mode: Mode
    peers: tuple[HostPort, ...]
    listen: HostPort | None
    queue_depth: int
    queues: int


def parse_name(name: str) -> str:
    if not re.fullmatch(r"[!-~]{1,15}", name) or re.search(r"[/:%]|^\.\.?$", name):
        raise InvalidArgument(
            f"{quoted(name)} cannot name an interface; use 1 to 15 letters, digits or signs"
            " other than / : and %, such as ib0"
        )
    return name


def parse_addresses(addresses: Iterable[str | IPInterface] | str) -> tuple[IPInterface, ...]:
    values = [addresses] if isinstance(addresses, str) else addresses
    return tuple(dict.fromkeys(_parse_address(str(value).strip()) for value in values))


def _parse_address(text: str) -> IPInterface:
    try:
        address = ip_interface(text)
    except ValueError:
        address = None
    if address is None or "/" not in text or "%" in text:
        raise InvalidArgument(
            f"{quoted(text)} is not an address with a prefix length;"
            " write it like 203.0.113.1/24 or 2001:db8::1/64"
        )
    ip = address.ip
    if ip.is_multicast or ip.is_unspecified or ip.is_loopback or ip == BROADCAST:
        raise InvalidArgument(f"{ip} cannot be a host's address; use one like 203.0.113.1/24")
    return address


def parse_mode(mode: Mode | None, *, connects: bool) -> Mode:
    """`connects` says that peers or an address to listen on were given."""
    if mode is None:
        return "connected" if connects else "datagram"
    if mode not in MODES:
        raise InvalidArgument(f"mode must be datagram or connected, not {quoted(mode)}")
    if connects and mode == "datagram":
        raise InvalidArgument("peers and listening need connected mode; use --mode connected")
    return mode


def parse_peers(peers: Iterable[HostPortLike] | str) -> tuple[HostPort, ...]:
    values = [peers] if isinstance(peers, str) else peers
    parsed = tuple(dict.fromkeys(parse_host_port(value, min_port=1) for value in values))
    if len(parsed) > MAX_CONNECTIONS:
        raise InvalidArgument(f"a link takes at most {MAX_CONNECTIONS} peers, not {len(parsed)}")
    return parsed


def parse_host_port(value: HostPortLike, *, min_port: int = 0) -> HostPort:
    """Reads HOST, HOST:PORT, an IPv6 address, or [ADDRESS]:PORT."""
    port: int | str
    if not isinstance(value, str):
        host, port = value
    elif match := re.fullmatch(r"\[(.*)\](?::(.*))?|([^:]*):([^:]*)", value.strip()):
        host, port = match[1] or match[3] or "", match[2] or match[4] or DEFAULT_PORT
    else:
        host, port = value.strip(), DEFAULT_PORT
    if not re.fullmatch(r"[\w:%-]{1,63}(\.[\w:%-]{1,63}){0,16}\.?", host, re.ASCII):
        raise InvalidArgument(
            f"{quoted(value)} is not HOST[:PORT]; write it like 198.51.100.2 or [2001:db8::2]:4755"
        )
    return HostPort(host, parse_int("a port", port, min_port, 65535))
