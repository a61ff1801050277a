"""Frames that were kept in memory, and writing them as a pcap file."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

LINKTYPE_ETHERNET = 1

_NANOSECOND_MAGIC = 0xA1B23C4D


class Frame(NamedTuple):
    time_ns: int
    link_type: int
    length: int
    """On the wire. `data` may be cut short."""
    data: bytes


def write_pcap(path: Path, frames: Sequence[Frame]) -> int:
    """Returns how many it wrote: a file has one link type, which is that of the latest frame."""
    link_type = max(frames).link_type if frames else LINKTYPE_ETHERNET
    chosen = sorted(frame for frame in frames if frame.link_type == link_type)
    with path.open("wb") as file:
        file.write(struct.pack("=IHH8xII", _NANOSECOND_MAGIC, 2, 4, 65535, link_type))
        for frame in chosen:
            seconds, nanoseconds = divmod(frame.time_ns, 10**9)
            file.write(struct.pack("=4I", seconds, nanoseconds, len(frame.data), frame.length))
            file.write(frame.data)
    return len(chosen)
