"""Memory as a peer names it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

from ibpy._text import in_range
from ibpy.verbs import _ring
from ibpy.verbs._packing import PackedFormat

_FORMAT = PackedFormat("RemoteRegion", b"R", 1, "QQI")


@dataclass(frozen=True, init=False)
class RemoteRegion(_ring.Remote):
    """Bytes that a read, write or atomic can aim at. Slice it to aim at a part.

    Whoever has it and a connected QP can use the rights that the region was registered with.
    """

    __slots__ = ()  # the fields are the ring's, so that a post reads them directly

    address: int
    length: int
    rkey: int

    PACKED_SIZE: ClassVar[int] = _FORMAT.size

    def __new__(cls, address: int, length: int, rkey: int) -> Self:
        address = in_range("address", address, 0, 2**64 - 1)
        length = in_range("length", length, 0, 2**64 - 1 - address)
        return super().__new__(cls, address, length, in_range("rkey", rkey, 0, 2**32 - 1))

    def __reduce__(self) -> tuple[type[Self], tuple[int, int, int]]:
        return type(self), (self.address, self.length, self.rkey)

    def __repr__(self) -> str:
        return f"RemoteRegion(address={self.address:#x}, length={self.length}, rkey={self.rkey:#x})"

    def pack(self) -> bytes:
        """`PACKED_SIZE` bytes that any later ibpy can unpack."""
        return _FORMAT.pack(self.address, self.length, self.rkey)

    @classmethod
    def unpack(cls, data: bytes | bytearray | memoryview) -> Self:
        """Raises InvalidArgument for anything but the whole result of `pack`."""
        return cls(*_FORMAT.unpack(data))
