"""Where a UD queue pair has sent lately, so that a send needs no look-up and no new handle."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ibpy._errors import Error
from ibpy._runtime import Workers, run_blocking
from ibpy.verbs._addressing import resolver
from ibpy.verbs._addressing.resolver import PathRequest
from ibpy.verbs._addressing.routing import with_site_sl
from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._path import Path
from ibpy.verbs._ring import Destination

if TYPE_CHECKING:
    from ibpy.verbs._queues.qp import QueuePair

MAX_DESTINATIONS = 1024
POST_TIMEOUT = 0.25
"""Seconds for which the first post to a peer may wait for the SA. None waits for a route."""

_lookups = Workers("paths", limit=8)


@dataclass(slots=True, weakref_slot=True)
class _Entry:
    destination: Destination
    generation: int
    resolving: bool = False
    resolved: Path | None = None
    """What a look-up in the background has found, for the next send to take up."""


class Destinations:
    """A path is kept until the subnet changes, and then until a better one has been found.

    It has no lock, so that a look-up holds up no other thread's post. Two threads may both make a
    handle for one peer, and one of those is dropped.
    """

    def __init__(self) -> None:
        self.default: Destination | None = None
        self._entries: OrderedDict[Endpoint, _Entry] = OrderedDict()

    def current(self, peer: Endpoint, *, posting: bool) -> Destination | None:
        entry = self._entries.get(peer)
        if not entry or entry.resolved or entry.generation != resolver.path_resolver().generation:
            return None
        return entry.destination if posting or not entry.resolving else None

    def resolve(self, qp: QueuePair, peer: Endpoint, timeout: float | None) -> Destination:
        generation = resolver.path_resolver().generation
        if entry := self._entries.get(peer):
            with suppress(Error):
                _follow(entry, qp, peer, qp._path_to(peer, timeout=timeout, warn=False))
            destination = entry.destination
        else:
            destination = qp._destination_along(qp._path_to(peer, timeout=timeout), peer)
        return self._add(peer, _Entry(destination, generation)).destination

    def resolve_for_post(self, qp: QueuePair, peer: Endpoint) -> Destination:
        """Takes the best path at hand, and leaves the search for a better one to a worker."""
        paths = resolver.path_resolver()
        generation = paths.generation
        if entry := self._entries.get(peer):
            path, entry.resolved = entry.resolved, None
            with suppress(Error):
                if path:
                    _follow(entry, qp, peer, qp._path_to(peer, path=path))
                if entry.generation != generation:
                    entry = self._add(peer, _Entry(entry.destination, generation))
                    _resolve_later(entry, qp._path_request(peer))
            return entry.destination
        request = qp._path_request(peer)
        path = known = paths.cached(request)
        if not known and request.on_infiniband:
            path = run_blocking(paths.resolve(request, POST_TIMEOUT))
        path = qp._path_to(peer, path=path or with_site_sl(request.default_path()))
        entry = self._add(peer, _Entry(qp._destination_along(path, peer), generation))
        if not known and path.sl_source not in ("sa", "route"):
            _resolve_later(entry, request)
        return entry.destination

    def clear(self) -> None:
        self.default = None
        self._entries.clear()

    def _add(self, peer: Endpoint, entry: _Entry) -> _Entry:
        self._entries[peer] = entry
        if len(self._entries) > MAX_DESTINATIONS:
            self._entries.popitem(last=False)
        return entry


def _follow(entry: _Entry, qp: QueuePair, peer: Endpoint, path: Path) -> None:
    """While nobody answers, the old path is a better guess than the default one."""
    if path.sl_source != "default" and path != entry.destination.ah.path:
        entry.destination = qp._destination_along(path, peer)


def _resolve_later(entry: _Entry, request: PathRequest) -> None:
    entry.resolving = True
    _lookups.submit(_look_up, weakref.ref(entry), request)  # it must not keep a handle open


def _look_up(reference: weakref.ref[_Entry], request: PathRequest) -> None:
    path = None
    with suppress(Error):
        if reference():
            path = run_blocking(resolver.path_resolver().resolve(request, warn=False))
    if entry := reference():
        entry.resolved, entry.resolving = path, False
