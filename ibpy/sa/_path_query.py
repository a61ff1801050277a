"""A caller's options as the components of a PathRecord, and the SA's record as a `Path`."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, cast

from ibpy._errors import InvalidArgument
from ibpy._rdmacm import PortSpace
from ibpy._text import in_range, parse_int, quoted
from ibpy._values import parse_rate, parse_size
from ibpy.mad import Method
from ibpy.mad._internal import MAD_SIZE
from ibpy.sa import _messages
from ibpy.sa._destination import Destination, DestinationLike, parse_destination
from ibpy.sa._errors import SAError
from ibpy.sa._layout import fields_of
from ibpy.sa._records import BEST, EXACTLY, GREATER, LESS, PathRecord
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import (
    FULL_MEMBER,
    GBPS_BY_CODE,
    MTU_BY_CODE,
    GidLike,
    SLSource,
    parse_pkey,
)

_PORT_SPACES = {"tcp": PortSpace.TCP, "udp": PortSpace.UDP}
_MAX_VALUES = {"service_id": 2**64 - 1, "qos_class": 0xFFF, "traffic_class": 0xFF, "sl": 0xF}
_SELECTABLE: dict[str, tuple[str, Mapping[int, float], Callable[[str], float]]] = {
    "mtu": ("mtu", MTU_BY_CODE, parse_size),
    "rate_gbps": ("rate", GBPS_BY_CODE, lambda text: parse_rate(text, bare=1e9) / 1e9),
    "packet_lifetime": ("packet_lifetime", {code: code for code in range(64)}, float),
}
_SIXTEEN_DIGITS = re.compile(r"0[0-9a-f]{15}|(?=.*[a-f])[0-9a-f]{16}", re.IGNORECASE)
_COMPARISONS = "<=", ">=", "==", "<", ">", "=", ""

# A request up to the end of its record is one big integer, in which the mask precedes the record.
_END = _messages.DATA + PathRecord.SIZE
_PADDING = bytes(MAD_SIZE - _END)
_PLACES = {
    name: field._replace(component=field.component << 8 * PathRecord.SIZE)
    for name, field in fields_of(PathRecord).items()
    if name not in ("sgid", "pkey")
}
_DGID, _DLID = _PLACES["dgid"], _PLACES["dlid"]


class PathOptions(TypedDict, total=False):
    service_id: int | str | None
    qos_class: int | str | None
    pkey: int | str | None
    sgid: GidLike | None
    traffic_class: int | str | None
    sl: int | str | None
    mtu: int | str | None
    rate_gbps: float | str | None
    packet_lifetime: int | str | None


_OPTIONS = PathOptions.__optional_keys__


@dataclass(slots=True)
class PathQuery:
    destination: Destination
    components: dict[str, Any]
    """Those that the caller chose, as they go on the wire."""

    @classmethod
    def parse(cls, dest: DestinationLike, options: Mapping[str, Any]) -> PathQuery:
        components: dict[str, Any] = {}
        for name, value in options.items():
            if name not in _OPTIONS:
                choices = ", ".join(PathOptions.__annotations__)
                raise TypeError(f"a path has no option {quoted(name)}; there are {choices}")
            if value is None:
                continue
            if largest := _MAX_VALUES.get(name):
                is_fit = type(value) is int and 0 <= value <= largest
                components[name] = value if is_fit else _number(name, value, largest)
            elif name in _SELECTABLE:
                components |= _selection(name, value)
            else:
                components[name] = parse_pkey(value) if name == "pkey" else Gid(value)
        return cls(parse_destination(dest), components)

    def message(self, sgid: Gid, pkey: int, to: Gid | int) -> bytes:
        """Asks for one reversible path to a GID or a LID, as rdma_cm does."""
        message = _between(sgid, pkey, to)
        for name, value in self.components.items():
            if place := _PLACES.get(name):
                message |= place.component | value << place.shift
        return message.to_bytes(_END) + _PADDING

    def __str__(self) -> str:
        parts = [
            f"{name} {value:#x}" if name in ("pkey", "service_id") else f"{name} {value}"
            for name, value in self.components.items()
            if name in _MAX_VALUES or name in ("pkey", "sgid")
        ]
        parts += [
            f"the {field.replace('_', ' ')} asked for"
            for field, *_ in _SELECTABLE.values()
            if field in self.components
        ]
        return f"{self.destination} with {', '.join(parts)}" if parts else str(self.destination)


@functools.lru_cache(maxsize=4096)
def _between(sgid: Gid, pkey: int, to: Gid | int) -> int:
    place, value = (_DLID, to) if isinstance(to, int) else (_DGID, int.from_bytes(to))
    return _common_part(sgid, pkey) | place.component | value << place.shift


@functools.lru_cache(maxsize=256)
def _common_part(sgid: Gid, pkey: int) -> int:
    components = {"sgid": sgid, "pkey": pkey, "reversible": 1, "numb_path": 1}
    return int.from_bytes(_messages.request(Method.GET, PathRecord, components)[:_END])


def service_id(port: int, protocol: Literal["tcp", "udp"] = "tcp") -> int:
    """The service ID under which rdma_cm asks for a path to this port number."""
    if protocol not in _PORT_SPACES:
        raise InvalidArgument(f'protocol must be "tcp" or "udp", not {quoted(protocol)}')
    return _PORT_SPACES[protocol].service_id(in_range("port", port, 0, 0xFFFF))


def _number(name: str, value: Any, largest: int) -> int:
    """A service ID is often written as a GUID is: 16 hex digits, without 0x."""
    if name == "service_id" and isinstance(value, str) and _SIXTEEN_DIGITS.fullmatch(value.strip()):
        return int(value, 16)
    return parse_int(name, value, 0, largest)


def _selection(name: str, wanted: object) -> dict[str, int]:
    """Reads 2048, ">1K", "<=40G" or "best". The SA compares only strictly."""
    field, values, parse = _SELECTABLE[name]
    text = str(wanted).strip()
    codes = sorted(values, key=values.__getitem__)
    if text.lower() == "best":
        return {f"{field}_selector": BEST, field: codes[0]}
    comparison, rank = next(filter(text.startswith, _COMPARISONS)), None
    with suppress(ValueError):
        rank = [values[code] for code in codes].index(parse(text.removeprefix(comparison)))
    if rank is None:
        known = (
            "0 to 63" if field == "packet_lifetime" else ", ".join(f"{values[c]:g}" for c in codes)
        )
        raise InvalidArgument(
            f'{name} must be "best", or one of {known} after an optional <, <=, >= or >, '
            f"not {quoted(wanted)}"
        )
    rank += {">=": -1, "<=": 1}.get(comparison, 0)
    if not 0 <= rank < len(codes):  # every value meets it
        return {}
    selector = {">": GREATER, "<": LESS}.get(comparison[:1], EXACTLY)
    return {f"{field}_selector": selector, field: codes[rank]}


# Every look-up ends here, so this reads the record and fills the Path directly. The width of
# each field on the wire keeps it in the range that the constructor would check.
_RECORD = struct.Struct(f">{_messages.DATA}x8x16s16sHHIBxHHBBB")
_shared_gid = functools.lru_cache(maxsize=4096)(functools.partial(bytes.__new__, Gid))


class _MutablePath:
    """Has the layout of a Path, and is not frozen yet."""

    __slots__ = Path.__slots__


def decode_path(reply: bytes, sl_source: SLSource) -> Path:
    _messages.check(reply, PathRecord, "a path query")
    dgid, sgid, dlid, slid, flow_and_hops, traffic_class, pkey, qos_and_sl, mtu, rate, lifetime = (
        _RECORD.unpack_from(reply)
    )
    if mtu & 0x3F not in MTU_BY_CODE or not pkey & ~FULL_MEMBER or not dlid:
        raise SAError(
            f"the SA gave an unusable path: MTU code {mtu & 0x3F}, P_Key {pkey:#06x}, LID {dlid}"
        )
    path: Any = _MutablePath()
    path.dgid = _shared_gid(dgid)
    path.sgid = _shared_gid(sgid)
    path.dlid = dlid
    path.slid = slid
    path.sl = qos_and_sl & 0xF
    path.sl_source = sl_source
    path.mtu = MTU_BY_CODE[mtu & 0x3F]
    path.pkey = pkey
    path.rate_gbps = GBPS_BY_CODE.get(rate & 0x3F)
    path.packet_lifetime = lifetime & 0x3F
    path.traffic_class = traffic_class
    path.flow_label = flow_and_hops >> 8 & 0xFFFFF
    path.hop_limit = flow_and_hops & 0xFF
    path.__class__ = Path
    return cast("Path", path)
