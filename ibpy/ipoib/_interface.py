"""An IP interface on an RDMA device: its arguments checked, and its parts put together."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from ipaddress import IPv4Interface
from typing import Any, Self

from ibpy import verbs
from ibpy._errors import InvalidArgument, NotSupported, Timeout
from ibpy._runtime import Source, deadline_after
from ibpy._text import in_range, parse_int
from ibpy.completion import (
    DEFAULT_LAYOUT,
    DEFAULT_SENDER,
    DEFAULT_STRATEGY,
    Engine,
    Layout,
    Sender,
    Strategy,
)
from ibpy.ipoib import _settings
from ibpy.ipoib._capture import Capture
from ibpy.ipoib._control import ControlThread
from ibpy.ipoib._datapath import Datapath, Hop
from ibpy.ipoib._driver import Driver
from ibpy.ipoib._host.namespace import NamespaceLike
from ibpy.ipoib._host.netdev import NetDevice
from ibpy.ipoib._log import Log
from ibpy.ipoib._settings import HostPortLike, Mode, Settings
from ibpy.ipoib._status import FORMAT, StatusServer
from ibpy.ipoib._transport.connection import MAX_QUEUES, RECEIVE_DEPTH, SEND_DEPTH
from ibpy.ipoib._transport.datagram import RECEIVES_PER_SEND
from ibpy.ipoib._transport.port import has_datagram_mode, is_roce
from ibpy.ipoib._wire.addresses import IPInterface
from ibpy.verbs import Device, Feature
from ibpy.verbs._internal import parse_pkey

_MIN_QUEUE_DEPTH, _MAX_QUEUE_DEPTH = 8, 8192


class Interface:
    """A network interface that carries IP over an RDMA device. It is up when this returns.

    It runs on threads of its own until it is closed, and recovers from whatever the fabric does.
    While the port is down or the broadcast group cannot be joined, it has no carrier.

    Args:
        name: The interface's name, such as "ib0".
        device: A device's name, or an open `Device`, which stays open. By default as `ibpy.open`.
        addresses: IPv4 and IPv6 addresses, each with its prefix length.
        dhcp: Whether to lease an IPv4 address too, with its routes and MTU. See `wait_for_lease`.
        netns: The network namespace to make it in: a name, a path or a `Namespace`.
        mtu: By default the most that the link carries.
        pkey: The partition. By default the site's, or else the port's first.
        qkey: Keeps links on one RoCE network apart: only nodes with equal keys hear each other.
        sl: Overrides the service level of every path.
        mode: "connected" uses RC between ibpy nodes, for an MTU of up to 65520. The default is
            "datagram", unless `peers` or `listen` is given.
        peers: Nodes to connect to, as "HOST[:PORT]". iWARP has no other way to find them.
        listen: Where to take connections, as "HOST[:PORT]".
        layout, strategy, sender, budget: How completions are handled: see `ibpy.completion`.
        queue_depth: Datagram sends under way at once. Twice as many receives are posted.
        queues: How many threads, each with a send queue of that depth, share the flows.
        offload: Whether the host may hand over, and take, many segments as one packet, and
            the adapter may do the checksums.
        capture: A pcap file to write every frame to.

    Raises:
        InvalidArgument: An argument is malformed, or more than the link can do.
        VerbsError: The device is missing or unfit.
        LinkError: The interface could not be made. Nothing is left behind.
    """

    def __init__(
        self,
        name: str,
        *,
        device: Device | str | None = None,
        addresses: Iterable[str | IPInterface] = (),
        dhcp: bool = False,
        netns: NamespaceLike = None,
        mtu: int | None = None,
        pkey: int | str | None = None,
        qkey: int | str | None = None,
        sl: int | None = None,
        mode: Mode | None = None,
        peers: Iterable[HostPortLike] = (),
        listen: HostPortLike | None = None,
        layout: str | Layout = DEFAULT_LAYOUT,
        strategy: str | Strategy = DEFAULT_STRATEGY,
        sender: str | Sender = DEFAULT_SENDER,
        budget: int = 64,
        queue_depth: int = _settings.DEFAULT_QUEUE_DEPTH,
        queues: int = 1,
        offload: bool = True,
        capture: str | os.PathLike[str] | None = None,
    ) -> None:
        peers = _settings.parse_peers(peers)
        self._settings = Settings(
            name=_settings.parse_name(name),
            addresses=_settings.parse_addresses(addresses),
            dhcp=dhcp,
            mtu=None
            if mtu is None
            else in_range("mtu", mtu, _settings.MIN_MTU, _settings.CONNECTED_MTU),
            pkey=None if pkey is None else parse_pkey(pkey),
            qkey=None if qkey is None else parse_int("a Q_Key", qkey, 0, 2**31 - 1),
            sl=None if sl is None else in_range("sl", sl, 0, 15),
            mode=_settings.parse_mode(mode, connects=bool(peers or listen)),
            peers=peers,
            listen=None if listen is None else _settings.parse_host_port(listen),
            queue_depth=in_range("queue_depth", queue_depth, _MIN_QUEUE_DEPTH, _MAX_QUEUE_DEPTH),
            queues=in_range("queues", queues, 1, _settings.MAX_TUN_QUEUES),
        )
        self._log = Log(name)
        self._control = ControlThread(name, self._log)
        handling = {"layout": layout, "strategy": strategy, "sender": sender, "budget": budget}
        self._control.start(partial(self._open, device, netns, offload, capture, handling))

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def mtu(self) -> int:
        return self._driver.netdev_state.mtu

    @property
    def carrier(self) -> bool:
        """Whether the port is active and the broadcast group joined."""
        return self._driver.no_carrier_reason is None

    @property
    def engine(self) -> Engine:
        """What handles the completions, and counts them."""
        return self._datapath.engine

    @property
    def closed(self) -> bool:
        return self._control.ended

    def stats(self) -> dict[str, Any]:
        """Frames, bytes and offloads each way, TUN calls, restarts, and `drops` by reason."""
        carried, drops = self._datapath.counters()
        return carried | {"restarts": self._driver.restarts, "drops": drops}

    def status(self) -> dict[str, Any]:
        """What `ibpy ipoib status --json` prints: neighbours, paths, groups and `stats`."""
        return self._control.call(self._status)

    def wait_for_carrier(self, timeout: float | None = None) -> None:
        """Raises `Timeout`, with the reason, if there is still none after `timeout` seconds."""
        self._control.wait_until(lambda: self.carrier, deadline_after(timeout))
        if reason := self._driver.no_carrier_reason:
            self._control.require_running()
            raise Timeout(f"{self.name} has no carrier after {timeout:g} s: {reason}")

    def wait_for_lease(self, timeout: float | None = None) -> IPv4Interface:
        """The address that DHCP has given, once it and its routes are in place.

        Raises:
            InvalidArgument: The interface was made without `dhcp=True`.
            Timeout: There is still none after `timeout` seconds. The client goes on asking.
        """
        if not self._settings.dhcp:
            raise InvalidArgument(f"{self.name} asks for no lease; make it with dhcp=True")
        driver = self._driver
        self._control.wait_until(lambda: bool(driver.lease), deadline_after(timeout))
        if lease := self._control.call(lambda: driver.lease):  # by then its MTU is set too
            return lease.address
        reason = driver.no_carrier_reason or (driver.dhcp and driver.dhcp.no_lease_reason)
        raise Timeout(f"{self.name} has no lease: {reason}")

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the interface is closed, and says whether it is.

        Raises:
            LinkError: It closed by itself: the device failed, or someone deleted the interface.
        """
        return self._control.join(deadline_after(timeout))

    def close(self) -> None:
        """Releases any lease, and removes the interface. Closing again does nothing."""
        self._control.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else "up" if self.carrier else "no carrier"
        return f"<Interface {self.name} on {self._device.name}, {self._settings.mode}, {state}>"

    def _open(
        self,
        device: Device | str | None,
        netns: NamespaceLike,
        offload: bool,
        capture: str | os.PathLike[str] | None,
        handling: dict[str, Any],
        stack: ExitStack,
    ) -> None:
        """Runs on the control thread, which closes `stack` when it ends."""
        settings, loop = self._settings, self._control.loop
        if not isinstance(device, Device):
            device = stack.enter_context(verbs.open(device))
        self._device = device
        _check_fit(device, settings)
        netdev = stack.enter_context(
            closing(NetDevice(self.name, netns, offload=offload, queues=settings.queues))
        )
        self._capture = None if capture is None else stack.enter_context(closing(Capture(capture)))

        connections = MAX_QUEUES if settings.mode == "connected" else 0
        self._datapath = Datapath(
            device,
            netdev.tun,
            loop,
            on_packet=lambda packet: self._driver.on_packet(packet),
            on_frame=lambda frame: self._driver.on_frame(frame),
            tap=self._tap if self._capture else None,
            dhcp=settings.dhcp,
            send_depth=settings.queues * settings.queue_depth + connections * SEND_DEPTH,
            recv_depth=settings.queue_depth * RECEIVES_PER_SEND + connections * RECEIVE_DEPTH,
            on_error=self._control.fail,
            **handling,
        )
        stack.enter_context(closing(self._datapath))
        events = stack.enter_context(closing(device.events()))
        self._driver = Driver(
            settings, events, netdev, self._datapath, loop, self._log, on_change=self._control.wake
        )
        stack.enter_context(closing(self._driver))
        stack.callback(self.engine.stop)

        self._driver.start()
        if self._capture:
            self._capture.begin()
        self._serve_status(stack, netdev)
        self.engine.start()
        stack.callback(self._driver.release_lease)

    def _serve_status(self, stack: ExitStack, netdev: NetDevice) -> None:
        try:
            server = stack.enter_context(closing(netdev.namespace.call(StatusServer, self.name)))
        except OSError as error:
            self._log.warning("`ibpy ipoib status` will not work: %s", error)
        else:
            clients = Source(server.fileno(), partial(server.answer, self._status))
            self._control.loop.watch([clients], self)

    def _status(self) -> dict[str, Any]:
        engine = self.engine
        return {
            "format": FORMAT,
            "name": self.name,
            "device": self._device.name,
            "port": self._device.port.number,
            "mode": self._settings.mode,
            "layout": engine.layout.name,
            "strategy": engine.strategy.name,
            "sender": engine.sender.name,
            "queues": self._settings.queues,
            "carrier": self.carrier,
            **self._driver.status(),
            "stats": self.stats(),
        }

    def _tap(self, frame: bytes, hop: Hop | None) -> None:
        if self._capture and (link := self._driver.link):
            transport = link.transport
            self._capture.write(frame, transport.link_of(hop) if hop else transport.address)


def _check_fit(device: Device, settings: Settings) -> None:
    if settings.qkey is not None and not is_roce(device):
        raise InvalidArgument(f"a Q_Key can be chosen only on RoCE, which {device.name} is not")
    if has_datagram_mode(device):
        if settings.pkey:
            device.port.pkey_index(settings.pkey)
    elif not device.supports(Feature.RC):
        raise NotSupported(
            errno.EOPNOTSUPP, f"{device.name} has neither multicast nor RC; an IP link needs one"
        )
    elif settings.mode == "datagram":
        lacked = "multicast" if device.supports(Feature.UD) else "datagrams"
        raise NotSupported(
            errno.EOPNOTSUPP,
            f"{device.name} has no {lacked}; use --mode connected, and name others with --peer",
        )
    elif settings.pkey:
        raise InvalidArgument(f"{device.name} has no partitions; leave out the P_Key")
