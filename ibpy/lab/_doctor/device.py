"""Checks of one device: its port, its addresses, and a transfer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator

import ibpy
from ibpy import _rdmacm
from ibpy._text import format_size
from ibpy.lab._doctor import site
from ibpy.lab._doctor.finding import Finding, from_error
from ibpy.lab._loopback import connected, own_queues
from ibpy.verbs import (
    Access,
    Device,
    Error,
    Feature,
    GidEntry,
    GidType,
    LinkLayer,
    Port,
    PortState,
    QPType,
    Transport,
)
from ibpy.verbs._internal import interface_of, is_embedded

_TRANSFER_SIZE = 16384
_TRANSFER_TIMEOUT = 10
_DATAGRAM_SIZE, _GRH_SIZE = 256, 40


def examine(name: str) -> Iterator[Finding]:
    """Stops at the first problem, which would only make the later checks fail too."""
    check = name
    try:
        with ibpy.open(name) as device:
            port = device.port
            check = f"{name} port"
            info = port.query()
            infiniband = info.link_layer is LinkLayer.INFINIBAND
            roce = not infiniband and device.transport is Transport.IB
            if infiniband and info.state in (PortState.INIT, PortState.ARMED):
                cause = f"{port} has a link but stays {info.state}: no subnet manager has set it up"
                yield Finding(f"{name} subnet manager", "problem", cause, site.START_A_MANAGER)
                return
            port.require_active()
            yield Finding(check, "ok", f"port {port.number} is ACTIVE, MTU {info.active_mtu}")
            check = f"{name} GID"
            gid = (
                _roce_gid(check, port) if roce else Finding(check, "ok", str(port.select_gid().gid))
            )
            yield gid
            if gid.level == "problem":
                return
            if infiniband:
                check = f"{name} subnet manager"
                yield site.subnet_manager(check, port)
            if roce:
                check = f"{name} ToS"
                yield site.type_of_service(check, port)
            check = f"{name} loopback"
            yield (_transfer if device.supports(Feature.RC) else _datagram)(check, device)
    except Error as error:
        yield from_error(check, "problem", error, "see what `dmesg` says about its driver")


def _roce_gid(check: str, port: Port) -> Finding:
    table = port.gids()
    if not table:
        fix = "bring its network interface up and give it an IP address; `rdma link` names it"
        return Finding(check, "problem", "its GID table is empty", fix)
    if not is_embedded(port.device.name) and not any(map(_is_ours, table)):
        return Finding(
            check,
            "problem",
            f"none of its GIDs ({', '.join(map(str, table))}) is an address that this process has",
            "give its network interface an IP address; in a container, use the host's network, or "
            "a macvlan or a virtual function of that interface",
        )
    entry = port.select_gid()
    unroutable = f"its best GID, {entry}, cannot be routed"
    if entry.gid.ip.is_link_local:
        fix = f"give {interface_of(entry) or 'its network interface'} an IP address"
    elif entry.type is not GidType.ROCE_V2:
        fix = "use a RoCE v2 GID; if `ibpy devices` shows none, enable RoCE v2 in the adapter"
    else:
        return Finding(check, "ok", f"index {entry}")
    return Finding(check, "warning", unroutable, fix)


def _is_ours(entry: GidEntry) -> bool:
    """The table also lists the addresses of other network namespaces."""
    return bool(_rdmacm.interface_of(_rdmacm.IpAddress(entry.gid.ip, ifindex=entry.ifindex)))


def _transfer(check: str, device: Device) -> Finding:
    data = os.urandom(_TRANSFER_SIZE)
    with (
        # The check of the subnet manager has already reported an SA that does not answer.
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),
        connected(own_queues(device, 4), own_queues(device, 4)) as (a, b),
    ):
        inbox, copy = (
            b.pd.alloc(len(data), Access.LOCAL_WRITE | Access.REMOTE_READ),
            a.pd.alloc(len(data)),
        )
        b.post_recv(inbox)
        a.post_send(data)
        b.recv_cq.wait(1, _TRANSFER_TIMEOUT)
        a.post_read(copy, inbox.remote)
        a.send_cq.wait(2, _TRANSFER_TIMEOUT)
        if copy.view != data:
            return Finding(check, "problem", "the data came back changed", "update its driver")
    return Finding(check, "ok", f"{format_size(len(data))} sent and read back intact")


def _datagram(check: str, device: Device) -> Finding:
    data = os.urandom(_DATAGRAM_SIZE)
    with connected(own_queues(device, 4), own_queues(device, 4), QPType.UD) as (a, b):
        inbox = b.pd.alloc(_GRH_SIZE + len(data))
        b.post_recv(inbox)
        a.post_send(data)
        b.recv_cq.wait(1, _TRANSFER_TIMEOUT)
        if inbox.view[_GRH_SIZE:] != data:
            return Finding(check, "problem", "the data arrived changed", "update its driver")
    return Finding(check, "ok", f"a datagram of {len(data)} bytes arrived intact")
