"""The steps that take a queue pair from RESET to RTS, with a value chosen for each attribute."""

from __future__ import annotations

import errno
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ibpy._errors import InvalidArgument, StateError
from ibpy._runtime import run_blocking
from ibpy._text import in_range
from ibpy.verbs._addressing import resolver
from ibpy.verbs._addressing.routing import path_request, source_for, with_overrides
from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._enums import Access, Feature, QPState, QPType, Transport
from ibpy.verbs._identifiers import DEFAULT_PKEY, same_partition
from ibpy.verbs._path import Path, mtu_code
from ibpy.verbs._queues.qp_attributes import Changes
from ibpy.verbs._resource import expect

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._devices.port import Port
    from ibpy.verbs._queues.qp import QueuePair

_MAX_READS = 16

# A path to the same port has lifetime 0, but software on a busy host needs these 67 ms.
_MIN_ACK_TIMEOUT = 14


def bring_up(qp: QueuePair) -> None:
    """From RESET to as far as a QP gets without a peer."""
    device, port = qp.pd.device, qp._port
    changes = Changes(port_num=port.number)
    if device.transport != Transport.IWARP:
        changes["pkey_index"] = 0 if qp._pkey is None else port.pkey_index(qp._pkey)
    if qp.type == QPType.UD:
        qp.modify(QPState.INIT, **changes | Changes(qkey=qp._qkey))
        qp.modify(QPState.RTR)
        qp.modify(QPState.RTS, sq_psn=qp._psn)
    else:
        qp.modify(QPState.INIT, **changes | Changes(qp_access_flags=remote_rights(device, qp.type)))


def choose_path(
    port: Port,
    peer: Endpoint,
    *,
    pkey: int | None = None,
    path: Path | None = None,
    sl: int | None = None,
    mtu: int | None = None,
    traffic_class: int | None = None,
    gid_index: int | None = None,
    timeout: float | None = None,
    warn: bool = True,
) -> Path:
    info = port.require_active()
    if path is None:
        if traffic_class is not None:
            in_range("traffic_class", traffic_class, 0, 255)
        request = path_request(port, peer, pkey, gid_index, traffic_class)
        lookup = resolver.path_resolver().resolve(request, timeout, warn=warn and sl is None)
        path, traffic_class = run_blocking(lookup), request.traffic_class
    expect("path", path, Path)
    if pkey and not same_partition(pkey, path.pkey):
        raise InvalidArgument(
            f"the QP was made for partition {pkey:#06x}, but the path is in {path.pkey:#06x}; "
            "ask for the path with the same pkey="
        )
    if not same_partition(peer.pkey, DEFAULT_PKEY) and not same_partition(peer.pkey, path.pkey):
        raise InvalidArgument(
            f"{peer} is in partition {peer.pkey:#06x}, but this end would use {path.pkey:#06x}; "
            "give both ends the same pkey="
        )
    if path.dlid and peer.lid and path.dlid != peer.lid and path.dgid != peer.gid:
        raise InvalidArgument(
            f"the path leads to {path.dgid} (LID {path.dlid}), not to {peer}; "
            "ask for the path to endpoint.gid"
        )
    if path.sgid is None:
        path = replace(path, sgid=source_for(port, info, path.dgid, gid_index).gid)
    max_mtu = min(info.active_mtu, peer.mtu)
    if mtu is not None and mtu_code(mtu) > mtu_code(max_mtu):
        raise InvalidArgument(
            f"mtu is {mtu}, but {port} has {info.active_mtu} and {peer} has {peer.mtu}"
        )
    return with_overrides(replace(path, mtu=mtu or min(path.mtu, max_mtu)), sl, traffic_class)


def require_one_partition(qp: QueuePair, path: Path, peer: Endpoint) -> None:
    """A datagram has its QP's P_Key whatever the path says, and would vanish without a word."""
    own = qp._partition()
    for other in path.pkey, peer.pkey:
        if not same_partition(own, other):
            raise InvalidArgument(
                f"{qp} is in partition {own:#06x}, and cannot send to {other:#06x}; "
                "give both QPs the same create_qp(pkey=), and an Endpoint made by hand its pkey="
            )


def require_unconnected(qp: QueuePair) -> None:
    qp.pd.device.require(Feature.DIRECT_CONNECT)
    if (state := qp.state) == QPState.RESET:
        bring_up(qp)
    elif state != QPState.INIT:
        raise StateError(
            errno.EISCONN, f"{qp} is in state {state}, not INIT; call reset() to connect it again"
        )


class Retries(NamedTuple):
    """How hard an RC QP tries. See `QueuePair.connect`."""

    ack_timeout: int | None = None
    retry_count: int = 6
    rnr_retry: int = 7
    min_rnr_timer: int = 12
    max_rd_atomic: int | None = None


def steps(
    port: Port, psn: int, peer: Endpoint, path: Path, retries: Retries
) -> tuple[Changes, Changes]:
    """The attributes for RTR and for RTS, all checked before either step is taken."""
    to_rtr = Changes(
        path=path,
        path_mtu=path.mtu,
        pkey_index=port.pkey_index(path.pkey),
        dest_qp_num=peer.qp_num,
        rq_psn=peer.psn,
    )
    to_rts = Changes(sq_psn=psn)
    if peer.qp_type != QPType.RC:
        return to_rtr, to_rts
    ack_timeout, reads = retries.ack_timeout, retries.max_rd_atomic
    if ack_timeout is None:
        ack_timeout = min(max(path.packet_lifetime + 1, _MIN_ACK_TIMEOUT), 31)
    max_reads = min(port.device.limits.max_qp_init_rd_atom, peer.max_rd_atomic)
    to_rtr |= Changes(
        max_dest_rd_atomic=reads_served(port.device),
        min_rnr_timer=in_range("min_rnr_timer", retries.min_rnr_timer, 0, 31),
    )
    to_rts |= Changes(
        timeout=in_range("ack_timeout", ack_timeout, 0, 31),
        retry_cnt=in_range("retry_count", retries.retry_count, 0, 7),
        rnr_retry=in_range("rnr_retry", retries.rnr_retry, 0, 7),
        max_rd_atomic=in_range(
            "max_rd_atomic", max_reads if reads is None else reads, 0, max_reads
        ),
    )
    return to_rtr, to_rts


def reads_served(device: Device) -> int:
    return min(device.limits.max_qp_rd_atom, _MAX_READS)


def remote_rights(device: Device, qp_type: QPType) -> Access:
    """Regions decide what a peer may do, so a QP allows all that it can."""
    if qp_type != QPType.RC:
        return Access.REMOTE_WRITE
    atomic = Access.REMOTE_ATOMIC if device.supports(Feature.ATOMICS) else 0
    return Access.REMOTE_WRITE | Access.REMOTE_READ | atomic
