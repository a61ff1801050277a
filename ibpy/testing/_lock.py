"""Keeps apart the tests that share devices: those of xdist's workers inside a lab, for example.

It is a readers-writer lock between processes. A test that disturbs a device runs alone.
"""

from __future__ import annotations

import fcntl
import os
import zlib
from contextlib import suppress
from pathlib import Path


class DeviceLock:
    """Does nothing outside a lab, where each process has a fabric of its own."""

    def __init__(self) -> None:
        self.exclusive = False
        self._file = _open_lock_file()
        # A pytest that is run by a test needs a lock of its own, for that test holds this one.
        scope = [os.environ.get(name) for name in ("IBPY_LAB_DEVICES", "PYTEST_CURRENT_TEST")]
        self._turnstile = 2 * zlib.crc32(ascii(scope).encode())
        self._devices = self._turnstile + 1

    def acquire(self, *, exclusive: bool) -> None:
        """A waiting writer holds the turnstile, so that readers cannot starve it."""
        if self.exclusive:
            return
        self.release()
        self._lock(self._turnstile, fcntl.LOCK_EX)
        try:
            self._lock(self._devices, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        finally:
            self._lock(self._turnstile, fcntl.LOCK_UN)
        self.exclusive = exclusive

    def release(self) -> None:
        self._lock(self._devices, fcntl.LOCK_UN)
        self.exclusive = False

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)

    def _lock(self, byte: int, how: int) -> None:
        if self._file is not None:
            fcntl.lockf(self._file, how, 1, byte)


def _open_lock_file() -> int | None:
    fabric = os.environ.get("IBPY_SOFT_FABRIC")
    if fabric or os.environ.get("IBPY_LAB"):
        with suppress(OSError):  # whoever may not write there cannot disturb the devices either
            path = Path(fabric or "/run/lock", "ibpy-tests.lock")
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    return None
