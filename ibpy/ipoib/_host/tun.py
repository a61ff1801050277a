"""The TUN device. It lasts only as long as its descriptors, so nothing can leave it behind."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path

from ibpy._runtime import on_fork
from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._packet import TUNGETIFF, TUNSETCARRIER, TUNSETIFF, TUNSETOFFLOAD, TUNSETQUEUE
from ibpy.ipoib._wire.ip import OFFLOAD_HEADER_SIZE

DEVICE = Path("/dev/net/tun")

_IFREQ = struct.Struct("16sH22x")
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR, _IFF_TUN_EXCL = 0x1, 0x1000, 0x4000, 0x8000
_IFF_MULTI_QUEUE, _IFF_DETACH_QUEUE = 0x100, 0x400
_CHECKSUM, _TCP_SEGMENTS, _UDP_SEGMENTS = 0x01, 0x0E, 0x60


class Tun:
    """Made in the calling thread's network namespace, down and without carrier.

    Attributes:
        queues: a descriptor to read for each. The kernel spreads the flows over them by a hash.
    """

    def __init__(self, name: str, *, offload: bool, queues: int) -> None:
        self._fd = _open()
        self.queues = [self._fd]
        on_fork(self.close)  # or the interface would last as long as the child
        try:
            _create(self._fd, name, _IFF_TUN_EXCL | _IFF_MULTI_QUEUE * (queues > 1))
            if queues > 1:
                self._add_queues(name, queues)
            self.index = socket.if_nametoindex(name)
            self.offloads_tcp = offload and self._offload(_CHECKSUM | _TCP_SEGMENTS)
            self.offloads_udp = offload and self._offload(_CHECKSUM | _TCP_SEGMENTS | _UDP_SEGMENTS)
            self.set_carrier(False)
        except BaseException:
            self.close()
            raise

    def fileno(self) -> int:
        return self._fd

    def check(self) -> None:
        """Raises EBADFD if someone has deleted the interface."""
        fcntl.ioctl(self._fd, TUNGETIFF, bytes(_IFREQ.size))

    def set_carrier(self, on: bool) -> None:
        with contextlib.suppress(OSError):  # someone has deleted the interface
            fcntl.ioctl(self._fd, TUNSETCARRIER, struct.pack("i", on))

    def write(self, packet: bytes) -> None:
        """Hands the host an IP packet, unless the interface is down."""
        with contextlib.suppress(OSError):
            os.write(self._fd, bytes(OFFLOAD_HEADER_SIZE) + packet)

    def close(self) -> None:
        descriptors, self._fd, self.queues = {self._fd, *self.queues} - {-1}, -1, []
        for fd in descriptors:
            os.close(fd)

    def _add_queues(self, name: str, count: int) -> None:
        """A write moves its flow to the writer's queue, out of order, unless that is detached."""
        self.queues = []
        for _ in range(count):
            self.queues.append(fd := _open())
            _create(fd, name, _IFF_MULTI_QUEUE)
        fcntl.ioctl(self._fd, TUNSETQUEUE, _IFREQ.pack(b"", _IFF_DETACH_QUEUE))

    def _offload(self, features: int) -> bool:
        try:
            fcntl.ioctl(self._fd, TUNSETOFFLOAD, features)
        except OSError:  # UDP segments came with Linux 6.2
            return False
        return True


def _open() -> int:
    try:
        return os.open(DEVICE, os.O_RDWR | os.O_NONBLOCK)
    except PermissionError:
        raise LinkError(f"no permission to open {DEVICE}; run as root, or chmod 666 it") from None
    except OSError as error:
        raise LinkError(
            f"cannot open {DEVICE}: {error.strerror}; run `modprobe tun`,"
            f" or start the container with --device {DEVICE}"
        ) from None


def _create(fd: int, name: str, flags: int) -> None:
    flags |= _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR
    try:
        fcntl.ioctl(fd, TUNSETIFF, _IFREQ.pack(name.encode(), flags))
    except OSError as error:
        cause = {
            errno.EPERM: "that needs CAP_NET_ADMIN; run as root, or under `unshare -Urn`",
            errno.EBUSY: "there is one of that name already; choose another name",
        }.get(error.errno or 0, error.strerror)
        raise LinkError(f"cannot make interface {name}: {cause}") from None
