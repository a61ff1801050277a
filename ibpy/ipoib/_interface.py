"""An IP interface on an RDMA device: its parts put together, and the thread that runs them."""

from __future__ import annotations

import atexit
import errno
import math
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from typing import Any, Self

from ibpy import verbs
from ibpy._errors import ClosedError, InvalidArgument, NotSupported, Timeout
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
from ibpy.ipoib._addresses import IPInterface
from ibpy.ipoib._capture import Capture
from ibpy.ipoib._connection import MOST_QUEUES, RECEIVE_DEPTH, SEND_DEPTH
from ibpy.ipoib._context import FAILURES, Context, Log, describe
from ibpy.ipoib._datagram import RECEIVES_PER_SEND
from ibpy.ipoib._datapath import Datapath, Hop
from ibpy.ipoib._driver import Driver
from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._fabric import is_roce
from ibpy.ipoib._host import Host
from ibpy.ipoib._loop import Inbox, Loop
from ibpy.ipoib._namespace import NamespaceLike
from ibpy.ipoib._settings import HostPortLike, Mode, Settings
from ibpy.ipoib._status import FORMAT, StatusServer
from ibpy.ipoib._workers import Workers
from ibpy.verbs import Device, Feature
from ibpy.verbs._internal import parse_pkey

_PACKET_INBOX, _FRAME_INBOX = 256, 1024
_LOOKUP_THREADS = 8
_WAIT_SLICE = 0.25
_LEAST_QUEUE_DEPTH, _MOST_QUEUE_DEPTH = 8, 8192


class Interface:
    """A network interface that carries IP over an RDMA device. It is up when this returns.

    It runs on threads of its own until it is closed, and recovers from whatever the fabric does.
    While the port is down or the broadcast group cannot be joined, it has no carrier.

    Args:
        name: The interface's name, such as "ib0".
        device: A device's name, or an open `Device`, which stays open. By default as `ibpy.open`.
        addresses: IPv4 and IPv6 addresses, each with its prefix length.
        netns: The network namespace to make it in: a name, a path or a `Namespace`.
        mtu: By default the most that the link carries.
        pkey: The partition. By default the port's first.
        qkey: Keeps links on one RoCE network apart: only nodes with equal keys hear each other.
        sl: Overrides the service level of every path.
        mode: "connected" uses RC between ibpy nodes, for an MTU of up to 65520. The default is
            "datagram", unless `peers` or `listen` is given.
        peers: Nodes to connect to, as "HOST[:PORT]". iWARP has no other way to find them.
        listen: Where to take connections, as "HOST[:PORT]".
        layout, strategy, sender, budget: How completions are handled: see `ibpy.completion`.
        queue_depth: Datagram sends under way at once. Twice as many receives are posted.
        offload: Whether the host may hand over, and take, many segments as one packet.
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
        offload: bool = True,
        capture: str | os.PathLike[str] | None = None,
    ) -> None:
        peers = _settings.parse_peers(peers)
        self._settings = Settings(
            name=_settings.parse_name(name),
            addresses=_settings.parse_addresses(addresses),
            mtu=None
            if mtu is None
            else in_range("mtu", mtu, _settings.LEAST_MTU, _settings.CONNECTED_MTU),
            pkey=None if pkey is None else parse_pkey(pkey),
            qkey=None if qkey is None else parse_int("a Q_Key", qkey, 0, 2**31 - 1),
            sl=None if sl is None else in_range("sl", sl, 0, 15),
            mode=_settings.parse_mode(mode, connects=bool(peers or listen)),
            peers=peers,
            listen=None if listen is None else _settings.parse_host_port(listen),
            queue_depth=in_range("queue_depth", queue_depth, _LEAST_QUEUE_DEPTH, _MOST_QUEUE_DEPTH),
        )
        self._log = Log(name)
        self._pid = os.getpid()
        self._ended: Future[None] = Future()
        self._awaited = False
        handling = {"layout": layout, "strategy": strategy, "sender": sender, "budget": budget}
        with ExitStack() as stack:
            self._device = (
                device if isinstance(device, Device) else stack.enter_context(verbs.open(device))
            )
            _check_fit(self._device, self._settings)
            host = stack.enter_context(closing(Host(name, netns, offload=offload)))
            self._assemble(stack, host, capture, handling)
            self._driver.start()
            if self._capture:
                self._capture.begin()
            self._serve_status(stack, host)
            self.engine.start()
            self._resources = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name=f"ibpy-{name}", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def mtu(self) -> int:
        return self._driver.host_state.mtu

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
        return self._ended.done()

    def stats(self) -> dict[str, Any]:
        """Frames and bytes each way, TUN reads and writes, restarts, and `drops` by reason."""
        carried, drops = self._datapath.counters()
        return carried | {"restarts": self._driver.restarts, "drops": drops}

    def status(self) -> dict[str, Any]:
        """What `ibpy ipoib status --json` prints: neighbours, paths, groups and `stats`."""
        answer = self._loop.ask(self._status)
        either: list[Future[Any]] = [answer, self._ended]
        wait(either, return_when=FIRST_COMPLETED)
        if not answer.done():
            self._raise_ended()
        return answer.result()

    def wait_for_carrier(self, timeout: float | None = None) -> None:
        """Raises `Timeout`, with the reason, if there is still none after `timeout` seconds."""
        started = time.monotonic()
        while reason := self._driver.no_carrier_reason:
            if self.closed:
                self._raise_ended()
            if timeout is not None and time.monotonic() - started >= timeout:
                raise Timeout(f"{self.name} has no carrier after {timeout:g} s: {reason}")
            time.sleep(0.01)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the interface is closed, and says whether it is.

        Raises:
            LinkError: It closed by itself: the device failed, or someone deleted the interface.
        """
        self._awaited = True
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # In slices, because a signal that reaches another thread does not interrupt a wait.
        while not self.closed and (left := deadline - time.monotonic()) > 0:
            wait([self._ended], min(left, _WAIT_SLICE))
        if not self.closed:
            return False
        self._ended.result()
        return True

    def close(self) -> None:
        """Removes the interface. Closing again does nothing."""
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            self._loop.stop()
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else "up" if self.carrier else "no carrier"
        return f"<Interface {self.name} on {self._device.name}, {self._settings.mode}, {state}>"

    def _assemble(
        self,
        stack: ExitStack,
        host: Host,
        capture: str | os.PathLike[str] | None,
        handling: dict[str, Any],
    ) -> None:
        settings, device = self._settings, self._device
        self._capture = None if capture is None else stack.enter_context(closing(Capture(capture)))
        self._loop = loop = stack.enter_context(closing(Loop()))
        queues = MOST_QUEUES if settings.mode == "connected" else 0
        self._datapath = Datapath(
            device,
            host.tun,
            on_packet=Inbox(
                loop, lambda *packet: self._driver.on_packet(*packet), _PACKET_INBOX
            ).put,
            on_frame=Inbox(loop, lambda frame: self._driver.on_frame(frame), _FRAME_INBOX).put,
            tap=self._tap if self._capture else None,
            send_depth=settings.queue_depth + queues * SEND_DEPTH,
            recv_depth=settings.queue_depth * RECEIVES_PER_SEND + queues * RECEIVE_DEPTH,
            on_error=loop.stop,
            **handling,
        )
        stack.enter_context(closing(self._datapath))
        lookups = stack.enter_context(closing(Workers("ibpy-lookup", _LOOKUP_THREADS)))
        joins = stack.enter_context(closing(Workers("ibpy-join", 1)))
        context = Context(settings, device, self._datapath, loop, self._log, lookups, joins)
        self._driver = Driver(context, host, stack.enter_context(closing(device.events())))
        stack.enter_context(closing(self._driver))
        stack.callback(self.engine.stop)

    def _serve_status(self, stack: ExitStack, host: Host) -> None:
        try:
            server = stack.enter_context(closing(host.namespace.call(StatusServer, self.name)))
        except OSError as error:
            self._log.warning("`ibpy ipoib status` will not work: %s", error)
        else:
            self._loop.watch(server, lambda: server.answer(self._status))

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
            "carrier": self.carrier,
            **self._driver.status(),
            "stats": self.stats(),
        }

    def _tap(self, frame: bytes, hop: Hop | None) -> None:
        if self._capture and (forwarder := self._driver.forwarder):
            attachment = forwarder.attachment
            self._capture.write(frame, attachment.link_of(hop) if hop else attachment.address)

    def _run(self) -> None:
        failure: BaseException | None = None
        try:
            with self._resources:
                try:
                    self._loop.run(self._driver.tick)
                except BaseException as error:
                    failure = error
        except FAILURES as error:  # a failed device may refuse to let go, too
            failure = failure or error
        finally:
            self._end(failure)

    def _end(self, failure: BaseException | None) -> None:
        if failure is None:
            self._ended.set_result(None)
            return
        error = LinkError(f"{self.name} has stopped: {_explain(failure)}")
        error.__cause__ = failure
        if not self._awaited:  # else the caller will hear of it from `wait`
            expected = isinstance(failure, FAILURES)
            self._log.error(
                "stopped: %s", _explain(failure), exc_info=None if expected else failure
            )
        self._ended.set_exception(error)

    def _raise_ended(self) -> None:
        self._ended.result()
        raise ClosedError(f"interface {self.name} is closed")


def _check_fit(device: Device, settings: Settings) -> None:
    if settings.qkey is not None and not is_roce(device):
        raise InvalidArgument(f"a Q_Key can be chosen only on RoCE, which {device.name} is not")
    if device.supports(Feature.UD):
        if settings.pkey:
            device.port.pkey_index(settings.pkey)
    elif settings.mode == "datagram":
        raise NotSupported(
            errno.EOPNOTSUPP,
            f"{device.name} has no datagrams; use --mode connected, and name others with --peer",
        )
    elif settings.pkey:
        raise InvalidArgument(f"{device.name} has no partitions; leave out the P_Key")


def _explain(failure: BaseException) -> str:
    if getattr(failure, "errno", None) == errno.EBADFD:
        return "someone has deleted the interface"
    return describe(failure) if isinstance(failure, FAILURES) else repr(failure)
