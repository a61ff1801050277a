"""GIDs, GUIDs and P_Keys, in the spellings that RDMA tools print."""

from __future__ import annotations

import re
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Self, TypeAlias

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, parse_int, quoted

DEFAULT_PKEY = 0xFFFF
FULL_MEMBER = 0x8000
LINK_LOCAL_PREFIX = 0xFE80 << 48

_IPV4_PREFIX = bytes(10) + b"\xff\xff"


class Gid(bytes):
    """A 128-bit port or group address.

    Takes 16 bytes, an IPv6 or IPv4 address (as text or from `ipaddress`), or 32 hex digits
    with or without `0x` and separators.
    """

    __slots__ = ()

    def __new__(cls, value: GidLike) -> Self:
        if type(value) is cls:
            return value
        raw = _gid_bytes(value)
        if raw is None or len(raw) != 16:
            raise InvalidArgument(
                f"{quoted(value)} is not a GID; write it like fe80::2:c903:0:41 or 192.0.2.1"
            )
        return super().__new__(cls, raw)

    @classmethod
    def from_guid(cls, guid: int | str, prefix: int = LINK_LOCAL_PREFIX) -> Self:
        """The GID of the InfiniBand port with this GUID, in the subnet with this prefix."""
        return cls(prefix.to_bytes(8) + parse_guid(guid).to_bytes(8))

    @property
    def prefix(self) -> int:
        return int.from_bytes(self[:8])

    @property
    def guid(self) -> int:
        return int.from_bytes(self[8:])

    @property
    def ip(self) -> IPv4Address | IPv6Address:
        """The IP address that this GID stands for on RoCE."""
        return _ip_of(self)

    @property
    def is_multicast(self) -> bool:
        return self.ip.is_multicast

    def __str__(self) -> str:
        ip = self.ip
        return f"::ffff:{ip}" if ip.version == 4 else str(ip)

    def __repr__(self) -> str:
        return f"Gid('{self}')"


GidLike: TypeAlias = bytes | bytearray | memoryview | str | IPv4Address | IPv6Address


@lru_cache(maxsize=256)
def _ip_of(gid: bytes) -> IPv4Address | IPv6Address:
    return IPv4Address(gid[12:]) if gid.startswith(_IPV4_PREFIX) else IPv6Address(gid[:])


def _gid_bytes(value: object) -> bytes | None:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        text = value.strip().removeprefix("[").removesuffix("]")
        try:
            value = ip_address(text)
        except ValueError:
            return _hex_bytes(text, 16)
    if isinstance(value, IPv4Address):
        return _IPV4_PREFIX + value.packed
    return value.packed if isinstance(value, IPv6Address) else None


def _hex_bytes(text: str, length: int) -> bytes | None:
    digits = re.sub(r"0x|[:\- ]", "", text.lower())
    return bytes.fromhex(digits) if re.fullmatch(f"[0-9a-f]{{{2 * length}}}", digits) else None


def parse_guid(value: int | str) -> int:
    """Reads 0x0002c90300000041, 0x2c90300000041, 0002:c903:0000:0041 or 00:02:c9:03:00:00:00:41."""
    if not isinstance(value, str):
        return in_range("a GUID", value, 0, 2**64 - 1)
    text = value.strip().lower()
    if re.fullmatch(r"0x[0-9a-f]{1,16}", text):
        return int(text, 16)
    if re.fullmatch(r"[0-9a-f]{1,4}(:[0-9a-f]{1,4}){3}", text):
        text = "".join(group.zfill(4) for group in text.split(":"))
    if raw := _hex_bytes(text, 8):
        return int.from_bytes(raw)
    raise InvalidArgument(
        f"{quoted(value)} is not a GUID; write it like 0x0002c90300000041 or 0002:c903:0000:0041"
    )


def format_guid(guid: int) -> str:
    return guid.to_bytes(8).hex(":", 2)


def parse_pkey(value: int | str) -> int:
    """Reads 0x8010 or 32784, and bare hex as in ffff, 0020 and the interface name ib0.8010."""
    if isinstance(value, str):
        value = _pkey_of_text(value.strip())
    pkey = in_range("a P_Key", value, 0, 0xFFFF)
    if not pkey & ~FULL_MEMBER:
        raise InvalidArgument(f"P_Key {pkey:#06x} names no partition; the default one is 0xffff")
    return pkey


@lru_cache(maxsize=256)  # so that each spelling warns once
def _pkey_of_text(text: str) -> int:
    is_hex = re.fullmatch(r"(?=.*[a-f])[0-9a-f]{1,4}|[089][0-9]{3}", text.lower())
    pkey = int(text, 16) if is_hex else parse_int("a P_Key", text, 0, 0xFFFF)
    could_be_either = re.fullmatch("[0-9]{1,4}", text) and int(text) > 9
    if could_be_either and pkey & ~FULL_MEMBER:
        import logging

        base, other_base = ("hex", "decimal") if is_hex else ("decimal", "hex")
        logging.getLogger("ibpy").warning(
            "P_Key %s is read as %s: %#06x. If you meant %s, write %#06x.",
            *(text, base, pkey, other_base, int(text, 10 if is_hex else 16)),
        )
    return pkey


def same_partition(first: int, second: int) -> bool:
    """Bit 15 tells the kind of membership, not the partition."""
    return first | FULL_MEMBER == second | FULL_MEMBER
