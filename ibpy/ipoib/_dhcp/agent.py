"""Runs the DHCP client on the link, and gives the host its address and routes.

Its packets bypass the host's stack, so no firewall, reverse path filter or other client's socket
comes between it and the server.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from random import SystemRandom
from typing import Any

from ibpy.ipoib._dhcp.client import Action, Bound, Client, Lost, Send
from ibpy.ipoib._dhcp.messages import Lease, Reply
from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._host.netdev import NetDevice
from ibpy.ipoib._log import Log
from ibpy.ipoib._wire.addresses import BROADCAST, IPInterface
from ibpy.ipoib._wire.frames import BadFrame
from ibpy.ipoib._wire.ip import DHCP_CLIENT_PORT, DHCP_SERVER_PORT, Outgoing, Udp

_SECONDS_TO_WARN = 20.0


class Agent:
    """`static` are the user's addresses. `on_change` is called once the host has a new `lease`."""

    def __init__(
        self,
        client_id: bytes,
        netdev: NetDevice,
        static: Collection[IPInterface],
        log: Log,
        *,
        transmit: Callable[[Outgoing], None],
        on_change: Callable[[], None],
    ) -> None:
        self._client = Client(client_id, SystemRandom())
        self._netdev, self._static, self._log = netdev, static, log
        self._transmit, self._on_change = transmit, on_change
        self._warn_at = math.inf
        self.lease: Lease | None = None

    def link_up(self) -> None:
        now = time.monotonic()
        self._warn_at = now + _SECONDS_TO_WARN
        self._perform(self._client.link_up(now=now))

    def receive(self, packet: bytes) -> None:
        """Takes an IPv4 packet for the client's port. Raises `BadFrame` or `Drop`."""
        if not (udp := Udp.unpack(packet)):
            raise BadFrame("bad_dhcp")
        if self.lease and udp.destination not in (BROADCAST, self.lease.address.ip):
            self._netdev.tun.write(packet)  # the host may be a router
        else:
            self._perform(self._client.receive(Reply.unpack(udp.payload), now=time.monotonic()))

    def tick(self, now: float) -> None:
        self._perform(self._client.expire(now=now))
        if now >= self._warn_at:
            self._warn_at = math.inf
            if not self.lease:
                self._log.warning("%s; still asking", self.no_lease_reason)

    def restore_routes(self) -> None:
        self._apply(self.lease)

    def release(self) -> None:
        self._perform(self._client.release())

    @property
    def no_lease_reason(self) -> str:
        return f"no DHCP server has granted a lease to client {self._client.client_id.hex(':')}"

    def status(self) -> dict[str, Any]:
        lease, left = self.lease, self._client.expires_at - time.monotonic()
        return {
            "state": self._client.state.value,
            "client_id": self._client.client_id.hex(":"),
            "address": lease and str(lease.address),
            "server": lease and str(lease.server),
            "seconds_left": max(int(left), 0) if left < math.inf else None,
        }

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Send(request, to):
                    udp = Udp(
                        request.address, DHCP_CLIENT_PORT, to, DHCP_SERVER_PORT, request.pack()
                    )
                    self._transmit(Outgoing.of(udp.pack()))
                case Bound(lease):
                    if not self.lease:
                        self._log.info("leased %s from %s", lease.address, lease.server)
                    self._apply(lease)
                case Lost(lease, cause):
                    self._log.warning("lost the lease of %s: %s", lease.address, cause)
                    self._apply(None)

    def _apply(self, new: Lease | None) -> None:
        """Also puts back what someone has removed. What the host refuses does not end the link."""
        old = self.lease
        try:
            if old:
                self._netdev.remove_routes(set(old.routes) - set(new.routes if new else ()))
                if old.address not in (*self._static, new and new.address):
                    self._netdev.remove_address(old.address)
            if new:
                self._netdev.configure(add=[new.address])
                self._netdev.add_routes(new.routes, new.address.ip)
        except LinkError as error:
            self._log.warning("%s", error)
        self.lease = new
        self._on_change()
