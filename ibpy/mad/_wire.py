"""The common header of a management datagram, and the address that it travels to."""

from __future__ import annotations

import functools
import struct
from enum import IntEnum
from typing import NamedTuple, Self

from ibpy._errors import InvalidArgument
from ibpy._text import in_range
from ibpy.verbs import Gid

MAD_SIZE = 256
HEADER = struct.Struct(">BBBBHHQHxxI")
BASE_VERSION = 1
RESPONSE = 0x80
GSI_QKEY = 0x80010000
PERMISSIVE_LID = 0xFFFF
LOW_TID = 0xFFFFFFFF
"""The transport overwrites the upper half of a request's transaction ID."""

SA_CLASS = 0x03
OUI_CLASSES = range(0x30, 0x50)
OUI_FIELD = slice(37, 40)
RMPP_DATA_OFFSET = {SA_CLASS: 56, 0x06: 64, 0x10: 64, 0x12: 64} | dict.fromkeys(OUI_CLASSES, 40)
"""Only these classes use RMPP. Every segment repeats the bytes before the offset."""


class Method(IntEnum):
    """The common methods, and those of the subnet administration class."""

    GET = 0x01
    SET = 0x02
    SEND = 0x03
    TRAP = 0x05
    REPORT = 0x06
    TRAP_REPRESS = 0x07
    GET_TABLE = 0x12
    GET_TRACE_TABLE = 0x13
    GET_MULTI = 0x14
    DELETE = 0x15


RESPONSE_METHODS = frozenset([int(Method.TRAP_REPRESS), *range(RESPONSE, 0x100)])
_IRREGULAR_RESPONSES: dict[int, int] = {
    Method.SET: Method.GET | RESPONSE,
    Method.TRAP: Method.TRAP_REPRESS,
    Method.GET_TRACE_TABLE: Method.GET_TABLE | RESPONSE,
}


def response_method(method: int) -> int:
    return _IRREGULAR_RESPONSES.get(method, method | RESPONSE)


class Address(NamedTuple):
    """Where a MAD goes to, or where it came from. A source serves as it is for the reply."""

    lid: int = 0
    qpn: int = 1
    qkey: int = GSI_QKEY
    sl: int = 0
    pkey_index: int = 0
    path_bits: int = 0
    gid: Gid | None = None
    """Adds a global route header, which the remaining fields fill. RoCE needs one."""
    gid_index: int = 0
    hop_limit: int = 255
    traffic_class: int = 0
    flow_label: int = 0

    def __str__(self) -> str:
        return f"LID {self.lid}" if self.lid or self.gid is None else f"GID {self.gid}"


_ADDRESS_BITS = {
    "lid": 16, "qpn": 24, "qkey": 32, "sl": 4, "pkey_index": 16, "path_bits": 7, "gid_index": 8,
    "hop_limit": 8, "traffic_class": 8, "flow_label": 20,
}  # fmt: skip
_HEADER_BITS = {
    "mgmt_class": 8, "class_version": 8, "method": 8, "attribute": 16, "status": 16,
    "modifier": 32, "class_specific": 16,
}  # fmt: skip


@functools.lru_cache(maxsize=256, typed=True)
def checked(address: Address) -> Address:
    """A caller's address with every field in range and its GID, in any spelling, parsed."""
    for name, bits in _ADDRESS_BITS.items():
        in_range(name, getattr(address, name), 0, (1 << bits) - 1)
    return address if address.gid is None else address._replace(gid=Gid(address.gid))


def port_of(address: Address) -> int | Gid | None:
    """What tells one peer from another: its LID, or on RoCE its GID."""
    return address.lid or address.gid


def may_answer(source: Address, asked: Address) -> bool:
    """Whether a response from `source` comes from the port that was asked."""
    if lid := asked.lid:
        return lid in (source.lid, PERMISSIVE_LID)
    return port_of(source) == asked.gid


class Mad(NamedTuple):
    """One management message. With RMPP it may be longer than a datagram."""

    mgmt_class: int
    class_version: int
    method: int
    attribute: int
    data: bytes = b""
    """All that follows the 24-byte header. In a class with RMPP, the first 12 bytes are RMPP's."""
    status: int = 0
    tid: int | None = None
    """The transaction ID. None lets the port choose."""
    modifier: int = 0
    class_specific: int = 0
    rmpp: bool = False
    """It came by a valid RMPP transfer, or is to go by one even if it fits a datagram."""

    def pack(self) -> bytes:
        for name, bits in _HEADER_BITS.items():
            in_range(name, getattr(self, name), 0, (1 << bits) - 1)
        tid = in_range("tid", self.tid or 0, 0, 2**64 - 1)
        header = HEADER.pack(
            BASE_VERSION, self.mgmt_class, self.class_version, self.method, self.status,
            self.class_specific, tid, self.attribute, self.modifier,
        )  # fmt: skip
        return header + self.data

    @classmethod
    def unpack(cls, message: bytes, *, rmpp: bool = False) -> Self:
        if len(message) < HEADER.size or message[0] != BASE_VERSION:
            raise InvalidArgument("a MAD has at least 24 bytes and starts with base version 1")
        _, mgmt_class, version, method, status, specific, tid, attribute, modifier = (
            HEADER.unpack_from(message)
        )
        data = bytes(message[HEADER.size :])
        return cls(
            mgmt_class, version, method, attribute, data, status, tid, modifier, specific, rmpp
        )

    def response(self, data: bytes = b"", *, status: int = 0, rmpp: bool = False) -> Self:
        """The answer to this request. One that came by RMPP is answered by RMPP."""
        method = response_method(self.method)
        return self._replace(method=method, data=data, status=status, rmpp=rmpp or self.rmpp)
