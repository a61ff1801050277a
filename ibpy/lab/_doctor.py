"""The checks of `ibpy doctor`. Each finding that is not "ok" comes with a fix."""

from __future__ import annotations

import os
import resource
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import ibpy
from ibpy import _rdmacm
from ibpy._text import format_size
from ibpy.lab._links import has_capability, kinds, why_no_links
from ibpy.lab._loopback import connected, own_queues
from ibpy.verbs import Access, Device, Error, GidType, LinkLayer, Transport
from ibpy.verbs._internal import HOW_TO_GET_A_DEVICE, MEMLOCK_FIX, interface_of, is_embedded

Level = Literal["ok", "warning", "problem"]

_MIN_MEMLOCK = 64 << 20
_TRANSFER_SIZE = 16384
_TRANSFER_TIMEOUT = 10
_SA_TIMEOUT = 3
_CAP_NET_ADMIN, _CAP_IPC_LOCK = 12, 14
_TUN = Path("/dev/net/tun")
_KERNEL_DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Finding:
    """A warning costs a feature; a problem stops RDMA on the machine or on one device."""

    check: str
    level: Level
    detail: str
    fix: str | None = None


def examine(names: list[str]) -> Iterator[Finding]:
    """Checks the machine, and the named devices or else all of them."""
    try:
        listed = [device.name for device in ibpy.devices()]
        yield Finding("libibverbs", "ok", "loaded")
    except Error as error:
        listed = []
        yield _from_error("libibverbs", "problem", error, "install rdma-core")
    yield from _unlisted_devices(listed)
    yield _modules()
    yield _rdma_cm()
    yield from _umad()
    yield _memlock()
    yield _tun()
    chosen = os.environ.get("IBPY_DEVICE", "").strip()
    if not names:
        names = listed + [chosen] * bool(chosen and chosen.partition(":")[0] not in listed)
    if not names:
        yield Finding("devices", "problem", "no RDMA device found", HOW_TO_GET_A_DEVICE)
    for name in names or ["soft0"]:
        yield from _device(name)


def _from_error(check: str, level: Level, error: Exception, other_fix: str) -> Finding:
    """ibpy's messages read "cause; fix"."""
    cause, _, fix = (getattr(error, "strerror", None) or str(error)).partition("; ")
    return Finding(check, level, cause, fix or other_fix)


def _unlisted_devices(listed: list[str]) -> Iterator[Finding]:
    if any(map(is_embedded, listed)):
        return  # a lab has put the embedded library in front of the real one
    for name in sorted({path.name for path in _KERNEL_DEVICES.glob("*")} - set(listed)):
        yield Finding(
            name,
            "problem",
            "the kernel has it, but libibverbs does not offer it",
            "install ibverbs-providers, run `modprobe ib_uverbs`, and in a container pass in "
            "/dev/infiniband",
        )


def _modules() -> Finding:
    if available := kinds():
        return Finding("modules", "ok", f"the kernel can make {' and '.join(available)} devices")
    cause, _, fix = (why_no_links() or "").partition("; ")
    return Finding("modules", "warning", cause, fix)


def _rdma_cm() -> Finding:
    try:
        _rdmacm.require()
    except Error as error:
        return _from_error("rdma_cm", "warning", error, "run `modprobe rdma_ucm`")
    return Finding("rdma_cm", "ok", "librdmacm and its device node are there")


def _umad() -> Iterator[Finding]:
    from ibpy.mad._internal import check_access

    try:
        ports = check_access()
    except Error as error:
        yield _from_error("umad", "warning", error, "install libibumad3")
        return
    for port, refusal in ports:
        if refusal:
            cause, _, fix = refusal.partition("; ")
            yield Finding(f"umad {port}", "warning", cause, fix)
        else:
            yield _subnet_administrator(port)
    if not ports:
        yield Finding("umad", "ok", "libibumad is there, and no InfiniBand port needs it")


def _subnet_administrator(port: str) -> Finding:
    from ibpy.sa import ClassPortInfo, SAClient

    try:
        with SAClient(port, timeout=_SA_TIMEOUT) as client:
            client.get(ClassPortInfo)
    except Error as error:
        fix = "start a subnet manager, such as opensm"
        return _from_error(f"umad {port}", "warning", error, fix)
    return Finding(f"umad {port}", "ok", "the subnet administrator answers")


def _memlock() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or has_capability(_CAP_IPC_LOCK):
        return Finding("memlock", "ok", "no limit applies")
    detail = f"at most {format_size(limit)} can be registered"
    if limit >= _MIN_MEMLOCK:
        return Finding("memlock", "ok", detail)
    return Finding("memlock", "warning", detail, MEMLOCK_FIX)


def _tun() -> Finding:
    try:
        os.close(os.open(_TUN, os.O_RDWR | os.O_CLOEXEC))
    except OSError as error:
        return Finding(
            "TUN",
            "warning",
            f"IPoIB cannot open {_TUN}: {error.strerror}",
            f"run `modprobe tun` and `chmod 666 {_TUN}`; in a container pass --device {_TUN}",
        )
    if not has_capability(_CAP_NET_ADMIN):
        return Finding(
            "TUN",
            "warning",
            "IPoIB needs CAP_NET_ADMIN to make an interface",
            "use sudo, or a user namespace (`unshare -Urn`), as `ibpy demo` does",
        )
    return Finding("TUN", "ok", "IPoIB can make interfaces")


def _device(name: str) -> Iterator[Finding]:
    check = name
    try:
        with ibpy.open(name) as device:
            check = f"{name} port"
            info = device.port.require_active()
            yield Finding(
                check, "ok", f"port {device.port.number} is ACTIVE, MTU {info.active_mtu}"
            )
            check = f"{name} GID"
            yield _gid(check, device, info.link_layer)
            check = f"{name} loopback"
            yield _transfer(check, device)
    except Error as error:
        yield _from_error(check, "problem", error, "see what `dmesg` says about its driver")


def _gid(check: str, device: Device, link_layer: LinkLayer) -> Finding:
    entry = device.port.select_gid()
    if link_layer == LinkLayer.INFINIBAND or device.transport == Transport.IWARP:
        return Finding(check, "ok", str(entry.gid))
    if entry.type != GidType.ROCE_V2 or entry.gid.ip.is_link_local:
        return Finding(
            check,
            "warning",
            f"its best GID, {entry}, cannot be routed",
            f"give {interface_of(entry) or 'its network interface'} an IP address",
        )
    return Finding(check, "ok", f"index {entry}")


def _transfer(check: str, device: Device) -> Finding:
    data = os.urandom(_TRANSFER_SIZE)
    with (
        # The umad check has already reported an SA that does not answer.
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
