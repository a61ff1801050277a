"""The records of the subnet administrator, laid out as in chapter 15 of the InfiniBand standard.

A selector says how the field after it is compared: 0 greater, 1 less, 2 exactly, 3 the best.
"""

# ruff: noqa: RUF009 (the defaults are field declarations)

from __future__ import annotations

from dataclasses import dataclass

from ibpy.sa._layout import Record, bits, gid
from ibpy.verbs import Gid

GREATER, LESS, EXACTLY, BEST = range(4)


@dataclass(frozen=True, slots=True, kw_only=True)
class PathRecord(Record):
    """One way from a port to another."""

    ATTRIBUTE = 0x35
    SIZE = 64

    service_id: int = bits(0, 64, 0, 1)
    dgid: Gid = gid(64, 2)
    sgid: Gid = gid(192, 3)
    dlid: int = bits(320, 16, 4)
    slid: int = bits(336, 16, 5)
    raw_traffic: int = bits(352, 1, 6)
    flow_label: int = bits(356, 20, 8)
    hop_limit: int = bits(376, 8, 9)
    traffic_class: int = bits(384, 8, 10)
    reversible: int = bits(392, 1, 11)
    numb_path: int = bits(393, 7, 12)
    pkey: int = bits(400, 16, 13)
    qos_class: int = bits(416, 12, 14)
    sl: int = bits(428, 4, 15)
    mtu_selector: int = bits(432, 2, 16)
    mtu: int = bits(434, 6, 17)
    rate_selector: int = bits(440, 2, 18)
    rate: int = bits(442, 6, 19)
    packet_lifetime_selector: int = bits(448, 2, 20)
    packet_lifetime: int = bits(450, 6, 21)
    preference: int = bits(456, 8, 22)


@dataclass(frozen=True, slots=True, kw_only=True)
class MCMemberRecord(Record):
    """A multicast group, and one port's membership of it."""

    ATTRIBUTE = 0x38
    SIZE = 52

    mgid: Gid = gid(0, 0)
    port_gid: Gid = gid(128, 1)
    qkey: int = bits(256, 32, 2)
    mlid: int = bits(288, 16, 3)
    mtu_selector: int = bits(304, 2, 4)
    mtu: int = bits(306, 6, 5)
    traffic_class: int = bits(312, 8, 6)
    pkey: int = bits(320, 16, 7)
    rate_selector: int = bits(336, 2, 8)
    rate: int = bits(338, 6, 9)
    packet_lifetime_selector: int = bits(344, 2, 10)
    packet_lifetime: int = bits(346, 6, 11)
    sl: int = bits(352, 4, 12)
    flow_label: int = bits(356, 20, 13)
    hop_limit: int = bits(376, 8, 14)
    scope: int = bits(384, 4, 15)
    join_state: int = bits(388, 4, 16)
    proxy_join: int = bits(392, 1, 17)


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeRecord(Record):
    """A node, as seen through one of its ports. `node_type` is 1 (CA), 2 (switch) or 3 (router)."""

    ATTRIBUTE = 0x11
    SIZE = 108

    lid: int = bits(0, 16, 0)
    base_version: int = bits(32, 8, 2)
    class_version: int = bits(40, 8, 3)
    node_type: int = bits(48, 8, 4)
    port_count: int = bits(56, 8, 5)
    system_guid: int = bits(64, 64, 6)
    node_guid: int = bits(128, 64, 7)
    port_guid: int = bits(192, 64, 8)
    pkey_capacity: int = bits(256, 16, 9)
    device_id: int = bits(272, 16, 10)
    revision: int = bits(288, 32, 11)
    local_port: int = bits(320, 8, 12)
    vendor_id: int = bits(328, 24, 13)
    description: str = bits(352, 512, 14, default="")


@dataclass(frozen=True, slots=True, kw_only=True)
class SL2VLRecord(Record):
    """The virtual lane of each service level. The two ports matter only on a switch."""

    ATTRIBUTE = 0x13
    SIZE = 16

    lid: int = bits(0, 16, 0)
    input_port: int = bits(16, 8, 1)
    output_port: int = bits(24, 8, 2)
    table: bytes = bits(64, 64, default=bytes(8))

    @property
    def vls(self) -> tuple[int, ...]:
        """By SL. A packet whose SL maps to VL 15 is dropped."""
        return tuple(vl for byte in self.table for vl in divmod(byte, 16))


@dataclass(frozen=True, slots=True, kw_only=True)
class ClassPortInfo(Record):
    """What the SA can do, and in a redirect, where it is."""

    ATTRIBUTE = 0x01
    SIZE = 72

    base_version: int = bits(0, 8)
    class_version: int = bits(8, 8)
    capability_mask: int = bits(16, 16)
    capability_mask2: int = bits(32, 27)
    response_time: int = bits(59, 5)
    redirect_gid: Gid = gid(64)
    redirect_traffic_class: int = bits(192, 8)
    redirect_sl: int = bits(200, 4)
    redirect_flow_label: int = bits(204, 20)
    redirect_lid: int = bits(224, 16)
    redirect_pkey: int = bits(240, 16)
    redirect_qpn: int = bits(264, 24)
    redirect_qkey: int = bits(288, 32)
