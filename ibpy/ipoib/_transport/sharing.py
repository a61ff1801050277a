"""Whether a port may leave a group.

The SA keeps one membership for the whole port and counts nothing. So a leave also takes out the
kernel's interface, and those of other processes.
"""

from __future__ import annotations

import fcntl
import hashlib
import struct

from ibpy._runtime import on_fork
from ibpy.ipoib._host import ib_ipoib
from ibpy.ipoib._host.tun import DEVICE
from ibpy.ipoib._wire.addresses import ALL_HOSTS, ALL_NODES, BROADCAST, group_address
from ibpy.verbs import Gid

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, process


class SharedMemberships:
    """Each interface locks a byte for each of its memberships, so that the others can see them.

    The bytes are those of the TUN device: it is the one file that every interface can open,
    whatever its user and namespace. The locks go with their process.
    """

    def __init__(self, port: Gid, pkey: int) -> None:
        self._port, self._pkey = port, pkey
        self._everyones = {group_address(ip, pkey).gid for ip in (BROADCAST, ALL_HOSTS, ALL_NODES)}
        self._file = DEVICE.open("rb", buffering=0)
        on_fork(self.close)

    def hold(self, mgid: Gid, *, send_only: bool) -> None:
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, mgid, send_only)

    def release(self, mgid: Gid, *, send_only: bool) -> bool:
        """True if nothing else on the port can need the membership."""
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, mgid, send_only)
        # The kernel does not show which groups it only sends to.
        kernels = ib_ipoib.is_loaded() if send_only else ib_ipoib.may_be_in(mgid, self._pkey)
        others = self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, mgid, send_only) != fcntl.F_UNLCK
        return not (kernels or others or mgid in self._everyones)

    def close(self) -> None:
        self._file.close()

    def _lock(self, command: int, kind: int, mgid: Gid, send_only: bool) -> int:
        digest = hashlib.blake2s(self._port + mgid + bytes([send_only]), digest_size=7).digest()
        answer = fcntl.fcntl(
            self._file, command, _FLOCK.pack(kind, 0, int.from_bytes(digest), 1, 0)
        )
        return int(_FLOCK.unpack(answer)[0])
