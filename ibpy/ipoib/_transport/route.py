"""How a datagram gets to a node or a group: a path, and the hop that holds its address handle."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ibpy.ipoib._datapath import Hop
from ibpy.verbs import Path


@dataclass(slots=True)
class Route:
    path: Path
    hop: Hop


def replace_hop(hop: Hop) -> Hop:
    """An equal hop. The flows that used the old one take the slow path again."""
    hop.closed = True
    return Hop(hop.queue, hop.mtu, hop.destination)


def describe_path(path: Path | None) -> dict[str, Any]:
    return {name: getattr(path, name, None) for name in ("sl", "sl_source", "mtu", "dlid")}
