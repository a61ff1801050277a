"""What the two ends say to each other, and its bytes. docs/transfer-protocol.md describes both."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ibpy._errors import InvalidArgument
from ibpy.transfer._errors import ProtocolError
from ibpy.verbs import RemoteRegion

MAGIC, VERSION = b"ibpy.transfer", 1
MAX_NAME = 255

_NUMBER = struct.Struct("!Q")
_NUMBER_AND_REGION = struct.Struct("!QQQI")
_GRANT = struct.Struct("!QQQI?B")


class Layout(NamedTuple):
    """An array in C order."""

    dtype: str
    """NumPy's type string, its record description in JSON, or a name such as bfloat16."""
    itemsize: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(slots=True)
class Hello:
    window: int
    ring: RemoteRegion


@dataclass(slots=True)
class Offer:
    """A large message, for the receiver to read."""

    number: int
    data: RemoteRegion


@dataclass(slots=True)
class _AboutOffer:
    number: int


class Recall(_AboutOffer):
    """The sender wants its buffer back."""


class Taken(_AboutOffer):
    """The message has been delivered."""


class Dropped(_AboutOffer):
    """The message will never be delivered, and its buffer is no longer being read."""


@dataclass(slots=True)
class _AboutArray:
    name: str


class Lookup(_AboutArray):
    """Asks for a lease on an array."""


@dataclass(slots=True)
class Grant(_AboutArray):
    data: RemoteRegion
    writable: bool
    layout: Layout


@dataclass(slots=True)
class Refusal(_AboutArray):
    reason: str = ""
    """Empty if there is no such name."""


class Revoke(_AboutArray):
    """The owner wants the array back."""


class Release(_AboutArray):
    """No request names the array any more."""


@dataclass(slots=True)
class _Empty:
    pass


class Ping(_Empty):
    """Asks for any packet."""


class Blocked(_Empty):
    """A message waits for room in the window."""


class Bye(_Empty):
    """The sender has closed its end."""


Frame: TypeAlias = Hello | Offer | _AboutOffer | _AboutArray | _Empty

CREDIT, MESSAGE = 0, 1
"""The two kinds that need no class: one has no body, and the other's is the user's."""

_CLASSES = Hello, Offer, Recall, Taken, Dropped, Lookup, Grant, Refusal, Revoke, Release
_CLASS_OF: dict[int, type[Frame]] = dict(enumerate((*_CLASSES, Ping, Blocked, Bye), start=2))
KIND_OF = {frame_class: kind for kind, frame_class in _CLASS_OF.items()}


def pack(frame: Frame) -> bytes:
    match frame:
        case _AboutOffer(number):
            return _NUMBER.pack(number)
        case Offer(number, data) | Hello(number, data):
            return _NUMBER_AND_REGION.pack(number, data.address, data.length, data.rkey)
        case Grant(name, data, writable, (dtype, itemsize, shape)):
            fixed = _GRANT.pack(
                itemsize, data.address, data.length, data.rkey, writable, len(shape)
            )
            return b"".join([_pack_name(name), fixed, *map(_NUMBER.pack, shape), dtype.encode()])
        case Refusal(name, reason):
            return _pack_name(name) + reason.encode(errors="replace")
        case _AboutArray(name):
            return _pack_name(name)
    return b""


def unpack(kind: int, body: bytes) -> Frame:
    if not (frame_class := _CLASS_OF.get(kind)):
        raise ProtocolError(f"a frame of the unknown kind {kind}")
    try:
        return _unpack(frame_class, body)
    except (struct.error, ValueError, IndexError):
        raise ProtocolError(f"a malformed {frame_class.__name__}") from None


def _unpack(frame_class: type[Frame], body: bytes) -> Frame:
    if issubclass(frame_class, _AboutOffer):
        return frame_class(*_NUMBER.unpack(body))
    if issubclass(frame_class, (Offer, Hello)):
        number, address, length, rkey = _NUMBER_AND_REGION.unpack(body)
        return frame_class(number, RemoteRegion(address, length, rkey))
    if issubclass(frame_class, _Empty):
        struct.unpack("", body)
        return frame_class()
    (encoded,) = struct.unpack_from(f"{body[0]}s", body, 1)
    name, rest = encoded.decode(), body[1 + len(encoded) :]
    if frame_class is Grant:
        return _unpack_grant(name, rest)
    if frame_class is Refusal:
        return Refusal(name, rest.decode())
    struct.unpack("", rest)
    return frame_class(name)


def _unpack_grant(name: str, body: bytes) -> Grant:
    itemsize, address, length, rkey, writable, ndim = _GRANT.unpack_from(body)
    shape = struct.unpack_from(f"!{ndim}Q", body, _GRANT.size)
    layout = Layout(body[_GRANT.size + ndim * _NUMBER.size :].decode(), itemsize, shape)
    if layout.nbytes != length:
        raise ValueError
    return Grant(name, RemoteRegion(address, length, rkey), writable, layout)


def _pack_name(name: str) -> bytes:
    encoded = name.encode()
    return bytes([len(encoded)]) + encoded


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"an array's name must be text, not {type(name).__name__}")
    try:
        size = len(name.encode())
    except UnicodeError:
        raise InvalidArgument("an array's name must be valid Unicode") from None
    if size > MAX_NAME:
        raise InvalidArgument(f"an array's name takes at most {MAX_NAME} bytes, not {size}")


def greeting() -> bytes:
    """The private data of both ends."""
    return MAGIC + bytes([VERSION])


def why_incompatible(private_data: bytes) -> str | None:
    """A later client offers its highest version, and gets ours if it can go that low."""
    if not private_data.startswith(MAGIC) or len(private_data) == len(MAGIC):
        return "only one of the two ends uses ibpy.transfer"
    if (version := private_data[len(MAGIC)]) < VERSION:
        return f"the two ends speak versions {version} and {VERSION} of ibpy.transfer"
    return None
