"""An open device: the root of every other object."""

from __future__ import annotations

import errno
import os
import threading
from contextlib import suppress

from ibpy._errors import (
    ClosedError,
    InvalidArgument,
    NoDevice,
    NotSupported,
    StateError,
    VerbsError,
)
from ibpy._runtime import Source, weak_method
from ibpy._text import in_range, printable
from ibpy.verbs._addressing import site
from ibpy.verbs._addressing.resolver import path_resolver
from ibpy.verbs._devices.capabilities import Capabilities, Limits
from ibpy.verbs._devices.events import EventDispatcher, EventStream
from ibpy.verbs._devices.hotplug import Hotplug
from ibpy.verbs._devices.loader import open_context
from ibpy.verbs._devices.port import Port
from ibpy.verbs._enums import Feature, PortState, Transport
from ibpy.verbs._library import Library
from ibpy.verbs._memory.pd import ProtectionDomain
from ibpy.verbs._queues.channel import CompletionChannel
from ibpy.verbs._queues.cq import CompletionQueue
from ibpy.verbs._resource import Resource, expect


class Device(Resource):
    """An RDMA device, with one of its ports chosen. `ibpy.open` makes one."""

    name: str
    guid: int
    transport: Transport
    limits: Limits
    comp_vectors: int
    """How many interrupt vectors CQs can be spread over."""

    _library: Library
    _hotplug: Hotplug
    _event_sources: tuple[Source, ...] = ()

    def __init__(self, name: str, port: int | None, gid_index: int | None) -> None:
        self._gid_index = None if gid_index is None else in_range("gid_index", gid_index, 0, 255)
        self._shared_pd: ProtectionDomain | None = None
        self._lock = threading.RLock()
        self._events = EventDispatcher()
        with self._creating():
            info = open_context(self, name)
            self._adopt(printable(info.name))
            self.name, self.guid, self.transport = info.name, info.guid, info.transport
            self.comp_vectors = self._native.num_comp_vectors
            os.set_blocking(self._native.async_fd, False)
            fds = self._native.async_fd, *self._hotplug.fds()
            self._event_sources = tuple(Source(fd, weak_method(self._read_events)) for fd in fds)
            self._capabilities = Capabilities(self)
            self.limits = self._capabilities.limits
            self._port_number = self._choose_port(port)
            if gid_index is not None:
                self.port.select_gid()
            elif self.transport is not Transport.IWARP:  # which has only the one GID
                self._use_site_gid()

    @property
    def ports(self) -> list[Port]:
        """All its ports."""
        return [Port(self, number) for number in range(1, self._capabilities.port_count + 1)]

    @property
    def port(self) -> Port:
        """The port that QPs use: the one named, or else the first that was active at `open`."""
        return Port(self, self._port_number)

    @property
    def shared_pd(self) -> ProtectionDomain:
        """One PD for all callers who choose to share.

        Any peer of any QP in it can use every remote key made in it, and whoever closes it
        closes it for all.
        """
        with self._lock:
            if self._shared_pd is None or self._shared_pd.closed:
                self._shared_pd = self.alloc_pd()
            return self._shared_pd

    def supports(self, feature: Feature) -> bool:
        """Whether using `feature` would work, rather than raise NotSupported."""
        expect("feature", feature, Feature)
        with self._hold():
            return self._capabilities.has(self, feature)

    def require(self, feature: Feature) -> None:
        """Raises NotSupported, naming the device and the feature, unless it is supported."""
        if not self.supports(feature):
            raise self._lacks(feature.value)

    def alloc_pd(self) -> ProtectionDomain:
        """Makes a protection domain, from which regions and queue pairs are made."""
        return ProtectionDomain(self)

    def create_channel(self) -> CompletionChannel:
        """Makes a channel that several CQs can share."""
        return CompletionChannel(self)

    def create_cq(
        self,
        size: int,
        *,
        channel: CompletionChannel | None = None,
        vector: int = 0,
        timestamps: bool = False,
    ) -> CompletionQueue:
        """Makes a completion queue for `size` outstanding requests.

        Its events go to `channel`, or to a channel of its own, through interrupt `vector`.
        """
        return CompletionQueue(self, size, channel, vector, timestamps)

    def events(self) -> EventStream:
        """Subscribes to the device's asynchronous events. Every stream gets every event."""
        return EventStream(self)

    def _lacks(self, what: str) -> NotSupported:
        return NotSupported(errno.EOPNOTSUPP, f"{what}: not supported by {self}")

    def _within_limit(self, name: str, value: int, lowest: int, limit: int) -> int:
        number = in_range(name, value, lowest, 2**63)
        if number > limit:
            raise InvalidArgument(f"{name} is {number}, but {self} allows at most {limit}")
        return number

    def _use_site_gid(self) -> None:
        self._gid_index = site.gid_index()
        if self._gid_index is not None:
            try:
                self.port.select_gid()
            except StateError as error:
                raise StateError(error.errno, f"IBPY_GID_INDEX: {error.strerror}") from None

    def _choose_port(self, wanted: int | None) -> int:
        ports = self.ports
        if wanted is None:
            active = (p.number for p in ports if len(ports) == 1 or p.state == PortState.ACTIVE)
            return next(active, 1)
        if wanted > len(ports):
            numbers = ", ".join(str(port.number) for port in ports)
            raise NoDevice(errno.ENODEV, f"{self} has no port {wanted}; choose from {numbers}")
        return wanted

    def _read_events(self) -> None:
        with suppress(ClosedError):
            self._events.read(self)

    def _require_working(self) -> None:
        if self._events.device_failed:
            raise VerbsError(errno.EIO, f"{self._events.failure}; close it and open it again")

    def _free(self) -> None:
        for source in self._event_sources:
            source.close()
        self._hotplug.close()
        self._shared_pd = None
        self._destroy_native(self._library, "ibv_close_device")
        if self._hotplug.node_is_gone():
            path_resolver().forget_removed_devices()
