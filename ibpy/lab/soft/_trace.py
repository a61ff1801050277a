"""Reads the files in which processes keep their QPs and latest packets: see native/soft/trace.c."""

from __future__ import annotations

import fcntl
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from ibpy.lab._pcap import Frame

TRACE_VARIABLE = "IBPY_SOFT_TRACE"
TRACED_FRAMES = 2048

_MAGIC = 0x6962707974726301
_TRACED_QPS = 1024
_HEADER = struct.Struct("=QQ16s8x")
_QP = struct.Struct("=QIIBBB?12s")
_FRAME = struct.Struct("=QII496s")
_FRAMES_AT = _HEADER.size + _TRACED_QPS * _QP.size
_SIZE = _FRAMES_AT + TRACED_FRAMES * _FRAME.size


class TracedQP(NamedTuple):
    changed_ns: int
    qp_num: int
    dest_qp_num: int
    type: int
    state: int
    first_error: int
    """The status of its first failed completion that was not a flush, or 0."""
    destroyed: bool
    device: str


@dataclass(frozen=True)
class Trace:
    pid: int
    program: str
    running: bool
    qps: list[TracedQP]
    frames: list[Frame]


def read_traces(folder: Path) -> Iterator[Trace]:
    for path in folder.glob("*"):
        with suppress(OSError), path.open("rb") as file:
            if trace := parse(file.read(_SIZE), running=_is_locked(file)):
                yield trace


def remove_finished_traces(folder: Path) -> None:
    for path in folder.glob("*"):
        with suppress(OSError), path.open("rb") as file:
            if not _is_locked(file):
                path.unlink()


def parse(data: bytes, *, running: bool) -> Trace | None:
    """None for a file that is still being made, or that another version of ibpy wrote."""
    if len(data) != _SIZE:
        return None
    magic, pid, program = _HEADER.unpack_from(data)
    if magic != _MAGIC:
        return None
    qps = [
        TracedQP._make((*fields[:-1], _text(fields[-1])))
        for fields in _QP.iter_unpack(data[_HEADER.size : _FRAMES_AT])
        if fields[0]
    ]
    frames = [
        Frame(time_ns, link_type, length, kept[:length])
        for time_ns, link_type, length, kept in _FRAME.iter_unpack(data[_FRAMES_AT:])
        if 0 < time_ns < 2**32 * 10**9
    ]
    return Trace(pid, _text(program), running, qps, frames)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
