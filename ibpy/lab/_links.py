"""Making rxe and siw links on the running kernel, and saying why that cannot be done."""

from __future__ import annotations

import errno
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Network
from itertools import count
from pathlib import Path
from typing import Any

from ibpy._runtime import start_thread
from ibpy.lab._errors import LabError
from ibpy.lab._process import which
from ibpy.lab._progress import note

MODULES = {"rxe": "rdma_rxe", "siw": "siw"}
PREFIX = "ibpy"  # of the network interfaces made here
_SYS = Path("/sys")
_STATUS = Path("/proc/self/status")
_CAP_NET_ADMIN = 12
_ADDRESSES = IPv4Network("198.18.0.0/15")  # set aside for benchmarks by RFC 2544
_MTU = 9000
_REMOVE_TIMEOUT = 15
_VM_HINT = "use `ibpy lab run --on vm`"


def kinds() -> list[str]:
    """The kinds of link that this kernel has a module for."""
    return [kind for kind, module in MODULES.items() if _has_module(module)]


def has_capability(number: int) -> bool:
    (effective,) = re.findall(r"CapEff:\s*(\w+)", _STATUS.read_text())
    return bool(int(effective, 16) >> number & 1)


def why_no_links(wanted: tuple[str, ...] = tuple(MODULES)) -> str | None:
    """Why this process can make none of those kinds of link, with the fix. None if it can."""
    if set(wanted).isdisjoint(kinds()):
        return (
            f"this kernel has no {' or '.join(MODULES[kind] for kind in wanted)} module; install "
            f"it (on Ubuntu: linux-modules-extra-{os.uname().release}) or {_VM_HINT}"
        )
    if not has_capability(_CAP_NET_ADMIN):
        return (
            f"making {' or '.join(wanted)} links needs root; "
            f"use `sudo ibpy lab run --on host` or {_VM_HINT}"
        )
    return None


@contextmanager
def links(kind: str) -> Iterator[list[str]]:
    """Two rxe devices on a veth pair, or one siw device, on network devices of their own."""
    from pyroute2 import IPRoute, NetlinkError

    if reason := why_no_links((kind,)):
        raise LabError(reason)
    with ExitStack() as stack:
        try:
            for module in MODULES[kind], "ib_uverbs", "rdma_ucm":
                _modprobe(module)
            route = stack.enter_context(IPRoute())
            wires = _add_pair(route, stack)
            devices = [_add_device(kind, wire) for wire in wires[: 2 if kind == "rxe" else 1]]
        except NetlinkError as error:
            raise LabError(
                f"the kernel refused to make a {kind} link ({os.strerror(error.code)}); "
                f"in a container, or without veth, {_VM_HINT}"
            ) from None
        yield devices


def _has_module(name: str) -> bool:
    return (_SYS / "module" / name).exists() or _modprobe("--dry-run", name)


def _modprobe(*arguments: str) -> bool:
    program = which("modprobe")
    return bool(program and subprocess.call([program, "--quiet", *arguments]) == 0)


def _add_pair(route: Any, stack: ExitStack) -> list[str]:
    """A veth pair. Its number gives its subnet, so labs side by side cannot collide."""
    from pyroute2 import NetlinkError

    for number, subnet in enumerate(_ADDRESSES.subnets(new_prefix=30)):  # noqa: B007
        names = [f"{PREFIX}{number}{end}" for end in "ab"]
        try:
            route.link("add", ifname=names[0], kind="veth", peer=names[1])
            break
        except NetlinkError as error:
            if error.code != errno.EEXIST:
                raise
    indexes = [route.link_lookup(ifname=name)[0] for name in names]
    stack.callback(_remove, names[0])
    for name, index, address in zip(names, indexes, subnet.hosts(), strict=True):
        # Both ends are in one namespace, so packets arrive from this machine's own addresses.
        settings = Path("/proc/sys/net/ipv4/conf", name)
        (settings / "accept_local").write_text("1")
        (settings / "rp_filter").write_text("2")
        route.addr("add", index=index, address=str(address), prefixlen=subnet.prefixlen)
        route.link("set", index=index, mtu=_MTU, state="up")
    return names


def _remove(interface: str) -> None:
    """Deletes a veth pair, and the RDMA devices with it.

    The kernel waits, beyond the reach of any signal, until nobody has those devices open. That may
    be this process, in which librdmacm keeps them open for ever. So another process asks.
    """
    request = f"import pyroute2; pyroute2.IPRoute().link('del', ifname={interface!r})"
    quiet = subprocess.DEVNULL
    remover = subprocess.Popen(
        [sys.executable, "-c", request], stdin=quiet, stdout=quiet, stderr=quiet, process_group=0
    )
    try:
        if remover.wait(_REMOVE_TIMEOUT):
            note(f"could not remove {interface}; try `ip link del {interface}`")
    except subprocess.TimeoutExpired:
        start_thread("lab-reaper", remover.wait)
        note(f"the devices on {interface} will go when the last program has closed them")


def _add_device(kind: str, wire: str) -> str:
    from ibpy.lab._nldev import add_link

    names = (f"{kind}{number}" for number in count())
    name = next(name for name in names if not (_SYS / "class/infiniband" / name).exists())
    add_link(name, kind, wire)
    return name
