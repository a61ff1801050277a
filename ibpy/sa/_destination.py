"""Tells a GID, a GUID, a LID and a node name apart, as people write them."""

from __future__ import annotations

import functools
import operator
import re
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple, TypeAlias

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, parse_int, quoted
from ibpy.verbs import Gid
from ibpy.verbs._internal import GidLike, format_guid, parse_guid

DestinationLike: TypeAlias = GidLike | int

_LAST_UNICAST_LID = 0xBFFF
_MAX_NAME = 64
_LID = re.compile(r"lid[ :=]\s*(\S+)|(-?\d{1,15}|0x[0-9a-f]{1,4})", re.ASCII | re.IGNORECASE)
# Eight pairs of digits are also an IPv6 address, but one that no port has.
_GUID = re.compile(
    r"0x[0-9a-f]{5,16}|[0-9a-f]{1,4}(:[0-9a-f]{1,4}){3}|[0-9a-f]{2}([:-]?[0-9a-f]{2}){7}",
    re.IGNORECASE,
)
_ADDRESS_LIKE = re.compile(r"0x[0-9a-f]*|[\d.]+|\[?[0-9a-f.]*:[0-9a-f:.]*\]?|.*::.*", re.IGNORECASE)


class Destination(NamedTuple):
    """Exactly one field is set."""

    gid: Gid | None = None
    guid: int = 0
    lid: int = 0
    name: str = ""

    def __str__(self) -> str:
        if self.gid:
            return str(self.gid)
        if self.guid:
            return f"GUID {format_guid(self.guid)}"
        return f"LID {self.lid}" if self.lid else quoted(self.name)


def parse_destination(value: DestinationLike) -> Destination:
    """A number of up to 16 bits is a LID, and a longer one a GUID."""
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, bytes | bytearray | memoryview | IPv4Address | IPv6Address):
        return Destination(Gid(value))
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidArgument(f"{quoted(value)} is not a GID, a GUID, a LID or a node name")
    if operator.index(value) > 0xFFFF:
        return Destination(guid=parse_guid(value))
    return Destination(lid=in_range("a LID", value, 1, _LAST_UNICAST_LID))


@functools.lru_cache(maxsize=4096)
def _parse_text(value: str) -> Destination:
    text = value.strip()
    if not 0 < len(text.encode(errors="replace")) <= _MAX_NAME or "\0" in text:
        raise InvalidArgument(f"{quoted(value)} is not a GID, a GUID, a LID or a node name")
    if match := _LID.fullmatch(text):
        return Destination(lid=parse_int("a LID", match[1] or match[2], 1, _LAST_UNICAST_LID))
    if _GUID.fullmatch(text) and (guid := parse_guid(text)):
        return Destination(guid=guid)
    try:
        return Destination(Gid(text))
    except InvalidArgument:
        if _ADDRESS_LIKE.fullmatch(text):
            raise
    return Destination(name=text)
