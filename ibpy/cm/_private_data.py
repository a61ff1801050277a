"""The bytes that each end gives the other while connecting, and their form under rdma_cm.

InfiniBand pads private data with zeros to a fixed size. So the caller's bytes come first, where a
program that is not ibpy expects them, and the last eight of the field say how many they are.
"""

import struct
from enum import IntEnum
from typing import TypeAlias

from ibpy._errors import Error, InvalidArgument
from ibpy._text import printable, quoted
from ibpy.cm._errors import ConnectError, HandshakeError, Reject, Rejected, message_of

BytesLike: TypeAlias = bytes | bytearray | memoryview

_MARK = b"ibpy\x01"
_TRAILER = struct.Struct("!5sBH")

# What InfiniBand's messages leave to users of rdma_cm. Every provider keeps to the same limits, so
# that a fallback never changes what a program may send.
MAX_REQUEST = 56 - _TRAILER.size
MAX_REPLY = 196 - _TRAILER.size
MAX_REASON = 148 - _TRAILER.size


class Meaning(IntEnum):
    DATA = 0
    REJECTED = 1
    """The application said no."""
    FAILED = 2
    """The sender could not set up its end."""
    USE_SOCKET = 3
    """The listener's device is not the one that the request came in on."""


def checked(data: BytesLike, limit: int, name: str) -> bytes:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"{name} must be bytes, not {quoted(data)}") from None
    if view.nbytes > limit:
        raise InvalidArgument(
            f"{name} holds at most {limit} bytes, not {view.nbytes}; "
            "send the rest over the connection"
        )
    return view.tobytes()


def encode_reason(reason: str) -> bytes:
    """Cuts a long reason short, between characters."""
    return reason.encode(errors="replace")[:MAX_REASON].decode(errors="ignore").encode()


def wrap(data: bytes, limit: int, meaning: Meaning = Meaning.DATA) -> bytes:
    return data.ljust(limit, b"\0") + _TRAILER.pack(_MARK, meaning, len(data))


def unwrap(field: bytes, limit: int) -> tuple[bytes, Meaning | None]:
    """Another program's field comes back whole, padding included, with no meaning."""
    if len(field) >= limit + _TRAILER.size:
        mark, meaning, length = _TRAILER.unpack_from(field, limit)
        if mark == _MARK and length <= limit and meaning in tuple(Meaning):
            return field[:length], Meaning(meaning)
    return field, None


def reject_for_error(error: BaseException) -> tuple[Meaning, str]:
    """What to tell the peer about a failure at this end."""
    if isinstance(error, Reject):
        return Meaning.REJECTED, error.reason
    if isinstance(error, Error):
        return Meaning.FAILED, message_of(error)
    return Meaning.FAILED, "it gave up"


def error_for_reject(meaning: Meaning | None, reason: str, peer: str) -> ConnectError:
    """The error for what the peer said in `reject_for_error`."""
    detail = f": {printable(reason)}" if reason else ""
    if meaning is Meaning.FAILED:
        return HandshakeError(f"the {peer} could not set up its end{detail}")
    rejected = Rejected(f"the {peer} rejected the connection{detail}")
    rejected.reason = reason
    return rejected
