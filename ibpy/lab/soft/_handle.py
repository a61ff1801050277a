"""A controller's native handle on a fabric, with the locks for threads and processes."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ibpy._errors import ClosedError
from ibpy._runtime import on_fork
from ibpy.lab.soft._native import check, controls


class Handle:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._pointer = ctypes.c_void_p()
        self._threads = threading.Lock()
        check(controls().attach(bytes(directory), ctypes.byref(self._pointer)), "use", directory)
        self._detach = weakref.finalize(self, controls().detach, self._pointer)
        self._detach.atexit = False  # a daemon thread may still be using it
        self._inherited = False
        on_fork(self._mark_inherited)

    @property
    def usable(self) -> bool:
        return self._detach.alive and not self._inherited

    @contextmanager
    def reading(self) -> Iterator[ctypes.c_void_p]:
        if self._inherited:
            raise ClosedError(
                f"this handle on {self.directory} is the parent process's; attach again"
            )
        with self._threads:
            if not self.usable:
                raise ClosedError(f"the fabric {self.directory} is closed")
            yield self._pointer

    @contextmanager
    def writing(self) -> Iterator[ctypes.c_void_p]:
        """Also keeps out the controllers of other processes."""
        with self.reading() as handle:
            check(controls().lock(handle, True), "lock", self.directory)
            try:
                yield handle
            finally:
                controls().lock(handle, False)

    def close(self) -> None:
        if self.usable:
            with self._threads:
                self._detach()

    def _mark_inherited(self) -> None:
        self._inherited = True
