"""Multicast joins through rdma_cm, which on RoCE also tells the network (IGMP)."""

from __future__ import annotations

import dataclasses
import errno
import os
import threading
from typing import TYPE_CHECKING, NamedTuple, Self

from ibpy._errors import InvalidArgument, NotSupported, VerbsError
from ibpy._rdmacm.address import IpAddress
from ibpy._rdmacm.identifier import Id, PortSpace, require
from ibpy._runtime import deadline_after, run_blocking
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import GidLike

if TYPE_CHECKING:
    from ibpy.verbs import Port

_KERNEL_ENOTSUPP = 524


class _Membership(NamedTuple):
    path: Path
    send_only: bool


class Groups:
    """The IP multicast groups that one RoCE port has joined. Thread safe.

    Raises:
        Unavailable: rdma_cm is missing, or does not know the device.
    """

    def __init__(self, port: Port, *, source: GidLike | None = None) -> None:
        require(port.device.name)
        entry = port.select_gid(address=source)
        self._port = port
        self._source = entry.gid
        self._lock = threading.Lock()
        self._joined: dict[IpAddress, _Membership] = {}
        self._id = Id(PortSpace.UDP)
        try:
            self._id.bind(IpAddress(entry.gid.ip, ifindex=entry.ifindex))
        except BaseException:
            self._id.close()
            raise

    def join(self, group: GidLike, *, send_only: bool = False, timeout: float = 2.0) -> Path:
        """Joins, and returns the path to the group: `dgid` is its MGID and `dlid` its MLID.

        To receive, also attach a queue pair. Joining again changes nothing, except that a full
        join replaces a send-only one.
        """
        address = _group_address(group)
        with self._lock:
            if known := self._joined.get(address):
                if send_only or not known.send_only:
                    return known.path
                self._leave(address)
            path = self._join(address, send_only, deadline_after(timeout))
            self._joined[address] = _Membership(path, send_only)
            return path

    def leave(self, group: GidLike) -> None:
        """Leaves the group, if it was joined."""
        address = _group_address(group)
        with self._lock:
            if address in self._joined:
                self._leave(address)

    def close(self) -> None:
        """Leaves every group."""
        with self._lock:
            self._joined.clear()
            self._id.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _join(self, address: IpAddress, send_only: bool, deadline: float) -> Path:
        while self._id.poll():
            pass  # news of earlier joins must not pass for the answer to this one
        try:
            self._id.join(address, send_only=send_only)
        except VerbsError as error:
            if error.errno != _KERNEL_ENOTSUPP:
                raise
            message = f"cannot join {address}: on RoCE v2 the kernel joins IPv4 groups only"
            raise NotSupported(errno.EOPNOTSUPP, message) from None
        try:
            event = run_blocking(self._id.next_event(deadline, f"join {address}"))
            if event.group is None:
                cause = os.strerror(event.errno)
                raise VerbsError(event.errno, f"rdma_cm cannot join {address}: {cause}")
        except BaseException:
            self._id.leave(address)
            raise
        mtu = self._port.query().active_mtu
        return dataclasses.replace(event.group, sgid=self._source, mtu=mtu)

    def _leave(self, address: IpAddress) -> None:
        del self._joined[address]
        self._id.leave(address)


def _group_address(group: GidLike) -> IpAddress:
    gid = Gid(group)
    if not gid.is_multicast:
        raise InvalidArgument(f"{gid.ip} is not a multicast address, such as 239.1.2.3")
    return IpAddress(gid.ip)
