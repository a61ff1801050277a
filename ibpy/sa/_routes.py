"""Paths without an SA query of our own: on RoCE, and where the umad device is closed to us."""

from __future__ import annotations

import dataclasses
import errno
import socket
from collections.abc import Callable
from functools import partial

from ibpy import _rdmacm, verbs
from ibpy._errors import Error, NotSupported, Timeout, VerbsError
from ibpy._runtime import Workers, run_blocking, run_in_background, workers
from ibpy._runtime.futures import Sink, settle
from ibpy.sa._destination import Destination
from ibpy.sa._errors import NoPath
from ibpy.sa._path_query import PathQuery
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import DEFAULT_PKEY, PathRequest

_MAX_LOOKUPS = 32
_GRACE = 0.05  # for a look-up that has begun to give its own, better reason


class Routes:
    """Asks rdma_cm. On an Ethernet port that rdma_cm does not know, the SL is the default."""

    def __init__(
        self, device: str | verbs.Device | verbs.Port | None, umad_error: VerbsError
    ) -> None:
        """`umad_error` is why we cannot ask the SA, should the port have one."""
        self._lookups = Workers("paths", _MAX_LOOKUPS)
        self._own_device = None
        if device is None or isinstance(device, str):
            device = self._own_device = verbs.open(device)
        self._port = device.port if isinstance(device, verbs.Device) else device
        self.name = f"{self._port.device.name}:{self._port.number}"
        self._is_infiniband = self._port.query().link_layer is verbs.LinkLayer.INFINIBAND
        self.why_no_sa = umad_error
        self._has_rdma_cm = _rdmacm.is_available(self._port.device.name)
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
                    remember(path := run_blocking(self._find(query, deadline)))
                    settle(sink, path)
            except Exception as error:
                settle(sink, error)

        async def find_in_time() -> None:
            """The look-up may be queued behind slow ones."""
            try:
                await self._lookups.call(find, deadline=deadline + _GRACE)
            except Timeout:
                late = Timeout(f"time is up: {self.name} is busy with other look-ups")
                workers.submit(settle, sink, late)  # a future's callbacks may block
            except Error as error:
                settle(sink, error)

        run_in_background(find_in_time())

    def close(self) -> None:
        if self._own_device:
            self._own_device.close()

    async def _find(self, query: PathQuery, deadline: float) -> Path:
        port, wanted = self._port, query.components
        if wanted.keys() & {"mtu", "rate", "packet_lifetime"}:
            raise self.needs_sa("choosing a path by MTU, rate or lifetime")
        port.require_active()
        pkeys = port.pkeys() or [DEFAULT_PKEY]
        dgid = await self._gid_of(query.destination, deadline)
        request = PathRequest(
            port,
            self._source_for(dgid, wanted.get("sgid")),
            dgid,
            pkey=pkeys[port.pkey_index(wanted["pkey"]) if "pkey" in wanted else 0],
            # rdma_cm has one value for both: the IP type of service.
            traffic_class=wanted.get("traffic_class", wanted.get("qos_class")),
            service_id=wanted.get("service_id"),
        )
        path = request.default_path()
        if self._has_rdma_cm:
            try:
                path = await _rdmacm.resolve_route(request, deadline)
            except _rdmacm.NoRoute as error:
                raise NoPath(str(error.strerror)) from None
        if "sl" in wanted:
            return dataclasses.replace(path, sl=wanted["sl"], sl_source="override")
        return path

    def needs_sa(self, what: str) -> VerbsError:
        why = self.why_no_sa
        return type(why)(why.errno, f"{what} needs the SA: {why.strerror}")

    def _source_for(self, dgid: Gid, wanted: Gid | None) -> Gid:
        if self._port.device.transport is verbs.Transport.IWARP:  # its GID is no IP address
            return wanted or Gid(bytes(16))
        return self._port.select_gid(address=wanted, peer=dgid).gid

    async def _gid_of(self, destination: Destination, deadline: float) -> Gid:
        if destination.gid:
            return destination.gid
        if destination.guid and self._is_infiniband:
            return Gid.from_guid(destination.guid, self._port.gids()[0].gid.prefix)
        if not destination.name or self._is_infiniband:
            raise self.needs_sa(f"finding {destination}")
        try:
            look_up = partial(socket.getaddrinfo, destination.name, None, type=socket.SOCK_STREAM)
            addresses = await workers.call(look_up, deadline=deadline)
        except Timeout:
            raise Timeout(f"time is up: no name server has answered for {destination}") from None
        except (OSError, UnicodeError) as error:
            raise NoPath(f"host {destination} has no address: {error}") from None
        return Gid(str(min(addresses)[4][0]))  # IPv4 first
