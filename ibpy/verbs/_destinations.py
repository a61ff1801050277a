"""Where a UD queue pair has sent lately, so that a send needs no look-up and no new handle."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._path import Path
from ibpy.verbs._ring import Destination

MOST_KEPT = 1024
RECHECK_SECONDS = 5.0
"""An InfiniBand path may change. The SA's client has its own cache, so asking again is cheap."""


class Destinations:
    def __init__(self) -> None:
        self.default: Destination | None = None
        self._kept: dict[Endpoint, tuple[Destination, float]] = {}

    def get(self, peer: Endpoint) -> Destination | None:
        kept = self._kept.get(peer)
        return kept[0] if kept and monotonic() < kept[1] else None

    def renew(
        self, peer: Endpoint, path: Path, reach: Callable[[Path, Endpoint], Destination]
    ) -> Destination:
        """The old destination stays if `path` is the same, or is a guess made without the SA."""
        old, _ = self._kept.pop(peer, (None, 0))
        destination = (
            old
            if old and (old.ah.path == path or path.sl_source == "default")
            else reach(path, peer)
        )
        self._kept[peer] = destination, monotonic() + (RECHECK_SECONDS if path.dlid else math.inf)
        if len(self._kept) > MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return destination

    def clear(self) -> None:
        self.default = None
        self._kept.clear()
