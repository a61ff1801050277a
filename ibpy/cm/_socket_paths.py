"""What rdma_cm would settle in the kernel: a pair of GIDs, and the path between them."""

from __future__ import annotations

import dataclasses
import errno
from collections.abc import Sequence
from contextlib import suppress

from ibpy._errors import Timeout, VerbsError
from ibpy._rdmacm import IpAddress, is_infiniband, resolve_route
from ibpy.cm._draft import words
from ibpy.cm._errors import HandshakeError, Unreachable
from ibpy.cm._messages import MAX_GIDS, PortGid
from ibpy.verbs import Gid, GidEntry, GidType, Path, Port
from ibpy.verbs._internal import _warn_no_sa

_LONGEST_LOOKUP = 5.0


def usable_gids(port: Port, local: IpAddress) -> list[GidEntry]:
    """One GID of each kind, best first. The address that the socket uses is the best."""
    if port.device._gid_index is not None:
        return [port.select_gid()]
    table = port.gids()
    in_use = local.ip if any(entry.gid.ip == local.ip for entry in table) else None
    by_kind: dict[object, GidEntry] = {}
    for entry in (port.select_gid(address=in_use), *sorted(table, key=_merit)):
        by_kind.setdefault(_kind(on_wire(entry)), entry)
    return list(by_kind.values())[:MAX_GIDS]


def on_wire(entry: GidEntry) -> PortGid:
    return PortGid(int(entry.type), entry.gid)


def pair_gids(ours: Sequence[GidEntry], theirs: Sequence[PortGid]) -> tuple[GidEntry, int]:
    """Our GID, and the place of the client's first that can talk to it."""
    for choice, offered in enumerate(theirs):
        for entry in ours:
            if can_talk(on_wire(entry), offered):
                return entry, choice
    raise HandshakeError(
        f"no GIDs match: the client has {_describe(theirs)}, "
        f"the listener {_describe([on_wire(entry) for entry in ours])}"
    )


def can_talk(first: PortGid, second: PortGid) -> bool:
    return _kind(first) == _kind(second)


def find_path(port: Port, guess: Path, tcp_port: int, timeout: float) -> Path:
    """The fabric's own path between the GIDs of `guess`, which serves if nobody can be asked."""
    timeout = min(timeout, _LONGEST_LOOKUP)
    if is_infiniband(port):
        path = _ask_sa(port, guess, tcp_port, timeout)
    else:
        path = _ask_rdma_cm(port, guess, timeout)
    return dataclasses.replace(path, mtu=min(path.mtu, guess.mtu))


def _ask_sa(port: Port, guess: Path, tcp_port: int, timeout: float) -> Path:
    from ibpy.sa import NoPath, service_id
    from ibpy.sa._internal import shared_client

    try:
        return shared_client(port.device.name, port.number).path(
            guess.dgid,
            sgid=guess.sgid,
            pkey=guess.pkey,
            service_id=service_id(tcp_port),
            qos_class=guess.traffic_class or None,
            timeout=timeout,
        )
    except NoPath as error:
        raise Unreachable(errno.EHOSTUNREACH, words(error)) from error
    except (VerbsError, Timeout):
        _warn_no_sa(port)
        return guess


def _ask_rdma_cm(port: Port, guess: Path, timeout: float) -> Path:
    with suppress(VerbsError, Timeout):
        return resolve_route(
            port, guess.dgid, source=guess.sgid, traffic_class=guess.traffic_class, timeout=timeout
        )
    return guess


def _kind(gid: PortGid) -> tuple[object, ...]:
    """RoCE v2 is routed by IP, so both ends need the same family and scope."""
    ip = gid.gid.ip
    return (
        (gid.type, ip.version, ip.version == 6 and ip.is_link_local)
        if gid.type == GidType.ROCE_V2
        else (gid.type,)
    )


def _merit(entry: GidEntry) -> tuple[object, ...]:
    return entry.type is not GidType.ROCE_V2, entry.gid.ip.is_link_local, entry.gid.ip.version


def _describe(gids: Sequence[PortGid]) -> str:
    names = ("IB", "RoCE v1", "RoCE v2")
    return " and ".join(f"{Gid(gid).ip} ({names[kind]})" for kind, gid in gids)
