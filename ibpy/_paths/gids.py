"""Choosing a pair of GIDs that can talk, where each end can tell the other what it has."""

from __future__ import annotations

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import Protocol

from ibpy.verbs import Gid, GidEntry, GidType, Port


class TypedGid(Protocol):
    @property
    def type(self) -> int: ...

    @property
    def gid(self) -> Gid: ...


def usable_gids(port: Port, preferred: IPv4Address | IPv6Address) -> list[GidEntry]:
    """One GID of each kind, best first. That of the `preferred` address is the best."""
    if port.device._gid_index is not None:
        return [port.select_gid()]
    table = port.gids()
    address = preferred if any(entry.gid.ip == preferred for entry in table) else None
    by_kind: dict[object, GidEntry] = {}
    for entry in (port.select_gid(address=address), *sorted(table, key=_rank)):
        by_kind.setdefault(_kind(entry), entry)
    return list(by_kind.values())


def first_pair(ours: Sequence[GidEntry], theirs: Sequence[TypedGid]) -> tuple[GidEntry, int] | None:
    """Our GID, and the index of the peer's first that can talk to it."""
    for index, offered in enumerate(theirs):
        for entry in ours:
            if can_pair(entry, offered):
                return entry, index
    return None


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
