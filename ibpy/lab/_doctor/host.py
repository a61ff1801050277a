"""Checks of the machine: its modules, libraries, device nodes and limits."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator
from pathlib import Path

from ibpy import _rdmacm
from ibpy._text import format_size
from ibpy.lab._doctor.finding import Finding, from_error
from ibpy.lab._links import has_capability, kinds, why_no_links
from ibpy.verbs import Error
from ibpy.verbs._internal import MEMLOCK_FIX, is_embedded

_MIN_MEMLOCK = 64 << 20
_CAP_NET_ADMIN, _CAP_IPC_LOCK = 12, 14
_TUN = Path("/dev/net/tun")
_KERNEL_DEVICES = Path("/sys/class/infiniband")


def examine(listed: list[str]) -> Iterator[Finding]:
    """`listed` are the devices that libibverbs offers."""
    yield from _unlisted_devices(listed)
    yield _modules()
    yield _rdma_cm()
    yield from _umad()
    yield _memlock()
    yield _tun()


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
        return from_error("rdma_cm", "warning", error, "run `modprobe rdma_ucm`")
    return Finding("rdma_cm", "ok", "librdmacm and its device node are there")


def _umad() -> Iterator[Finding]:
    from ibpy.mad._internal import check_access

    try:
        ports = check_access()
    except Error as error:
        yield from_error("umad", "warning", error, "install libibumad3")
        return
    for port, refusal in ports:
        if refusal:
            cause, _, fix = refusal.partition("; ")
            cost = "so paths come from rdma_cm, and ibpy.mad cannot be used"
            yield Finding(f"umad {port}", "warning", f"{cause}, {cost}", fix)
        else:
            yield Finding(f"umad {port}", "ok", "this user can open it")
    if not ports:
        yield Finding("umad", "ok", "libibumad is there, and no InfiniBand port needs it")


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
