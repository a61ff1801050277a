"""Keeps the link in step with the port below it and the network interface above it."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ibpy._errors import InvalidArgument, StateError, Timeout
from ibpy._runtime import Loop, Source
from ibpy.ipoib._datapath import Datapath
from ibpy.ipoib._errors import SYSTEM_ERRORS, Drop, LinkError, describe
from ibpy.ipoib._host import ib_ipoib
from ibpy.ipoib._host.netdev import NetDevice, NetDeviceState
from ibpy.ipoib._link import Link
from ibpy.ipoib._link_local import LinkLocal
from ibpy.ipoib._log import Log
from ibpy.ipoib._settings import CONNECTED_MTU, Settings
from ibpy.ipoib._transport.groups import backoff
from ibpy.ipoib._transport.port import PortAttributes
from ibpy.ipoib._wire.addresses import IPInterface
from ibpy.ipoib._wire.frames import HEADER_SIZE, BadFrame, FrameType
from ibpy.ipoib._wire.ip import IPV6_MIN_MTU, Outgoing
from ibpy.verbs import Event, EventStream, EventType
from ibpy.verbs._internal import FULL_MEMBER

if TYPE_CHECKING:
    from ibpy.ipoib._dhcp.agent import Agent
    from ibpy.ipoib._dhcp.messages import Lease

TICK_SECONDS = 0.5
RELEASE_SECONDS = 1.0
DEFAULT_MTU = 2044
POLL_SECONDS = 5.0
"""Some changes raise no event: the MTU of a RoCE port, and some multicast memberships."""
RESTART_SECONDS = 0.25
"""A queue pair that fails sooner than this is not replaced until the next tick."""


class Driver:
    """Runs on `loop`, and calls `on_change` whenever the carrier comes on or a lease changes."""

    def __init__(
        self,
        settings: Settings,
        events: EventStream,
        netdev: NetDevice,
        datapath: Datapath,
        loop: Loop,
        log: Log,
        *,
        on_change: Callable[[], None],
    ) -> None:
        self._settings, self._events, self._netdev = settings, events, netdev
        self._datapath, self._loop, self._log = datapath, loop, log
        self._device, self._on_change = datapath.pd.device, on_change
        self.link: Link | None = None
        self.dhcp: Agent | None = None
        """Exists once there has been a link, since the port identifies the client."""
        self.no_carrier_reason: str | None = "starting"
        self.netdev_state = NetDeviceState()
        self.restarts = 0
        self._failures = 0
        self._retry_at = self._opened_at = self._poll_at = 0.0
        self._chosen_mtu = 0
        self._link_local: LinkLocal | None = None
        self._settings_named: set[str] = set()
        self._warned_of_dhcp = False

    def start(self) -> None:
        """Raises what a restart would retry, unless the error is transient."""
        try:
            self._open_link()
        except SYSTEM_ERRORS as error:
            if not _is_transient(error):
                raise
            self._retry_later(error)
        limit = self.link.mtu if self.link else CONNECTED_MTU
        if (self._settings.mtu or 0) > limit:
            raise InvalidArgument(
                f"an MTU of {self._settings.mtu} is more than the {limit} that this link's"
                f" datagrams carry; ask for less, or use --mode connected for up to {CONNECTED_MTU}"
            )
        self._chosen_mtu = self._settings.mtu or (limit if self.link else DEFAULT_MTU)
        self._netdev.configure(mtu=self._chosen_mtu, add=self._usable_addresses(), up=True)
        self._sync_netdev()
        port_events = Source(self._events.fileno(), self._on_events)
        notifications = Source(self._netdev.monitor.fileno(), self._on_netlink)
        self._loop.watch([port_events, notifications], self)
        self._loop.call_at(time.monotonic() + TICK_SECONDS, self._tick)

    @property
    def lease(self) -> Lease | None:
        return self.dhcp.lease if self.dhcp else None

    def release_lease(self) -> None:
        """Runs the loop until the message has left, since it may need ARP and a path first."""
        if not (self.dhcp and self.lease):
            return
        deadline = time.monotonic() + RELEASE_SECONDS
        self.dhcp.release()
        while self.link and (len(self.link.pending) or self._datapath.is_sending):
            if time.monotonic() >= deadline:
                break
            self._loop.run_once(max_sleep=0.005)

    def close(self) -> None:
        if self.link and (datagram := self.link.transport.datagram):
            datagram.multicast.leave_all()
        self._close_link("closed")

    def status(self) -> dict[str, Any]:
        without_link: dict[str, Any] = {
            "link_address": None, "pkey": self._settings.pkey, "qkey": None, "listening_on": None,
            "neighbours": [], "paths": [], "groups": [], "connections": [], "duplicates": [],
        }  # fmt: skip
        return {
            "no_carrier_reason": self.no_carrier_reason,
            "mtu": self.netdev_state.mtu,
            "addresses": list(map(str, self.netdev_state.addresses)),
            "dhcp": self.dhcp and self.dhcp.status(),
            **without_link,
            **(self.link.status() if self.link else {}),
        }

    def _tick(self) -> None:
        now = time.monotonic()
        self._datapath.tx_watchdog(now)
        if now >= self._poll_at or (not self.link and now >= self._retry_at):
            self._poll_at = now + POLL_SECONDS
            self._sync_port()
            self._sync_groups()
        if self.link:
            self.link.tick(now)
            if self._link_local and self._link_local.tick(self.link.neighbours):
                self._sync_groups()
        if self.dhcp:
            self.dhcp.tick(now)
        self._loop.call_at(time.monotonic() + TICK_SECONDS, self._tick)

    # What the datapath hands up

    def on_packet(self, packet: Outgoing) -> None:
        if packet.reports_membership:
            self._sync_groups()
        if packet.is_dhcp and not self._warned_of_dhcp:
            self._warned_of_dhcp = True
            self._log.warning("the host's DHCP clients find no link address here; use --dhcp")
        self._transmit(packet)

    def on_frame(self, frame: bytes) -> None:
        if self._link_local and self._link_local.give_way():  # this may be Linux's probe for it
            self._sync_netdev()
        if self.dhcp and int.from_bytes(frame[:2]) == FrameType.IPV4:
            try:
                self.dhcp.receive(frame[HEADER_SIZE:])
            except (BadFrame, Drop) as drop:
                self._datapath.drops[drop.reason] += 1
        elif self.link:
            self.link.forwarder.receive(frame)

    def _transmit(self, packet: Outgoing) -> None:
        if self.link:
            self.link.forwarder.transmit(packet)
        else:
            self._datapath.drops["no_carrier"] += 1

    # The port

    def _on_events(self) -> None:
        while event := self._events.poll():
            self._on_event(event)

    def _on_event(self, event: Event) -> None:
        device, engine = self._device, self._datapath.engine
        datagram = self.link.transport.datagram if self.link else None
        if event.type is EventType.DEVICE_FATAL:
            raise LinkError(f"{device.name} has failed (DEVICE_FATAL); reset it, and start again")
        if event.type is EventType.CQ_ERR and event.subject in (engine.send_cq, engine.recv_cq):
            raise LinkError(f"a completion queue on {device.name} has failed (CQ_ERR)")
        if datagram and event.type is EventType.QP_FATAL and event.subject in datagram.qps:
            self._restart("the queue pair failed (QP_FATAL)")
        elif event.port == device.port.number:
            self._log.debug("port event %s", event.type.name)
            self._retry_at = 0.0
            self._sync_port()
            if datagram and event.type in (EventType.SM_CHANGE, EventType.CLIENT_REREGISTER):
                datagram.refresh()

    def _sync_port(self) -> None:
        if self.link:
            try:
                if self._read_port() != self.link.port:
                    self._close_link("the port's address, MTU or partition has changed")
            except SYSTEM_ERRORS as error:
                self._close_link(describe(error))
        if not self.link and time.monotonic() >= self._retry_at:
            self._reopen_link()

    def _restart(self, cause: str) -> None:
        self._close_link(cause)
        if time.monotonic() - self._opened_at >= RESTART_SECONDS:
            self._reopen_link()

    def _read_port(self) -> PortAttributes:
        return PortAttributes.read(self._device, self._settings.pkey)

    def _open_link(self) -> None:
        port = self._read_port()
        self.link = Link(
            port,
            self._settings,
            self._netdev,
            self._datapath,
            self._loop,
            self._log,
            on_failure=self._restart,
        )
        if port.infiniband and not self._link_local:
            guid, name = port.source.gid.guid, self._settings.name
            self._link_local = LinkLocal(guid, name, self._netdev, self._log)
            if _carries_ipv6(self.netdev_state):
                self._link_local.acquire()
        self.no_carrier_reason, self._failures = None, 0
        self._opened_at = time.monotonic()
        self._netdev.tun.set_carrier(True)
        if self._settings.dhcp:
            self.dhcp = self.dhcp or self._make_dhcp_agent(port)
            self._loop.call_soon(self.dhcp.link_up)  # by then the engine runs
        self._on_change()

    def _reopen_link(self) -> None:
        try:
            self._open_link()
        except SYSTEM_ERRORS as error:
            self._retry_later(error)
            return
        assert self.link
        self.restarts += 1
        self._log.info("carrier is on, at link address %s", self.link.transport.address)
        self._sync_mtu()
        self._sync_groups()

    def _retry_later(self, error: BaseException) -> None:
        self._failures += 1
        self._retry_at = time.monotonic() + backoff(self._failures)
        self._carrier_off(describe(error))

    def _close_link(self, cause: str) -> None:
        link, self.link = self.link, None
        if link:
            self._carrier_off(cause)
            link.close()

    def _carrier_off(self, cause: str) -> None:
        self._netdev.tun.set_carrier(False)
        if cause not in (self.no_carrier_reason, "closed"):
            self._log.warning("no carrier: %s", cause)
        self.no_carrier_reason = cause

    # DHCP

    def _make_dhcp_agent(self, port: PortAttributes) -> Agent:
        from ibpy.ipoib._dhcp.agent import Agent  # pyroute2 is slow to import
        from ibpy.ipoib._dhcp.messages import client_identifier

        # Only on InfiniBand does the GID hold a GUID, but a virtual function may have no other.
        guid = (not port.infiniband and self._device.guid) or port.source.gid.guid
        interface = f"{self._device.port.number}/{port.pkey | FULL_MEMBER:x}/{self._settings.name}"
        return Agent(
            client_identifier(guid, interface),
            self._netdev,
            self._settings.addresses,
            self._log,
            transmit=self._transmit,
            on_change=self._on_lease,
        )

    def _on_lease(self) -> None:
        self._sync_mtu()
        self._sync_netdev()
        self._on_change()

    # The network interface

    def _sync_mtu(self) -> None:
        """Follows the link and the lease, unless the user has set an MTU."""
        if not self.link or self._settings.mtu or self.netdev_state.mtu != self._chosen_mtu:
            return
        mtu = self.link.mtu
        if self.lease and (leased := self.lease.mtu):
            has_ipv6 = any(address.version == 6 for address in self._settings.addresses)
            mtu = min(mtu, max(leased, IPV6_MIN_MTU) if has_ipv6 else leased)
        if mtu != self._chosen_mtu:
            self._chosen_mtu = mtu
            self._netdev.configure(mtu=mtu)

    def _usable_addresses(self) -> list[IPInterface]:
        addresses = list(self._settings.addresses)
        if self._chosen_mtu >= IPV6_MIN_MTU:
            return addresses
        fix = (
            f"give --mtu {IPV6_MIN_MTU} or more"
            if self.link and self.link.mtu >= IPV6_MIN_MTU
            else "raise the port's MTU to 2048 (on RoCE, the Ethernet MTU to 2128 or more),"
            " or use --mode connected"
        )
        message = f"IPv6 needs an MTU of {IPV6_MIN_MTU}, and this is {self._chosen_mtu}; {fix}"
        ipv4: list[IPInterface] = [address for address in addresses if address.version == 4]
        if addresses and not ipv4:
            raise LinkError(message)
        self._log.warning("IPv4 only: %s", message)
        return ipv4

    def _on_netlink(self) -> None:
        changes = self._netdev.monitor.read()
        if changes.routes:
            self._datapath.flush_flows()
        if changes.was_down:
            self.netdev_state = replace(self.netdev_state, up=False)
        if changes.interface:
            self._sync_netdev()

    def _sync_netdev(self) -> None:
        before, now = self.netdev_state, self._netdev.state()
        self.netdev_state = now
        if self._link_local and _carries_ipv6(now) and not _carries_ipv6(before):
            self._link_local.acquire()
        if self.dhcp and self.lease and now.up and not before.up:
            self.dhcp.restore_routes()
        limit = self.link.mtu if self.link else CONNECTED_MTU
        if before.mtu != now.mtu > limit:
            self._log.warning("the MTU is %d, but the link carries only %d", now.mtu, limit)
        self._sync_groups()

    def _sync_groups(self) -> None:
        if self.link:
            addresses = self.netdev_state.addresses if self.netdev_state.up else ()
            groups = self._netdev.groups() + (self._link_local.groups() if self._link_local else [])
            # An interface that answers for every address of the host would seem a duplicate.
            self.link.configure(addresses, groups, probe_ipv4=not self._kernel_answers_for_us())

    def _kernel_answers_for_us(self) -> bool:
        """Also warns of it, once."""
        link, addresses = self.link, self.netdev_state.addresses
        has_ipv4 = any(address.version == 4 for address in addresses)
        if not (link and link.port.infiniband and has_ipv4 and ib_ipoib.is_loaded()):
            return False
        settings = self._netdev.namespace.call(ib_ipoib.missing_arp_settings, link.port.pkey)
        if not self._settings_named.issuperset(settings):
            self._settings_named.update(settings)
            self._log.warning(
                "Linux's IPoIB interface will claim this one's IPv4 addresses too;"
                " run `sysctl %s`, or give this one a namespace with --netns",
                " ".join(settings),
            )
        return bool(settings)


def _carries_ipv6(state: NetDeviceState) -> bool:
    return state.up and state.mtu >= IPV6_MIN_MTU


def _is_transient(error: BaseException) -> bool:
    """Whether the port is down, or the subnet administrator does not answer or refuses."""
    if isinstance(error, StateError | Timeout) or getattr(error, "errno", 0) == errno.ENETDOWN:
        return True
    from ibpy.sa import SAError

    return isinstance(error, SAError)
