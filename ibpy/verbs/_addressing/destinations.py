"""Where a UD queue pair has sent lately, so that a send needs no look-up and no new handle."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ibpy import _hooks
from ibpy._errors import Error
from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._path import Path
from ibpy.verbs._ring import Destination

MOST_KEPT = 1024


class Destinations:
    """Each is kept until the subnet next changes, and then until the SA has a better path."""

    def __init__(self) -> None:
        self.default: Destination | None = None
        self._kept: dict[Endpoint, tuple[Destination, int]] = {}

    def get(self, peer: Endpoint) -> Destination | None:
        kept = self._kept.get(peer)
        return kept[0] if kept and kept[1] == _hooks.subnet_changes else None

    def renew(
        self,
        peer: Endpoint,
        path_to: Callable[..., Path],
        reach: Callable[[Path, Endpoint], Destination],
    ) -> Destination:
        changes = _hooks.subnet_changes
        destination, _ = self._kept.pop(peer, (None, 0))
        if destination is None:
            destination = reach(path_to(peer), peer)
        else:
            with suppress(Error):
                path = path_to(peer, warn=False)
                if path.sl_source != "default" and path != destination.ah.path:
                    destination = reach(path, peer)
        self._kept[peer] = destination, changes
        if len(self._kept) > MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return destination

    def clear(self) -> None:
        self.default = None
        self._kept.clear()
