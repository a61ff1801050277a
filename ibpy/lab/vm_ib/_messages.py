"""What passes through /dev/ibport. ibport.c has the same definitions."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple, Self

from ibpy.verbs import Port

DEVICE = "/dev/ibport"
HEADER = struct.Struct("=5I2H4B16s")
MAX_MTU = 4096

_MAX_PKEYS = 64
_ATTRIBUTES = struct.Struct(f"=16s5H{_MAX_PKEYS}H")


class Type(IntEnum):
    CREATE_QP = 0
    MODIFY_QP = 1
    DESTROY_QP = 2
    ATTACH = 3
    DETACH = 4
    DATAGRAM = 5
    PORT = 6
    EVENT = 7


class Header(NamedTuple):
    """The address is that of the far end, or of the group."""

    type: int
    qpn: int = 0
    remote_qpn: int = 0
    qkey: int = 0
    flow_label: int = 0
    lid: int = 0
    pkey_index: int = 0
    sl: int = 0
    has_grh: bool = False
    hop_limit: int = 0
    traffic_class: int = 0
    gid: bytes = b""

    @classmethod
    def unpack(cls, message: bytes) -> Self:
        return cls._make(HEADER.unpack_from(message))

    def pack(self) -> bytes:
        return HEADER.pack(*self)


def port_attributes(port: Port) -> bytes:
    info, pkeys = port.query(), (port.pkeys() + [0] * _MAX_PKEYS)[:_MAX_PKEYS]
    return _ATTRIBUTES.pack(
        port.gids()[0].gid, info.lid, info.sm_lid, info.sm_sl, info.state, info.active_mtu, *pkeys
    )
