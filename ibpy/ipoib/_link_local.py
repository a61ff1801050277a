"""The interface's IPv6 link-local address on InfiniBand.

RFC 4391 makes it from the port's GUID, so every interface on a port would have the same one. That
one is left to Linux's driver wherever it is loaded. The next choice stays the same across
restarts, since each new address needs a new multicast group.
"""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable

from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._host import ib_ipoib
from ibpy.ipoib._host.netdev import NetDevice
from ibpy.ipoib._log import Log
from ibpy.ipoib._neighbours.resolver import Resolver
from ibpy.ipoib._wire.addresses import ALL_NODES, IP, link_local, solicited_node

DAD_TICKS = 3
"""Duplicate address detection probes on each tick, and takes the address on the last."""


class LinkLocal:
    def __init__(self, guid: int, name: str, netdev: NetDevice, log: Log) -> None:
        self._netdev, self._log = netdev, log
        digest = hashlib.blake2s(guid.to_bytes(8) + name.encode(), digest_size=8).digest()
        self._from_guid, self._from_name = link_local(guid), link_local(int.from_bytes(digest))
        self._address = self._from_name if ib_ipoib.is_loaded() else self._from_guid
        self._ticks = 0
        netdev.forbid_generated_address()

    def acquire(self) -> None:
        self._ticks = DAD_TICKS

    def groups(self) -> list[IP]:
        """Where a duplicate would answer, while we ask."""
        return [ALL_NODES, solicited_node(self._address.ip)] if self._ticks else []

    def tick(self, neighbours: Resolver) -> bool:
        """True if the groups have changed."""
        if not self._ticks:
            return False
        if neighbours.is_duplicate(self._address.ip):
            self._replace()
            return True
        self._ticks -= 1
        if self._ticks:
            neighbours.probe(self._address.ip)
        else:
            self._try(lambda: self._netdev.configure(add=[self._address]))
        return False

    def give_way(self) -> bool:
        """Gives the GUID's address up if Linux's driver has been loaded since. True if it did."""
        if self._address != self._from_guid or not ib_ipoib.is_loaded():
            return False
        self._try(lambda: self._netdev.remove_address(self._address))
        self._replace()
        return True

    def _replace(self) -> None:
        taken = self._address
        is_first = taken == self._from_guid
        self._address = self._from_name if is_first else link_local(secrets.randbits(64))
        self._log.debug("%s is another interface's, so %s stands in", taken, self._address)
        self.acquire()

    def _try(self, change: Callable[[], None]) -> None:
        try:
            change()
        except LinkError as error:  # IPv6 is switched off
            self._log.debug("%s", error)
