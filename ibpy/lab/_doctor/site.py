"""Checks of what a site's administrator sets: the subnet manager, the ToS, MTUs and defaults."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import ibpy
from ibpy import _rdmacm
from ibpy._paths import resolver
from ibpy._runtime import deadline_after, run_blocking
from ibpy.lab._doctor.finding import Finding
from ibpy.verbs import Error, LinkLayer, Port, Transport
from ibpy.verbs._internal import PathRequest, interface_of, is_embedded, site

START_A_MANAGER = "start opensm on one host of the subnet, or enable the manager in a switch"

_TIMEOUT = 3.0
_ROCE_HEADERS = 104  # rounds up what the kernel takes from an interface's MTU


def defaults() -> Iterator[Finding]:
    for name in site.VARIABLES:
        if value := os.environ.get(name, "").strip():
            yield Finding(name, "ok", f"{value}, wherever a program gives no value")


def subnet_manager(check: str, port: Port) -> Finding:
    """A port stays ACTIVE when its manager dies, so this asks for a path."""
    info, gid = port.query(), port.select_gid().gid
    request = PathRequest(port, gid, gid, dlid=info.lid)
    if not info.sm_lid:
        cause = f"{port} knows of no subnet manager"
    elif run_blocking(resolver.look_up(request, _TIMEOUT)).sl_source == "default":
        cause = f"the subnet manager at LID {info.sm_lid} did not answer, by umad or by rdma_cm"
    else:
        return Finding(check, "ok", f"the one at LID {info.sm_lid} answers")
    cost = "so paths use SL 0 whatever the policy, and no multicast group can be joined"
    return Finding(check, "warning", f"{cause}, {cost}", START_A_MANAGER)


def type_of_service(check: str, port: Port) -> Finding:
    """Switches choose RoCE's lossless class by this byte, and a wrong one raises no error."""
    if is_embedded(port.device.name):
        return Finding(check, "ok", "the embedded device has no lossless class")
    folder = Path(site.CONFIGFS, port.device.name)
    file = folder / f"ports/{port.number}/default_roce_tos"
    tos, source = site.default_roce_tos(port), "default_roce_tos"
    if tos is None:  # The folder exists only while someone has made it. The value outlasts it.
        try:
            tos, source = run_blocking(_tos_of_a_route(port)), "rdma_cm's route"
        except Error as error:
            cause = str(getattr(error, "strerror", None) or error).partition("; ")[0]
            return Finding(
                check,
                "warning",
                f"the site's ToS is unknown, so packets may leave its lossless class: {cause}",
                "make rdma_cm work on this device, or set IBPY_TRAFFIC_CLASS to the site's ToS",
            )
    detail = f"{source} gives {tos} (DSCP {tos >> 2}, ECN {tos & 3})"
    if (chosen := site.traffic_class()) not in (None, tos):
        return Finding(check, "ok", f"{detail}, but ibpy takes {chosen} from IBPY_TRAFFIC_CLASS")
    if not tos:
        how = f"`mkdir -p {folder}` and write its ToS to {file}"
        return Finding(check, "ok", f"{detail}; if the site has a lossless class, {how}")
    return Finding(check, "ok", detail)


async def _tos_of_a_route(port: Port) -> int:
    """The kernel gives the site's ToS to an identifier that has none of its own."""
    _rdmacm.require(port.device.name)
    entry = port.select_gid()
    address = _rdmacm.IpAddress(entry.gid.ip, ifindex=entry.ifindex)
    with _rdmacm.Id(_rdmacm.PortSpace.TCP) as cm_id:
        cm_id.bind(address)
        await _rdmacm.resolve(cm_id, address, deadline_after(_TIMEOUT))
        return _rdmacm.route_of(cm_id, port).traffic_class


def mtus(names: list[str]) -> Iterator[Finding]:
    """Compares the active ports of InfiniBand, and those of RoCE."""
    ports: dict[LinkLayer, dict[str, int]] = defaultdict(dict)
    interfaces = {}
    for name in names:
        with suppress(Error), ibpy.open(name) as device:  # its own checks have said why not
            if device.transport is Transport.IB:
                info = device.port.require_active()
                interfaces[name] = interface_of(device.port.select_gid())
                ports[info.link_layer][name] = info.active_mtu
    for layer, by_name in ports.items():
        check = "InfiniBand MTUs" if layer is LinkLayer.INFINIBAND else "RoCE MTUs"
        least, most = min(by_name, key=by_name.__getitem__), max(by_name.values())
        if by_name[least] == most:
            yield Finding(check, "ok", f"{most} here; the other hosts should have the same")
            continue
        if layer is LinkLayer.INFINIBAND:
            fix = f"raise the MTU of the switch port that {least} is cabled to"
        else:
            raise_it = f"ip link set {interfaces[least] or 'INTERFACE'} mtu {most + _ROCE_HEADERS}"
            fix = f"run `{raise_it}` for {least}, and let the switches carry that"
        listed = ", ".join(f"{name} has {mtu}" for name, mtu in by_name.items())
        cost = "between unequal ports, a program that uses its own MTU loses every long message"
        yield Finding(check, "warning", f"{listed}: {cost}", f"if they share a network, {fix}")
