"""Writes frames to a pcap file that Wireshark and tcpdump decode as IPoIB."""

from __future__ import annotations

import contextlib
import logging
import os
import struct
import threading
import time
from pathlib import Path

from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._wire.addresses import LinkAddress

_LINKTYPE_IPOIB = 242
_MAX_RECORD = 1 << 18
_FILE_HEADER = struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, _MAX_RECORD, _LINKTYPE_IPOIB)
_RECORD = struct.Struct("=IIII")

_log = logging.getLogger("ibpy.ipoib")


class Capture:
    """Thread safe. Each record is written at once, so the file is whole even after SIGKILL."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._lock = threading.Lock()
        if self._path == "-" or Path(path).is_fifo():
            raise LinkError(
                f"cannot write the capture {self._path}: a pipe could hold up the link; "
                "name a regular file, and follow it with `tail -f -c +0`"
            )
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise LinkError(f"cannot write the capture {self._path}: {error.strerror}") from None
        self._size = 0

    def begin(self) -> None:
        """Replaces the file's content. Until this or a frame, a failed start costs no old one."""
        self._append(b"")

    def write(self, frame: bytes, destination: LinkAddress) -> None:
        # This link type has 40 bytes before the frame, of which the last 20 are its destination.
        packet = bytes(20) + destination.pack() + frame
        seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
        self._append(_RECORD.pack(seconds, microseconds, len(packet), len(packet)) + packet)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _append(self, record: bytes) -> None:
        with self._lock:
            if self._fd < 0:
                return
            try:
                if not self._size:
                    self._trim()
                    record = _FILE_HEADER + record
                rest = memoryview(record)
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
                self._size += len(record)
            except OSError as error:  # a full disk must not take the link down
                _log.warning("the capture %s ends here: %s", self._path, error.strerror)
                self._trim()
                self._close()

    def _trim(self) -> None:
        with contextlib.suppress(OSError):  # a device has no length
            os.ftruncate(self._fd, self._size)

    def _close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
