"""Memory as a peer names it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from ibpy._text import in_range
from ibpy.verbs._packing import PackedFormat

_FORMAT = PackedFormat("RemoteRegion", b"R", 1, "QQI")


@dataclass(frozen=True, slots=True)
class RemoteRegion:
    """Bytes that a read, write or atomic can aim at. Slice it to aim at a part.

    Whoever has it and a connected QP can use the rights that the region was registered with.
    """

    address: int
    length: int
    rkey: int

    PACKED_SIZE: ClassVar[int] = _FORMAT.size

    def __post_init__(self) -> None:
        address = in_range("address", self.address, 0, 2**64 - 1)
        object.__setattr__(self, "address", address)
        object.__setattr__(self, "length", in_range("length", self.length, 0, 2**64 - 1 - address))
        object.__setattr__(self, "rkey", in_range("rkey", self.rkey, 0, 2**32 - 1))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> RemoteRegion:
        from ibpy.verbs._ring import slice_bounds  # which imports this module

        offset, length = slice_bounds(part, self.length)
        return RemoteRegion(self.address + offset, length, self.rkey)

    def __repr__(self) -> str:
        return f"RemoteRegion(address={self.address:#x}, length={self.length}, rkey={self.rkey:#x})"

    def pack(self) -> bytes:
        """`PACKED_SIZE` bytes that any later ibpy can unpack."""
        return _FORMAT.pack(self.address, self.length, self.rkey)

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> Self:
        """Raises InvalidArgument for anything but the whole result of `pack`."""
        return cls(*_FORMAT.unpack(data))
