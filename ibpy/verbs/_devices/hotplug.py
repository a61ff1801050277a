"""Notices that a device is being removed.

rxe and siw raise no event for that. The kernel takes their verbs node away, and then waits until
every process has closed the device.
"""

from __future__ import annotations

import errno
import os
import socket
from contextlib import suppress

_NETLINK_KOBJECT_UEVENT, _FROM_THE_KERNEL = 15, 1


class Hotplug:
    """The kernel's uevents, which are only a cue to look at sysfs."""

    def __init__(self, sysfs_path: bytes) -> None:
        self._path = sysfs_path
        self._socket: socket.socket | None = None
        with suppress(OSError):  # a sandbox may forbid it, and the embedded device has no node
            os.stat(sysfs_path)  # noqa: PTH116
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            self._socket = socket.socket(socket.AF_NETLINK, kind, _NETLINK_KOBJECT_UEVENT)
            self._socket.bind((0, _FROM_THE_KERNEL))

    def fds(self) -> list[int]:
        return [self._socket.fileno()] if self._socket else []

    def device_is_gone(self) -> bool:
        had_news = False
        while self._socket:
            try:
                self._socket.recv(1)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:  # which says that some were lost
                    break
            had_news = True
        return had_news and self.node_is_gone()

    def node_is_gone(self) -> bool:
        return self._socket is not None and not os.access(self._path, os.F_OK)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
