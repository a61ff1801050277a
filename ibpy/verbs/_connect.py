"""The steps that take a queue pair from RESET to RTS, with a value chosen for each attribute."""

from __future__ import annotations

import errno
from dataclasses import replace
from typing import TYPE_CHECKING

from ibpy._errors import InvalidArgument, StateError
from ibpy._text import in_range
from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._enums import Access, Feature, QPState, QPType, Transport
from ibpy.verbs._path import Path, mtu_code
from ibpy.verbs._qp_attributes import Changes
from ibpy.verbs._resource import expect
from ibpy.verbs._routing import path_to, pkey_for, source_for, with_overrides

if TYPE_CHECKING:
    from ibpy.verbs._qp import QueuePair

MOST_READS = 16

# A path to the same port has lifetime 0, but software on a busy host needs these 67 ms.
_SHORTEST_ACK_TIMEOUT = 14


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
        return
    # Regions decide what a peer may do, so the QP allows all that it can.
    changes["qp_access_flags"] = Access.REMOTE_WRITE
    if qp.type == QPType.RC:
        changes["qp_access_flags"] |= Access.REMOTE_READ
        if device.supports(Feature.ATOMICS):
            changes["qp_access_flags"] |= Access.REMOTE_ATOMIC
    qp.modify(QPState.INIT, **changes)


def choose_path(
    qp: QueuePair,
    peer: Endpoint,
    path: Path | None = None,
    sl: int | None = None,
    mtu: int | None = None,
    traffic_class: int | None = None,
    gid_index: int | None = None,
) -> Path:
    expect("the peer", peer, Endpoint)
    if peer.qp_type != qp.type:
        raise InvalidArgument(f"{qp} cannot talk to {peer}; both must be of one type")
    port = qp._port
    info = port.require_active()
    if path is None:
        source = source_for(port, info, peer.gid, gid_index).gid
        path = path_to(port, info, source, peer, qp._pkey or pkey_for(port, peer))
    expect("path", path, Path)
    if path.sgid is None:
        path = replace(path, sgid=source_for(port, info, path.dgid, gid_index).gid)
    most = min(info.active_mtu, peer.mtu)
    if mtu is not None and mtu_code(mtu) > mtu_code(most):
        raise InvalidArgument(
            f"mtu is {mtu}, but {port} has {info.active_mtu} and {peer} has {peer.mtu}"
        )
    return with_overrides(replace(path, mtu=mtu or min(path.mtu, most)), sl, traffic_class)


def require_unconnected(qp: QueuePair) -> None:
    qp.pd.device.require(Feature.DIRECT_CONNECT)
    if (state := qp.state) == QPState.RESET:
        bring_up(qp)
    elif state != QPState.INIT:
        raise StateError(
            errno.EISCONN, f"{qp} is in state {state}, not INIT; call reset() to connect it again"
        )


def reliability(
    qp: QueuePair,
    peer: Endpoint,
    path: Path,
    ack_timeout: int | None,
    retry_count: int,
    rnr_retry: int,
    min_rnr_timer: int,
    max_rd_atomic: int | None,
) -> tuple[Changes, Changes]:
    """What RC adds to the steps to RTR and to RTS, checked before either is taken."""
    limits = qp.pd.device.limits
    if ack_timeout is None:
        ack_timeout = min(max(path.packet_lifetime + 1, _SHORTEST_ACK_TIMEOUT), 31)
    most_reads = min(limits.max_qp_init_rd_atom, peer.max_rd_atomic)
    reads = most_reads if max_rd_atomic is None else max_rd_atomic
    responder = Changes(
        max_dest_rd_atomic=min(limits.max_qp_rd_atom, MOST_READS),
        min_rnr_timer=in_range("min_rnr_timer", min_rnr_timer, 0, 31),
    )
    requester = Changes(
        timeout=in_range("ack_timeout", ack_timeout, 0, 31),
        retry_cnt=in_range("retry_count", retry_count, 0, 7),
        rnr_retry=in_range("rnr_retry", rnr_retry, 0, 7),
        max_rd_atomic=in_range("max_rd_atomic", reads, 0, most_reads),
    )
    return (responder, requester) if qp.type == QPType.RC else ({}, {})


def connect(
    qp: QueuePair, peer: Endpoint, path: Path, responder: Changes, requester: Changes
) -> None:
    route = Changes(
        path=path,
        path_mtu=path.mtu,
        pkey_index=qp._port.pkey_index(path.pkey),
        dest_qp_num=peer.qp_num,
        rq_psn=peer.psn,
    )
    qp.modify(QPState.RTR, **route | responder)
    qp.modify(QPState.RTS, **Changes(sq_psn=qp._psn) | requester)
