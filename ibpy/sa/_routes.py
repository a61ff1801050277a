"""Paths without an SA query of our own: on RoCE, and where the umad device is closed to us."""

from __future__ import annotations

import dataclasses
import errno
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ibpy import _rdmacm, verbs
from ibpy._errors import ClosedError, NotSupported, VerbsError
from ibpy._rdmacm import resolve_route
from ibpy.mad._internal import Sink, settle
from ibpy.sa._destination import Destination
from ibpy.sa._errors import NoPath
from ibpy.sa._path_query import PathQuery
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import DEFAULT_PKEY

_THREADS = 8


class Routes:
    """Asks rdma_cm. On an Ethernet port that rdma_cm does not know, the SL is the default."""

    def __init__(
        self, device: str | verbs.Device | verbs.Port | None, umad_error: VerbsError
    ) -> None:
        """`umad_error` is why we cannot ask the SA, should the port have one."""
        self._own_device = None
        if device is None or isinstance(device, str):
            device = self._own_device = verbs.open(device)
        self._port = device.port if isinstance(device, verbs.Device) else device
        self.name = f"{self._port.device.name}:{self._port.number}"
        self._is_infiniband = self._port.query().link_layer is verbs.LinkLayer.INFINIBAND
        self.why_no_sa = umad_error
        self._has_rdma_cm = _has_rdma_cm(self._port.device.name)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="ibpy-route")
        if not self._is_infiniband:
            self.why_no_sa = NotSupported(
                errno.EOPNOTSUPP, f"{self.name} is an Ethernet port, and only InfiniBand has an SA"
            )
        elif not self._has_rdma_cm:
            self.close()
            raise umad_error

    def start(
        self, query: PathQuery, deadline: float, remember: Callable[[Path], object], sink: Sink
    ) -> None:
        def find() -> None:
            try:
                if not sink.cancelled():
                    remember(path := self._find(query, deadline))
                    settle(sink, path)
            except Exception as error:
                settle(sink, error)

        try:
            self._threads.submit(find)
        except RuntimeError:
            raise ClosedError("the SA client was closed") from None

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._own_device:
            self._own_device.close()

    def _find(self, query: PathQuery, deadline: float) -> Path:
        wishes = query.components
        if wishes.keys() & {"mtu", "rate", "packet_lifetime"}:
            raise self.needs_sa("choosing a path by MTU, rate or lifetime")
        self._port.require_active()
        pkeys = self._port.pkeys() or [DEFAULT_PKEY]
        pkey = pkeys[self._port.pkey_index(wishes["pkey"]) if "pkey" in wishes else 0]
        dgid = self._gid_of(query.destination)
        # rdma_cm has one value for both: the IP type of service.
        traffic_class = wishes.get("traffic_class", wishes.get("qos_class", 0))
        if not self._has_rdma_cm:
            sgid = self._port.select_gid(address=wishes.get("sgid"), peer=dgid).gid
            mtu = self._port.query().active_mtu
            path = Path(dgid=dgid, sgid=sgid, mtu=mtu, pkey=pkey, traffic_class=traffic_class)
        else:
            try:
                path = resolve_route(
                    self._port, dgid, source=wishes.get("sgid"), traffic_class=traffic_class,
                    service_id=wishes.get("service_id", 0), pkey=pkey,
                    timeout=max(deadline - time.monotonic(), 0),
                )  # fmt: skip
            except _rdmacm.NoRoute as error:
                raise NoPath(str(error.strerror)) from None
        if "sl" in wishes:
            return dataclasses.replace(path, sl=wishes["sl"], sl_source="override")
        return path

    def needs_sa(self, what: str) -> VerbsError:
        why = self.why_no_sa
        return type(why)(why.errno, f"{what} needs the SA: {why.strerror}")

    def _gid_of(self, destination: Destination) -> Gid:
        if destination.gid:
            return destination.gid
        if destination.guid and self._is_infiniband:
            return Gid.from_guid(destination.guid, self._port.gids()[0].gid.prefix)
        if not destination.name or self._is_infiniband:
            raise self.needs_sa(f"finding {destination}")
        try:
            addresses = socket.getaddrinfo(destination.name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise NoPath(f"host {destination} has no address: {error}") from None
        return Gid(str(min(addresses)[4][0]))  # IPv4 first


def _has_rdma_cm(device: str) -> bool:
    try:
        _rdmacm.require(device)
    except _rdmacm.Unavailable:
        return False
    return True
