"""The bodies of the socket provider's messages. docs/connections.md gives the same layouts."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self, TypeAlias

from ibpy.cm._private_data import MAX_REASON, MAX_REPLY, MAX_REQUEST, Meaning, encode_reason
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import (
    GBPS_BY_CODE,
    MTU_BY_CODE,
    SLSource,
    mtu_code,
    parse_pkey,
    rate_code,
)

NONCE_SIZE = 16
MAX_GIDS = 8

_SL_SOURCES: tuple[SLSource, ...] = ("default", "sa", "route", "override")
_HELLO = struct.Struct(f"!?{NONCE_SIZE}s")
_QUEUE = struct.Struct("!IIHHBB")
_GID = struct.Struct("!B16s")
_ROUTE = struct.Struct("!HHIBBBBBBB")

# Each `unpack` raises ValueError, LookupError or struct.error when the body is malformed.


class PortGid(NamedTuple):
    type: int
    """`enum ibv_gid_type`: 0 InfiniBand, 1 RoCE v1, 2 RoCE v2."""
    gid: Gid

    def pack(self) -> bytes:
        return _GID.pack(*self)

    @classmethod
    def unpack(cls, body: bytes, offset: int) -> Self:
        kind, raw = _GID.unpack_from(body, offset)
        if kind > 2 or not any(raw) or Gid(raw).is_multicast:
            raise ValueError("not a port's GID")
        return cls(kind, Gid(raw))


class Queue(NamedTuple):
    """What one end must know of the other's queue pair."""

    qp_num: int
    psn: int
    lid: int
    pkey: int
    mtu: int
    read_depth: int

    def pack(self) -> bytes:
        return _QUEUE.pack(*self._replace(mtu=mtu_code(self.mtu)))

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        qp_num, psn, lid, pkey, mtu, read_depth = _QUEUE.unpack_from(body)
        if not 1 < qp_num < 0xFFFFFF or psn >> 24:
            raise ValueError("not a queue pair's number and PSN")
        return cls(qp_num, psn, lid, parse_pkey(pkey), MTU_BY_CODE[mtu], read_depth)


@dataclass(frozen=True, slots=True)
class Hello:
    CODE: ClassVar[int] = 1
    has_secret: bool
    nonce: bytes

    def pack(self) -> bytes:
        return _HELLO.pack(self.has_secret, self.nonce)

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        return cls(*_HELLO.unpack(body))


@dataclass(frozen=True, slots=True)
class Request:
    CODE: ClassVar[int] = 2
    queue: Queue
    gids: tuple[PortGid, ...]
    """The GIDs that the client could use, best first."""
    private_data: bytes

    def pack(self) -> bytes:
        gids = b"".join(gid.pack() for gid in self.gids)
        return self.queue.pack() + bytes([len(self.gids)]) + gids + self.private_data

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        count = body[_QUEUE.size]
        if not 1 <= count <= MAX_GIDS:
            raise ValueError("too few or too many GIDs")
        offsets = range(_QUEUE.size + 1, _QUEUE.size + 1 + count * _GID.size, _GID.size)
        gids = tuple(PortGid.unpack(body, offset) for offset in offsets)
        return cls(Queue.unpack(body), gids, _tail(body, offsets.stop, MAX_REQUEST))


@dataclass(frozen=True, slots=True)
class Accept:
    CODE: ClassVar[int] = 3
    queue: Queue
    gid: PortGid
    choice: int
    """Which of the client's GIDs goes with `gid`."""
    private_data: bytes

    def pack(self) -> bytes:
        return self.queue.pack() + self.gid.pack() + bytes([self.choice]) + self.private_data

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        choice_at = _QUEUE.size + _GID.size
        gid = PortGid.unpack(body, _QUEUE.size)
        return cls(Queue.unpack(body), gid, body[choice_at], _tail(body, choice_at + 1, MAX_REPLY))


@dataclass(frozen=True, slots=True)
class Route:
    """The path that the client uses, for the listener to reverse. Its GIDs are known already."""

    CODE: ClassVar[int] = 4
    path: Path

    def pack(self) -> bytes:
        path = self.path
        return _ROUTE.pack(
            path.slid, path.dlid, path.flow_label, path.sl, _SL_SOURCES.index(path.sl_source),
            mtu_code(path.mtu), rate_code(path.rate_gbps), path.packet_lifetime,
            path.traffic_class, path.hop_limit,
        )  # fmt: skip

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        slid, dlid, flow, sl, source, mtu, rate, lifetime, tclass, hops = _ROUTE.unpack(body)
        path = Path(
            dgid=Gid(bytes(16)),
            slid=slid,
            dlid=dlid,
            flow_label=flow,
            sl=sl,
            sl_source=_SL_SOURCES[source],
            mtu=MTU_BY_CODE[mtu],
            rate_gbps=GBPS_BY_CODE[rate] if rate else None,
            packet_lifetime=lifetime,
            traffic_class=tclass,
            hop_limit=hops,
        )
        return cls(path)


@dataclass(frozen=True, slots=True)
class _Empty:
    def pack(self) -> bytes:
        return b""

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        _tail(body, 0, 0)
        return cls()


class Ready(_Empty):
    CODE: ClassVar[int] = 5


@dataclass(frozen=True, slots=True)
class Abort:
    CODE: ClassVar[int] = 6
    meaning: Meaning
    reason: str

    def pack(self) -> bytes:
        return bytes([self.meaning]) + encode_reason(self.reason)

    @classmethod
    def unpack(cls, body: bytes) -> Self:
        return cls(Meaning(body[0]), _tail(body, 1, MAX_REASON).decode(errors="replace"))


class Denied(_Empty):
    """The signature was wrong. Never signed itself: that would let a stranger test guesses."""

    CODE: ClassVar[int] = 7


Message: TypeAlias = Hello | Request | Accept | Route | Ready | Abort | Denied


def _tail(body: bytes, offset: int, limit: int) -> bytes:
    if len(body) - offset > limit:
        raise ValueError("too long")
    return body[offset:]
