"""Who is asked for a path, for how long, and what is done when nobody answers.

| Port       | Asked                                   | Without an answer            |
|------------|-----------------------------------------|------------------------------|
| InfiniBand | the SA, through umad or else rdma_cm    | SL 0, and a warning          |
| Ethernet   | rdma_cm, whose route has the host's SL  | SL 0                         |
"""

from __future__ import annotations

import logging
import sys
import traceback
import warnings
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from time import monotonic
from typing import TYPE_CHECKING

from ibpy import _rdmacm
from ibpy._errors import Timeout, VerbsError
from ibpy._runtime import PerProcess, deadline_after
from ibpy.verbs import Path, Port
from ibpy.verbs._internal import Key, PathCache, PathRequest, site, with_site_sl

if TYPE_CHECKING:
    from ibpy._paths.subnet import SubnetPaths

SA_TIMEOUT = 5.0
SILENT_SA_TIMEOUT, SILENT_SA_PERIOD = 0.25, 30.0
"""After the SA was silent for a whole timeout, so that not every new queue pair waits as long."""
ROUTE_TIMEOUT = 0.6
"""Time for three tries at ARP."""
ROUTE_CACHE_TIME = 5.0
"""Short, because nothing announces a change of the host's routes or priority maps."""

_log = logging.getLogger("ibpy")


class Resolver:
    """The `PathResolver` of the verbs, which connections and the IP link use too. Thread safe."""

    def __init__(self) -> None:
        self.generation = 0
        self._routes = PerProcess(lambda: PathCache(ROUTE_CACHE_TIME))
        self._silent_until: dict[str, float] = {}
        self._warned: set[str] = set()

    def forget_removed_devices(self) -> None:
        _rdmacm.close_removed_devices()

    def cached(self, request: PathRequest) -> Path | None:
        path = self._cached(request)
        return path and with_site_sl(path)

    async def resolve(
        self,
        request: PathRequest,
        timeout: float | None = None,
        *,
        warn: bool = True,
        fresh: bool = False,
    ) -> Path:
        """`fresh` bypasses the caches. On InfiniBand, a request without a LID has no fallback."""
        warn = warn and site.sl() is None
        return with_site_sl(await self.look_up(request, timeout, warn=warn, fresh=fresh))

    async def look_up(
        self,
        request: PathRequest,
        timeout: float | None,
        *,
        warn: bool = False,
        fresh: bool = False,
    ) -> Path:
        """`resolve` without the site's SL, so that `sl_source` tells who answered."""
        deadline_after(timeout)  # a bad timeout is refused even if it is not needed
        if not fresh and (path := self._cached(request)):
            return path
        if request.on_infiniband:
            return await self._ask_sa(request, timeout, warn, fresh)
        return await self._ask_rdma_cm(request, ROUTE_TIMEOUT if timeout is None else timeout)

    def adopt(self, cm_id: _rdmacm.Id, port: Port, traffic_class: int | None) -> Path:
        """The path of an identifier that resolved its own route. Later requests get that route."""
        path = _rdmacm.route_of(cm_id, port, traffic_class)
        if path.sgid and not path.dlid:
            request = PathRequest(port, path.sgid, path.dgid, traffic_class=path.traffic_class)
            self._routes.value.put(_route_key(request), path)
        return path

    def _cached(self, request: PathRequest) -> Path | None:
        if request.on_infiniband:
            path = self._subnet.cached(request)
            return path and _within_mtu(path, request)
        if not _rdmacm.is_available(request.port.device.name):
            return request.default_path()
        route = self._routes.value.get(_route_key(request))
        return route and _rdmacm.on_ethernet(request, route)

    @cached_property
    def _subnet(self) -> SubnetPaths:
        from ibpy._paths.subnet import SubnetPaths  # RoCE users never load the SA client

        return SubnetPaths(self._subnet_changed)

    def _subnet_changed(self) -> None:
        self.generation += 1

    async def _ask_rdma_cm(self, request: PathRequest, timeout: float) -> Path:
        try:
            path = await _rdmacm.resolve_route(request, deadline_after(timeout))
        except (VerbsError, Timeout) as error:
            _log.info("SL 0 for %s: %s", request.dgid, error)
            path = request.default_path()
            if isinstance(error, Timeout) and timeout < ROUTE_TIMEOUT:
                return path  # a more patient caller may yet get the route
        self._routes.value.put(_route_key(request), path)
        return path

    async def _ask_sa(
        self, request: PathRequest, timeout: float | None, warn: bool, fresh: bool
    ) -> Path:
        port, subnet = str(request.port), self._subnet
        if timeout is None:
            was_silent = monotonic() < self._silent_until.get(port, 0)
            timeout = SILENT_SA_TIMEOUT if was_silent else SA_TIMEOUT
        try:
            path = await subnet.query(request, deadline_after(timeout), fresh)
        except (Timeout, VerbsError) as error:
            if request.dlid is None:
                raise
            _log.info("no SA answered on %s: %s", port, error)
            if timeout >= SA_TIMEOUT:
                self._silent_until[port] = monotonic() + SILENT_SA_PERIOD
            if warn and port not in self._warned:
                self._warned.add(port)
                _warn_no_sa(port)
            return request.default_path()
        self._silent_until.pop(port, None)
        return _within_mtu(path, request)


def _route_key(request: PathRequest) -> Key:
    return str(request.port), request.sgid, request.dgid, request.traffic_class


def _within_mtu(path: Path, request: PathRequest) -> Path:
    return path if path.mtu <= request.mtu else replace(path, mtu=request.mtu)


def _warn_no_sa(port: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = takewhile(lambda frame: frame.f_globals["__name__"].startswith("ibpy."), frames)
    warnings.warn(
        f"no subnet administrator answered on {port}, so paths use SL 0, whatever the "
        "fabric's policy; run `ibpy doctor`, or pass path= or sl=",
        RuntimeWarning,
        stacklevel=1 + len(list(ours)),
    )


resolver = Resolver()
