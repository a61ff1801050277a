"""Choosing a pair of GIDs that reach each other, where each end can tell the other what it has."""

from __future__ import annotations

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, Protocol, TypeAlias

from ibpy import _rdmacm
from ibpy._paths.lookup import ROUTE_TIMEOUT, resolver
from ibpy._runtime import deadline_after, time_left
from ibpy.verbs import Gid, GidEntry, GidType, Port
from ibpy.verbs._internal import PathRequest, is_foreign

IP: TypeAlias = IPv4Address | IPv6Address


class TypedGid(Protocol):
    @property
    def type(self) -> int: ...

    @property
    def gid(self) -> Gid: ...


class GidPair(NamedTuple):
    ours: GidEntry
    theirs: Gid
    choice: int
    """Where `theirs` is in the peer's list."""


def usable_gids(port: Port, preferred: IP) -> list[GidEntry]:
    """Best first: that of the `preferred` address, one of each other kind, and then the rest."""
    if port.device._gid_index is not None:
        return [port.select_gid()]
    table = port.gids()
    table = [entry for entry in table if not is_foreign(entry)] or table
    table.sort(key=lambda entry: (entry.gid.ip != preferred, *_rank(entry)))
    by_kind: dict[object, GidEntry] = {}
    for entry in table or [port.select_gid()]:  # which explains an empty table
        by_kind.setdefault(_kind(entry), entry)
    return [*by_kind.values(), *(entry for entry in table if entry not in by_kind.values())]


def possible_pairs(ours: Sequence[GidEntry], theirs: Sequence[TypedGid]) -> list[GidPair]:
    """In the peer's order of preference."""
    return [
        GidPair(entry, offered.gid, choice)
        for choice, offered in enumerate(theirs)
        for entry in ours
        if can_pair(entry, offered)
    ]


async def choose_pair(
    port: Port, pairs: Sequence[GidPair], proven: tuple[IP, IP], timeout: float
) -> GidPair:
    """The `proven` addresses, else two in one subnet, else two with a route, else the first."""
    first = pairs[0]
    is_proven = (first.ours.gid.ip, first.theirs.ip) == proven
    if len(pairs) == 1 or is_proven or first.ours.type is GidType.IB or not first.ours.ifindex:
        return first
    networks = {each.address.ip: each.network for each in _rdmacm.interface_addresses()}
    for pair in pairs:
        network, peer = networks.get(pair.ours.gid.ip), pair.theirs.ip
        if network and peer in network and not (peer.version == 6 and peer.is_link_local):
            return pair
    deadline = deadline_after(timeout)
    for pair in pairs:
        request = PathRequest(port, pair.ours.gid, pair.theirs)
        path = await resolver.look_up(request, min(time_left(deadline), ROUTE_TIMEOUT))
        if path.sl_source == "route":  # so the peer, or a router to it, answers ARP on this port
            return pair
    return first


def can_pair(first: TypedGid, second: TypedGid) -> bool:
    return _kind(first) == _kind(second)


def _kind(entry: TypedGid) -> tuple[object, ...]:
    """RoCE v2 is routed by IP, so both ends need the same family and scope."""
    ip = entry.gid.ip
    if entry.type != GidType.ROCE_V2:
        return (entry.type,)
    return entry.type, ip.version, ip.version == 6 and ip.is_link_local


def _rank(entry: GidEntry) -> tuple[object, ...]:
    return entry.type is not GidType.ROCE_V2, entry.gid.ip.is_link_local, entry.gid.ip.version
