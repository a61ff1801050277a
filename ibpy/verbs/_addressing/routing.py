"""Choosing the path to an endpoint, and putting a path into the form that the device takes."""

from __future__ import annotations

import errno
from dataclasses import replace
from typing import Any

from ibpy._errors import InvalidArgument, NotSupported, StateError
from ibpy.verbs._addressing import site
from ibpy.verbs._addressing.resolver import PathRequest
from ibpy.verbs._devices.port import GidEntry, Port, PortInfo, can_reach
from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._enums import LinkLayer
from ibpy.verbs._identifiers import DEFAULT_PKEY, Gid, same_partition
from ibpy.verbs._path import Path, rate_code
from ibpy.verbs._ring import Completion

GRH_SIZE = 40

_ROCE_TTL = 64


def source_for(port: Port, info: PortInfo, peer: Gid, gid_index: int | None) -> GidEntry:
    """The peer expects the GID in our endpoint, so another is taken only if that cannot work."""
    source = port.select_gid(index=gid_index)
    if info.link_layer == LinkLayer.INFINIBAND or can_reach(source.gid, peer):
        return source
    source = port.select_gid(peer=peer, index=gid_index)
    if source.gid.ip.version != peer.ip.version:
        raise StateError(
            errno.EAFNOSUPPORT,
            f"{port} cannot reach GID {peer} from GID {source}: one is IPv4 and the other IPv6; "
            "give both ends an address of one kind, or choose with gid_index=",
        )
    return source


def pkey_for(port: Port, peer: Endpoint) -> int:
    """Both ends apply this rule, so one that is outside the default partition leads the other."""
    return port._pkey_at(0) if same_partition(peer.pkey, DEFAULT_PKEY) else peer.pkey


def path_request(
    port: Port,
    peer: Endpoint,
    pkey: int | None,
    gid_index: int | None,
    traffic_class: int | None = None,
) -> PathRequest:
    source = source_for(port, port.require_active(), peer.gid, gid_index).gid
    pkey = pkey or pkey_for(port, peer)
    port.pkey_index(pkey)  # an absent partition fails here, with the table, and not at the SA
    return PathRequest(
        port, source, peer.gid, dlid=peer.lid, pkey=pkey, mtu=peer.mtu, traffic_class=traffic_class
    )


def with_site_sl(path: Path) -> Path:
    return with_overrides(path, site.sl(), None)


def with_overrides(path: Path, sl: int | None, traffic_class: int | None) -> Path:
    if sl is not None:
        path = replace(path, sl=sl, sl_source="override")
    return path if traffic_class is None else replace(path, traffic_class=traffic_class)


def path_back(port: Port, received: Completion, grh: bytes, pkey: int) -> Path:
    """The path to the sender of a datagram, from its completion and its first 40 bytes."""
    info = port.query()
    ethernet = info.link_layer == LinkLayer.ETHERNET
    if not (received.has_grh if ethernet else received.slid):
        raise NotSupported(
            errno.EOPNOTSUPP, f"{port} did not say who sent the datagram; send to its endpoint"
        )
    slid = info.lid | received._path_bits
    path = Path(dgid=Gid(bytes(16)), dlid=received.slid, slid=slid, sl=received.sl, pkey=pkey)
    if not received.has_grh:
        return path
    if ethernet and _holds_ipv4(grh):
        sender, asked = (Gid(bytes(10) + b"\xff\xff" + ip) for ip in (grh[32:36], grh[36:40]))
        path = replace(path, traffic_class=grh[21])
    else:
        sender, asked, word = Gid(grh[8:24]), Gid(grh[24:40]), int.from_bytes(grh[:4])
        traffic_class, flow_label = word >> 20 & 0xFF, word & 0xFFFFF
        path = replace(path, traffic_class=traffic_class, flow_label=flow_label, hop_limit=0xFF)
    return replace(path, dgid=sender, sgid=None if asked.is_multicast else asked)


def _holds_ipv4(grh: bytes) -> bool:
    """RoCE v2 puts an IPv4 header in the last 20 bytes, and anything at all before it."""
    if grh[0] >> 4 != 6:
        return True
    return grh[20] == 0x45 and int.from_bytes(grh[20:]) % 0xFFFF == 0  # a correct checksum


def fill_address(vector: Any, port: Port, path: Path, gid_index: int | None = None) -> None:
    """Fills a `struct ibv_ah_attr`."""
    info = port.query()
    ethernet = info.link_layer == LinkLayer.ETHERNET
    if ethernet and not any(path.dgid):
        raise InvalidArgument(f"{port} is Ethernet, so the path needs a destination GID")
    if not ethernet and not path.dlid:
        raise InvalidArgument(
            f"{port} is InfiniBand, so the path to {path.dgid} needs a dlid; "
            "take it from ibpy.sa, and check that the peer is on InfiniBand too"
        )
    vector.port_num = port.number
    vector.dlid, vector.sl = path.dlid, path.sl
    vector.src_path_bits = path.slid & ((1 << info.lmc) - 1)
    vector.static_rate = rate_code(path.rate_gbps)
    if ethernet or info.grh_required or path.hop_limit or path.dgid.is_multicast:
        source = port.select_gid(address=path.sgid, peer=path.dgid, index=gid_index)
        vector.is_global = 1
        vector.grh.dgid.raw = bytes(path.dgid)
        vector.grh.sgid_index = source.index
        vector.grh.hop_limit = path.hop_limit or (_ROCE_TTL if ethernet else 0)
        vector.grh.flow_label, vector.grh.traffic_class = path.flow_label, path.traffic_class
