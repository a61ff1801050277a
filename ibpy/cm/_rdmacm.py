"""The rdmacm provider: the kernel resolves the route and carries the exchange."""

from __future__ import annotations

import dataclasses
import errno
import math
import os
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ibpy._errors import VerbsError
from ibpy._rdmacm import (
    Event,
    EventType,
    Id,
    IpAddress,
    NoRoute,
    Option,
    Parameters,
    Unavailable,
    require,
    resolve,
    route_of,
    source_address,
)
from ibpy._text import printable
from ibpy.cm._connection import Connection
from ibpy.cm._devices import iwarp_interfaces, port_name
from ibpy.cm._draft import Draft, excuse, refusal, words
from ibpy.cm._errors import ConnectError, HandshakeError, Refused, Unreachable
from ibpy.cm._private_data import (
    MAX_REASON,
    MAX_REPLY,
    MAX_REQUEST,
    Meaning,
    encode_reason,
    unwrap,
    wrap,
)
from ibpy.cm._settings import Settings
from ibpy.cm._waiting import Waiter
from ibpy.verbs import Device, Gid, Path, QPState, QueuePair, Transport
from ibpy.verbs._internal import same_partition

# InfiniBand's reasons for a reject.
_NO_SUCH_SERVICE = 8
_BY_APPLICATION = 28

_RNR_WAIT_0_64_MS = 12
_DEEPEST_READS = 254  # 255 asks librdmacm to choose
_SIW_VENDOR = 0x626D74
_SIW_PAUSE = 0.01
_ENDINGS = {
    EventType.DISCONNECTED: "the peer closed the connection",
    EventType.DEVICE_REMOVAL: "the device was removed",
}


class CmLink:
    """An rdma_cm identifier. Closing it disconnects."""

    def __init__(self, cm_id: Id) -> None:
        self.id = cm_id
        self.ending: str | None = None

    def fileno(self) -> int:
        return self.id.fileno()

    def ended(self) -> str | None:
        try:
            while self.ending is None and (event := self.id.poll()):
                self.ending = _ENDINGS.get(event.type)
        except VerbsError as error:
            self.ending = words(error)
        return self.ending

    def close(self) -> None:
        self.id.close()

    async def next_event(self, waiter: Waiter, doing: str) -> Event:
        while (event := self.id.poll()) is None or event.type is EventType.ADDR_CHANGE:
            await waiter.readable(self, doing)
        return event


async def dial(
    draft: Draft,
    address: IpAddress,
    source: IpAddress | None,
    waiter: Waiter,
    other_way: Callable[[], Awaitable[bool]] | None,
) -> Connection:
    """`other_way` is asked, after half the time without an answer, whether to stop waiting.

    Raises:
        Unavailable, Unreachable, Refused: another provider may still succeed.
    """
    settings = draft.settings
    check_usable(draft, address)
    with waiter.closing_on_failure(CmLink(Id())) as link:
        await _resolve(link.id, draft, address, source, waiter)
        device, path = _settle(link.id, draft)
        conn = draft.prepare(waiter, "rdmacm", address, _pkey(device, path))
        request = _parameters(conn.qp, settings, wrap(settings.private_data, MAX_REQUEST))
        if device.transport is Transport.IWARP:
            event = await waiter.call(
                "waiting for the listener", _connect_iwarp, device, link.id, request
            )
        else:
            link.id.connect(request)
            if other_way and not await waiter.ready(link, waiter.halfway) and await other_way():
                raise Unreachable(errno.ETIMEDOUT, "no rdma_cm listener answers")
            event = await link.next_event(waiter, "waiting for the listener")

        if event.type is EventType.CONNECT_RESPONSE:
            depths = _depths(device, event.parameters)
            await waiter.call("readying the queue pair", _ready, conn.qp, link.id, depths, settings)
            link.id.establish()
        elif event.type is not EventType.ESTABLISHED:
            raise _failure(event)
        conn.qp._connected(path)
        conn.private_data, _ = unwrap(event.parameters.private_data, MAX_REPLY)
        return draft.finish(link)


async def admit(draft: Draft, link: CmLink, request: Parameters, waiter: Waiter) -> Connection:
    settings = draft.settings
    try:
        device, path = _settle(link.id, draft)
        private_data, _ = unwrap(request.private_data, MAX_REQUEST)
        conn = draft.prepare(
            waiter, "rdmacm", link.id.destination, _pkey(device, path), private_data
        )
        depths = _depths(device, request)
        waiter.step_aside(_ready, conn.qp, link.id, depths, settings)
        link.id.accept(_parameters(conn.qp, settings, wrap(conn.reply, MAX_REPLY), depths))
    except Exception as error:
        if isinstance(error, VerbsError) and _has_left(link.id):
            raise HandshakeError(errno.ECONNRESET, "the client went away during setup") from None
        meaning, reason = excuse(error)
        if isinstance(error, Unavailable):
            meaning = Meaning.USE_SOCKET
        with suppress(VerbsError):
            link.id.reject(wrap(encode_reason(reason), MAX_REASON, meaning))
        raise

    waiter.next_step()
    event = await link.next_event(waiter, "waiting for the client to confirm")
    if event.type is EventType.DISCONNECTED:
        # A brief client's goodbye can overtake its confirmation, and its data may have arrived.
        link.ending = _ENDINGS[event.type]
    elif event.type is not EventType.ESTABLISHED:
        raise HandshakeError(errno.ECONNRESET, "the client went away before it confirmed")
    conn.qp._connected(path)
    return draft.finish(link)


def _has_left(cm_id: Id) -> bool:
    """Whether a client has withdrawn its request. The kernel then has no attributes to give."""
    try:
        cm_id.qp_attributes(QPState.RTR)
    except VerbsError:
        return True
    return False


def check_usable(draft: Draft, address: IpAddress) -> None:
    require(draft.device.name if draft.device else None)
    # rdma_cm hands a loopback address to every iWARP device, which then takes the TCP port and
    # turns each client away, unless it is on the loopback interface itself.
    iwarp = iwarp_interfaces() if address.ip.is_loopback else None
    if iwarp and socket.if_nametoindex("lo") not in iwarp:
        raise Unavailable(
            errno.ENODEV,
            f"rdma_cm cannot use {address.host} beside an iWARP device; use the device's address",
        )


def check_port(cm_id: Id, device: Device) -> None:
    """An identifier that is bound to a port must be bound to the device's."""
    if cm_id.port not in (None, (device.name, device.port.number)):
        raise Unavailable(
            errno.ENODEV,
            f"rdma_cm puts {cm_id.source.host} on {bound_port(cm_id)}, "
            f"not on {port_name(device.port)}",
        )


def bound_port(cm_id: Id) -> str | None:
    return "{}:{}".format(*port) if (port := cm_id.port) else None


async def _resolve(
    cm_id: Id, draft: Draft, address: IpAddress, source: IpAddress | None, waiter: Waiter
) -> None:
    cm_id.set_option(Option.TYPE_OF_SERVICE, draft.settings.traffic_class)
    try:
        if source is None and draft.settings.device is not None and not address.ip.is_loopback:
            assert draft.device is not None
            source = source_address(draft.device.port, source=None, peer=Gid(address.ip))
        if source:
            cm_id.bind(source)
    except VerbsError as error:
        raise Unavailable(error.errno, words(error)) from None
    try:
        await waiter.call("resolving the route", resolve, cm_id, address, waiter.deadline)
    except NoRoute as error:
        raise Unreachable(error.errno, words(error)) from None


def _settle(cm_id: Id, draft: Draft) -> tuple[Device, Path]:
    """The device and path that rdma_cm chose, if they are what the caller asked for."""
    settings = draft.settings
    device = draft.device or draft.use(bound_port(cm_id))
    check_port(cm_id, device)
    path = route_of(cm_id, device.port, settings.traffic_class)
    if settings.partition is not None and not same_partition(path.pkey, settings.partition):
        raise Unavailable(
            errno.ENODEV,
            f"rdma_cm puts {cm_id.source.host} in partition {path.pkey:#06x}, "
            f"not in {settings.partition:#06x}",
        )
    if settings.sl is not None:
        path = dataclasses.replace(path, sl=settings.sl, sl_source="override")
    return device, path


def _pkey(device: Device, path: Path) -> int | None:
    return None if device.transport is Transport.IWARP else path.pkey


def _depths(device: Device, peer: Parameters | None = None) -> tuple[int, int]:
    """How many RDMA reads this end serves at once, and how many it starts."""
    serves = min(device.limits.max_qp_rd_atom, _DEEPEST_READS)
    starts = min(device.limits.max_qp_init_rd_atom, _DEEPEST_READS)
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
    """Takes the queue pair to RTS along rdma_cm's route. On iWARP the kernel does that itself."""
    if qp.pd.device.transport is Transport.IWARP:
        return
    # INIT again, because the access rights and the P_Key's index are known only now.
    for state in (QPState.INIT, QPState.RTR, QPState.RTS):
        attributes, mask = cm_id.qp_attributes(state)
        attributes.max_dest_rd_atomic, attributes.max_rd_atomic = depths
        attributes.retry_cnt, attributes.rnr_retry = settings.retry_count, settings.rnr_retry
        attributes.min_rnr_timer = _RNR_WAIT_0_64_MS  # rdma_cm's own is 655 ms
        if settings.sl is not None:
            attributes.ah_attr.sl = settings.sl
        qp._modify_raw(attributes, mask)


def _connect_iwarp(device: Device, cm_id: Id, request: Parameters) -> Event:
    """Until the kernel has an answer or gives up, closing the identifier or the QP would block."""
    try:
        cm_id.connect(request)
    except VerbsError as error:
        if error.errno == errno.ECONNREFUSED:
            raise Refused(error.errno, "no rdma_cm listener is on that port") from None
        raise Unreachable(error.errno, words(error)) from None
    event = cm_id.wait(math.inf, "connect")
    if device.limits.vendor_id == _SIW_VENDOR and event.type is EventType.ESTABLISHED:
        # A siw listener answers before it watches its socket, and overlooks what comes in between.
        time.sleep(_SIW_PAUSE)
    return event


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
        return refusal(meaning, reason, "listener")
    if event.status in (_NO_SUCH_SERVICE, -errno.ECONNREFUSED):
        return Refused(errno.ECONNREFUSED, "no rdma_cm listener is on that port")
    if event.status < 0:
        return HandshakeError(event.errno, "the listener went away, or rejected without a reason")
    return HandshakeError(f"the listener's rdma_cm rejected the request with code {event.status}")
