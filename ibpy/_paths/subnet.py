"""Paths on InfiniBand, from one lasting SA client for each port."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ibpy import _rdmacm, mad
from ibpy._errors import Timeout, VerbsError
from ibpy._runtime import PerProcess, time_left, workers
from ibpy.mad._internal import MAX_TIMEOUT
from ibpy.sa import NoPath, SAClient
from ibpy.sa._internal import PathOptions
from ibpy.verbs import Path, Port
from ibpy.verbs._internal import PathRequest


class SubnetPaths:
    def __init__(self, on_change: Callable[[], object]) -> None:
        self._on_change = on_change
        self._clients = PerProcess(dict[str, SAClient])
        self._opening = PerProcess(threading.Lock)

    def cached(self, request: PathRequest) -> Path | None:
        client = self._clients.value.get(_name(request.port))
        return client._cached_path(request.dgid, _options(request)) if client else None

    async def query(self, request: PathRequest, deadline: float, fresh: bool) -> Path:
        """Opening the port can block as well as asking, so a worker does both."""
        try:
            return await workers.call(self._ask, request, deadline, fresh, deadline=deadline)
        except Timeout as error:
            raise Timeout(f"the SA gave no path to {request.dgid} in time: {error}") from None
        except VerbsError:
            if self._clients.value.get(_name(request.port)):
                raise
            if not _rdmacm.is_available(request.port.device.name):
                raise
        try:  # the umad device is closed to this user, but the kernel may ask for us
            return await _rdmacm.resolve_route(request, deadline)
        except _rdmacm.NoRoute as error:
            raise NoPath(str(error.strerror)) from None

    def _ask(self, request: PathRequest, deadline: float, fresh: bool) -> Path:
        client = self._client(_name(request.port))
        if fresh:
            client.invalidate(request.dgid)
        if not (timeout := min(time_left(deadline), MAX_TIMEOUT)):
            raise Timeout("opening the port took all the time")
        return client.path(request.dgid, timeout=timeout, **_options(request))

    def _client(self, name: str) -> SAClient:
        clients = self._clients.value
        with self._opening.value:
            if name in clients and clients[name]._has_failed():  # as when the device was reset
                clients.pop(name).close()
            if name not in clients:
                with mad.open(name) as port:
                    clients[name] = SAClient(port)
                clients[name].on_change(self._on_change)
            return clients[name]


def _name(port: Port) -> str:
    return f"{port.device.name}:{port.number}"


def _options(request: PathRequest) -> PathOptions:
    return PathOptions(
        sgid=request.sgid,
        pkey=request.pkey,
        service_id=request.service_id,
        qos_class=request.traffic_class or None,
    )
