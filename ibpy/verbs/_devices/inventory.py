"""Devices as plain data, for `ibpy devices`."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any

from ibpy._errors import VerbsError
from ibpy.verbs._devices.device import Device
from ibpy.verbs._devices.loader import DeviceInfo
from ibpy.verbs._devices.port import GidEntry, Port
from ibpy.verbs._devices.selection import prove_usable
from ibpy.verbs._identifiers import FULL_MEMBER, format_guid


def describe(listed: DeviceInfo) -> dict[str, Any]:
    """`problem` is None for a usable device, and otherwise says why it is not."""
    facts: dict[str, Any] = {
        "name": listed.name,
        "guid": format_guid(listed.guid),
        "transport": listed.transport.name,
        "problem": None,
        "ports": [],
    }
    try:
        with Device(listed.name, None, None) as device:
            facts["ports"] = [_describe_port(port) for port in device.ports]
            prove_usable(device)
    except VerbsError as error:
        facts["problem"] = error.strerror
    return facts


def interface_of(entry: GidEntry) -> str | None:
    with suppress(OSError):  # it has none, or one in another namespace
        return socket.if_indextoname(entry.ifindex)
    return None


def _describe_port(port: Port) -> dict[str, Any]:
    info, gids = port.query(), port.gids()
    return {
        "number": port.number,
        "state": info.state.name,
        "link_layer": info.link_layer.name,
        "mtu": info.active_mtu,
        "rate_gbps": info.rate_gbps,
        "lid": info.lid,
        "gid": str(port.select_gid().gid) if gids else None,
        "gids": [
            {"index": e.index, "gid": str(e.gid), "type": e.type.name, "interface": interface_of(e)}
            for e in gids
        ],
        "pkeys": [pkey for pkey in port.pkeys() if pkey & ~FULL_MEMBER],
    }
