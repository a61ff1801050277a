"""One RC connection between two ibpy nodes, and the hello that opens it."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ibpy.ipoib._datapath import Hop, NetQueue
from ibpy.ipoib._settings import MAX_CONNECTIONS
from ibpy.ipoib._wire.addresses import LinkAddress

if TYPE_CHECKING:
    from ibpy.cm import Connection as CmConnection

SEND_DEPTH = 36
RECEIVE_DEPTH = 64
SRQ_DEPTH = 128
MAX_QUEUES = MAX_CONNECTIONS + 16  # connects that cross have two for a moment

_HELLO = struct.Struct("!5s20sH")
_HELLO_VERSION = b"ibpy\x01"


@dataclass(frozen=True, slots=True)
class Hello:
    """The private data that each end sends."""

    sender: LinkAddress
    pkey: int

    @classmethod
    def unpack(cls, data: bytes) -> Self | None:
        if len(data) != _HELLO.size or not data.startswith(_HELLO_VERSION):
            return None
        _, sender, pkey = _HELLO.unpack(data)
        hello = cls(LinkAddress.unpack(sender), pkey)
        return hello if hello.sender.is_node else None

    def pack(self) -> bytes:
        return _HELLO.pack(_HELLO_VERSION, self.sender.pack(), self.pkey)


@dataclass(eq=False, slots=True)
class Connection:
    """It is up once the connection manager has finished and each end has given the other credits.

    The active end gives its credits first, because on iWARP it must send the first message.
    """

    cm: CmConnection
    queue: NetQueue
    active: bool
    """Whether we connected, rather than accepted."""
    deadline: float
    peer: LinkAddress | None = None
    """Known once the connection manager has finished."""
    has_credits: bool = False
    hop: Hop | None = None
    """Set while it is up."""


def supersedes(new: Connection, old: Connection, ours: LinkAddress, theirs: LinkAddress) -> bool:
    """Both ends keep the connection that the greater address made, and of two such the later."""
    return new.active == old.active or new.active == (ours > theirs)
