"""The envelope of values that travel between hosts: a letter for the kind, then a version."""

import struct
from typing import Any

from ibpy._errors import InvalidArgument


class PackedFormat:
    def __init__(self, name: str, letter: bytes, version: int, fields: str) -> None:
        self._name = name
        self._prefix = letter + bytes([version])
        self._fields = struct.Struct(f"!{fields}")
        self.size = len(self._prefix) + self._fields.size

    def pack(self, *values: object) -> bytes:
        return self._prefix + self._fields.pack(*values)

    def unpack(self, data: bytes | bytearray | memoryview) -> tuple[Any, ...]:
        view = memoryview(data).cast("B")
        if len(view) < 2 or view[0] != self._prefix[0]:
            raise InvalidArgument(
                f"these {len(view)} bytes are not a packed {self._name}; "
                f"pass the result of {self._name}.pack()"
            )
        if view[1] != self._prefix[1]:
            raise InvalidArgument(
                f"this packed {self._name} has format version {view[1]}, but this ibpy reads "
                f"version {self._prefix[1]}; upgrade the older side"
            )
        if len(view) != self.size:
            raise InvalidArgument(
                f"a packed {self._name} has {self.size} bytes, not {len(view)}; "
                "pass all of it and nothing more"
            )
        return self._fields.unpack(view[2:])
