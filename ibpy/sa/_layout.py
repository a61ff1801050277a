"""Packs and unpacks a record by the bit positions that its dataclass declares."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int, quoted
from ibpy.verbs import Gid
from ibpy.verbs._internal import parse_guid, parse_pkey

_NO_GID = Gid(bytes(16))


def bits(offset: int, width: int, *mask_bits: int, default: object = 0) -> Any:
    """A field, counted from the top bit of byte 0, with its bits in the component mask."""
    return dataclasses.field(
        default=default, metadata={"place": (offset, width, sum(1 << bit for bit in mask_bits))}
    )


def gid(offset: int, *mask_bits: int) -> Any:
    return bits(offset, 128, *mask_bits, default=_NO_GID)


class _Field(NamedTuple):
    name: str
    kind: type
    shift: int
    width: int
    component: int

    def encode(self, value: Any) -> int:
        if self.kind is Gid:
            return int.from_bytes(Gid(value)) << self.shift
        if self.kind is int:
            if isinstance(value, str) and self.name.endswith(("guid", "pkey")):
                value = parse_guid(value) if self.name.endswith("guid") else parse_pkey(value)
            return parse_int(self.name, value, 0, (1 << self.width) - 1) << self.shift
        size = self.width // 8
        raw = value.encode(errors="surrogateescape") if isinstance(value, str) else value
        if not isinstance(raw, bytes) or len(raw) > size:
            raise InvalidArgument(f"{self.name} holds at most {size} bytes, not {quoted(value)}")
        return int.from_bytes(raw.ljust(size, b"\0")) << self.shift

    def decode(self, record: int) -> object:
        value = record >> self.shift & (1 << self.width) - 1
        if self.kind is int:
            return value
        raw = value.to_bytes(self.width // 8)
        if self.kind is str:
            # U+FFFD takes three bytes, so a name that held it might not fit its field again.
            return raw.partition(b"\0")[0].decode(errors="replace").replace("\ufffd", "?")
        return self.kind(raw)


_LAYOUTS: dict[type, dict[str, _Field]] = {}


def fields_of(record: Any) -> dict[str, _Field]:
    if record not in _LAYOUTS:
        _LAYOUTS[record] = {f.name: _place(f, record.SIZE) for f in dataclasses.fields(record)}
    return _LAYOUTS[record]


def _place(field: dataclasses.Field[Any], size: int) -> _Field:
    offset, width, component = field.metadata["place"]
    return _Field(field.name, type(field.default), size * 8 - offset - width, width, component)


class Record:
    """An SA attribute. Its fields hold the values on the wire, so an MTU or a rate is a code."""

    __slots__ = ()

    ATTRIBUTE: ClassVar[int]
    SIZE: ClassVar[int]

    def pack(self) -> bytes:
        fields = fields_of(type(self)).values()
        return sum(field.encode(getattr(self, field.name)) for field in fields).to_bytes(self.SIZE)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        if len(data) < cls.SIZE:
            raise InvalidArgument(f"a {cls.__name__} has {cls.SIZE} bytes, not {len(data)}")
        record = int.from_bytes(data[: cls.SIZE])
        return cls(**{name: field.decode(record) for name, field in fields_of(cls).items()})


def template(record: type[Record], components: Mapping[str, object]) -> tuple[int, bytes]:
    """The component mask and the record that together ask for these field values."""
    fields = fields_of(record)
    mask = packed = 0
    for name, value in components.items():
        field = fields.get(name)
        if field is None or not field.component:
            choices = ", ".join(field.name for field in fields.values() if field.component)
            raise InvalidArgument(
                f"a {record.__name__} cannot be selected by {quoted(name)}; "
                f"use {choices or 'no components'}"
            )
        mask |= field.component
        packed |= field.encode(value)
    return mask, packed.to_bytes(record.SIZE)
