"""The rdmacm provider: the kernel resolves the route and carries the exchange."""

from __future__ import annotations

import dataclasses
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ibpy import _rdmacm
from ibpy._errors import Error, NoDevice, VerbsError
from ibpy._paths import resolver
from ibpy._rdmacm import Event, EventType, Id, IpAddress, NoRoute, Option, Parameters, Unavailable
from ibpy._runtime import WaitQueue, deadline_after, sleep
from ibpy._text import printable
from ibpy.cm._builder import ConnectionBuilder
from ibpy.cm._connection import Connection
from ibpy.cm._devices import iwarp_interfaces, port_name
from ibpy.cm._errors import (
    ConnectError,
    HandshakeError,
    Refused,
    Unreachable,
    closing_on_failure,
    message_of,
)
from ibpy.cm._private_data import (
    MAX_REASON,
    MAX_REPLY,
    MAX_REQUEST,
    Meaning,
    encode_reason,
    error_for_reject,
    reject_for_error,
    unwrap,
    wrap,
)
from ibpy.cm._provider import PEER_CLOSED, Acceptor, Probe, Provider
from ibpy.cm._settings import Settings
from ibpy.verbs import Device, Gid, Path, QPState, QueuePair, Transport
from ibpy.verbs._internal import same_partition

# InfiniBand's reasons for a reject.
_NO_SUCH_SERVICE = 8
_BY_APPLICATION = 28

_KERNEL_BACKLOG = 4096
_RNR_WAIT_0_64_MS = 12
_MAX_READS = 254  # 255 asks librdmacm to choose
_SIW_VENDOR = 0x626D74
_SIW_PAUSE = 0.01
_ENDINGS = {
    EventType.DISCONNECTED: PEER_CLOSED,
    EventType.DEVICE_REMOVAL: "the device was removed",
}


class RdmaCmProvider(Provider):
    name, title = "rdmacm", "rdma_cm"

    async def connect(
        self,
        builder: ConnectionBuilder,
        address: IpAddress,
        source: IpAddress | None,
        fallback_answers: Probe | None,
    ) -> Connection:
        settings, timer = builder.settings, builder.timer
        _require_usable(builder, address)
        with closing_on_failure(CmLink(Id())) as link:
            await _resolve(link.id, builder, address, source)
            device, path = _adopt_route(link.id, builder)
            conn = await builder.prepare(self.name, address, _pkey(device, path))
            request = _parameters(conn.qp, settings, wrap(settings.private_data, MAX_REQUEST))
            doing, event = "waiting for the listener", None
            if device.transport is Transport.IWARP:
                await timer.call(doing, _connect_iwarp, conn.qp, link.id, request)
            else:
                link.id.connect(request)
                if fallback_answers:
                    halfway = deadline_after(timer.half_the_rest)
                    event = await link.waiters.until(link.next_event, halfway)
                    if not event and await fallback_answers():
                        raise Unreachable(errno.ETIMEDOUT, "no rdma_cm listener answers")
            event = event or await timer.wait(doing, link.waiters, link.next_event)

            if event.type is EventType.CONNECT_RESPONSE:
                depths = _depths(device, event.parameters)
                _ready(conn.qp, link.id, depths, settings)
                link.id.establish()
            elif event.type is not EventType.ESTABLISHED:
                raise _failure(event)
            elif device.limits.vendor_id == _SIW_VENDOR:
                # Its listener answers before it watches its socket, and misses what comes between.
                await sleep(_SIW_PAUSE)
            conn.qp._connected(path)
            conn.private_data, _ = unwrap(event.parameters.private_data, MAX_REPLY)
            return builder.finish(link)

    def listen(
        self, builder: ConnectionBuilder, address: IpAddress, beside: Sequence[Acceptor]
    ) -> Iterator[Acceptor]:
        _require_usable(builder, address)
        yield CmAcceptor(address, builder)


class CmLink:
    def __init__(self, cm_id: Id) -> None:
        self.id = cm_id
        self.waiters: WaitQueue = cm_id.waiters
        self.ending: str | None = None

    def next_event(self) -> Event | None:
        while (event := self.id.poll()) and event.type is EventType.ADDR_CHANGE:
            pass
        return event

    def ended(self) -> str | None:
        try:
            while self.ending is None and (event := self.id.poll()):
                self.ending = _ENDINGS.get(event.type)
        except VerbsError as error:
            self.ending = message_of(error)
        return self.ending

    def close(self) -> None:
        self.id.close()


class CmAcceptor:
    provider = RdmaCmProvider.name

    def __init__(self, address: IpAddress, builder: ConnectionBuilder) -> None:
        with closing_on_failure(Id()) as cm_id:
            self._id, self.waiters = cm_id, cm_id.waiters
            cm_id.set_option(Option.ONE_FAMILY_ONLY, 1)
            try:
                cm_id.bind(address)
            except VerbsError as error:
                if error.errno != errno.ENODEV:
                    raise
                raise Unavailable(error.errno, f"no RDMA device has {address.host}") from None
            if builder.device:
                _require_port(cm_id, builder.device)
            if port := _bound_port(cm_id):
                device = builder.device or builder.use_device(port)
                self.holds_tcp_port = device.transport is Transport.IWARP
            else:
                self.holds_tcp_port = address.ip.is_loopback and bool(iwarp_interfaces())
            cm_id.listen(_KERNEL_BACKLOG)
            self.address = cm_id.source

    def fileno(self) -> int:
        return self._id.fileno()

    def take(self) -> CmRequest | None:
        event = self._id.poll()
        if event and event.type is EventType.DEVICE_REMOVAL:
            raise NoDevice(errno.ENODEV, _ENDINGS[event.type])
        if event and event.new_id:
            return CmRequest(CmLink(event.new_id), self._peer_of(event.new_id), event.parameters)
        return None

    def _peer_of(self, cm_id: Id) -> IpAddress:
        """A request carries no scope, so a link-local peer gets that of the address it reached."""
        peer = cm_id.destination
        if peer.ifindex or peer.ip.version != 6 or not peer.ip.is_link_local:
            return peer
        ours = [self.address, *(each.address for each in _rdmacm.interface_addresses())]
        scopes = (address.ifindex for address in ours if address.ip == cm_id.source.ip)
        return peer._replace(ifindex=next(scopes, 0))

    def close(self) -> None:
        self._id.close()


@dataclasses.dataclass(eq=False)
class CmRequest:
    link: CmLink
    peer: IpAddress
    parameters: Parameters

    async def accept(self, builder: ConnectionBuilder) -> Connection:
        link, settings, timer = self.link, builder.settings, builder.timer
        try:
            device, path = _adopt_route(link.id, builder)
            request, _ = unwrap(self.parameters.private_data, MAX_REQUEST)
            conn = await builder.prepare("rdmacm", self.peer, _pkey(device, path), request)
            depths = _depths(device, self.parameters)
            _ready(conn.qp, link.id, depths, settings)
            link.id.accept(_parameters(conn.qp, settings, wrap(conn.reply, MAX_REPLY), depths))
        except Exception as error:
            self._reject(error)
            raise

        doing = "waiting for the client to confirm"
        event = await timer.wait(doing, link.waiters, link.next_event)
        if event.type is EventType.DISCONNECTED:
            # A brief client's disconnect can overtake its confirmation, and data may have arrived.
            link.ending = PEER_CLOSED
        elif event.type is not EventType.ESTABLISHED:
            raise HandshakeError(errno.ECONNRESET, "the client went away before it confirmed")
        conn.qp._connected(path)
        return builder.finish(link)

    def _reject(self, error: Exception) -> None:
        if isinstance(error, VerbsError) and _has_left(self.link.id):
            raise HandshakeError(errno.ECONNRESET, "the client went away during setup") from None
        meaning, reason = reject_for_error(error)
        if isinstance(error, Unavailable):
            meaning = Meaning.USE_SOCKET
        with suppress(Error):
            self.link.id.reject(wrap(encode_reason(reason), MAX_REASON, meaning))


def _has_left(cm_id: Id) -> bool:
    """Whether a client has withdrawn its request. The kernel then has no attributes to give."""
    try:
        cm_id.qp_attributes(QPState.RTR)
    except VerbsError:
        return True
    return False


def _require_usable(builder: ConnectionBuilder, address: IpAddress) -> None:
    _rdmacm.require(builder.device.name if builder.device else None)
    # rdma_cm hands a loopback address to every iWARP device, which then takes the TCP port and
    # turns each client away, unless it is on the loopback interface itself.
    iwarp = iwarp_interfaces() if address.ip.is_loopback else None
    if iwarp and "lo" not in iwarp:
        raise Unavailable(
            errno.ENODEV,
            f"rdma_cm cannot use {address.host} beside an iWARP device; use the device's address",
        )


def _require_port(cm_id: Id, device: Device) -> None:
    """An identifier that is bound to a port must be bound to the device's."""
    if cm_id.port not in (None, (device.name, device.port.number)):
        raise Unavailable(
            errno.ENODEV,
            f"rdma_cm puts {cm_id.source.host} on {_bound_port(cm_id)}, "
            f"not on {port_name(device.port)}",
        )


def _bound_port(cm_id: Id) -> str | None:
    return "{}:{}".format(*port) if (port := cm_id.port) else None


async def _resolve(
    cm_id: Id, builder: ConnectionBuilder, address: IpAddress, source: IpAddress | None
) -> None:
    if builder.settings.traffic_class is not None:  # or else the kernel applies the site's
        cm_id.set_option(Option.TYPE_OF_SERVICE, builder.settings.traffic_class)
    try:
        if source is None and builder.settings.device is not None and not address.ip.is_loopback:
            assert builder.device is not None
            source = _rdmacm.source_address(builder.device.port, Gid(address.ip))
        if source:
            cm_id.bind(source)
    except VerbsError as error:
        raise Unavailable(error.errno, message_of(error)) from None
    try:
        with builder.timer.step("resolving the route"):
            await _rdmacm.resolve(cm_id, address, builder.timer.deadline)
    except NoRoute as error:
        raise Unreachable(error.errno, message_of(error)) from None


def _adopt_route(cm_id: Id, builder: ConnectionBuilder) -> tuple[Device, Path]:
    """The device and path that rdma_cm chose, if they are what the caller asked for."""
    settings = builder.settings
    device = builder.device or builder.use_device(_bound_port(cm_id))
    _require_port(cm_id, device)
    path = resolver.adopt(cm_id, device.port, settings.traffic_class)
    partition = settings.partition(device)
    if partition is not None and not same_partition(path.pkey, partition):
        raise Unavailable(
            errno.ENODEV,
            f"rdma_cm puts {cm_id.source.host} in partition {path.pkey:#06x}, "
            f"not in {partition:#06x}",
        )
    # On RoCE the client's port alone decides, and rdma_cm has no way to ask for less.
    mtu = min(device.port.query().active_mtu, settings.mtu or path.mtu)
    if path.mtu > mtu and device.transport is not Transport.IWARP:
        raise Unavailable(
            errno.EMSGSIZE,
            f"rdma_cm's route has MTU {path.mtu}, but {port_name(device.port)} takes only {mtu}; "
            "give both interfaces one MTU, or use the socket provider",
        )
    return device, settings.override(path)


def _pkey(device: Device, path: Path) -> int | None:
    return None if device.transport is Transport.IWARP else path.pkey


def _depths(device: Device, peer: Parameters | None = None) -> tuple[int, int]:
    """How many RDMA reads this end serves at once, and how many it starts."""
    serves = min(device.limits.max_qp_rd_atom, _MAX_READS)
    starts = min(device.limits.max_qp_init_rd_atom, _MAX_READS)
    if peer is None:
        return serves, starts
    return min(serves, peer.responder_resources), min(starts, peer.initiator_depth)


def _parameters(
    qp: QueuePair, settings: Settings, private_data: bytes, depths: tuple[int, int] | None = None
) -> Parameters:
    serves, starts = depths or _depths(qp.pd.device)
    return Parameters(
        private_data=private_data,
        qp_num=qp.qp_num,
        responder_resources=serves,
        initiator_depth=starts,
        retry_count=settings.retry_count,
        rnr_retry_count=settings.rnr_retry,
        srq=settings.srq is not None,
    )


def _ready(qp: QueuePair, cm_id: Id, depths: tuple[int, int], settings: Settings) -> None:
    """Takes the queue pair to RTS along rdma_cm's route. On iWARP the kernel does that itself.

    It does not wait for ARP, since the kernel has just resolved the peer's address.
    """
    if qp.pd.device.transport is Transport.IWARP:
        return
    # INIT again, because the access rights and the P_Key's index are known only now.
    for state in (QPState.INIT, QPState.RTR, QPState.RTS):
        attributes, mask = cm_id.qp_attributes(state)
        attributes.max_dest_rd_atomic, attributes.max_rd_atomic = depths
        attributes.retry_cnt, attributes.rnr_retry = settings.retry_count, settings.rnr_retry
        attributes.min_rnr_timer = _RNR_WAIT_0_64_MS  # rdma_cm's own is 655 ms
        if settings.ack_timeout is not None:
            attributes.timeout = settings.ack_timeout
        if settings.flow_label is not None:
            attributes.ah_attr.grh.flow_label = settings.flow_label
        if settings.sl is not None:
            attributes.ah_attr.sl = settings.sl
        qp._modify_raw(attributes, mask)


def _connect_iwarp(qp: QueuePair, cm_id: Id, request: Parameters) -> None:
    """Until the kernel has an answer or gives up, destroying the QP would block too."""
    try:
        with qp._hold():
            cm_id.connect_iwarp(request)
    except VerbsError as error:
        if error.errno == errno.ECONNREFUSED:
            raise Refused(error.errno, "no rdma_cm listener is on that port") from None
        raise Unreachable(error.errno, message_of(error)) from None


def _failure(event: Event) -> ConnectError | Unavailable:
    if event.type is EventType.UNREACHABLE:
        return Unreachable(errno.ETIMEDOUT, "no rdma_cm listener answers")
    if event.type is not EventType.REJECTED:
        return HandshakeError(event.errno, f"rdma_cm failed: {os.strerror(event.errno)}")
    field, meaning = unwrap(event.parameters.private_data, MAX_REASON)
    reason = field.rstrip(b"\0").decode(errors="replace")
    if meaning is Meaning.USE_SOCKET:
        return Unavailable(errno.ENODEV, f"at the listener, {printable(reason)}")
    if meaning is not None or reason or event.status == _BY_APPLICATION:
        return error_for_reject(meaning, reason, "listener")
    if event.status in (_NO_SUCH_SERVICE, -errno.ECONNREFUSED):
        return Refused(errno.ECONNREFUSED, "no rdma_cm listener is on that port")
    if event.status < 0:
        return HandshakeError(event.errno, "the listener went away, or rejected without a reason")
    return HandshakeError(f"the listener's rdma_cm rejected the request with code {event.status}")
