"""What one queue pair must know about another to reach it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, quoted
from ibpy.verbs._enums import QPType
from ibpy.verbs._identifiers import DEFAULT_PKEY, Gid, parse_pkey
from ibpy.verbs._packing import PackedFormat
from ibpy.verbs._path import mtu_code

DEFAULT_QKEY = 0x11111111  # as in perftest and ibv_ud_pingpong

_FORMAT = PackedFormat("Endpoint", b"E", 1, "16sHIIHHIBB")
_FIELD_BITS = {"lid": 16, "qp_num": 24, "psn": 24, "qkey": 32, "max_rd_atomic": 8}


def qp_type_of(value: int) -> QPType:
    try:
        return QPType(value)
    except ValueError:
        raise InvalidArgument(
            f"a QP's type is QPType.RC, QPType.UC or QPType.UD, not {quoted(value)}"
        ) from None


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """The address of a queue pair, with the limits that its peer must keep to."""

    gid: Gid
    lid: int = 0
    qp_num: int
    psn: int = 0
    """The sequence number of the first packet that it will send."""
    mtu: int = 1024
    """Its port's active MTU, in bytes."""
    pkey: int = DEFAULT_PKEY
    qkey: int = DEFAULT_QKEY
    qp_type: QPType = QPType.RC
    max_rd_atomic: int = 1
    """How many reads and atomics it serves at a time."""

    PACKED_SIZE: ClassVar[int] = _FORMAT.size

    def __post_init__(self) -> None:
        object.__setattr__(self, "gid", Gid(self.gid))
        object.__setattr__(self, "pkey", parse_pkey(self.pkey))
        object.__setattr__(self, "qp_type", qp_type_of(self.qp_type))
        for name, bits in _FIELD_BITS.items():
            in_range(name, getattr(self, name), 0, (1 << bits) - 1)
        mtu_code(self.mtu)

    def __str__(self) -> str:
        lid = f" (LID {self.lid})" if self.lid else ""
        return f"{self.qp_type} QP {self.qp_num:#x} at {self.gid}{lid}"

    def pack(self) -> bytes:
        """`PACKED_SIZE` bytes that any later ibpy can unpack."""
        return _FORMAT.pack(*(getattr(self, name) for name in _PACKED_FIELDS))

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> Self:
        """Raises InvalidArgument for anything but the whole result of `pack`."""
        return cls(**dict(zip(_PACKED_FIELDS, _FORMAT.unpack(data), strict=True)))


_PACKED_FIELDS = ("gid", "lid", "qp_num", "psn", "mtu", "pkey", "qkey", "qp_type", "max_rd_atomic")
