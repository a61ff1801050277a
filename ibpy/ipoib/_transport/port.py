"""The attributes of a port that a link is built on. When one changes, the link is rebuilt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from ibpy.verbs import Device, Feature, GidEntry, LinkLayer
from ibpy.verbs._internal import site


@dataclass(frozen=True, slots=True)
class PortAttributes:
    infiniband: bool
    source: GidEntry
    lid: int
    mtu: int
    pkey: int
    pkey_index: int

    @classmethod
    def read(cls, device: Device, pkey: int | None) -> Self:
        """Raises if the port is not active, has no GID, or is not in the partition."""
        port = device.port
        info = port.require_active()
        pkey = pkey or site.pkey(port)
        index = port.pkey_index(pkey) if pkey else 0
        infiniband = info.link_layer is LinkLayer.INFINIBAND
        pkey = port._pkey_at(index)
        return cls(infiniband, port.select_gid(), info.lid, info.active_mtu, pkey, index)


def has_datagram_mode(device: Device) -> bool:
    """It needs a broadcast group as well as UD, and bnxt_re has only UD."""
    return device.supports(Feature.MULTICAST)


def is_roce(device: Device) -> bool:
    return has_datagram_mode(device) and device.port.query().link_layer is LinkLayer.ETHERNET
