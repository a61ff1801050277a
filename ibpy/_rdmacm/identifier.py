"""librdmacm's identifiers and events, for routes, multicast joins and connections.

ibpy opens its own device contexts, so an identifier never owns a queue pair. It hands out the
attributes for each transition, and is told the queue pair's number. Each identifier has an event
channel to itself, and events are copied and acknowledged as they are taken, so no event can go to
the wrong reader or hold up a close.
"""

from __future__ import annotations

import errno
import functools
import os
import socket
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path as File
from typing import Any

from ibpy._errors import NotSupported, Timeout, VerbsError
from ibpy._rdmacm.address import GidAddress, IpAddress
from ibpy._runtime import NO_SOURCE, WaitQueue, poller_for
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import GBPS_BY_CODE, MTU_BY_CODE, SYSFS, Library, Resource, ffi, lib, make

DEVICE_NODE = File("/dev/infiniband/rdma_cm")

_MAX_MILLISECONDS = 2**31 - 1
_JOIN_ADDRESS_AND_FLAGS = 0b11
_ID_OPTIONS = 0


class Unavailable(NotSupported):
    """rdma_cm is missing, or does not know the device. The caller should do without it."""


class NoRoute(VerbsError):
    """No RDMA device has a route to the address."""


class PortSpace(IntEnum):
    TCP = 0x0106
    UDP = 0x0111
    IB = 0x013F

    def service_id(self, port: int) -> int:
        return self << 16 | port


class Option(IntEnum):
    TYPE_OF_SERVICE = 0
    ONE_FAMILY_ONLY = 2


class EventType(IntEnum):
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15


_CONNECTION_EVENTS = range(EventType.CONNECT_REQUEST, EventType.ESTABLISHED + 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Parameters:
    """`struct rdma_conn_param`. Read depths are always from this end's point of view."""

    private_data: bytes = b""
    qp_num: int = 0
    responder_resources: int = 0
    initiator_depth: int = 0
    retry_count: int = 7
    rnr_retry_count: int = 7
    srq: bool = False


@dataclass(frozen=True, slots=True)
class Event:
    type: EventType
    status: int
    """A negative errno, or on InfiniBand and RoCE the reason code of a reject."""
    parameters: Parameters = field(default_factory=Parameters)
    new_id: Id | None = None
    """The identifier that a connection request brings. Whoever takes the event closes it."""
    group: Path | None = None

    @property
    def errno(self) -> int:
        return -self.status if self.status < 0 else errno.EIO


@functools.cache
def _load() -> Library:
    try:
        return Library("librdmacm.so.1", "ibpy_rdmacm", package="librdmacm1 (or librdmacm)")
    except NotSupported as error:
        raise Unavailable(error.errno, error.strerror) from None


def require(device: str | None = None) -> Library:
    """Raises `Unavailable`, with the reason, unless rdma_cm is there and knows this device."""
    if device is not None and not os.access(f"{SYSFS}/{device}", os.F_OK):
        raise Unavailable(
            errno.ENODEV, f"rdma_cm does not know {device}, which is not the kernel's"
        )
    # librdmacm would wait five seconds for udev to make the node.
    if not DEVICE_NODE.is_char_device():
        raise Unavailable(errno.ENOENT, f"{DEVICE_NODE} is missing; load it with modprobe rdma_ucm")
    if not os.access(DEVICE_NODE, os.R_OK | os.W_OK, effective_ids=True):
        raise Unavailable(errno.EACCES, f"{DEVICE_NODE} is closed to this user; give it mode 0666")
    return _load()


def is_available(device: str) -> bool:
    try:
        require(device)
    except Unavailable:
        return False
    return True


def close_removed_devices() -> None:
    """librdmacm keeps each device open that it has used, until a listing no longer shows it."""
    if _load.cache_info().currsize and (devices := _load().rdma_get_devices(ffi.NULL)):
        _load().rdma_free_devices(devices)


class Id(Resource):
    """An rdma_cm identifier and its event channel. Closing it leaves groups and disconnects.

    Raises:
        Unavailable: rdma_cm is missing.
    """

    _source = NO_SOURCE

    def __init__(self, port_space: PortSpace = PortSpace.TCP, *, _migrate: Any = None) -> None:
        self._library = library = require()
        self.waiters = WaitQueue()
        # librdmacm fills these in, so `_free` finds them wherever Ctrl-C has come.
        self._id = ffi.new("struct rdma_cm_id **")
        self._event = ffi.new("struct rdma_cm_event **")
        with self._creating():
            channel = self._open_channel()
            self._adopt("the rdma_cm identifier")
            os.set_blocking(channel.fd, False)
            self._source = self.waiters.watch(channel.fd)
            self._source.close_on_fork()
            if _migrate:
                failed = library.rdma_migrate_id(_migrate, channel)
                self._id[0] = ffi.NULL if failed else _migrate
            else:
                failed = library.rdma_create_id(channel, self._id, ffi.NULL, port_space)
            if failed:
                raise _failure("make an identifier")

    # What the identifier is bound to.

    @property
    def port(self) -> tuple[str, int] | None:
        """The device's name and the port's number; None for a wildcard or loopback address."""
        with self._hold():
            raw = self._id[0]
            if not raw.verbs:
                return None
            return os.fsdecode(ffi.string(lib.shim_context_name(raw.verbs))), raw.port_num

    @property
    def source(self) -> IpAddress:
        return self._address("src_storage")

    @property
    def destination(self) -> IpAddress:
        return self._address("dst_storage")

    @property
    def path(self) -> Path | None:
        """The resolved route. iWARP leaves routing to TCP, and has none."""
        with self._hold():
            route = self._id[0].route
            return _path_from_record(route.path_rec) if route.num_paths else None

    def qp_attributes(self, state: int) -> tuple[Any, int]:
        """The `struct ibv_qp_attr` and mask that take a queue pair to this state."""
        attributes, mask = ffi.new("struct ibv_qp_attr *", {"qp_state": state}), ffi.new("int *")
        self._call("get a queue pair's attributes", "rdma_init_qp_attr", attributes, mask)
        return attributes, mask[0]

    # Requests. Those that take time return at once, and an event tells how they ended.

    def set_option(self, option: Option, value: int) -> None:
        kind = "uint8_t" if option is Option.TYPE_OF_SERVICE else "int"
        arguments = _ID_OPTIONS, option, ffi.new(f"{kind} *", value), ffi.sizeof(kind)
        self._call(f"set {option.name}", "rdma_set_option", *arguments)

    def bind(self, address: IpAddress | GidAddress) -> None:
        self._call(f"bind to {address}", "rdma_bind_addr", _sockaddr(address))

    def resolve_address(self, destination: IpAddress | GidAddress, timeout: float) -> None:
        arguments = ffi.NULL, _sockaddr(destination), milliseconds(timeout)
        self._call(f"resolve {destination}", "rdma_resolve_addr", *arguments)

    def resolve_route(self, timeout: float) -> None:
        self._call("resolve a route", "rdma_resolve_route", milliseconds(timeout))

    def listen(self, backlog: int) -> None:
        self._call(f"listen on {self.source}", "rdma_listen", backlog)

    def connect(self, parameters: Parameters) -> None:
        self._call_with(f"connect to {self.destination}", "rdma_connect", parameters)

    def connect_iwarp(self, parameters: Parameters) -> None:
        """Blocks until an event is queued. Until then destroying would block, so it is put off."""
        with self._hold():
            self.connect(parameters)
            poller_for(self._source.fd)()

    def accept(self, parameters: Parameters) -> None:
        self._call_with(f"accept {self.destination}", "rdma_accept", parameters)

    def reject(self, private_data: bytes) -> None:
        self._call("reject a connection", "rdma_reject", private_data, len(private_data))

    def establish(self) -> None:
        self._call("establish a connection", "rdma_establish")

    def join(self, group: IpAddress, *, send_only: bool) -> None:
        address = _sockaddr(group)
        fields = {"comp_mask": _JOIN_ADDRESS_AND_FLAGS, "join_flags": send_only, "addr": address}
        request = ffi.new("struct rdma_cm_join_mc_attr_ex *", fields)
        self._call(f"join {group}", "rdma_join_multicast_ex", request, ffi.NULL)

    def leave(self, group: IpAddress) -> None:
        self._call(f"leave {group}", "rdma_leave_multicast", _sockaddr(group))

    # Events.

    def fileno(self) -> int:
        self._require_open()
        return self._source.fd

    def poll(self) -> Event | None:
        """Takes the next event, if there is one. For one thread at a time."""
        with self._hold():
            self._acknowledge()
            if self._library.rdma_get_cm_event(self._native, self._event):
                if ffi.errno == errno.EAGAIN:
                    return None
                raise _failure("read an event")
            try:
                raw_id, event = self._event[0].id, _copy_event(self._event[0])
            finally:
                self._acknowledge()
            if event.type is not EventType.CONNECT_REQUEST:
                return event
            try:
                return replace(event, new_id=Id(_migrate=raw_id))
            except VerbsError:
                self._library.rdma_destroy_id(raw_id)
                raise

    async def next_event(self, deadline: float, what: str) -> Event:
        if event := await self.waiters.until(self.poll, deadline):
            return event
        raise Timeout(f"rdma_cm did not {what} in time")

    def _acknowledge(self) -> None:
        event, self._event[0] = self._event[0], ffi.NULL
        if event:
            self._library.rdma_ack_cm_event(event)

    def _open_channel(self) -> Any:
        try:
            return make(self, self._library, "rdma_create_event_channel", "this host")
        except VerbsError as error:
            out_of_files = error.errno in (errno.EMFILE, errno.ENFILE)
            kind = VerbsError if out_of_files else Unavailable
            raise _failure("open an event channel", kind) from None

    def _wake(self) -> None:
        self.waiters.wake_all()

    def _free(self) -> None:
        self._source.close()
        self._acknowledge()
        destroy = self._library.rdma_destroy_id
        raw_id, self._id[0] = self._id[0], ffi.NULL
        if raw_id:
            destroy(raw_id)
        self._destroy_native(self._library, "rdma_destroy_event_channel")

    def _address(self, name: str) -> IpAddress:
        with self._hold():
            storage = ffi.addressof(self._id[0].route.addr, name)
            return IpAddress.unpack(bytes(ffi.buffer(storage)))

    def _call(self, attempt: str, function: str, *arguments: Any) -> None:
        with self._hold():
            if getattr(self._library, function)(self._id[0], *arguments):
                raise _failure(attempt)

    def _call_with(self, attempt: str, function: str, parameters: Parameters) -> None:
        fields = {name: getattr(parameters, name) for name in Parameters.__slots__}
        fields["private_data"] = ffi.from_buffer(parameters.private_data)
        fields["private_data_len"] = len(parameters.private_data)
        self._call(attempt, function, ffi.new("struct rdma_conn_param *", fields))


def _failure(attempt: str, kind: type[VerbsError] = VerbsError) -> VerbsError:
    code = ffi.errno or errno.EIO
    return kind(code, f"rdma_cm cannot {attempt}: {os.strerror(code)}")


def milliseconds(seconds: float) -> int:
    return int(min(max(seconds, 0) * 1000 + 1, _MAX_MILLISECONDS))


def _sockaddr(address: IpAddress | GidAddress) -> Any:
    """The pointer keeps its bytes alive."""
    return ffi.from_buffer("struct sockaddr *", address.pack())


def _copy_event(raw: Any) -> Event:
    kind = EventType(raw.event)
    if kind is EventType.MULTICAST_JOIN:
        return Event(kind, raw.status, group=_path_from_vector(lib.shim_event_group(raw).ah_attr))
    if kind not in _CONNECTION_EVENTS:
        return Event(kind, raw.status)
    given = lib.shim_event_connection(raw)
    length = given.private_data_len
    parameters = Parameters(
        private_data=bytes(ffi.buffer(given.private_data, length)) if length else b"",
        responder_resources=given.responder_resources,
        initiator_depth=given.initiator_depth,
    )
    return Event(kind, raw.status, parameters)


def _path_from_record(record: Any) -> Path:
    return Path(
        dgid=Gid(bytes(record.dgid.raw)),
        sgid=Gid(bytes(record.sgid.raw)),
        dlid=socket.ntohs(record.dlid),
        slid=socket.ntohs(record.slid),
        sl=record.sl,
        sl_source="route",
        mtu=MTU_BY_CODE[record.mtu],
        pkey=socket.ntohs(record.pkey),
        rate_gbps=GBPS_BY_CODE.get(record.rate),
        packet_lifetime=record.packet_life_time,
        traffic_class=record.traffic_class,
        flow_label=socket.ntohl(record.flow_label) & 0xFFFFF,  # librdmacm leaves other bits in
        hop_limit=record.hop_limit,
    )


def _path_from_vector(vector: Any) -> Path:
    return Path(
        dgid=Gid(bytes(vector.grh.dgid.raw)),
        dlid=vector.dlid,
        sl=vector.sl,
        sl_source="route",
        rate_gbps=GBPS_BY_CODE.get(vector.static_rate),
        traffic_class=vector.grh.traffic_class,
        flow_label=vector.grh.flow_label,
        hop_limit=vector.grh.hop_limit,
    )
