"""The wake-up for a thread that sleeps on descriptors."""

import io
import os
import sys
from contextlib import suppress

from ibpy._errors import system_errors

_ONE = (1).to_bytes(8, sys.byteorder)


class EventFd(io.FileIO):
    """Readable from `set` until `clear`, so a wake-up that comes early is not lost."""

    def __init__(self) -> None:
        with system_errors("cannot make an eventfd"):
            # This is `super().__init__(os.eventfd(...))`, but `map` makes both calls from C. So no
            # bytecode runs between them, where Ctrl-C would leak the descriptor.
            fds = map(os.eventfd, [0], [os.EFD_NONBLOCK | os.EFD_CLOEXEC])
            next(map(super().__init__, fds, ["r+"]))

    def set(self) -> None:
        with suppress(ValueError):  # closed, so nobody sleeps on it
            self.write(_ONE)

    def clear(self) -> None:
        self.read(8)

    # Dropping it is the way to close it while another thread may be inside `set`.
    __del__ = io.FileIO.close
