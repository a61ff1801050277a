"""Keeps the link in step with the port below it and the host above it."""

from __future__ import annotations

import errno
import secrets
import time
from ipaddress import IPv6Interface
from typing import Any

from ibpy._errors import InvalidArgument, StateError, Timeout
from ibpy.ipoib._addresses import ALL_NODES, IPInterface, link_local, solicited_node
from ibpy.ipoib._attachment import PortView
from ibpy.ipoib._context import FAILURES, Context, describe
from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._forwarder import Forwarder
from ibpy.ipoib._groups import backoff
from ibpy.ipoib._host import Host, HostState
from ibpy.ipoib._ip import IPV6_LEAST_MTU, Outgoing
from ibpy.ipoib._settings import CONNECTED_MTU
from ibpy.verbs import Event, EventStream, EventType

USUAL_MTU = 2044
LOOK_AROUND_SECONDS = 5.0
"""Some changes raise no event: the MTU of a RoCE port, and some multicast memberships."""
RESTART_SECONDS = 0.25
"""A queue pair that fails sooner than this is not replaced until the next tick."""
LINK_LOCAL_TICKS = 3
"""The link-local address is asked about on each tick, and taken on the last."""


class Driver:
    """Runs on the loop, once `start` has returned."""

    def __init__(self, context: Context, host: Host, events: EventStream) -> None:
        self._context, self._host, self._events = context, host, events
        self._settings, self._log = context.settings, context.log
        self.forwarder: Forwarder | None = None
        self.no_carrier_reason: str | None = "starting"
        self.host_state = HostState()
        self.restarts = 0
        self._failures = 0
        self._attach_at = self._attached_at = self._look_at = 0.0
        self._chosen_mtu = 0
        self._link_local: IPv6Interface | None = None
        self._link_local_ticks = 0
        self._warned_of_dhcp = False

    def start(self) -> None:
        """What a restart would retry for ever is an error here, unless time alone can mend it."""
        try:
            self._attach()
        except FAILURES as error:
            if not _may_pass(error):
                raise
            self._retry_later(error)
        limit = self.forwarder.attachment.mtu if self.forwarder else CONNECTED_MTU
        if (self._settings.mtu or 0) > limit:
            raise InvalidArgument(
                f"an MTU of {self._settings.mtu} is more than the {limit} that this link's"
                f" datagrams carry; ask for less, or use --mode connected for up to {CONNECTED_MTU}"
            )
        self._chosen_mtu = self._settings.mtu or (limit if self.forwarder else USUAL_MTU)
        self._host.configure(mtu=self._chosen_mtu, add=self._usable_addresses(), up=True)
        self._follow_host()
        self._context.loop.watch(self._events, self._on_events)
        self._context.loop.watch(self._host.monitor, self._on_host_news)

    def close(self) -> None:
        self._detach("closed")

    def tick(self, now: float) -> None:
        self._context.datapath.watch_queues(now)
        if now >= self._look_at or (not self.forwarder and now >= self._attach_at):
            self._look_at = now + LOOK_AROUND_SECONDS
            self._follow_port()
            self._follow_groups()
        if self.forwarder:
            self.forwarder.tick(now)
        if self._link_local_ticks:
            self._claim_link_local()

    def status(self) -> dict[str, Any]:
        unattached: dict[str, Any] = {
            "link_address": None, "pkey": self._settings.pkey, "qkey": None, "listening_on": None,
            "neighbours": [], "paths": [], "groups": [], "connections": [],
        }  # fmt: skip
        return {
            "no_carrier_reason": self.no_carrier_reason,
            "mtu": self.host_state.mtu,
            "addresses": list(map(str, self.host_state.addresses)),
            **unattached,
            **(self.forwarder.status() if self.forwarder else {}),
        }

    # What the datapath hands up

    def on_packet(self, read: bytes, longest: int) -> None:
        packet = Outgoing(read, longest)
        if packet.reports_membership:
            self._follow_groups()
        if packet.is_dhcp and not self._warned_of_dhcp:
            self._warned_of_dhcp = True
            self._log.warning(
                "DHCP is not supported; give addresses with --address or `ip address`"
            )
        if self.forwarder:
            self.forwarder.forward(packet)
        else:
            self._context.datapath.drops["no_carrier"] += 1

    def on_frame(self, frame: bytes) -> None:
        if self.forwarder:
            self.forwarder.receive(frame)

    # The port

    def _on_events(self) -> None:
        while event := self._events.poll():
            self._on_event(event)

    def _on_event(self, event: Event) -> None:
        device, engine = self._context.device, self._context.datapath.engine
        datagram = self.forwarder.attachment.datagram if self.forwarder else None
        if event.type is EventType.DEVICE_FATAL:
            raise LinkError(f"{device.name} has failed (DEVICE_FATAL); reset it, and start again")
        if event.type is EventType.CQ_ERR and event.subject in (engine.send_cq, engine.recv_cq):
            raise LinkError(f"a completion queue on {device.name} has failed (CQ_ERR)")
        if datagram and event.type is EventType.QP_FATAL and event.subject is datagram.qp:
            self._restart("the queue pair failed (QP_FATAL)")
        elif event.port == device.port.number:
            self._log.debug("port event %s", event.type.name)
            self._attach_at = 0.0
            self._follow_port()
            if datagram and event.type in (EventType.SM_CHANGE, EventType.CLIENT_REREGISTER):
                datagram.refresh()

    def _follow_port(self) -> None:
        if self.forwarder:
            try:
                if self._read_port() != self.forwarder.attachment.port:
                    self._detach("the port's address, MTU or partition has changed")
            except FAILURES as error:
                self._detach(describe(error))
        if not self.forwarder and time.monotonic() >= self._attach_at:
            self._reattach()

    def _restart(self, cause: str) -> None:
        self._detach(cause)
        if time.monotonic() - self._attached_at >= RESTART_SECONDS:
            self._reattach()

    def _read_port(self) -> PortView:
        return PortView.read(self._context.device, self._settings.pkey)

    def _attach(self) -> None:
        port = self._read_port()
        self.forwarder = Forwarder(self._context, self._host, port, self._restart)
        if port.infiniband and not self._link_local:
            self._link_local = link_local(port.source.gid.guid)
            self._link_local_ticks = LINK_LOCAL_TICKS * _carries_ipv6(self.host_state)
            self._host.forbid_generated_address()
        self.no_carrier_reason, self._failures = None, 0
        self._attached_at = time.monotonic()
        self._host.tun.set_carrier(True)

    def _reattach(self) -> None:
        try:
            self._attach()
        except FAILURES as error:
            self._retry_later(error)
            return
        assert self.forwarder
        self.restarts += 1
        attachment = self.forwarder.attachment
        self._log.info("carrier is on, at link address %s", attachment.address)
        if not self._settings.mtu and self.host_state.mtu == self._chosen_mtu != attachment.mtu:
            self._chosen_mtu = attachment.mtu  # nobody has set another since
            self._host.configure(mtu=attachment.mtu)
        self._follow_groups()

    def _retry_later(self, error: BaseException) -> None:
        self._failures += 1
        self._attach_at = time.monotonic() + backoff(self._failures)
        self._lose_carrier(describe(error))

    def _detach(self, cause: str) -> None:
        forwarder, self.forwarder = self.forwarder, None
        if forwarder:
            self._lose_carrier(cause)
            forwarder.close()

    def _lose_carrier(self, cause: str) -> None:
        self._host.tun.set_carrier(False)
        if cause not in (self.no_carrier_reason, "closed"):
            self._log.warning("no carrier: %s", cause)
        self.no_carrier_reason = cause

    # The host

    def _usable_addresses(self) -> list[IPInterface]:
        addresses = list(self._settings.addresses)
        if self._chosen_mtu >= IPV6_LEAST_MTU:
            return addresses
        fix = (
            f"give --mtu {IPV6_LEAST_MTU} or more"
            if self.forwarder and self.forwarder.attachment.mtu >= IPV6_LEAST_MTU
            else "raise the port's MTU to 2048 (on RoCE, the Ethernet MTU to 2128 or more),"
            " or use --mode connected"
        )
        message = f"IPv6 needs an MTU of {IPV6_LEAST_MTU}, and this is {self._chosen_mtu}; {fix}"
        ipv4: list[IPInterface] = [address for address in addresses if address.version == 4]
        if addresses and not ipv4:
            raise LinkError(message)
        self._log.warning("IPv4 only: %s", message)
        return ipv4

    def _on_host_news(self) -> None:
        changes = self._host.monitor.read()
        if changes.routes:
            self._context.datapath.forget_routes()
        if changes.interface:
            self._follow_host()

    def _follow_host(self) -> None:
        before, now = self.host_state, self._host.state()
        self.host_state = now
        if self._link_local and _carries_ipv6(now) and not _carries_ipv6(before):
            self._link_local_ticks = LINK_LOCAL_TICKS
        limit = self.forwarder.attachment.mtu if self.forwarder else CONNECTED_MTU
        if before.mtu != now.mtu > limit:
            self._log.warning("the MTU is %d, but the link carries only %d", now.mtu, limit)
        self._follow_groups()

    def _claim_link_local(self) -> None:
        """Every interface on a port derives the same address from its GUID, the kernel's too."""
        if not (self.forwarder and self._link_local):
            return
        if self.forwarder.is_contested(self._link_local.ip):
            self._log.debug("%s is in use, so a random address stands in", self._link_local)
            self._link_local = link_local(secrets.randbits(64))
        self._link_local_ticks -= 1
        if self._link_local_ticks:
            self.forwarder.probe(self._link_local.ip)
            return
        try:
            self._host.configure(add=[self._link_local])
        except LinkError as error:  # IPv6 is switched off
            self._log.debug("%s", error)

    def _follow_groups(self) -> None:
        if self.forwarder:
            addresses = self.host_state.addresses if self.host_state.up else ()
            groups = self._host.groups()
            if self._link_local and self._link_local_ticks:  # where an objection would come
                groups += [ALL_NODES, solicited_node(self._link_local.ip)]
            self.forwarder.follow_host(addresses, groups)


def _carries_ipv6(state: HostState) -> bool:
    return state.up and state.mtu >= IPV6_LEAST_MTU


def _may_pass(error: BaseException) -> bool:
    """Whether the port is down, or the subnet administrator silent or unwilling."""
    if isinstance(error, StateError | Timeout) or getattr(error, "errno", 0) == errno.ENETDOWN:
        return True
    from ibpy.sa import SAError

    return isinstance(error, SAError)
